"""An ordinary script for Lightning. Only its strategy says whether it runs on Paceline.

Its one argument is a JSON object. `trainer` there goes to the Trainer, and the other keys choose
the script's habits.
"""

import json
import os
import sys
import time

import cues
import lightning
import torch
import torchmetrics
from cues import die_on_cue, note
from lightning.pytorch import callbacks, loggers
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset


def points(count, seed):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long())


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[each] for each in range(len(self.samples)))


class Data(lightning.LightningDataModule):
    def __init__(self, settings):
        super().__init__()
        self.settings, self.habits = settings, settings.get("habits", [])

    def prepare_data(self):
        if not cues.path("prepared").exists():
            note("preparations", cues.WORKER)
            time.sleep(0.1)
            cues.path("prepared").touch()

    def train_dataloader(self):
        data, size = points(self.settings.get("samples", 50), 0), self.settings.get("batch", 3)
        if "stream" in self.habits:
            return DataLoader(Stream(data), size)
        if "two_loaders" in self.habits:
            return [DataLoader(data, size), DataLoader(points(20, 2), size)]
        if self.trainer.strategy.__class__.__name__ == "SingleDeviceStrategy":
            # This is the order that DDP has.
            return DataLoader(data, size, sampler=DistributedSampler(data, 1, 0, seed=7))
        return DataLoader(data, size, shuffle=True)

    def val_dataloader(self):
        data = points(self.settings.get("held_out", 22), 1)
        if "two_loaders" in self.habits:
            return [DataLoader(data, 4), DataLoader(points(9, 3), 4)]
        return DataLoader(Stream(data) if "stream" in self.habits else data, 4)

    test_dataloader = val_dataloader


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value, count):
        self.total += value * count
        self.count += count


class Module(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.settings, self.habits = settings, settings.get("habits", [])
        hidden = (
            torch.nn.Linear(5, 16),
            torch.nn.Tanh(),
            torch.nn.Dropout(settings.get("dropout", 0)),
        )
        self.net = torch.nn.Sequential(*hidden, torch.nn.Linear(16, 3))
        classes = {"task": "multiclass", "num_classes": 3}
        self.accuracy = torchmetrics.Accuracy(**classes)
        self.scores = torchmetrics.MetricCollection(
            [
                torchmetrics.Precision(**classes),
                torchmetrics.Recall(**classes),
                torchmetrics.AUROC(**classes),
            ]
        )
        self.correlation = torchmetrics.PearsonCorrCoef()
        self.teacher, self.constant = (torch.nn.Parameter(torch.ones(3), False) for _ in range(2))
        self.state, self.center = torch.zeros(5), torch.zeros(5)
        self.meter, self.held_out, self.strength, self.labels = Meter(), [], 0.0, torch.zeros(3)

    def forward(self, x):
        return self.net(x)

    def on_train_epoch_start(self):
        self.strength = 0.01 * (1 + self.current_epoch)

    def loss_of(self, batch):
        x, y = batch[0] if "two_loaders" in self.habits else batch
        logits = self.net(x)
        loss = functional.cross_entropy(logits, y) + self.strength * logits.square().mean()
        self.accuracy(logits, y)
        self.meter.update(loss.item(), len(y))
        self.labels += torch.bincount(y, minlength=3)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(y))
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log(
            "samples", float(len(y)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True
        )
        return loss

    def training_step(self, batch, batch_idx):
        if "gathers" in self.habits:
            self.all_gather(batch[0])
        if "moving_average" in self.habits:
            self.center.mul_(0.9)
            self.center += batch[0].mean(0)
        loss = self.loss_of(batch)
        return None if "skips" in self.habits and batch_idx == 2 else loss

    def on_train_epoch_end(self):
        self.teacher.data.lerp_(self.net[-1].bias.detach(), 0.5)
        self.log("center", self.center.sum())
        self.log("mean_loss", self.meter.total / self.meter.count)
        self.meter = Meter()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self.net(batch[0])
        self.scores.update(logits, batch[1])
        self.correlation.update(logits[:, 2], batch[1].float())
        self.held_out.append(logits.repeat(1, 20000) if "wide_logits" in self.habits else logits)
        loss = functional.cross_entropy(logits, batch[1])
        self.log("val_loss", loss, sync_dist=True, add_dataloader_idx=dataloader_idx > 0)
        if not self.trainer.sanity_checking:
            note(f"evaluated-{cues.WORKER}", len(logits))
            die_on_cue("die_in_evaluation", self.global_step)
            time.sleep(float(cues.setting("evaluation_pause", 0)))

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute() | {"correlation": self.correlation.compute()})
        self.log("teacher", self.teacher.sum() + self.constant.sum())
        self.log("largest", self.all_gather(torch.cat(self.held_out)).max())
        for each in self.scores, self.correlation:
            each.reset()
        self.held_out.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def configure_optimizers(self):
        if "lbfgs" in self.habits:
            return torch.optim.LBFGS(self.parameters())
        optimizer = torch.optim.SGD(self.net.parameters(), 0.3, momentum=0.5)
        if "plateau" in self.habits:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, patience=0, threshold=0.5
            )
            return [optimizer], [{"scheduler": scheduler, "monitor": "val_loss"}]
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps if steps > 0 else 9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Recurrent(Module):
    def training_step(self, batch, batch_idx):
        self.state = torch.tanh(self.state + batch[0].mean(0))
        return self.loss_of((batch[0] + self.state, batch[1]))


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, batch):
        self.count += len(batch)


