"""Tells which weights and buffers have changed between two points, at little cost."""

import math
import operator
from collections.abc import Iterable

from paceline._frameworks.base import Framework, Tensor
from paceline._replica.places import Place

_SAMPLED_ELEMENTS = 4096
# Values are compared in each of the first steps, and then ever more rarely, down to this.
_LONGEST_GAP = 128
# The values of some small buffers are compared in every step, as counters and flags are such.
_SMALL_BUFFERS, _SMALL_ELEMENTS = 8, 256
# A tensor whose version has moved is compared in full for this many steps, and then by samples.
_FULL_STEPS = 8


class ChangeDetector:
    """A tensor's version shows most changes for nothing, but not those through `.data`, and it also
    counts a change that is undone. So values decide. They are compared in some steps, and always
    for a tensor whose version has ever moved."""

    def __init__(self, framework: Framework, weights: dict[str, Tensor], places: list[Place]):
        self._framework = framework
        self._weights, self._places = list(weights.values()), places
        self._names = [*weights, *(place.buffer.name for place in places)]
        self._steps = self._next_reading = 0
        self._reads_all = self.reads_every_step = False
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
        self._reads_all = self.reads_every_step or self._steps >= self._next_reading
        if self._reads_all:
            # With many tensors the gaps grow sooner and further, until a step reads about one.
            for_size = min(3 * self._steps, len(self._names) // 16 * 16)
            gap = max(min(self._steps // 16, _LONGEST_GAP), for_size)
            self._next_reading = self._steps + 1 + gap
        self._steps += 1

    def mark(self) -> None:
        framework = self._framework
        self._tensors, self._versions = self._weights, framework.versions_of(self._weights)
        if self._places:
            buffers = [place.find_any() for place in self._places]
            versions = iter(framework.versions_of([each for each in buffers if each is not None]))
            self._tensors = self._weights + buffers
            self._versions += [-1 if each is None else next(versions) for each in buffers]
        wanted = range(len(self._tensors)) if self._reads_all else self._suspects
        self._values = self._read(wanted) if wanted else {}

    def _read(self, wanted: Iterable[int]) -> dict[int, tuple[object, int]]:
        framework, tensors = self._framework, self._tensors
        read = {n: self._part_to_read(n) for n in wanted if tensors[n] is not None}
        values = zip(read.items(), framework.bytes_of(list(read.values())), strict=True)
        return {n: ((tensors[n].shape, t.shape), hash(value)) for (n, t), value in values}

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
