"""Tells whether a script may change anything between the top of a step and its inner loop."""

import ast

from paceline._script.source import Files

# None of these can change a state in a way that a second call would add to.
_HARMLESS_CALLS = {"zero_grad", "clear_grad", "clear_gradients", "train", "eval", "print"}
_HARMLESS_CALLS |= {"time", "perf_counter", "monotonic"}


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", getattr(node.func, "id", "")) in _HARMLESS_CALLS
    if isinstance(node, ast.Assign):
        # An object of the state may save a variable, and a sum is set to 0 here.
        starts_anew = not any(isinstance(each, ast.Name) for each in ast.walk(node.value))
        is_clock = isinstance(node.value, ast.Call)
        return (starts_anew or is_clock) and all(isinstance(e, ast.Name) for e in node.targets)
    return not isinstance(node, ast.stmt | ast.NamedExpr) or isinstance(node, ast.Expr | ast.If)


def may_act_before_inner_loop() -> bool:
    """Call it while the outer loop asks for its next step. In any doubt it is True."""
    if (running := Files().running_loop()) is None:
        return True
    loop = running[0]
    step = loop.target.elts[-1] if isinstance(loop.target, ast.Tuple) else loop.target
    # A generator around job.steps() has code of its own.
    if not ast.unparse(loop.iter).removeprefix("enumerate(").rstrip(")").endswith(".steps("):
        return True
    for statement in loop.body:
        if isinstance(statement, ast.For) and ast.unparse(statement.iter) == ast.unparse(step):
            return False
        if not all(map(_is_harmless, ast.walk(statement))):
            return True
    return True