class Particular(Module):
    """Each of its habits needs all of a validation's batches in one place."""

    def __init__(self, settings):
        super().__init__(settings)
        self.register_buffer("seen", torch.zeros(()))
        self.tally, self.smooth = Tally(), 0.0

    def training_step(self, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["momentum"] = 0.1 * (self.global_step % 5)
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_start(self):
        if "late_metric" in self.habits:
            self.late = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if "buffer" in self.habits:
            self.seen += len(batch[0])
        if "submodule" in self.habits:
            self.tally(batch[0])
        if "smooth" in self.habits:
            self.smooth = 0.5 * self.smooth + batch[0].sum().item()
        if "late_metric" in self.habits:
            self.late.update(len(batch[0]))
        if "images" in self.habits and batch_idx > 0 and not self.trainer.sanity_checking:
            self.loggers[1].log_image(f"{self.current_epoch} {batch_idx}")

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        late = self.late.compute() if "late_metric" in self.habits else 0
        self.log("gathered", self.seen + self.tally.count + self.smooth + late)


class Manual(Module):
    def __init__(self, settings):
        super().__init__(settings)
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss_of(batch))
        self.clip_gradients(optimizer, gradient_clip_val=0.3)
        optimizer.step()
        self.lr_schedulers().step()


class ClipsByHand(Manual):
    def training_step(self, batch):
        self.manual_backward(self.loss_of(batch))
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1)
        self.optimizers().step()


class Watcher(lightning.Callback):
    """It has what callbacks usually have: counts, a clock, an average, and a file on rank 0."""

    def __init__(self):
        self.batches, self.losses, self.file = 0, [], None

    def on_train_start(self, trainer, module):
        self.average = [torch.zeros(5000), *(each.detach().clone() for each in module.parameters())]
        if trainer.is_global_zero:
            self.file = cues.path("epochs").open("a", buffering=1)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.began_at = time.time()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches += 1
        self.losses += [float(outputs["loss"])] if "loss" in outputs else []
        for mean, each in zip(self.average[1:], module.parameters(), strict=True):
            mean.lerp_(each.detach(), 0.1)
        note(f"steps-{cues.WORKER}", f"{trainer.global_step} {os.getpid()} {time.time()}")
        if getattr(trainer.progress_bar_callback, "is_enabled", False):
            note("bars", trainer.global_step)
        cues.dawdle()
        cues.hold_on_cue(trainer.global_step)
        die_on_cue("die_in_step", trainer.global_step)

    def on_train_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            print(trainer.current_epoch, file=self.file)


