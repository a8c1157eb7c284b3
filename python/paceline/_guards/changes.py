"""Finds changes to weights and buffers that would stay on this worker alone.

In sync mode those are the changes in a pass, unless a buffer has a rule. In async mode they are
also all those outside the passes, since only gradients and such buffers reach the servers.
"""

import contextlib
import math
import operator
from collections.abc import Iterator

from paceline._errors import Refusal
from paceline._frameworks.base import Framework, Tensor
from paceline._replica.buffers import Place
from paceline._replica.replica import Replica

_SAMPLED_ELEMENTS = 4096
# Values are compared in each of the first steps, and then ever more rarely, down to this.
_LONGEST_GAP = 128
# The values of some small buffers are compared in every step, as counters and flags are such.
_SMALL_BUFFERS, _SMALL_ELEMENTS = 8, 256
# A tensor whose version has moved is compared in full for this many steps, and then by samples.
_FULL_STEPS = 8
_NAMES_SHOWN = 6


class ChangeDetector:
    """A tensor's version shows most changes for nothing, but not those through `.data`, and it also
    counts a change that is undone. So values decide. They are compared in some steps, and always
    for a tensor whose version has ever moved."""

    def __init__(self, framework: Framework, weights: dict[str, Tensor], places: list[Place]):
        self._framework = framework
        self._weights, self._places = list(weights.values()), places
        self._names = [*weights, *(place.buffer.name for place in places)]
        self._steps = self._next_reading = 0
        self._reads_all = False
        # These are read in every step. Each has the first step in which a sample will do.
        self._suspects = dict.fromkeys(self._small_buffers()[:_SMALL_BUFFERS], 0)
        self._tensors: list[Tensor] = []
        self._versions: list[int] = []
        self._values: dict[int, tuple[object, int]] = {}

    def _small_buffers(self) -> list[int]:
        """Reading one on a GPU would make the host wait."""
        found = enumerate((place.find_any() for place in self._places), len(self._weights))
        on_host = ((n, t) for n, t in found if t is None or self._framework.is_on_host(t))
        return [n for n, t in on_host if t is None or math.prod(t.shape) <= _SMALL_ELEMENTS]

    def begin_step(self) -> None:
        self._reads_all = self._steps >= self._next_reading
        if self._reads_all:
            # With many tensors the gaps grow sooner and further, until a step reads about one.
            for_size = min(3 * self._steps, len(self._names) // 16 * 16)
            gap = max(min(self._steps // 16, _LONGEST_GAP), for_size)
            self._next_reading = self._steps + 1 + gap
        self._steps += 1

    def mark(self) -> None:
        framework = self._framework
        buffers = [place.find_any() for place in self._places]
        present = [each for each in buffers if each is not None]
        versions = iter(framework.versions_of(present))
        self._tensors = tensors = self._weights + buffers
        self._versions = framework.versions_of(self._weights)
        self._versions += [-1 if each is None else next(versions) for each in buffers]
        wanted = range(len(tensors)) if self._reads_all else self._suspects
        read = {n: self._part_to_read(n) for n in wanted if tensors[n] is not None}
        values = zip(read.items(), framework.bytes_of(list(read.values())), strict=True)
        self._values = {n: ((tensors[n].shape, t.shape), hash(value)) for (n, t), value in values}

    def changed(self) -> list[str]:
        """Returns the names of those that have changed since the mark, and marks again."""
        tensors, versions, values = self._tensors, self._versions, self._values
        self.mark()
        replaced = map(
            operator.is_not, tensors[len(self._weights) :], self._tensors[len(self._weights) :]
        )
        if versions != self._versions or any(replaced):
            for number, (tensor, version) in enumerate(zip(tensors, versions, strict=True)):
                if tensor is not self._tensors[number] or version != self._versions[number]:
                    self._suspects.setdefault(number, self._steps + _FULL_STEPS)
        # A cache changes its values only together with its shape.
        pairs = ((number, old, self._values.get(number, old)) for number, old in values.items())
        return [self._names[n] for n, old, new in pairs if old[0] == new[0] and old[1] != new[1]]

    def _part_to_read(self, number: int) -> Tensor:
        tensor = self._tensors[number]
        is_whole = self._steps < self._suspects.get(number, 0)
        return tensor if is_whole else self._framework.sample_of(tensor, _SAMPLED_ELEMENTS)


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
        self._detector = ChangeDetector(framework, self._weights, places)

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
                "layer that takes its first values from the data. Weights that are only perturbed "
                "must be restored from a copy"
            )
        if changed:
            raise Refusal(
                f"the forward pass changes the buffers {_list(changed)}, and every micro-batch "
                "starts from the same values; say how their changes combine, as in "
                f'Job(..., buffers={{"{changed[0]}": RULE}}): "sum" for a counter, "mean" for a '
                'moving average, "max" or "min" for an extreme, or "local" for an unsaved cache '
                "that does not depend on earlier batches. "
                'For a queue, write each sample to a place of its own and give "sum", or set '
                'micro_batch=batch_size and give "mean"'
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
