"""What a Trainer may be asked to do, and a job cannot."""

import os
from typing import Any

from transformers import Trainer

from paceline._adapters.patching import assigned_by, refuse
from paceline._trainer import private

_SHARDING = "which shards the model, but every worker of a job has the whole of it"
_WITHOUT_ADAPTER = "or run the script without the adapter, which then restarts as under torchrun"
_GENERATING_TRAINERS = ("GRPO", "RLOO", "PPO", "OnlineDPO", "NashMD", "XPO")
_IN_BACKWARD = ("lomo", "layerwise")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def check_arguments(args: Any) -> None:
    """It is called before the arguments' own checks, which may ask to install DeepSpeed."""
    for name, is_used in (
        ("DeepSpeed", args.deepspeed or _is_on("ACCELERATE_USE_DEEPSPEED")),
        ("FSDP", args.fsdp or _is_on("ACCELERATE_USE_FSDP")),
        ("a parallelism_config", getattr(args, "parallelism_config", None)),
    ):
        if is_used:
            refuse(f"the Trainer is to use {name}, {_SHARDING}; leave it out, {_WITHOUT_ADAPTER}")
    if args.auto_find_batch_size:
        refuse(
            "auto_find_batch_size would let each worker choose another batch; leave it out, and "
            "set per_device_train_batch_size"
        )
    optimizer = str(getattr(args.optim, "value", args.optim))
    if any(each in optimizer for each in _IN_BACKWARD):
        refuse(
            f"the optimizer {optimizer} updates the weights in the backward pass, before the "
            "workers have summed their gradients; choose another"
        )


def check_class(kind: type) -> None:
    for each in kind.__mro__[: kind.__mro__.index(Trainer)]:
        generates = private.TRL_GENERATIONS in assigned_by(each)
        if generates or any(f"{name}Trainer" in each.__name__ for name in _GENERATING_TRAINERS):
            refuse(
                f"{each.__name__} trains on what it generates, with a loader of its own that a job "
                "cannot share or resume; run the script without the adapter"
            )
        for name in vars(each).keys() & set(private.OWN_LOOPS):
            refuse(
                f"{each.__name__} has its own {name}, but the adapter replaces the Trainer's loop; "
                f"move the change into training_step or a callback, {_WITHOUT_ADAPTER}"
            )


def check_trainer(trainer: Any, trial: Any) -> None:
    check_arguments(trainer.args)
    if trial is not None:
        refuse(
            "hyperparameter_search() trains many models, but a worker has one job; start a "
            "`paceline run` for each trial"
        )
    if trainer.is_model_parallel or getattr(trainer, "is_distributed_loading_by_transformers", 0):
        refuse(
            "the model was loaded across several devices, but each worker has one; leave out "
            "device_map and tp_plan"
        )
