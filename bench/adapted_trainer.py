"""Trains until it is ended: adapted_trainer.py trainer|lightning small|gpt2|lora

It is the same script under torchrun and under Paceline, but for Lightning's strategy.
"""

import os
import sys
from typing import Any

import real_models
from step_clock import StepClock

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = os.path.join(os.environ["STEP_CLOCKS"], "output-folder")
BATCH, EPOCHS = 8, 1000


def with_trainer(task: real_models.Task, clock: StepClock) -> None:
    import transformers

    class Ticker(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick()

    arguments = transformers.TrainingArguments(
        FOLDER,
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        save_strategy="no",
    )
    rows = [{"input_ids": each, "labels": each} for each in task.data.tensors[0]]
    transformers.Trainer(task.model, arguments, train_dataset=rows, callbacks=[Ticker()]).train()


def with_lightning(task: real_models.Task, clock: StepClock) -> None:
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = task.model

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            loss = task.loss_of(self.model, *batch)
            self.log("loss", loss, sync_dist=True)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            clock.tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return task.make_optimizer()

    strategy = "ddp"
    if "PACELINE_BROKER" in os.environ:
        import paceline.lightning

        strategy = paceline.lightning.PacelineStrategy.strategy_name
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=SIZE,
        max_epochs=EPOCHS,
        default_root_dir=FOLDER,
        enable_checkpointing=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(task.data, BATCH, shuffle=True))


if __name__ == "__main__":
    train = {"trainer": with_trainer, "lightning": with_lightning}[sys.argv[1]]
    train(real_models.make(sys.argv[2]), StepClock(RANK))
