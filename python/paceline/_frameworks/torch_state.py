"""Reads and loads the states of PyTorch's modules and optimizers, without changing a bit."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paceline._frameworks.base import Optimizer, Stateful, Tensor

# torch.compile puts this into the name of everything below a module that it wraps.
_COMPILED = "_orig_mod."


def plain_name(name: str) -> str:
    return name.replace(_COMPILED, "")


def in_layout_of(parameter: Tensor, value: Tensor) -> Tensor:
    """Gives the value the parameter's memory layout, which fused optimizers rely on."""
    if value.is_sparse or value.shape != parameter.shape or value.stride() == parameter.stride():
        return value
    return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def module_state(module: nn.Module) -> Stateful:
    def get() -> dict[str, Any]:
        return {plain_name(name): value for name, value in module.state_dict().items()}

    def load(values: dict[str, Any]) -> None:
        # This dict also carries the versions of the modules' formats.
        loaded = module.state_dict()
        names = {plain_name(name): name for name in loaded}
        loaded.clear()
        loaded.update({names.get(name, name): value for name, value in values.items()})
        module.load_state_dict(loaded)

    return Stateful(get, load)


def _castable(value: Any) -> Any:
    """Leaves only what load_state_dict() can rebuild: it calls the class of anything iterable."""
    if isinstance(value, dict):
        return {key: _castable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_castable(item) for item in value]
    return value if torch.is_tensor(value) or isinstance(value, int | float) else None


@contextlib.contextmanager
def _keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """Loading makes new ones, but a script or a wrapper may hold the old."""
    state, groups = optimizer.state, optimizer.param_groups
    yield
    for old, new in ((state, optimizer.state), *zip(groups, optimizer.param_groups, strict=True)):
        if old is not new:
            old.clear()
            old.update(new)
    # A wrapper's own load may have given the new ones to the optimizer inside it.
    new_state, new_groups = optimizer.state, optimizer.param_groups
    for owner in (optimizer, *vars(optimizer).values()):
        if isinstance(owner, torch.optim.Optimizer):
            own = vars(owner)
            own |= {"state": state} if own.get("state") is new_state else {}
            own |= {"param_groups": groups} if own.get("param_groups") is new_groups else {}


def optimizer_state(optimizer: Optimizer) -> Stateful:
    def is_standard(method: str) -> bool:
        return getattr(type(optimizer), method) is getattr(torch.optim.Optimizer, method)

    def load(values: dict[str, Any]) -> None:
        castable = {"state": _castable(values["state"])} if is_standard("load_state_dict") else {}
        with _keeping_containers(optimizer):
            optimizer.load_state_dict(values | castable)
        # Loading casts every tensor to its parameter's type, which changes the bits from then on.
        numbers = (number for group in values["param_groups"] for number in group["params"])
        owners = (parameter for group in optimizer.param_groups for parameter in group["params"])
        parameters = dict(zip(numbers, owners, strict=True))
        for key, saved in values["state"].items():
            if (parameter := parameters.get(key)) is None or not isinstance(saved, dict):
                optimizer.state[key if parameter is None else parameter] = saved
                continue
            state = optimizer.state[parameter]
            for name, value in saved.items():
                if torch.is_tensor(value):
                    place = getattr(state.get(name), "device", value.device)
                    state[name] = in_layout_of(parameter, value.to(place))
                else:
                    state[name] = value

    return Stateful(
        optimizer.state_dict, load if is_standard("state_dict") else optimizer.load_state_dict
    )
