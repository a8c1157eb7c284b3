"""Every private name of Lightning that the adapter uses, and their uses."""

import contextlib
import dataclasses
import inspect
import time
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from paceline._adapters.patching import check_names, replaced, wrap
from paceline._lightning.package import NAME, part, pl

_call = part("trainer.call")
_results = part("trainer.connectors.logger_connector.result")
_OF_CONNECTOR = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_first_loop_iter",
    "_current_fx",
)
_OF_RESULT = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")
CLOCKS = ("_last_time_checked", "_start_time", "_end_time", "_offset")
"""A callback's own, which mean nothing on another machine."""


def check() -> None:
    loops, connectors = pl.loops, "trainer.connectors"
    of_connector = " ".join(_OF_CONNECTOR)
    names = {
        pl.Trainer: "_checkpoint_connector _data_connector _logger_connector _signal_connector",
        pl.LightningModule: "_current_fx_name _on_before_batch_transfer(batch,dataloader_idx)",
        loops._FitLoop: "setup_data on_run_start on_advance_start on_advance_end on_run_end done "
        "on_iteration_done epoch_progress _combined_loader",
        loops._TrainingEpochLoop: "on_advance_end(data_fetcher) _should_check_val_fx(data_fetcher) "
        "update_lr_schedulers(interval,update_plateau_schedulers) _num_ready_batches_reached "
        "_build_kwargs(kwargs,batch,batch_idx) _batches_that_stepped _results reset done "
        "_get_monitor_value(key)",
        loops._AutomaticOptimization: "_optimizer_step(batch_idx) _on_before_zero_grad(optimizer)",
        loops._ManualOptimization: "on_run_start on_run_end optim_step_progress",
        loops._EvaluationLoop: "reset on_run_start "
        "_evaluation_step(batch,batch_idx,dataloader_idx) "
        "_build_kwargs(batch,batch_idx,dataloader_idx) _build_step_args_from_hook_kwargs "
        "_combined_loader _data_fetcher _is_sequential _logged_outputs _has_run "
        "_seen_batches_per_dataloader",
        part(f"{connectors}.logger_connector")._LoggerConnector: f"{of_connector} log_metrics "
        "on_batch_start(batch,dataloader_idx) on_batch_end update_train_step_metrics "
        "update_eval_step_metrics(step)",
        part(f"{connectors}.checkpoint_connector")._CheckpointConnector: "_loaded_checkpoint "
        "resume_start(checkpoint_path) dump_checkpoint(weights_only)",
        part(f"{connectors}.data_connector")._DataConnector: "prepare_data",
        part(f"{connectors}.signal_connector")._SignalConnector: "register_signal_handlers",
        _results._ResultMetric: "_forward_cache has_reset meta is_tensor",
        pl.callbacks.ModelCheckpoint: "_monitor_candidates(trainer)",
        pl.callbacks.Timer: "_start_time _offset _check_time_remaining",
        pl.loggers.CSVLogger: "_version _experiment",
        pl.loggers.TensorBoardLogger: "_version _experiment",
        pl.loggers.WandbLogger: "_wandb_init _experiment",
        pl.utilities.CombinedLoader: "_mode",
    }
    check_names(NAME.partition(".")[0], pl.__version__, names)


# The trainer's connectors


def wrap_connectors(trainer: Any, prepare_data: Any, resume: Any, log_metrics: Any) -> None:
    wrap(trainer._data_connector, "prepare_data", prepare_data)
    wrap(trainer._checkpoint_connector, "resume_start", resume)
    wrap(trainer._logger_connector, "log_metrics", log_metrics)


def leave_signals_alone(trainer: Any) -> None:
    trainer._signal_connector.register_signal_handlers = lambda: None


def loaded_checkpoint(trainer: Any) -> dict[str, Any]:
    loaded: dict[str, Any] = trainer._checkpoint_connector._loaded_checkpoint
    return loaded


def dump_weights(trainer: Any) -> dict[str, Any]:
    dumped: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(True)
    return dumped


def validates_by_clock(trainer: Any) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def wrap_validation_check(trainer: Any, wrapper: Callable[..., Any]) -> None:
    wrap(trainer.fit_loop.epoch_loop, "_should_check_val_fx", wrapper)


