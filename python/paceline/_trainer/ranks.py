"""Lets Accelerate set each worker up as if it were alone, with the main worker as rank 0."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from transformers import PreTrainedModel, Trainer, TrainingArguments

from paceline._adapters import machine
from paceline._adapters.patching import replaced, wrap
from paceline._adapters.rank import is_called_by_script, is_main, rank
from paceline._adapters.sharing import sharing
from paceline._process.environment import is_supervised
from paceline._trainer import private

_LAUNCHERS_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
)
_acts_as_rank_0 = False


@contextlib.contextmanager
def as_rank_0() -> Iterator[None]:
    global _acts_as_rank_0
    was, _acts_as_rank_0 = _acts_as_rank_0, True
    try:
        yield
    finally:
        _acts_as_rank_0 = was


def _is_main(_: Any) -> bool:
    return is_main() or _acts_as_rank_0


def _is_main_process(_: Any) -> bool:
    """Before the job, a library may leave its preparations to the main process, and wait for it."""
    return _is_main(None) or not (sharing.has_job or is_called_by_script())


def _rank(_: Any) -> int:
    return 0 if _acts_as_rank_0 else rank(int(sharing.has_job and not sharing.is_main))


def _rank_of_loaders(_: Any) -> int:
    """Accelerate divides the batches by it."""
    return 0 if _acts_as_rank_0 else rank(0)


def _make_state(stock: Callable[..., None], state: Any, cpu: bool = False, **more: Any) -> None:
    """The script itself still sees the variables, as to choose its GPU."""
    present = [each for each in _LAUNCHERS_VARIABLES if is_supervised() and each in os.environ]
    hidden = {each: os.environ.pop(each) for each in present}
    try:
        stock(state, cpu, **more | {"backend": None})
    finally:
        os.environ.update(hidden)
    if state.device.type == "cuda":
        state.device = machine.choose_gpu()


def _set_up_devices(stock: Callable[[Any], Any], args: Any) -> Any:
    """The stock method takes all GPUs, and begins by opening the first."""
    with replaced(torch.cuda, set_device=lambda _: None):
        device = stock(args)
    if device.type != "cuda":
        return device
    private.use_one_gpu(args)
    return machine.choose_gpu()


def _load_model(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """TRL asks for "auto" in a process that it takes to be alone, which would use every GPU. A
    script names the GPU of its local rank, which is the same on all workers."""
    given = keywords.get("device_map")
    is_by_rank = isinstance(given, dict) and isinstance(given.get(""), int)
    if (given == "auto" or is_by_rank) and is_supervised() and torch.cuda.is_available():
        keywords["device_map"] = {"": machine.choose_gpu()}
    return stock(*arguments, **keywords)


@contextlib.contextmanager
def taking_turns(*_: Any, **__: Any) -> Iterator[None]:
    with machine.first_rank_first(), machine.one_at_a_time(), as_rank_0():
        yield


def install() -> None:
    wrap(PartialState, "__init__", _make_state)
    load = PreTrainedModel.from_pretrained.__func__
    PreTrainedModel.from_pretrained = classmethod(
        functools.wraps(load)(functools.partial(_load_model, load))
    )
    stock = vars(TrainingArguments)[private.SETUP_DEVICES]
    stock.func = functools.partial(_set_up_devices, stock.func)
    for name in "is_main_process", "is_local_main_process":
        setattr(PartialState, name, property(_is_main_process))
    for name in "should_save", "should_log":
        setattr(TrainingArguments, name, property(_is_main))
    TrainingArguments.process_index = TrainingArguments.local_process_index = property(_rank)
    Accelerator.process_index = Accelerator.local_process_index = property(_rank_of_loaders)
    Trainer.is_world_process_zero = Trainer.is_local_process_zero = _is_main
    TrainingArguments.main_process_first = taking_turns
    PartialState.main_process_first = PartialState.local_main_process_first = taking_turns
