"""Finds a tensor that gets gradients and is updated by hand, but is no parameter of the job."""

import weakref

from paceline._errors import Refusal
from paceline._frameworks.base import Tensor
from paceline._replica.replica import Replica

_BYTES_READ = 4096


class Leaves:
    """Walking a loss's graph is slow, so only the first loss of ever fewer steps is walked."""

    def __init__(self, replica: Replica) -> None:
        self._framework = replica.framework
        self._known = set(map(id, replica.weights.values()))
        self._seen: dict[int, tuple[weakref.ref[Tensor], bytes]] = {}
        self._steps = 0
        self._is_due = False

    def begin_step(self) -> None:
        self._steps += 1
        self._is_due |= self._steps.bit_count() == 1

    def check(self, loss: Tensor) -> None:
        if not self._is_due:
            return
        self._is_due, framework = False, self._framework
        leaves = [each for each in framework.leaves_of(loss) if id(each) not in self._known]
        leaves = [each for each in leaves if framework.decompose(each) is None]
        before, self._seen = self._seen, {}
        for leaf, value in zip(leaves, framework.bytes_of(leaves, _BYTES_READ), strict=True):
            reference, old = before.get(id(leaf), (None, value))
            if reference is not None and reference() is leaf and old != value:
                raise Refusal(
                    f"the script trains a tensor of shape {tuple(leaf.shape)} that the job was not "
                    "given, so each worker would have its own; make it a parameter of the model, "
                    "or put it into one of the job's optimizers"
                )
            self._seen[id(leaf)] = weakref.ref(leaf), value
