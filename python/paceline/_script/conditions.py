"""Tells the conditions that a restarted worker may have missed from those that it catches up on."""

import ast
from collections.abc import Callable


def is_passing(test: ast.expr, varies: Callable[[ast.expr], bool]) -> bool:
    """Whether it holds in only some steps, or only until some step."""
    if isinstance(test, ast.BoolOp):
        combine = any if isinstance(test.op, ast.And) else all
        return combine(is_passing(each, varies) for each in test.values)
    if isinstance(test, ast.Compare):
        sides = [test.left, *test.comparators]
        for left, operator, right in zip(sides, test.ops, sides[1:], strict=False):
            is_equal = isinstance(operator, ast.Eq | ast.In)
            if varies(left) and (is_equal or isinstance(operator, ast.Lt | ast.LtE)):
                return True
            if varies(right) and (is_equal or isinstance(operator, ast.Gt | ast.GtE)):
                return True
        return False
    if isinstance(test, ast.UnaryOp):
        return isinstance(getattr(test.operand, "op", None), ast.Mod) and varies(test)
    return isinstance(test, ast.Attribute) and test.attr == "ends_epoch" and varies(test)
