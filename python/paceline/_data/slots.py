"""Says which part of a sampler's order each slot of a step holds."""

from typing import Any, NamedTuple

from paceline._data.orders import Order
from paceline._errors import Refusal


class Sizes(NamedTuple):
    """What the library is told of the data."""

    samples: int
    batch_size: int
    micro_batch: int  # 0 leaves it to the library.


class SampleSlots:
    """A slot holds the indices at its positions."""

    def __init__(self, order: Order, batch_size: int, micro_batch: int) -> None:
        self.order, self.sizes = order, Sizes(order.length, batch_size, micro_batch)

    def indices(self, epoch: int, positions: list[int]) -> list[Any]:
        drawn = self.order.of_epoch(epoch)
        if len(drawn) != self.order.length:
            raise Refusal(
                f"the sampler gives {len(drawn)} samples in epoch {epoch}, and {self.order.length} "
                "in the first; give every epoch the same number, as by num_samples"
            )
        return drawn.between(positions[0], positions[-1] + 1)


class BatchSlots:
    """A slot holds one of a batch sampler's batches, or none.

    Every epoch has as many steps as the first. If the number of batches may vary, as with a budget
    of tokens, they are spread evenly over the steps, and every second slot is a spare one.
    """

    def __init__(self, order: Order, batch_size: int, drop_last: bool) -> None:
        self.order, self._size = order, order.batch_size
        self._passes = max(1, round(batch_size / self._size))
        whole, rest = divmod(order.length, self._passes)
        self._steps = whole + (rest > 0 and not (drop_last and whole))
        slots = 2 * self._passes if order.varies else self._passes
        count = self._steps * slots if order.varies else order.length
        self.sizes = Sizes(count * self._size, slots * self._size, self._size)

    def indices(self, epoch: int, positions: list[int]) -> list[Any]:
        drawn, number = self.order.of_epoch(epoch), positions[0] // self._size
        if len(drawn) > (most := self.sizes.samples // self._size):
            raise Refusal(
                f"the batch sampler gives {len(drawn)} batches in epoch {epoch}, and its steps "
                f"hold {most}; keep the number of batches near that of the first epoch"
            )
        if not self.order.varies:
            return drawn.batch(number) if number < len(drawn) else []
        step, slot = divmod(number, 2 * self._passes)
        begin, end = self._first_of(step, len(drawn)), self._first_of(step + 1, len(drawn))
        number = begin + slot // 2 + slot % 2 * self._passes
        return drawn.batch(number) if number < end else []

    def _first_of(self, step: int, batches: int) -> int:
        """With too few batches, an epoch's first and last steps still have one."""
        if batches >= self._steps or step == self._steps:
            return step * batches // self._steps
        return min(step, max(batches - 1, 0))

    def is_empty(self, epoch: int, step: int) -> bool:
        """The script may change the sampler until the first step's passes."""
        if step == 0:
            return False
        batches = len(self.order.of_epoch(epoch))
        if not self.order.varies:
            return step * self._passes >= batches and step < self._steps - 1
        return self._first_of(step, batches) == self._first_of(step + 1, batches)


Slots = SampleSlots | BatchSlots
