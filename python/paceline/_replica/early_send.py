"""Adds a slot's gradients while its backward pass runs, so that sending overlaps with compute.

The gradients also stay in `.grad`, where the script may change them until its pass ends. So the
first such slot only watches whether it does. If a later one does, that slot is computed again, and
nothing is added early from then on. The sum has the same bits either way.
"""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from paceline._frameworks.base import Framework, Tensor
from paceline._frameworks.hooks import weak_hook
from paceline._replica.gradients import Gradients

# The gradients of a smaller model are sent too quickly to gain from an early start.
_FROM_ELEMENTS = 1 << 20


class EarlySender:
    def __init__(self, framework: Framework, gradients: Gradients) -> None:
        self._framework = framework
        self._gradients = gradients
        dense = [each for each in gradients.parameters if not each.by_rows]
        elements = sum(math.prod(each.shape) for each in dense)
        self.is_useful = framework.gpu is None and elements >= _FROM_ELEMENTS
        self.is_adding = False
        self._has_hooks = self._is_open = False
        self._checksums: dict[int, tuple[int, int]] = {}
        self._hook_error: BaseException | None = None

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Goes around a slot's first backward pass."""
        if not self._has_hooks:
            self._has_hooks = True
            for index, each in enumerate(self._gradients.parameters):
                if not each.by_rows:
                    self._framework.on_backward(each.tensor, weak_hook(self._on_gradient, index))
        self._checksums.clear()
        self._is_open, self._hook_error = True, None
        try:
            yield
            if self._hook_error is not None:
                raise self._hook_error
        except BaseException:
            self.is_useful = False
            raise
        finally:
            self._is_open = False

    def end_slot(self, gradients: list[Tensor | None]) -> set[int] | None:
        """Returns the numbers of those that have been added, or None if any is out of date."""
        self.is_useful &= all(
            checksum == self._checksum(gradients[index])
            for index, checksum in self._checksums.items()
        )
        has_added, self.is_adding = self.is_adding, self.is_useful
        if not has_added:
            return set()
        return set(self._checksums) if self.is_useful else None

    def _on_gradient(self, index: int) -> None:
        if not self._is_open or index in self._checksums:
            return
        try:
            gradient = self._framework.gradient_of(self._gradients.parameters[index].tensor)
            if (checksum := self._checksum(gradient)) is not None:
                self._checksums[index] = checksum
                if self.is_adding:
                    self._gradients.add_one(index, gradient)
        except BaseException as error:
            # Paddle would not survive an exception in a hook.
            self._hook_error = error

    def _checksum(self, gradient: Tensor | None) -> tuple[int, int] | None:
        """Reads every value, because a change through `.data` leaves no other trace."""
        framework = self._framework
        if gradient is None or framework.is_sparse(gradient) or not framework.is_on_host(gradient):
            return None
        gradient = framework.row_major(gradient)
        memory = framework.memory_of(gradient)
        words = np.frombuffer(memory, np.uint64, len(memory) // 8)
        # A sum can miss changes that cancel, as of signs. The first and last bytes show those.
        return int(words.sum()), hash(bytes(memory[:64]) + bytes(memory[-64:]))
