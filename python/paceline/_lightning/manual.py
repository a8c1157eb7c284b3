"""Manual optimization, where it is backward passes and then one update.

The calls that update are put off until the workers have summed their gradients.
"""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from paceline._adapters.habits import syntax_of
from paceline._adapters.patching import refuse, replaced

_AFTER_BACKWARD = {"manual_backward", "step", "zero_grad", "clip_gradients", "log", "log_dict"}
_AFTER_BACKWARD |= {"optimizers", "lr_schedulers", "untoggle_optimizer", "detach", "item", "append"}
_AFTER_BACKWARD |= {"mean", "float", "argmax", "size", "len"}
_OPTIMIZER = "optimizer"

Call = list[Any]
"""What is called, and with which arguments."""


def refuse_manual(cause: str) -> NoReturn:
    refuse(
        f"this manual optimization does not fit a job's step, since {cause}. Let training_step run "
        "its backward passes, and then only self.clip_gradients() and one step of one optimizer "
        "and its schedulers. For a GAN, use a paceline.torch.Job"
    )


def check_source(module: Any) -> None:
    """Any other call after the backward pass would see one batch's gradient, or the old weights."""
    nodes = ast.walk(syntax_of(type(module).training_step) or ast.Pass())
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    names = [
        (each.lineno, getattr(each.func, "attr", getattr(each.func, "id", ""))) for each in calls
    ]
    ends = [
        each.end_lineno or 0
        for each in calls
        if getattr(each.func, "attr", "") == "manual_backward"
    ]
    if not ends:
        refuse_manual("training_step itself does not call self.manual_backward()")
    for line, name in names:
        if line > min(ends) and name not in _AFTER_BACKWARD:
            refuse_manual(f"training_step calls {name}() after its backward pass")
        if name == "step" and line < max(ends):
            refuse_manual("training_step has a backward pass after an update")


@contextlib.contextmanager
def putting_off(trainer: Any, backward: Callable[..., None]) -> Iterator[list[Call]]:
    calls: list[Call] = []

    def note(what: Any, *arguments: Any, **keywords: Any) -> None:
        calls.append([what, list(arguments), keywords])

    def step(_: Any, closure: Any, **keywords: Any) -> None:
        if getattr(closure, "__name__", "") != "do_nothing_closure":
            refuse_manual("it gives the optimizer a closure")
        note(_OPTIMIZER, **keywords)

    module, optimizer = trainer.lightning_module, trainer.optimizers[0]
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(trainer.strategy, optimizer_step=step))
        stack.enter_context(replaced(optimizer, step=functools.partial(note, _OPTIMIZER)))
        for owner in module, optimizer, module.optimizers():
            stack.enter_context(replaced(owner, zero_grad=lambda *_, **__: None))
        for number, each in enumerate(trainer.lr_scheduler_configs):
            stack.enter_context(replaced(each.scheduler, step=functools.partial(note, number)))
        with replaced(
            module,
            manual_backward=backward,
            clip_gradients=lambda _=None, *more, optimizer=None, **named: note(
                "clip", *more, **named
            ),
        ):
            yield calls


def repeat(trainer: Any, calls_of_passes: list[list[Call]]) -> None:
    calls, module = calls_of_passes[0], trainer.lightning_module
    if any(each != calls for each in calls_of_passes):
        refuse_manual("its update differs from batch to batch")
    if [each[0] for each in calls].count(_OPTIMIZER) != 1:
        refuse_manual("it does not step the optimizer once for each batch, as when it accumulates")
    for what, arguments, keywords in calls:
        if what == _OPTIMIZER:
            module.optimizers().step(*arguments, **keywords)
        elif what == "clip":
            module.clip_gradients(module.optimizers(), *arguments, **keywords)
        else:
            trainer.lr_scheduler_configs[what].scheduler.step(*arguments, **keywords)
