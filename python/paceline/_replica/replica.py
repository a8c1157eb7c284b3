"""One worker's model, optimizers and further state, declared to a pace_job."""

from collections.abc import Mapping
from typing import Any

from paceline._binding import abi, dtypes
from paceline._binding.handle import Handle
from paceline._frameworks.base import Buffer, Framework, Stateful, Tensor
from paceline._process.environment import given_gpu, is_supervised
from paceline._process.nccl import preload_nccl
from paceline._replica.buffers import Buffers
from paceline._replica.gradients import Gradients
from paceline._replica.state import State, as_list, stateful_of

# These are in the state only to be compared, so that a resumed script may set them anew.
_COMPARED = ("requires_grad", "train_mode")
_RESERVED = ("model", "optimizer", "scheduler", "scaler", "parameters", *_COMPARED)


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
        self.schedulers = as_list(scheduler)
        self.scaler = scaler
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
        # A script may also give its scheduler in `state`.
        self._all_schedulers = self.schedulers + [o for o in owners if hasattr(o, "last_epoch")]
        if outside:
            parts["parameters"] = Stateful(lambda: outside, lambda new: self._assign(outside, new))
        self.state = State(handle, framework, parts)
        self.gradients = Gradients(handle, framework, self.model, trained)
        self.buffers = Buffers(handle, framework, self._find_buffers())
        # Each load raises the version, so that gradients of earlier weights can be recognized.
        self.version = 0

    @property
    def knows_scheduler(self) -> bool:
        return bool(self._all_schedulers)

    def learning_rate(self) -> float:
        return self.framework.learning_rate(self.optimizers[0])

    def schedule_positions(self) -> list[object]:
        inner = map(self.framework.inner_scheduler, self.optimizers)
        return [getattr(each, "last_epoch", None) for each in (*self._all_schedulers, *inner)]

    def expose_state(self) -> None:
        self.state.expose(self._modes())

    def load_state(self) -> None:
        self.state.load(ignored=_COMPARED)
        self.buffers.snapshot()
        self.version += 1

    def _find_trained(self) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Returns the tensors that may get a gradient, and those of them outside the model."""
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
        """Puts the job on the GPU that the model is on."""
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


def _check_names(state: Mapping[str, Any] | None) -> dict[str, Any]:
    if state is not None and not isinstance(state, Mapping):
        raise TypeError(f'state is a {type(state).__name__}; give a dict such as {{"ema": ema}}')
    for name in state or ():
        if not isinstance(name, str) or name in _RESERVED:
            raise ValueError(f"state has the name {name!r}; use a string other than {_RESERVED}")
    return dict(state or {})
