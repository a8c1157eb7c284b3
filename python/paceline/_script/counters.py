"""Whether a loop over batches would do the same if it began in the middle of an epoch."""

import ast
from collections.abc import Iterator

from paceline._script.source import callers, loops_around, running_loop

_TRAINS = {"step", "minimize", "backward", "apply_collective_grads", "exit"}
_COUNTS = {"zip", "islice", "takewhile", "range"}


def _called(node: ast.AST) -> set[str]:
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(each, "attr", getattr(each, "id", "")) for each in calls}


def _counters(loop: ast.For | ast.While) -> Iterator[str]:
    has_index = isinstance(loop, ast.For) and "enumerate" in _called(loop.iter)
    if has_index and isinstance(target := getattr(loop, "target", None), ast.Tuple):
        yield ast.unparse(target.elts[0])
    for each in ast.walk(loop):
        if isinstance(each, ast.AugAssign) and isinstance(each.value, ast.Constant):
            yield ast.unparse(each.target)


def _uses(test: ast.AST, counter: str, skips_remainders: bool) -> bool:
    if isinstance(test, ast.Name | ast.Attribute):
        return ast.unparse(test) == counter
    if skips_remainders and isinstance(test, ast.BinOp) and isinstance(test.op, ast.Mod):
        return False
    return any(_uses(each, counter, skips_remainders) for each in ast.iter_child_nodes(test))


def _deciding_counter(loop: ast.For | ast.While, around: list[ast.For | ast.While]) -> str | None:
    """A remainder may decide when to take a step, since a restart comes back to a step's start."""
    for counter in _counters(loop):
        for each in ast.walk(around[-1] if around else loop):
            if not isinstance(each, ast.If | ast.While):
                continue
            inner = (node for node in ast.walk(each) if node is not each.test)
            leaves = any(isinstance(node, ast.Break | ast.Return | ast.Continue) for node in inner)
            decides = leaves or isinstance(each, ast.While) or _called(each) & _TRAINS
            if decides and _uses(each.test, counter, True):
                return counter
    return None


def _loops() -> list[ast.For | ast.While]:
    frame = next(callers(), None)
    return [] if frame is None else loops_around(frame.f_code, frame.f_lineno)


def follows_step_number() -> bool:
    """Call it while the script asks for a batch, as also the next."""
    return any("step_number" in ast.unparse(each) for each in _loops())


def obstacle_to_restart() -> str | None:
    around = _loops()
    if (running := running_loop()) is None:
        heads = (each.iter if isinstance(each, ast.For) else each.test for each in around)
        if not any("step_number" in ast.unparse(each) for each in heads):
            return "it takes its batches with next()"
    elif counting := _called(running[0].iter) & _COUNTS:
        return f"it counts its batches with {min(counting)}()"
    counter = _deciding_counter(running[0] if running else around[0], around)
    return counter and f"it depends on the counter '{counter}'"
