"""The parameters that keep their first values, which a copy of the best model can leave out.

Not every parameter outside the optimizer does: a script may update an average or a teacher itself.
"""

from collections.abc import Iterator
from typing import Any

import torch

from paceline._adapters.holders import Holder


def _checksum(tensor: Any) -> int:
    """A sum of integers is the same on any processor."""
    kind = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    pieces = tensor.detach().reshape(-1).view(kind).split(2**22)
    return int(sum(each.sum() for each in pieces))


class Constants:
    def __init__(self, model: Any, is_needed: bool) -> None:
        self._model, self._is_needed = model, is_needed
        self.holder = Holder("(constants)", self, {*vars(self), "holder"}, acts_in_passes=False)
        self.checksums: dict[str, int] = {}

    def mark_start(self, optimizer: Any) -> None:
        optimized = {id(each) for group in optimizer.param_groups for each in group["params"]}
        named = self._model.named_parameters() if self._is_needed else ()
        self.checksums = {n: _checksum(each) for n, each in named if id(each) not in optimized}

    def _unchanged(self) -> Iterator[Any]:
        for name, each in self._model.named_parameters():
            if name in self.checksums and self.checksums[name] == _checksum(each):
                yield each

    def others_in(self, weights: dict[str, Any]) -> dict[str, Any]:
        known = {each.data_ptr() for each in self._unchanged()}
        return {
            n: e for n, e in weights.items() if not (torch.is_tensor(e) and e.data_ptr() in known)
        }
