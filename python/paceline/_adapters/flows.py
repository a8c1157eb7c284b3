"""What the methods of all the holders and their helpers show together. See `method.py`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from paceline._adapters.method import Method

_LOSS_HOOKS = {"training_step", "compute_loss", "forward", "backward", "_prepare_inputs"}
_LOSS_HOOKS |= {"on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"}
_EVALUATION_HOOKS = {"prediction_step", "validation_step", "test_step"}
_EVALUATION_HOOKS |= {f"on_{a}_batch_{b}" for a in ("validation", "test") for b in ("start", "end")}
_START = "on_train_batch_start"


def _reach(graph: Mapping[str, set[str]], names: Iterable[str], by_tests: bool = True) -> set[str]:
    found: set[str] = set()
    while new := {each.lstrip("?") if by_tests else each for each in names} - found:
        found |= new
        names = [each for name in new for each in graph.get(name, ())]
    return found


def _restarted_by(methods: list[Method]) -> set[str]:
    restarts = set[str]().union(*(each.restarts for each in methods))
    return restarts & set[str]().union(*(each.grown for each in methods))


class Flows:
    def __init__(self, methods: list[Method], helpers: list[Method]) -> None:
        self._helpers = helpers
        self._sources: dict[str, set[str]] = defaultdict(set)
        self._operands: dict[str, set[str]] = defaultdict(set)
        self._calls: dict[str, set[str]] = defaultdict(set)
        for method in helpers:
            self._calls[f".{method.name}"] |= {f".{e.lstrip('.')}" for _, e in method.calls}
            self._sources[f".{method.name}"] = {method.name}
        for method in methods:
            # A batch's call of log() is put off until the step's end.
            self._calls[method.name] |= {each for _, each in method.calls} - {"log"}
        for method in *methods, *helpers:
            for name, each in method.sources.items():
                self._sources[name] |= each
            for name, each in method.operands.items():
                self._operands[name] |= each
        starts = {each.name for each in methods if each.name == _START and each.reads_batch}
        in_training = _reach(self._calls, _LOSS_HOOKS | starts)
        in_batches = in_training | _reach(self._calls, _EVALUATION_HOOKS)
        self._called = [each for each in methods if each.name in in_batches]
        tested = set[str]().union(*(each.tested for each in self._called))
        self.in_loss = _reach(self._sources, _LOSS_HOOKS)
        """The loss depends on these."""
        self.recurrent = {
            name
            for name, each in self._operands.items()
            if name in _reach(self._sources, each, by_tests=False)
        }
        """Their next value is computed from their last."""
        self.guarded = {name for name, each in self._operands.items() if f"?{name}" in each}
        """Their last value decides whether they get a new one, as in a cache."""
        counters = {name for each in methods for name in each.strides}
        self.deciding = tested & counters
        """These count calls, and a batch does one thing or another by them."""
        self._inputs: dict[str, set[str]] = {}
        self._restarted: dict[str, set[str]] = {}
        self._periodic = {name for name in counters if self._decides_a_restart(name)}
        sums = (each.dividends.get(name, ()) for each in methods for name in self._periodic)
        self._periodic = self._periodic.union(*sums)
        """The period of one worker's own sum must be in its own calls, and a mean over those."""
        self.strides = {
            name: stride
            for each in methods
            for name, stride in each.strides.items()
            if each.name in in_training and name in tested and not self.is_restarted(name, name)
        }

    def _decides_a_restart(self, counter: str) -> bool:
        found = (
            n for e in self._called for n, tests in e.deciders.items() if f"?{counter}" in tests
        )
        others = _restarted_by(self._called)
        return any(self._restarted_in(name) - (others - {name}) for name in found if name)

    def is_restarted(self, attribute: str, name: str) -> bool:
        """`name` is the holder's attribute itself, or a field below it."""
        return attribute in self._periodic or name in self._restarted_in(attribute)

    def inputs_of(self, name: str) -> set[str]:
        """What the values depend on that are added or assigned to the attribute."""
        if name not in self._inputs:
            self._inputs[name] = _reach(self._sources, self._operands.get(name, ()))
        return self._inputs[name]

    def _restarted_in(self, attribute: str) -> set[str]:
        """What batches add to and may also begin anew: a holder's attribute, or fields below it."""
        if attribute not in self._restarted:
            calls = [call for each in self._called for call in each.calls]
            first = {name for through, name in calls if through in ("", attribute)}
            first |= {".__call__"} if attribute in first else set()
            names = _reach(self._calls, {each for each in first if each.startswith(".")})
            helpers = [each for each in self._helpers if f".{each.name}" in names]
            self._restarted[attribute] = _restarted_by(self._called + helpers)
        return self._restarted[attribute]