def wrap_monitors(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """These give the metrics by which files are named and kept, and a rate is lowered."""
    wrap(trainer.fit_loop.epoch_loop, "_get_monitor_value", wrapper)
    for each in trainer.callbacks:
        if isinstance(each, pl.callbacks.ModelCheckpoint):
            wrap(each, "_monitor_candidates", wrapper)


def clock_checks() -> dict[CodeType, bool]:
    """These ask after each batch whether a time has come. Each has the answer that means no."""
    return {
        pl.callbacks.Timer._check_time_remaining.__code__: False,
        inspect.unwrap(pl.callbacks.ModelCheckpoint.on_train_batch_end).__code__: True,
    }


def count_from_each_load(timer: Any) -> None:
    """A Timer adds the time that it loads to all the time since its own start."""

    def load(stock: Callable[[Any], None], state: Any) -> None:
        stock(state)
        if timer._start_time["train"] is not None:
            timer._start_time["train"] = time.monotonic()

    wrap(timer, "load_state_dict", load)


def set_version(logger: Any, version: Any) -> None:
    if logger.version != version:
        logger._version, logger._experiment = version, None


def drop_experiment(logger: Any) -> None:
    logger._experiment = None


def resume_wandb(logger: Any, settings: dict[str, Any]) -> None:
    logger._experiment = None
    logger._wandb_init.update(settings)
    vars(logger).pop("_attach_id", None)


def combination_of(loop: Any) -> tuple[Any, list[Any], str]:
    """The loaders as the script has arranged them, the same as a list, and how they combine."""
    combined = loop._combined_loader
    return combined.iterables, combined.flattened, combined._mode


def set_forward_value(metric: Any, value: Any) -> None:
    metric._forward_cache = value


def forward_value(metric: Any) -> Any:
    return metric._forward_cache


# Hooks


def hook_of(module: Any) -> str:
    return str(module._current_fx_name)


def in_hook(module: Any, name: str) -> contextlib.AbstractContextManager[None]:
    return replaced(module, _current_fx_name=name)


def call_hooks(trainer: Any, name: str, *arguments: Any, owners: list[Any] | None = None) -> Any:
    """Those of the callbacks and then the module's, whose result it returns."""
    chosen = None if owners is None else set(map(id, owners))
    callbacks = [each for each in trainer.callbacks if chosen is None or id(each) in chosen]
    with replaced(trainer, callbacks=callbacks):
        _call._call_callback_hooks(trainer, name, *arguments)
    if chosen is None or id(trainer.lightning_module) in chosen:
        return _call._call_lightning_module_hook(trainer, name, *arguments)
    return None


def to_device(trainer: Any, batch: Any, loader: int = 0) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
    return _call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=loader)


