"""PaddlePaddle's optimizers, as async mode's servers run them."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.regularizer import L2Decay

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
    paddle.optimizer.SGD: (Method.SGD, ()),
    paddle.optimizer.Momentum: (Method.SGD, ("velocity",)),
    paddle.optimizer.Adam: (Method.ADAM, ("moment1", "moment2")),
    paddle.optimizer.AdamW: (Method.ADAMW, ("moment1", "moment2")),
    paddle.optimizer.Adagrad: (Method.ADAGRAD, ("moment",)),
}
# Adam counts its updates only in the powers of its betas. Once those are this small, any will do.
_UNDERFLOW, _MANY_UPDATES = 1e-30, 2**40


class _Overrides(NamedTuple):
    """The settings in which one parameter may differ from its group."""

    rate_factor: float
    decay: float | None


def _listed_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    items = optimizer._parameter_list
    return optimizer._param_groups if isinstance(items[0], dict) else [{"params": items}]


def _option(optimizer: Optimizer, group: dict[str, Any], name: str, otherwise: Any = 0) -> Any:
    """While it steps, an optimizer with groups leaves the last one's options in its attributes."""
    if isinstance(optimizer._parameter_list[0], dict):
        return group.get(name, optimizer._default_dict.get(name, otherwise))
    return getattr(optimizer, f"_{name}", getattr(optimizer, name, otherwise))


def _number(option: Any) -> float:
    """Paddle also takes a tensor of one element."""
    return float(np.asarray(option).item())


def _overrides_of(optimizer: Optimizer, parameter: Tensor) -> _Overrides:
    factor = (parameter.optimize_attr or {}).get("learning_rate", 1.0)
    regularizer = parameter.regularizer or optimizer.regularization
    if type(optimizer) is paddle.optimizer.AdamW:
        if regularizer is not None:
            raise unsupported_in_async("a regularizer beside AdamW", "use its weight_decay alone")
        chooser, ratio = optimizer._apply_decay_param_fun, optimizer._lr_ratio
        decays = chooser is None or chooser(parameter.name)
        return _Overrides(
            factor * (1 if ratio is None else ratio(parameter)), None if decays else 0
        )
    if regularizer is not None and not isinstance(regularizer, L2Decay):
        raise unsupported_in_async(type(regularizer).__name__, "use L2Decay")
    return _Overrides(factor, None if regularizer is None else regularizer._coeff)


def _settings(optimizer: Optimizer, group: dict[str, Any], overrides: _Overrides) -> dict[str, Any]:
    option = functools.partial(_option, optimizer, group)
    method, rate = _KNOWN[type(optimizer)][0], optimizer._learning_rate
    usual_decay = option("weight_decay" if method == Method.ADAMW else "regularization_coeff")
    names = ("momentum", "beta1", "beta2", "epsilon")
    return {name: _number(option(name)) for name in names} | {
        "method": method,
        "lr": _number(rate() if callable(rate) else rate) * overrides.rate_factor,
        "weight_decay": _number(usual_decay if overrides.decay is None else overrides.decay),
        "nesterov": bool(option("use_nesterov")),
        "initial_accumulator_value": option("initial_accumulator_value"),
    }


def _has_master(optimizer: Optimizer, parameter: Tensor) -> bool:
    is_half = parameter.dtype in (paddle.float16, paddle.bfloat16)
    return is_half and bool(getattr(optimizer, "_multi_precision", False))


class PaddleOptimizerMapping(OptimizerMapping):
    def groups(self, optimizer: Optimizer) -> Iterator[ParameterGroup]:
        if type(optimizer) not in _KNOWN:
            raise unsupported_in_async(
                f"the optimizer {type(optimizer).__name__}",
                "use SGD, Momentum, Adam, AdamW or Adagrad of paddle.optimizer",
            )
        for group in _listed_groups(optimizer):
            if getattr(optimizer, "_amsgrad", False):
                raise unsupported_in_async("amsgrad=True", "leave it out")
            if _option(optimizer, group, "rescale_grad", 1) != 1:
                raise unsupported_in_async("rescale_grad", "scale the loss instead")
            alike: dict[_Overrides, list[Tensor]] = {}
            for parameter in group["params"]:
                alike.setdefault(_overrides_of(optimizer, parameter), []).append(parameter)
            for overrides, parameters in alike.items():
                yield ParameterGroup(
                    parameters, functools.partial(_settings, optimizer, group, overrides)
                )

    def preprocess(
        self, optimizer: Optimizer, gradients: list[tuple[Tensor, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        prepared: list[Any] = []
        for group in _listed_groups(optimizer):
            members = set(map(id, group["params"]))
            own = [pair for pair in gradients if id(pair[0]) in members]
            clip = group.get("grad_clip", optimizer._grad_clip)
            with paddle.no_grad():
                prepared += own if clip is None or not own else clip(own)
        return prepared

    def read_state(
        self, optimizer: Optimizer, parameter: Tensor, group: ParameterGroup
    ) -> OptimizerState | None:
        master = optimizer._master_weights.get(parameter.name)
        name = parameter.name if master is None else master.name
        own = {kind: by[name] for kind, by in optimizer._accumulators.items() if name in by}
        settings = group.settings()
        if not own:
            first = settings["initial_accumulator_value"]
            return OptimizerState([np.array(first)], 0) if first else None
        wide = "float64" if parameter.dtype == paddle.float64 else "float32"
        moments = [own[kind].astype(wide).numpy() for kind in _KNOWN[type(optimizer)][1]]
        if "beta2_pow_acc" not in own:
            return OptimizerState(moments, 1)
        beta = max(("beta1", "beta2"), key=settings.__getitem__)
        power = float(own[f"{beta}_pow_acc"].item())
        if power < _UNDERFLOW:
            return OptimizerState(moments, _MANY_UPDATES)
        return OptimizerState(moments, round(math.log(power) / math.log(settings[beta])) - 1)

    def write_state(
        self, optimizer: Optimizer, parameter: Tensor, group: ParameterGroup, values: OptimizerState
    ) -> None:
        method, kinds = _KNOWN[type(optimizer)]
        if values.updates == 0:
            return
        name, tensors = parameter.name, {}
        if _has_master(optimizer, parameter):
            master = optimizer._master_weights[name] = parameter.detach().astype("float32")
            name = master.name
        is_adam = method in (Method.ADAM, Method.ADAMW)
        for kind, moment in zip(kinds, values.moments, strict=False):
            tensors[kind] = paddle.to_tensor(moment, place=paddle.CPUPlace())
            if not is_adam and not _has_master(optimizer, parameter):
                tensors[kind] = tensors[kind].astype(parameter.dtype)
        for beta in ("beta1", "beta2") if is_adam else ():
            power = group.settings()[beta] ** (values.updates + 1)
            value = np.array([power], values.moments[0].dtype)
            tensors[f"{beta}_pow_acc"] = paddle.to_tensor(value, place=paddle.CPUPlace())
        for kind, tensor in tensors.items():
            optimizer._accumulators[kind][name] = tensor

    def clear_state(self, optimizer: Optimizer) -> None:
        optimizer._accumulators.clear()
        optimizer._master_weights.clear()
        optimizer._already_create_accumulator.clear()

    def check(self, optimizers: list[Optimizer], schedulers: list[Any], scaler: Any) -> None:
        if any(isinstance(each, paddle.optimizer.lr.ReduceOnPlateau) for each in schedulers):
            raise unsupported_in_async(
                "ReduceOnPlateau", "use a schedule that follows the step's number"
            )
