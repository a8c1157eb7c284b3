"""Finds what a script changes by itself, which a merge must not take for training."""

from collections.abc import Iterator

from paceline._binding import abi
from paceline._errors import Refusal
from paceline._frameworks.base import Tensor
from paceline._replica.replica import Replica

_SAMPLED_WEIGHTS, _SAMPLED_ELEMENTS = 4, 64


class Edits:
    def __init__(self, replica: Replica, weights: list[Tensor], trained: list[Tensor]) -> None:
        self._replica, self._weights = replica, weights
        self._sampled = trained[:: -1 - len(trained) // _SAMPLED_WEIGHTS]
        # A validation may change a BatchNorm's count, to no harm.
        self._totals = [
            place
            for place, combiner, _ in replica.buffers.combined
            if combiner.rule == "sum" and replica.framework.rule_for(place.buffer) is None
        ]
        self.note()

    def note(self) -> None:
        self.note_totals()
        self.note_weights()

    def check(self) -> None:
        self._check_totals()
        self.report_edit()

    def _read_totals(self) -> list[bytes]:
        return self._replica.framework.bytes_of([place.find() for place in self._totals])

    def note_totals(self) -> None:
        self._noted_totals = self._read_totals() if self._totals else []

    def _check_totals(self) -> None:
        """A merge adds up what each node has done to them."""
        now = self._read_totals() if self._totals else []
        for place, old, new in zip(self._totals, self._noted_totals, now, strict=True):
            if old != new:
                raise Refusal(
                    f"the script changes the buffer {place.buffer.name} outside the inner loop, "
                    'but its rule is "sum", so with --local-steps that would count once for each '
                    "node; subtract a copy of its earlier value in place of resetting it"
                )

    def _samples(self) -> Iterator[Tensor]:
        return (self._replica.framework.sample_of(e, _SAMPLED_ELEMENTS) for e in self._sampled)

    def note_weights(self) -> None:
        """The samples stay on their device, so that the host does not wait for it."""
        self._versions = self._replica.framework.versions_of(self._weights)
        self._noted_samples = [each.detach().clone() for each in self._samples()]

    def report_edit(self) -> None:
        if self._versions != self._replica.framework.versions_of(self._weights):
            self._replica.handle.call(abi.pace_job_note_edit)

    def weights_have_changed(self) -> bool:
        """Versions miss a change through `.data`. The samples show one to all the weights."""
        framework = self._replica.framework
        return self._versions != framework.versions_of(self._weights) or framework.bytes_of(
            self._noted_samples
        ) != framework.bytes_of(list(self._samples()))