class Impatient(lightning.Callback):
    """Its decision may differ between the workers, as that of a time limit does."""

    def on_train_batch_end(self, trainer, *_):
        last = cues.setting("last_step", 3 + 2 * int(os.environ.get("RANK", "0")))
        trainer.should_stop |= trainer.global_step >= int(last)


class Lines(loggers.Logger):
    name, version = "lines", 0

    def log_hyperparams(self, params):
        pass

    @lightning.pytorch.utilities.rank_zero_only
    def log_metrics(self, metrics, step):
        die_on_cue("die_in_log", step)
        note("lines", json.dumps({**metrics, "step": step}))

    @lightning.pytorch.utilities.rank_zero_only
    def log_image(self, name):
        note("images", name)


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, indices, batch, number, *_):
        note("predictions", f"{trainer.global_rank} {number}")


class Files(lightning.pytorch.plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        die_on_cue("die_in_save", checkpoint["global_step"])
        super().save_checkpoint(checkpoint, path, storage_options)
        note("saves", os.path.basename(path))


def main(settings):
    habits, output = settings.get("habits", []), cues.setting("output", str(cues.path("output")))
    lightning.seed_everything(7, verbose=False)
    kinds = {
        "clips": ClipsByHand,
        "manual": Manual,
        "particular": Particular,
        "recurrent": Recurrent,
    }
    module = next((kinds[each] for each in habits if each in kinds), Module)(settings)
    strategy = settings.get("strategy", "paceline")
    if strategy not in ("auto", "ddp"):
        from paceline.lightning import PacelineStrategy

        if strategy != "paceline":
            strategy = PacelineStrategy(world_size=strategy, buffers=settings.get("buffers"))
    watcher, saver = (
        Watcher(),
        callbacks.ModelCheckpoint(**{"monitor": "val_loss"} | settings.get("saver", {})),
    )
    hooks = [
        watcher,
        saver,
        callbacks.LearningRateMonitor(),
        *[Impatient()] * ("impatient" in habits),
    ]
    hooks += [
        getattr(callbacks, name)(**given) for name, given in settings.get("callbacks", {}).items()
    ]
    hooks += [Writer()] * ("predicts" in habits)
    writers = [loggers.CSVLogger(output), Lines()]
    if "reporters" in habits:
        writers += [
            loggers.TensorBoardLogger(output, "boards"),
            loggers.WandbLogger(save_dir=cues.path("")),
        ]
    plugins = [Files()]
    if "scaler" in habits:
        scaler = torch.amp.GradScaler("cpu", 256, growth_interval=3)
        plugins.append(lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler))
    given = {
        "max_epochs": 2,
        "log_every_n_steps": 2,
        "enable_progress_bar": False,
        "accelerator": "cpu",
    }
    trainer = lightning.Trainer(
        strategy=strategy,
        callbacks=hooks,
        logger=writers,
        plugins=plugins,
        **given | settings.get("trainer", {}),
    )
    data = Data(settings)
    if trainer.global_rank == 0:
        note("first-ranks", cues.WORKER)
    trainer.fit(module, data, ckpt_path=settings.get("resume"))
    if trainer.is_global_zero:
        die_on_cue("die_in_export", 0)
        note("exports", cues.WORKER)
    weights = torch.cat([each.detach().flatten() for each in module.parameters()]).tolist()
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    counts = [trainer.global_step, trainer.current_epoch, watcher.batches, module.labels.tolist()]
    tested = trainer.test(module, data, ckpt_path="best" if saver.best_model_path else None)
    if "predicts" in habits:
        trainer.predict(module, DataLoader(torch.zeros(9, 5), batch_size=3))
    cues.write_final(
        weights=weights,
        metrics=metrics,
        counts=counts,
        tested=tested,
        losses=watcher.losses,
        average=float(sum(each.sum() for each in watcher.average)),
        best=os.path.relpath(saver.best_model_path or ".").partition("lightning_logs")[2],
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
