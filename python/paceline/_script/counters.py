"""Whether a loop over batches would do the same if it began in the middle of an epoch."""

import ast
import re
from types import FrameType

from paceline._script.source import Loop, callers, locals_of, loops_around, running_loop

_EXCHANGE = "apply_collective_grads"
_TRAINS = {"step", "minimize", "backward", _EXCHANGE, "exit"}
_SETS_RATE = re.compile("(set|adjust|update|anneal|decay).*(lr|rate)|warm_?up|sched", re.IGNORECASE)
_COUNTS = {"zip", "islice", "takewhile", "range"}


def _called(node: ast.AST) -> set[str]:
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(each, "attr", getattr(each, "id", "")) for each in calls}


def _uses(node: ast.AST, names: set[str], skips_remainders: bool = False) -> set[str]:
    if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in names:
        return {ast.unparse(node)}
    if skips_remainders and isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
        return set()
    return set().union(*(_uses(e, names, skips_remainders) for e in ast.iter_child_nodes(node)))


def _is_enumerated(loop: ast.For, frame: FrameType) -> bool:
    value = (frame.f_globals | locals_of(frame)).get(getattr(loop.iter, "id", ""))
    # A progress bar keeps what it wraps.
    is_held = isinstance(getattr(value, "__dict__", {}).get("iterable", value), enumerate)
    return is_held or "enumerate" in _called(loop.iter)


def _counters(loop: Loop, frame: FrameType) -> set[str]:
    """The loop's index, the variables that it adds to, and those that are computed from them."""
    assigned = [
        (ast.unparse(each.targets[0]), each.value)
        for each in ast.walk(loop)
        if isinstance(each, ast.Assign)
    ]
    fresh = {name for name, value in assigned if not _uses(value, {name})}
    sums = {ast.unparse(e.target) for e in ast.walk(loop) if isinstance(e, ast.AugAssign)}
    names = (sums | {name for name, _ in assigned}) - fresh
    if isinstance(loop, ast.For):
        names -= _uses(loop.target, names)
        if isinstance(loop.target, ast.Tuple) and _is_enumerated(loop, frame):
            names.add(ast.unparse(loop.target.elts[0]))
    for name, value in assigned:
        is_arithmetic = isinstance(value, ast.BinOp | ast.Compare | ast.BoolOp)
        names |= {name} if is_arithmetic and _uses(value, names, True) else set()
    return names


def _deciding_counter(loop: Loop, outermost: Loop, counters: set[str]) -> str | None:
    """A remainder may decide when the one step is taken, as a restart returns to its start."""
    exchanges = ast.unparse(loop).count(_EXCHANGE)
    for each in ast.walk(outermost):
        if not isinstance(each, ast.If | ast.While):
            continue
        kinds = set(map(type, ast.walk(each)))
        leaves = kinds & {ast.Break, ast.Return} or isinstance(each, ast.While)
        accumulates = exchanges <= 1 and (ast.Continue in kinds or _EXCHANGE in _called(each))
        decides = leaves or ast.Continue in kinds or _called(each) & _TRAINS
        if decides and (used := _uses(each.test, counters, accumulates and not leaves)):
            return min(used)
    return None


def _loops() -> list[Loop]:
    frame = next(callers(), None)
    return [] if frame is None else loops_around(frame.f_code, frame.f_lineno)


def _may_set_rate(statement: ast.AST) -> bool:
    """Whether it keeps one of the model's numbers in a variable, or gives it to a schedule."""
    if not isinstance(statement, ast.Assign | ast.Expr):
        return False
    names = {each.attr for each in ast.walk(statement) if isinstance(each, ast.Attribute)}
    sets = isinstance(statement, ast.Assign) or any(map(_SETS_RATE.search, _called(statement)))
    return sets and not names.isdisjoint({"step_number", "batch_number"})


def follows_step_number() -> bool:
    """Call it while the script asks for a batch, as also the next."""
    return any(_may_set_rate(each) for loop in _loops() for each in ast.walk(loop))


def obstacle_to_restart() -> str | None:
    around, frame = _loops(), next(callers(), None)
    if (running := running_loop()) is None:
        heads = (each.iter if isinstance(each, ast.For) else each.test for each in around)
        if not any("step_number" in ast.unparse(each) for each in heads):
            return "it takes its batches with next()"
    elif counting := _called(running[0].iter) & _COUNTS:
        return f"it counts its batches with {min(counting)}()"
    assert frame is not None
    loop = running[0] if running else around[0]
    counter = _deciding_counter(loop, around[-1], _counters(loop, frame))
    return counter and f"it depends on the counter '{counter}'"
