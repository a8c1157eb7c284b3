"""What the source of the outer loop shows. Call these while that loop asks for its next step."""

import ast
import inspect
import itertools

from paceline._script.source import frames, running_loop

# None of these can change a state in a way that a second call would add to.
_HARMLESS_CALLS = {"zero_grad", "clear_grad", "clear_gradients", "train", "eval", "print"}
_HARMLESS_CALLS |= {"time", "perf_counter", "monotonic"}


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _name_of(node) in _HARMLESS_CALLS
    if isinstance(node, ast.Assign):
        # An object of the state may save a variable, and a sum is set to 0 here.
        starts_anew = not any(isinstance(each, ast.Name) for each in ast.walk(node.value))
        is_clock = isinstance(node.value, ast.Call)
        return (starts_anew or is_clock) and all(isinstance(e, ast.Name) for e in node.targets)
    return not isinstance(node, ast.stmt | ast.NamedExpr) or isinstance(node, ast.Expr | ast.If)


def _has_wrapper(loop: ast.For) -> bool:
    """Whatever hands the steps on may have code of its own."""
    callers = itertools.takewhile(lambda f: f.f_code.co_flags & inspect.CO_GENERATOR, frames())
    if any(not str(each.f_globals.get("__name__")).startswith("tqdm") for each in callers):
        return True
    calls = {_name_of(each) for each in ast.walk(loop.iter) if isinstance(each, ast.Call)}
    return "steps" not in calls or not calls <= {"steps", "enumerate", "tqdm"}


def may_act_before_inner_loop() -> bool:
    """In any doubt it is True."""
    if (running := running_loop()) is None:
        return True
    loop = running[0]
    step = loop.target.elts[-1] if isinstance(loop.target, ast.Tuple) else loop.target
    if _has_wrapper(loop):
        return True
    for statement in loop.body:
        if isinstance(statement, ast.For) and ast.unparse(statement.iter) == ast.unparse(step):
            return False
        if not all(map(_is_harmless, ast.walk(statement))):
            return True
    return True
