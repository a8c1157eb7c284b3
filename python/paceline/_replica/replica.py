"""One worker's model and optimizers, tied to a pace_job. Job and DataParallel both stand on it."""

import atexit
import contextlib
import functools
import math
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from paceline._binding import abi, dtypes
from paceline._binding.handle import Handle
from paceline._errors import Error, Stopped
from paceline._frameworks.base import Buffer, Framework, Stateful, Tensor
from paceline._frameworks.optimizers import unsupported_in_async
from paceline._process.environment import given_gpu, is_supervised
from paceline._process.nccl import preload_nccl
from paceline._ps.replica import PsReplica
from paceline._replica.buffers import Buffers
from paceline._replica.gradients import Gradients
from paceline._replica.state import State, as_list, stateful_of

# These are in the state only to be compared, so that a resumed script may set them anew.
_COMPARED = ("requires_grad", "train_mode")
_RESERVED = ("model", "optimizer", "scheduler", "scaler", "parameters", *_COMPARED)


class _Preemption:
    """Turns the first SIGTERM into a handover, unless the script has its own handler."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        os.register_at_fork(after_in_child=self.disarm)

    def _on_signal(self, *_: object) -> None:
        self._handle.query(abi.pace_job_preempt)
        self.disarm()

    def _swap(self, old: Any, new: Any) -> None:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGTERM) == old:
            signal.signal(signal.SIGTERM, new)

    def arm(self) -> None:
        self._swap(signal.SIG_DFL, self._on_signal)

    def disarm(self) -> None:
        self._swap(self._on_signal, signal.SIG_DFL)


class Replica:
    def __init__(
        self,
        handle: Handle,
        framework: Framework,
        model: object,
        optimizer: Any,
        scheduler: Any,
        scaler: Any,
        state: Mapping[str, Any] | None,
    ) -> None:
        self.handle = handle
        self.framework = framework
        self.model = framework.unwrap(model)
        self.optimizers = as_list(optimizer)
        self._named = dict(framework.parameters(self.model))
        trained, outside = self._find_trained()
        self._choose_gpu()
        given = {"model": self.model, "optimizer": optimizer}
        given |= {"scheduler": scheduler, "scaler": scaler}
        given = {name: owner for name, owner in given.items() if as_list(owner)}
        given |= _check_names(state)
        parts = {name: stateful_of(name, owner, framework) for name, owner in given.items()}
        owners = [each for owner in given.values() for each in as_list(owner)]
        self.modules = [each for each in owners if framework.is_module(each)]
        self._schedulers = as_list(scheduler) + [o for o in owners if hasattr(o, "last_epoch")]
        if outside:
            parts["parameters"] = Stateful(lambda: outside, lambda new: self._assign(outside, new))
        self.state = State(handle, framework, parts)
        self.gradients = Gradients(handle, framework, self.model, trained)
        self.buffers = Buffers(handle, framework, self._find_buffers())
        self.served: PsReplica | None = None
        self.last_loss = math.nan
        self._is_new = True
        self.on_load: Callable[[], None] = self.load
        self._preemption = _Preemption(handle) if is_supervised() else None

    def _find_trained(self) -> tuple[dict[str, Tensor], list[Tensor]]:
        """What may get a gradient, and which of that is not in the model."""
        framework = self.framework
        optimized = {id(t): t for each in self.optimizers for t in framework.optimized(each)}
        own = {id(tensor) for tensor in self._named.values()}
        own |= {id(getattr(b.owner, b.attribute)) for b in framework.buffers(self.model)}
        if optimized and own.isdisjoint(optimized):
            raise ValueError("the optimizer has none of the model's parameters; give it those")
        outside = [tensor for key, tensor in optimized.items() if key not in own]
        trained = {
            name: tensor
            for name, tensor in self._named.items()
            if framework.dtype_of(tensor) in dtypes.FLOATS
            and (framework.requires_grad(tensor) or id(tensor) in optimized)
        }
        return trained | {f"(parameter {i})": t for i, t in enumerate(outside)}, outside

    def _choose_gpu(self) -> None:
        """The job is where the model is."""
        framework, given = self.framework, given_gpu()
        places = {framework.gpu_of(tensor): tensor for tensor in self._named.values()}
        names = " and ".join(map(framework.device_name, places.values()))
        gpus = [gpu for gpu in places if gpu is not None]
        if len(gpus) > 1:
            raise ValueError(
                f"the model is on {names}, but a worker has one GPU; move it to device()"
            )
        if given is not None and places and gpus != [given]:
            raise ValueError(
                f"--gpus has given this worker GPU {given}, but the model is on {names}; move it "
                "to device(), or leave out --gpus"
            )
        framework.gpu = gpus[0] if gpus else given
        if framework.gpu is not None:
            self.handle.call(abi.pace_job_set_gpu, framework.gpu)
            if is_supervised():
                preload_nccl()

    def _find_buffers(self) -> list[Buffer]:
        found: dict[tuple[int, str], Buffer] = {}
        for number, module in enumerate(self.modules):
            for buffer in self.framework.buffers(module):
                name = f"(module {number}).{buffer.name}" if number else buffer.name
                found.setdefault((id(buffer.owner), buffer.attribute), buffer._replace(name=name))
        return list(found.values())

    def schedule_positions(self) -> list[object]:
        inner = map(self.framework.inner_scheduler, self.optimizers)
        return [getattr(each, "last_epoch", None) for each in (*self._schedulers, *inner)]

    def check_schedulers(self) -> None:
        if not self._schedulers and any(map(self.framework.has_outer_scheduler, self.optimizers)):
            if self.served is not None:
                raise unsupported_in_async(
                    "a scheduler that Paceline was not given", "pass it as `scheduler`"
                )
            warnings.warn(
                "the optimizer has a scheduler that Paceline was not given, so that will start "
                "again in a restarted worker; make it first, and pass it as `scheduler`",
                stacklevel=3,
            )

    def _assign(self, tensors: list[Tensor], values: list[Tensor]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            self.framework.assign(tensor, value)

    def _modes(self) -> dict[str, str]:
        flags = (
            map(self.framework.requires_grad, self._named.values()),
            (module.training for module in self.framework.modules(self.model)),
        )
        texts = ("".join("1" if flag else "0" for flag in each) for each in flags)
        return dict(zip(_COMPARED, texts, strict=True))

    def load(self) -> None:
        load = functools.partial(self.state.load, ignored=_COMPARED)
        if self.served is None:
            load()
        else:
            self.served.load(load)

    def wait(self, function: Callable[..., int], *arguments: Any) -> bool:
        """Repeats a call that waits, and serves the state meanwhile. False for PACE_END."""
        self.framework.share_stream(self.handle)
        served = None if function is abi.pace_next_batch else self.served
        try:
            # The first call measures the state, and counts the weights that are not finite.
            if self._is_new and self._preemption is not None:
                self.state.expose({})
            self._is_new = False
            while (status := self._call(served, function, arguments)) > abi.END:
                self.state.release()
                if status == abi.SAVE_STATE:
                    if served is not None:
                        served.prepare_save()
                    self.state.expose(self._modes())
                elif status == abi.LOAD_STATE:
                    self.on_load()
        finally:
            self.state.release()
        return status == abi.OK

    def _call(self, served: PsReplica | None, function: Callable[..., int], arguments: Any) -> int:
        if served is None:
            return self.handle.call(function, *arguments)
        served.bind()
        try:
            return self.handle.call(function, *arguments)
        finally:
            served.copy_back()

    def result(self) -> abi.Result:
        result = abi.Result()
        self.handle.call(abi.pace_step_result, result)
        return result

    def report_learning_rate(self) -> float:
        rate = self.framework.learning_rate(self.optimizers[0])
        self.handle.call(abi.pace_job_set_lr, rate)
        return rate

    def handle_preemption(self, wanted: bool) -> None:
        if self._preemption is not None:
            (self._preemption.arm if wanted else self._preemption.disarm)()

    def secure(self, withhold: bool) -> None:
        """After leaving the loop: saves the state, unless a worker in the loop has it.

        With `withhold`, the copy counts only if this process exits with status 0.
        """
        if self._preemption is None or self.handle.is_forked:
            return
        if withhold:
            self.handle.call(abi.pace_job_withhold)
        self.wait(abi.pace_job_secure)

    def depart(self, in_doubt: bool = False) -> None:
        """If the job has failed meanwhile, `paceline run` says so."""
        with contextlib.suppress(Error, Stopped):
            self.wait(abi.pace_job_secure if in_doubt else abi.pace_job_depart)

    def refuse_to_save(self, cause: str, remedy: str) -> None:
        warnings.warn(
            f"this worker leaves without saving its state, since the script {cause}; to have the "
            f"last steps saved, {remedy}",
            stacklevel=1,
        )

    def at_clean_exit(self, function: Callable[[], None]) -> None:
        def call_if_clean() -> None:
            if not self.handle.is_forked and getattr(sys, "last_value", None) is None:
                function()

        if is_supervised():
            atexit.register(call_if_clean)


def _check_names(state: Mapping[str, Any] | None) -> dict[str, Any]:
    if state is not None and not isinstance(state, Mapping):
        raise TypeError(f'state is a {type(state).__name__}; give a dict such as {{"ema": ema}}')
    for name in state or ():
        if not isinstance(name, str) or name in _RESERVED:
            raise ValueError(f"state has the name {name!r}; use a string other than {_RESERVED}")
    return dict(state or {})
