"""What a pass does to the objects of TorchMetrics, as `effects.py` has it for other attributes."""

import contextlib
import copy
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch

from paceline._adapters.holders import Holder
from paceline._adapters.patching import refuse, replaced

_MERGES = {"dim_zero_sum": torch.add, "dim_zero_max": torch.maximum, "dim_zero_min": torch.minimum}


def _class(name: str) -> Any:
    return getattr(sys.modules.get("torchmetrics"), name, ())


def is_metric(value: Any) -> bool:
    return isinstance(value, _class("Metric"))


def find_metrics(owners: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Finds those in the owners' attributes and in their modules, and gives each its own states.

    The members of a collection would otherwise share theirs, once a worker has computed a batch.
    """
    found: dict[int, tuple[str, Any]] = {}
    for prefix, owner in owners:
        for name, module in _modules_in(prefix, owner):
            if isinstance(module, _class("MetricCollection")):
                module._enable_compute_groups = module._groups_checked = False
                module._groups = {n: [key] for n, key in enumerate(module.keys(keep_base=True))}
            if is_metric(module):
                found.setdefault(id(module), (name, module))
    return dict(found.values())


def _modules_in(name: str, owner: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, torch.nn.Module):
        yield from owner.named_modules(prefix=name)
    for key, value in vars(owner).items():
        items = dict(enumerate(value)) if type(value) is list else value
        held = items.items() if type(items) is dict else ()
        for place, each in (("", value), *(() if key == "_modules" else held)):
            if any(isinstance(each, _class(kind)) for kind in ("Metric", "MetricCollection")):
                yield from each.named_modules(prefix=f"{name}.{key}.{place}".rstrip("."))


def refuse_late_metric(name: str) -> NoReturn:
    refuse(
        f"the metric {name} was made after the training had begun, so it would see only one "
        "worker's batches; make it in __init__ or setup(), and reset() it for each epoch"
    )


def holder_of(name: str, metric: Any) -> Holder:
    settings = vars(metric).keys() - {*metric._defaults, "_update_count"}
    return Holder(name, metric, settings, acts_in_passes=False)


def _merge_of(metric: Any, state: str) -> str:
    """Empty for a state that only the metric's own update() can add to."""
    name = getattr(metric._reductions[state], "__name__", "")
    if isinstance(metric._defaults[state], list):
        return "extend" if name in ("", "dim_zero_cat") else ""
    return name if name in _MERGES else ""


class MetricEffects:
    def __init__(self, metrics: dict[str, Any]) -> None:
        self.metrics = metrics
        self._merges = {n: {s: _merge_of(m, s) for s in m._defaults} for n, m in metrics.items()}

    @contextlib.contextmanager
    def taken(self, changes: dict[str, Any]) -> Iterator[None]:
        """Undoes what happens inside it, and notes that in `changes`."""
        before = {name: self._copy(each) for name, each in self.metrics.items()}
        calls: dict[str, list[Any]] = {}
        with contextlib.ExitStack() as stack:
            for name, metric in self.metrics.items():
                if not all(self._merges[name].values()):
                    stack.enter_context(_noting_calls(metric, calls.setdefault(name, [])))
            yield
        for name, metric in self.metrics.items():
            old = before[name]
            if updates := metric._update_count - old["_update_count"]:
                changes[name] = calls.get(name) or self._growth(name, old) | {"": updates}
                vars(metric).update(old, _computed=None)

    def _copy(self, metric: Any) -> dict[str, Any]:
        states = {name: getattr(metric, name) for name in metric._defaults}
        copies = {n: s.clone() if torch.is_tensor(s) else copy.copy(s) for n, s in states.items()}
        return copies | {"_update_count": metric._update_count}

    def _growth(self, name: str, old: dict[str, Any]) -> dict[str, Any]:
        growth = {}
        for state, merge in self._merges[name].items():
            now = getattr(self.metrics[name], state)
            if merge == "extend":
                growth[state] = now[len(old[state]) :]
            else:
                growth[state] = now - old[state] if merge == "dim_zero_sum" else now
        return growth

    def apply(self, changes: dict[str, Any]) -> None:
        for name, change in changes.items():
            metric = self.metrics[name]
            if isinstance(change, list):
                for arguments, keywords in change:
                    metric.update(*arguments, **keywords)
                continue
            for state, merge in self._merges[name].items():
                old = getattr(metric, state)
                merged = (
                    old + change[state] if merge == "extend" else _MERGES[merge](old, change[state])
                )
                setattr(metric, state, merged)
            metric._update_count += change[""]
            metric._computed = None


def _noting_calls(metric: Any, calls: list[Any]) -> contextlib.AbstractContextManager[None]:
    """forward() calls update() once or twice, and must count once."""
    update, forward = metric.update, metric.forward

    def noted_update(*arguments: Any, **keywords: Any) -> Any:
        calls.append([arguments, keywords])
        return update(*arguments, **keywords)

    def noted_forward(*arguments: Any, **keywords: Any) -> Any:
        calls.append([arguments, keywords])
        with replaced(metric, update=update):
            return forward(*arguments, **keywords)

    return replaced(metric, update=noted_update, forward=noted_forward)
