"""Finds changes to weights and buffers that would stay on this worker alone.

In sync mode those are the changes in a pass, unless a buffer has a rule. In async mode they are
also all those outside the passes, since only gradients and such buffers reach the servers.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

from paceline._errors import Refusal
from paceline._frameworks.base import Framework, Tensor
from paceline._replica.replica import Replica

_BYTES_READ = 1 << 16
# Values are compared in each of the first steps, and then ever more rarely, down to this.
_LONGEST_GAP = 128
# A large model's gaps are longer, so that a step reads about this many elements on average.
_ELEMENTS_PER_STEP = 1 << 14
# The values of some small buffers are compared in every step, as counters and flags are such.
_SMALL_BUFFERS, _SMALL_ELEMENTS = 8, 256
_NAMES_SHOWN = 6


class ChangeDetector:
    """A tensor's version shows most changes for nothing, but not those through `.data`, and it also
    counts a change that is undone. So values decide. They are compared in some steps, and always
    for a tensor whose version has ever moved."""

    def __init__(
        self, framework: Framework, tensors: dict[str, Callable[[], Tensor]], always: list[str]
    ) -> None:
        self._framework = framework
        self._finders = tensors
        self._suspects = dict.fromkeys(always)
        sizes = (math.prod(each.shape) for each in self._tensors().values())
        self._large_gap = sum(min(size, _BYTES_READ // 4) for size in sizes) // _ELEMENTS_PER_STEP
        self._steps = self._next_reading = 0
        self._reads_all = False
        self._versions: dict[str, tuple[int, int]] = {}
        self._values: dict[str, bytes] = {}

    def begin_step(self) -> None:
        self._reads_all = self._steps >= self._next_reading
        if self._reads_all:
            gap = max(min(self._steps // 16, _LONGEST_GAP), min(self._steps, self._large_gap // 4))
            self._next_reading = self._steps + 1 + gap
        self._steps += 1

    def mark(self) -> None:
        tensors, version_of = self._tensors(), self._framework.version_of
        self._versions = {name: (id(each), version_of(each)) for name, each in tensors.items()}
        names = [*tensors] if self._reads_all else [n for n in self._suspects if n in tensors]
        values = self._framework.bytes_of([tensors[name] for name in names], _BYTES_READ)
        self._values = dict(zip(names, values, strict=True))

    def changed(self) -> list[str]:
        """Returns the names of those that have changed since the mark, and marks again."""
        versions, values = self._versions, self._values
        self.mark()
        if versions != self._versions:
            self._suspects |= {n: None for n, v in self._versions.items() if versions.get(n) != v}
        return [name for name, value in values.items() if self._values.get(name, value) != value]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: each for name, find in self._finders.items() if (each := find()) is not None}


def _list(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


class Changes:
    def __init__(self, replica: Replica) -> None:
        framework, buffers = replica.framework, replica.buffers
        self._is_async = replica.handle.is_async
        self._weights = {
            name: tensor
            for name, tensor in replica.weights.items()
            if framework.decompose(tensor) is None
        }
        places = list(buffers.fixed)
        # These may change in a pass. A validation may change a BatchNorm's statistics, to no harm.
        ruled = [c.place for c in buffers.combined if framework.rule_for(c.place.buffer) is None]
        self._ruled = {place.buffer.name for place in ruled}
        places += ruled if self._is_async else []
        finders: dict[str, Callable[[], Tensor]] = {p.buffer.name: p.find for p in places}
        small = [
            name for name, find in finders.items() if math.prod(find().shape) <= _SMALL_ELEMENTS
        ]
        finders |= {name: _constant(tensor) for name, tensor in self._weights.items()}
        self._detector = ChangeDetector(framework, finders, small[:_SMALL_BUFFERS])

    def begin_step(self) -> None:
        self._detector.begin_step()
        if self._is_async:
            self._detector.mark()

    def begin_passes(self) -> None:
        self.check_outside_passes() if self._is_async else self._detector.mark()

    def end_passes(self) -> None:
        changed = [name for name in self._detector.changed() if name not in self._ruled]
        if weights := [name for name in changed if name in self._weights]:
            when = "" if self._is_async else "after optimizer.step(), or "
            raise Refusal(
                f"the inner loop changes the weights {_list(weights)}, which would stay on this "
                f"worker alone; change them {when}before the job, as by one forward pass for a "
                "layer that takes its first values from the data"
            )
        if changed:
            raise Refusal(
                f"the forward pass changes the buffers {_list(changed)}, and every micro-batch "
                "starts from the same values; say how their changes combine, as in "
                f'Job(..., buffers={{"{changed[0]}": "sum"}}): "sum" for a counter, "mean" for a '
                'moving average, "max" or "min" for an extreme, or "local" for an unsaved cache. '
                'For a queue, write each sample to a place of its own and give "sum"'
            )

    def after_result(self) -> None:
        if self._is_async and self._ruled:
            self._detector.mark()

    def check_outside_passes(self) -> None:
        if self._is_async and (changed := self._detector.changed()):
            raise Refusal(
                f"the script changes {_list(changed)} by itself, as by a clamp, but in async mode "
                "only the optimizer's updates reach the servers; do it in the forward pass without "
                "changing the weights, count in the inner loop with buffers=, or use --mode sync"
            )

    @contextlib.contextmanager
    def allowing_push(self, is_update: bool) -> Iterator[None]:
        """In async mode an update brings the servers' weights."""
        if is_update:
            self.check_outside_passes()
        yield
        if self._is_async:
            self._detector.mark()


def _constant(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor
