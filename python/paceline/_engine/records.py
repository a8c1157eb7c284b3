"""The records that the engine gives its caller. The caller only reads them."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from paceline._binding import abi
from paceline._frameworks.base import Tensor
from paceline._replica.buffers import BufferChanges


class Phase(Enum):
    BEFORE = auto()  # The step has begun, and its passes have not.
    PASSES = auto()  # The worker computes its micro-batches.
    UPDATE = auto()  # `.grad` holds the result, which the optimizers may apply.
    DISCARDED = auto()  # A peer's fault has cost the result, and another state is loaded next.
    ABANDONED = auto()  # The caller has given its micro-batches back, and the step comes again.
    FINISHED = auto()


@dataclass
class StepState:
    info: abi.Step
    phase: Phase = Phase.BEFORE

    # These are known once the passes have ended.
    loss: float | None = None
    lr: float | None = None
    counted: bool = False  # The result holds what this worker has added.

    # These belong to async mode, and are known after the update.
    is_pushed: bool = False
    is_rejected: bool = False
    staleness: int = 0

    # These belong to local steps.
    is_skipped: bool = False  # This node has left the step to the others.
    is_updated: bool = False
    awaits_merge: bool = False  # The script expects the shared weights after the update.
    has_merged: bool = False

    maps: int = 0  # Each map of a step has its own seed, so they are counted.

    @property
    def is_discarded(self) -> bool:
        """The passes have ended without a result, so nothing that follows in the step counts."""
        return self.phase in (Phase.DISCARDED, Phase.ABANDONED)


class MicroBatch(NamedTuple):
    data: Any
    indices: list[int] | None


class Contribution(NamedTuple):
    """A pass that was computed before its step began."""

    loss: float
    weight: float
    gradients: list[Tensor | None]
    buffers: BufferChanges
