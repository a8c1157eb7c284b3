"""One worker's model, optimizers and further state, declared to a pace_job."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from paceline._binding import abi, dtypes
from paceline._binding.handle import Handle
from paceline._frameworks.base import Buffer, Framework, Model, Stateful, Tensor
from paceline._process.environment import given_gpu, is_supervised
from paceline._process.nccl import preload_nccl
from paceline._replica import attributes, settings, zeroed
from paceline._replica.buffer_rules import check_rules
from paceline._replica.buffers import Buffers
from paceline._replica.gradients import Gradients
from paceline._replica.modes import Modes
from paceline._replica.state import State, as_list, stateful_of

_MODES = ("requires_grad", "train_mode")
_RESERVED = ("model", "optimizer", "scheduler", "scaler", "parameters", *_MODES)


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
        buffers: Mapping[str, str] | None = None,
        unwatched: Collection[Model] = (),
    ) -> None:
        """The caller looks after the plain attributes of the `unwatched` modules itself."""
        self.handle = handle
        self.framework = framework
        self.model = framework.unwrap(model)
        self.optimizers = as_list(optimizer)
        self.schedulers = as_list(scheduler)
        self.scaler = scaler
        if framework.is_enabled_scaler(scaler):
            handle.call(abi.pace_job_expect_overflows)
        self._named = dict(framework.parameters(self.model))
        trained, outside = self._find_trained()
        self._choose_gpu()
        given = {"model": self.model, "optimizer": optimizer}
        given |= {"scheduler": scheduler, "scaler": scaler}
        given = {name: owner for name, owner in given.items() if as_list(owner)}
        given |= _check_names(state)
        parts = {name: stateful_of(name, owner, framework) for name, owner in given.items()}
        self.owners = [each for owner in given.values() for each in as_list(owner)]
        self._tops = list(_find_modules(given, framework))
        self.modules = [module for _, module in self._tops]
        # A script may also give its scheduler in `state`.
        schedulers = {
            name: as_list(owner)
            for name, owner in given.items()
            if name == "scheduler" or all(map(_is_scheduler, as_list(owner) or [owner]))
        }
        self._all_schedulers = [each for part in schedulers.values() for each in part]
        self.weights = dict(self.named_parameters())
        known = set(map(id, self.weights.values()))
        self.weights |= {name: each for name, each in trained.items() if id(each) not in known}
        self.gradients = Gradients(handle, framework, self.model, trained)
        self.zeroed = zeroed.Zeroed(framework, self.gradients)
        found = self.find_buffers()
        # DataParallel has no rules, and no passes that would tell what is a worker's own.
        check_rules({} if buffers is None else buffers)
        watched = [] if buffers is None else list(self.named_modules())
        left_out = set(map(id, unwatched))
        watched = [each for each in watched if id(each[1]) not in left_out]
        self.attributes = attributes.Attributes(framework, watched, found, buffers or {})
        found += self.attributes.tensors
        self.buffers = Buffers(handle, framework, found, buffers, self.attributes.names)
        self.modes = Modes(framework, self.modules, list(self.weights.values()))
        self.settings = settings.Settings(handle, framework, self.optimizers, schedulers)
        self._note_modules(buffers or {})
        if outside:
            parts["parameters"] = Stateful(lambda: outside, lambda new: self._assign(outside, new))
        if inner := [o for each in self.optimizers for o in framework.unsaved_optimizers_in(each)]:
            parts["(inner optimizers)"] = stateful_of("an inner optimizer", inner, framework)
        if unsaved := self.buffers.unsaved_state():
            parts["(unsaved buffers)"] = unsaved
        parts |= self.gradients.thawed_part()
        parts |= self.modes.parts | {
            attributes.PART: self.attributes.part,
            settings.PART: self.settings.part,
            zeroed.PART: self.zeroed.part,
        }
        self.state = State(handle, framework, parts, self.gradients.frozen)
        # Each load raises the version, so that gradients of earlier weights can be recognized.
        self.version = 0
        self.is_loading = False
        large = {
            name for name, owner in given.items() if all(map(framework.is_module, as_list(owner)))
        }
        large |= {"optimizer", "parameters", "(inner optimizers)", "(unsaved buffers)"}
        self._large_parts = large | {settings.PART, zeroed.PART, *self.gradients.thawed_part()}

    @property
    def small_parts(self) -> set[str]:
        """Those that a script may change, other than its modules and optimizers."""
        return self.state.parts.keys() - self._large_parts

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Tells Paceline's own calls of load_state_dict() from the script's."""
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False

    def learning_rate(self) -> float:
        return self.framework.learning_rate(self.optimizers[0])

    def schedule_positions(self) -> list[object]:
        inner = map(self.framework.inner_scheduler, self.optimizers)
        return [getattr(each, "last_epoch", None) for each in (*self._all_schedulers, *inner)]

    def named_modules(self) -> Iterator[tuple[str, Model]]:
        """Those of the model, and of each module in `state` under its name there."""
        for prefix, top in self._tops:
            for name, module in self.framework.named_modules(top):
                yield f"{prefix}{name}".rstrip("."), module

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        for prefix, top in self._tops:
            for name, tensor in self.framework.parameters(top):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield prefix + name, tensor

    def find_buffers(self) -> list[Buffer]:
        found: dict[tuple[int, str], Buffer] = {}
        for prefix, top in self._tops:
            for buffer in self.framework.buffers(top):
                named = buffer._replace(name=prefix + buffer.name)
                found.setdefault((id(buffer.owner), buffer.attribute), named)
        return list(found.values())

    def saved_addresses(self) -> set[int]:
        """The state has only a copy of a weight that is not row-major."""
        weights = filter(self.framework.is_readable, self.weights.values())
        return self.state.addresses() | {each.data_ptr() for each in weights}

    def digest(self) -> int:
        """Tells whether the script has changed the state. A call of eval() does not count."""
        return self.state.digest(
            without=[n for n in self.state.parts if n in _MODES or n.startswith("(")]
        )

    def load_state(self) -> dict[str, Any]:
        """Returns the parts that were not loaded."""
        values = self.state.receive()
        # The first release saved the modes of a script that had left its loop. In async mode each
        # worker has its own.
        has_modes = settings.PART in values and not self.handle.is_async
        kept = set() if has_modes else {*_MODES, attributes.PART}
        with self.loading():
            has_changed = self.settings.load(self.state, values, kept)
        if has_changed:
            # The job may have ended at this state, and now goes on.
            self.modes.set_train_mode(self.modes.before_validation())
        self.buffers.snapshot()
        self.version += 1
        return values

    def _find_trained(self) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Returns the tensors that may get a gradient, and those of them outside the model."""
        framework = self.framework
        optimized = {id(t): t for each in self.optimizers for t in framework.optimized(each)}
        own = {id(tensor) for tensor in self._named.values()}
        own |= {id(getattr(b.owner, b.attribute, None)) for b in framework.buffers(self.model)}
        if optimized and own.isdisjoint(optimized):
            raise ValueError("the optimizer has none of the model's parameters; give it those")
        outside = [tensor for key, tensor in optimized.items() if key not in own]
        trained = {
            name: tensor
            for name, tensor in self._named.items()
            if framework.dtype_of(tensor) in (*dtypes.FLOATS, *dtypes.PARTS_OF_COMPLEX)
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

    def _note_modules(self, buffers: Mapping[str, str]) -> None:
        self.settings.note_modules(self.named_modules())
        requires_grad = self.modes.parts["requires_grad"]
        flags = requires_grad.get()
        frozen = [name for name, flag in zip(self.weights, flags, strict=True) if flag == "0"]
        self.settings.note_names("frozen parameters", frozen, lambda: requires_grad.set(flags))
        # A model that is in eval mode as a whole has only been loaded or validated.
        modes, modules = self.modes.train_mode(), self.named_modules()
        if modes.startswith("1"):
            in_eval = [name for name, module in modules if not module.training]
            restore = functools.partial(self.modes.set_train_mode, modes)
            self.settings.note_names("modules in eval mode", in_eval, restore)
        for pattern, rule in buffers.items():
            self.settings.note(f"rule for the buffer {pattern}", rule)

    def _assign(self, tensors: list[Tensor], values: list[Tensor]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            self.framework.assign(tensor, value)


def _is_scheduler(owner: Any) -> bool:
    return hasattr(owner, "last_epoch") and hasattr(owner, "step")


def _find_modules(given: dict[str, Any], framework: Framework) -> Iterator[tuple[str, Model]]:
    """Yields each with the prefix of the names below it."""
    for name, owner in given.items():
        for number, each in enumerate(as_list(owner)):
            if framework.is_module(each):
                place = f"{name}." if each is owner else f"{name}.{number}."
                yield "" if name == "model" else place, each


def _check_names(state: Mapping[str, Any] | None) -> dict[str, Any]:
    if state is not None and not isinstance(state, Mapping):
        raise TypeError(f'state is a {type(state).__name__}; give a dict such as {{"ema": ema}}')
    for name in state or ():
        if not isinstance(name, str) or name in _RESERVED or name.startswith("("):
            raise ValueError(f"state has the name {name!r}; use a string other than {_RESERVED}")
    return dict(state or {})