class Fit:
    """The pieces of Lightning's own training loop, in their order."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._epochs, self._connector = self._loop.epoch_loop, trainer._logger_connector
        self._automatic = self._epochs.automatic_optimization
        self.batches = self._epochs.batch_progress

    def forget_restart(self) -> None:
        for each in self._loop, self._epochs, self._epochs.val_loop:
            each.on_iteration_done()

    def go_to(self, epoch: int, step: int) -> None:
        """Before the epoch's hooks."""
        for tracker in self._loop.epoch_progress.total, self._loop.epoch_progress.current:
            tracker.ready = tracker.started = tracker.processed = tracker.completed = epoch
        self._epochs._batches_that_stepped = step

    def take_back_end_of_epoch(self) -> None:
        """Lightning counts the epoch in which a training ends, but a longer one goes on in it."""
        for tracker in self._loop.epoch_progress.total, self._loop.epoch_progress.current:
            tracker.processed = tracker.completed = tracker.started - 1

    def begin_epoch(self, batches_done: int) -> None:
        self._loop.on_advance_start()
        self._epochs.reset()
        done = self.batches.current
        done.ready = done.started = done.processed = done.completed = batches_done

    def begin_batch(self) -> int:
        self.batches.increment_ready()
        self.batches.is_last_batch = (
            self.batches.current.ready == self._trainer.num_training_batches
        )
        self._connector.on_batch_start(None)
        self.batches.increment_started()
        return int(self._epochs.batch_idx)

    def training_step(self, batch: Any, number: int) -> Any:
        arguments = self._epochs._build_kwargs({}, batch, number).values()
        return _call._call_strategy_hook(self._trainer, "training_step", *arguments)

    def before_zero_grad(self) -> None:
        self._automatic._on_before_zero_grad(self._trainer.optimizers[0])
        self._automatic.optim_progress.optimizer.zero_grad.increment_completed()

    def optimizer_step(self, closure: Callable[[], Any]) -> None:
        self._automatic._optimizer_step(self._epochs.batch_idx, closure)

    @contextlib.contextmanager
    def counting_manual_steps(self) -> Iterator[None]:
        self._epochs.manual_optimization.on_run_start()
        yield
        self._epochs.manual_optimization.on_run_end()

    def end_batch(self, outputs: Any, batch: Any) -> None:
        epochs = self._epochs
        self.batches.increment_processed()
        epochs.update_lr_schedulers("step", update_plateau_schedulers=False)
        if epochs._num_ready_batches_reached():
            epochs.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        call_hooks(self._trainer, "on_train_batch_end", outputs, batch, epochs.batch_idx)
        self._connector.on_batch_end()
        self.batches.increment_completed()
        self._connector.update_train_step_metrics()

    def validate_if_due(self) -> None:
        self._epochs.on_advance_end(None)

    def _trackers(self) -> list[Any]:
        epochs = self._epochs
        steps = [self._automatic.optim_progress, epochs.manual_optimization.optim_step_progress]
        batches = [self.batches, epochs.val_loop.batch_progress]
        return [self._loop.epoch_progress, epochs.scheduler_progress, *steps, *batches]

    def get(self, names_of_metrics: dict[int, str]) -> list[Any]:
        """The counters, and the values that have been logged in this epoch."""
        epochs, validation = self._epochs, self._epochs.val_loop
        results = {}
        for key, result in epochs._results.items():
            meta = {
                each.name: getattr(result.meta, each.name)
                for each in dataclasses.fields(result.meta)
            }
            meta |= {"reduce_fx": result.meta.reduce_fx.__name__, "_sync": result.meta.sync.should}
            values = {name: each for name, each in vars(result).items() if name in _OF_RESULT}
            metric = None if result.is_tensor else names_of_metrics[id(values.pop("value"))]
            results[key] = [meta, result.meta.sync.rank_zero_only, values, metric]
        return [
            [each.state_dict() for each in self._trackers()],
            [epochs._batches_that_stepped, validation._has_run, self._trainer.should_stop],
            dict(validation._seen_batches_per_dataloader),
            {name: getattr(self._connector, name) for name in _OF_CONNECTOR},
            results,
        ]

    def set(self, values: list[Any], metrics: dict[str, Any]) -> None:
        epochs, validation, trainer = self._epochs, self._epochs.val_loop, self._trainer
        trackers, counts, seen, of_connector, results = values
        for tracker, state in zip(self._trackers(), trackers, strict=True):
            tracker.load_state_dict(state)
        epochs._batches_that_stepped, validation._has_run, trainer.should_stop = counts
        validation._seen_batches_per_dataloader.clear()
        validation._seen_batches_per_dataloader.update(seen)
        vars(self._connector).update(of_connector)
        epochs._results.clear()
        for key, (meta, on_rank_0, saved, metric) in results.items():
            sync = _results._Sync(trainer.strategy.reduce, meta.pop("_sync"), on_rank_0)
            result = epochs._results[key] = _results._ResultMetric(
                _results._Metadata(**meta), metric is None
            )
            result.meta.sync = sync
            vars(result).update(saved if metric is None else saved | {"value": metrics[metric]})


class Evaluate:
    """The pieces of one of Lightning's evaluation loops."""

    def __init__(self, loop: Any) -> None:
        self._loop, self._trainer = loop, loop.trainer
        self._kind = "test" if self._trainer.testing else "validation"

    def _loader_argument(self, loader: int) -> int | None:
        return loader if self._loop._is_sequential and self._loop.num_dataloaders > 1 else None

    def compute(self, batch: Any, number: int, loader: int) -> None:
        trainer, loop, kind = self._trainer, self._loop, self._kind
        given = loop._build_kwargs(batch, number, self._loader_argument(loader))
        call_hooks(trainer, f"on_{kind}_batch_start", *given.values())
        arguments = loop._build_step_args_from_hook_kwargs(given, f"{kind}_step")
        outputs = _call._call_strategy_hook(trainer, f"{kind}_step", *arguments)
        call_hooks(trainer, f"on_{kind}_batch_end", outputs, *given.values())

    def replaying(self, share: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
        """`share` is called after the hooks that begin the loop. If it returns a fetcher, the loop
        takes its batches from that, and each is a function that logs."""
        loop, connector = self._loop, self._trainer._logger_connector
        stock_reset, stock_start, stock_step = loop.reset, loop.on_run_start, loop._evaluation_step

        def reset() -> None:
            """The stock one starts the loaders' processes."""
            loop._has_run, loop._logged_outputs = False, []
            loop.batch_progress.reset_on_run()

        def on_run_start() -> None:
            stock_start()
            if (fetcher := share()) is not None:
                loop._data_fetcher = fetcher
            else:
                loop._evaluation_step = stock_step
                stock_reset()

        def step(log: Callable[[], None], _: int, loader: int, *__: Any) -> None:
            progress = loop.batch_progress
            progress.increment_ready()
            connector.on_batch_start(None, self._loader_argument(loader))
            progress.increment_started()
            log()
            progress.increment_processed()
            connector.on_batch_end()
            progress.increment_completed()
            loop._has_run = True
            connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
            loop._seen_batches_per_dataloader[loader] += 1

        return replaced(loop, reset=reset, on_run_start=on_run_start, _evaluation_step=step)
