"""Adds a pass's gradients while its backward pass runs, so that sending overlaps with compute.

They are added in buckets, as the backward pass goes past each. If the script
does not look at them again, they are moved: their memory is freed while it is still in the cache.

Otherwise they also stay in `.grad`, where the script may change them until its pass ends. On a GPU
they are then added after that. On a CPU, the first such pass only watches whether it does. If a
later one does, that pass is computed again, and nothing is added early from then on. The sum has
the same bits either way.
"""

import contextlib
import ctypes
import itertools
import math
from collections.abc import Iterator

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._frameworks.base import Framework, Tensor
from paceline._frameworks.hooks import weak_hook
from paceline._replica.gradients import Gradients, Group

# The gradients of a smaller model are sent too quickly to gain from an early start.
_FROM_ELEMENTS = 1 << 20
# A bucket has at least this many, and the last is sent only after the backward pass.
_BUCKET_ELEMENTS, _MOST_BUCKETS = 1 << 18, 32
# There each takes a copy and a launch.
_MOST_BUCKETS_ON_GPU = 4


class _Bucket:
    def __init__(self, framework: Framework, gradients: Gradients, numbers: list[int]) -> None:
        self.numbers = numbers
        self.parameters = [gradients.parameters[each] for each in numbers]
        self.tensors = [each.tensor for each in self.parameters]
        self.group = Group(framework, self.parameters)
        self.checksums = (ctypes.c_uint64 * len(numbers))()

    def table_of(self, gradients: list[Tensor | None]) -> abi.Table:
        return self.group.table.at(0 if each is None else each.data_ptr() for each in gradients)


class EarlySender:
    def __init__(self, handle: Handle, framework: Framework, gradients: Gradients) -> None:
        self._handle, self._framework, self._gradients = handle, framework, gradients
        self.in_table = gradients.in_table
        numbers = itertools.compress(itertools.count(), self.in_table)
        self._sizes = {each: math.prod(gradients.parameters[each].form.shape) for each in numbers}
        is_large = sum(self._sizes.values()) >= _FROM_ELEMENTS
        self.is_useful = is_large and framework.gpu is None
        self.can_move = is_large and framework.has_views
        self.is_adding = self._is_open = self._moves = False
        self._buckets: list[_Bucket] = []
        self._has_hooks = False
        # By its place in `_buckets`, each that has been reached, with a number for each of its
        # gradients: 0 for one that it has gone without.
        self._reached: dict[int, list[int]] = {}
        self._hook_error: BaseException | None = None

    def _make_buckets(self) -> None:
        """A backward pass mostly goes from the last parameter to the first. The hook is on the next
        parameter, so that the script's own hooks have found each of the bucket's gradients."""
        most = _MOST_BUCKETS if self._framework.gpu is None else _MOST_BUCKETS_ON_GPU
        least = max(_BUCKET_ELEMENTS, sum(self._sizes.values()) // most)
        numbers: list[int] = []
        size = 0
        for number in reversed(self._sizes):
            if size >= least and len(self._buckets) < most - 1:
                hook = weak_hook(self._on_gradient, len(self._buckets))
                self._framework.on_backward(self._gradients.parameters[number].tensor, hook)
                self._buckets.append(_Bucket(self._framework, self._gradients, numbers))
                numbers, size = [], 0
            numbers.insert(0, number)
            size += self._sizes[number]

    @contextlib.contextmanager
    def backward(self, moves: bool) -> Iterator[None]:
        """Goes around a pass's first backward pass."""
        if not self._has_hooks:
            self._has_hooks = True
            self._make_buckets()
        self._reached.clear()
        self._is_open, self._moves, self._hook_error = True, moves, None
        try:
            yield
            if self._hook_error is not None:
                raise self._hook_error
        except BaseException:
            self.is_useful = self.can_move = False
            raise
        finally:
            self._is_open = False

    def end_pass(self, gradients: list[Tensor | None]) -> list[int] | None:
        """Returns the numbers of those that have been added, and takes them out of `gradients`.
        None if any is out of date."""
        reached = [(self._buckets[place], then) for place, then in self._reached.items()]
        added = [n for bucket, then in reached for n in itertools.compress(bucket.numbers, then)]
        if self._moves:
            return added
        for bucket, then in reached:
            pairs = zip(bucket.numbers, then, strict=True)
            own = [gradients[number] if checksum else None for number, checksum in pairs]
            self.is_useful &= then == self._checksums(bucket, own, adds=False)
        has_added, self.is_adding = self.is_adding, self.is_useful
        if not has_added:
            return []
        for number in added:
            gradients[number] = None
        return added if self.is_useful else None

    def _on_gradient(self, place: int) -> None:
        """A bucket that still lacks a gradient waits for the next, and then goes without it."""
        if not self._is_open:
            return
        try:
            for each in range(max(place - 1, 0), place + 1):
                if each in self._reached:
                    continue
                bucket = self._buckets[each]
                own = self._framework.gradients_of(bucket.tensors)
                if each < place or all(gradient is not None for gradient in own):
                    self._reached[each] = (
                        self._move(bucket, own)
                        if self._moves
                        else self._checksums(bucket, own, self.is_adding)
                    )
        except BaseException as error:
            # Paddle would not survive an exception in a hook.
            self._hook_error = error

    def _readable(self, bucket: _Bucket, own: list[Tensor | None]) -> list[Tensor | None]:
        """Sparse ones are left for the end of the pass."""
        if all(each is not None for each in own) and bucket.group.fit(own):
            return own
        return [
            None if g is None or self._framework.is_sparse(g) else self._gradients.readable(p, g)
            for p, g in zip(bucket.parameters, own, strict=True)
        ]

    def _move(self, bucket: _Bucket, own: list[Tensor | None]) -> list[int]:
        own = self._readable(bucket, own)
        self._framework.share_stream(self._handle)
        self._handle.call(abi.pace_add_table, bucket.table_of(own))
        are_moved = [int(each is not None) for each in own]
        self._framework.take_gradients(list(itertools.compress(bucket.tensors, are_moved)))
        return are_moved

    def _checksums(self, bucket: _Bucket, own: list[Tensor | None], adds: bool) -> list[int]:
        """They cover every value, because a change through `.data` leaves no other trace. Only
        those that are left out get 0."""
        own = self._readable(bucket, own)
        table = bucket.table_of(own)
        if adds:
            self._handle.call(abi.pace_add_table, table)
        self._handle.call(abi.pace_table_checksums, table, bucket.checksums)
        return [0 if g is None else c + 1 for g, c in zip(own, bucket.checksums, strict=True)]
