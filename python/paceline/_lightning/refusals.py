"""What a Lightning script may ask for, and a job cannot do."""

import inspect
from typing import Any

import torch

from paceline._adapters.patching import refuse
from paceline._lightning import manual

_CHANGES_BATCH = "changes the samples of a step, which are fixed for a job"
_CHANGES_OPTIMIZER = "changes the optimizer or its scheduler on the way, which a joiner would miss"
_CALLBACKS = {
    "GradientAccumulationScheduler": _CHANGES_BATCH,
    "BatchSizeFinder": "would let each worker choose another batch",
    "LearningRateFinder": "trains a second time, but a worker has one job",
    "StochasticWeightAveraging": f"{_CHANGES_OPTIMIZER} (WeightAveraging works)",
    "BaseFinetuning": f"{_CHANGES_OPTIMIZER} (give it all parameters, and unfreeze them in a hook)",
    "ModelPruning": "replaces the model's parameters, which a joiner would miss",
}


def check_trainer(trainer: Any) -> None:
    for callback in trainer.callbacks:
        for kind in type(callback).__mro__:
            if kind.__name__ in _CALLBACKS:
                refuse(f"the callback {kind.__name__} {_CALLBACKS[kind.__name__]}; leave it out")
    if trainer.reload_dataloaders_every_n_epochs:
        refuse(
            "reload_dataloaders_every_n_epochs would change the data, whose length and order are "
            "fixed for a job; leave it out, and let the dataset have a set_epoch()"
        )
    module = trainer.lightning_module
    for name in "training_step", "validation_step":
        if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
            refuse(
                f"{name} takes a dataloader_iter, but the job gives each worker its batches; let "
                "it take a batch"
            )
    if not module.automatic_optimization:
        manual.check_source(module)


def check_optimizers(trainer: Any) -> None:
    optimizers = trainer.optimizers
    if len(optimizers) > 1:
        manual.refuse_manual(f"it has {len(optimizers)} optimizers, which take turns")
    if isinstance(optimizers[0], torch.optim.LBFGS):
        refuse_closure(optimizers[0])


def refuse_closure(optimizer: Any) -> None:
    refuse(
        f"{type(optimizer).__name__} computes the loss again inside its step, but the workers sum "
        "their gradients once for each; choose another optimizer"
    )
