"""Finds changes to weights and buffers that would stay on this worker alone.

In sync mode those are the changes in a pass, unless a buffer has a rule. In async mode they are
also all those outside the passes, since only gradients and such buffers reach the servers.
"""

import contextlib
from collections.abc import Iterator

from paceline._errors import Refusal
from paceline._guards.change_detector import ChangeDetector
from paceline._replica.replica import Replica

_NAMES_SHOWN = 6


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

    def read_every_step(self) -> None:
        self._detector.reads_every_step = True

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
        self._detector.mark()
