"""PyTorch's optimizers, as async mode's servers run them."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from paceline._binding.abi import Method
from paceline._frameworks.base import Optimizer, Tensor
from paceline._frameworks.optimizers import (
    OptimizerMapping,
    OptimizerState,
    ParameterGroup,
    unsupported_in_async,
)

# Each optimizer has a method on the servers, and its own names for the moments.
_KNOWN = {
    torch.optim.SGD: (Method.SGD, ("momentum_buffer",)),
    torch.optim.Adam: (Method.ADAM, ("exp_avg", "exp_avg_sq")),
    torch.optim.AdamW: (Method.ADAMW, ("exp_avg", "exp_avg_sq")),
    torch.optim.SparseAdam: (Method.SPARSE_ADAM, ("exp_avg", "exp_avg_sq")),
    torch.optim.Adagrad: (Method.ADAGRAD, ("sum",)),
}
_SAME_NAMES = ("lr", "weight_decay", "momentum", "dampening", "lr_decay")


def _settings(optimizer: Optimizer, index: int) -> dict[str, Any]:
    # Loading a state puts new dicts in the place of the groups.
    group = optimizer.param_groups[index]
    beta1, beta2 = group.get("betas", (0, 0))
    return {name: float(group.get(name, 0)) for name in _SAME_NAMES} | {
        "method": Method.ADAMW if group.get("decoupled_weight_decay") else _method(optimizer),
        "nesterov": group.get("nesterov", False),
        "maximize": group.get("maximize", False),
        "beta1": float(beta1),
        "beta2": float(beta2),
        "epsilon": group.get("eps", 0),
    }


def _method(optimizer: Optimizer) -> Method:
    return _KNOWN[type(optimizer)][0]


class TorchOptimizerMapping(OptimizerMapping):
    def groups(self, optimizer: Optimizer) -> Iterator[ParameterGroup]:
        if type(optimizer) not in _KNOWN:
            raise unsupported_in_async(
                f"the optimizer {type(optimizer).__name__}",
                "use SGD, Adam, AdamW, SparseAdam or Adagrad of torch.optim",
            )
        for index, group in enumerate(optimizer.param_groups):
            for option in ("amsgrad", "differentiable"):
                if group.get(option):
                    raise unsupported_in_async(f"{option}=True", "leave it out")
            yield ParameterGroup(
                list(group["params"]), functools.partial(_settings, optimizer, index)
            )

    def preprocess(
        self, optimizer: Optimizer, gradients: list[tuple[Tensor, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        return gradients

    def read_state(
        self, optimizer: Optimizer, parameter: Tensor, group: ParameterGroup
    ) -> OptimizerState | None:
        state = optimizer.state.get(parameter, {})
        tensors = [state.get(name) for name in _KNOWN[type(optimizer)][1]]
        if any(each is None for each in tensors):
            return None
        wide = torch.float64 if parameter.dtype == torch.float64 else torch.float32
        moments = [each.detach().to_dense().to("cpu", wide).numpy() for each in tensors]
        return OptimizerState(moments, int(state.get("step", 1)))

    def write_state(
        self, optimizer: Optimizer, parameter: Tensor, group: ParameterGroup, values: OptimizerState
    ) -> None:
        method, names = _KNOWN[type(optimizer)]
        if not values.moments or (values.updates == 0 and method != Method.ADAGRAD):
            return
        state = optimizer.state[parameter]
        if method == Method.SPARSE_ADAM:
            state["step"] = values.updates
        elif method != Method.SGD:
            state["step"] = torch.tensor(float(values.updates))
        for name, moment in zip(names, values.moments, strict=True):
            state[name] = torch.from_numpy(moment).to(parameter.dtype)

    def clear_state(self, optimizer: Optimizer) -> None:
        optimizer.state.clear()

    def check(self, optimizers: list[Optimizer], schedulers: list[Any], scaler: Any) -> None:
        if any(isinstance(s, torch.optim.lr_scheduler.ReduceLROnPlateau) for s in schedulers):
            raise unsupported_in_async(
                "ReduceLROnPlateau", "use a schedule that follows the step's number"
            )
        for optimizer in optimizers:
            if not schedulers and any("initial_lr" in group for group in optimizer.param_groups):
                raise unsupported_in_async(
                    "a scheduler that Paceline was not given", "pass it as `scheduler`"
                )
            if scaler is not None and optimizer.defaults.get("fused"):
                raise unsupported_in_async("a scaler with fused=True", "leave out fused")
            # A scheduler would warn of being moved before the optimizer's first step.
            optimizer._opt_called = True
