"""Watches the modules' plain attributes at the points of a step."""

from paceline._errors import Refusal
from paceline._guards.carried import Carried
from paceline._guards.probe import Probe
from paceline._replica.replica import Replica


class AttributeGuard:
    def __init__(self, replica: Replica) -> None:
        self._attributes, self._is_async = replica.attributes, replica.handle.is_async
        self._carried = Carried(replica.framework)
        self._has_passes = False
        self._steps = self._highest = 0
        self._changed_since: dict[str, int] = {}
        self._probe: Probe | None = None

    def begin_step(self, number: int) -> None:
        """In async mode, the attributes that the script has changed are probed in turns.

        A step that another worker has lost comes late, and may be from before the change.
        """
        self.leave()
        self._attributes.begin_step()
        self._steps += 1
        if self._is_async and (changed := self._attributes.changed()):
            attribute = changed[self._steps % len(changed)]
            if number >= self._changed_since.setdefault(attribute.name, self._highest):
                self._probe = Probe(attribute)
        self._highest = max(self._highest, number)

    def begin_passes(self) -> None:
        probe = self._close_probe()
        if probe is not None and (probe.was_read or not probe.was_assigned):
            raise Refusal(
                f"the script changes the attribute {probe.attribute.name}, but in async mode the "
                "other workers never see a worker's step; set it from step.number at the start of "
                f'every step, or give buffers={{"{probe.attribute.name}": "local"}} if it does not '
                "affect the training"
            )
        self._attributes.begin_passes()
        self._has_passes = False
        self._carried.begin_passes(self._attributes.watched)

    def end_pass(self) -> None:
        self._carried.end_pass()
        # The workers compare their attributes after the first pass, without those that it assigns.
        if not self._has_passes and self._attributes.changed():
            self._attributes.read()
        self._has_passes = True

    def end_passes(self) -> None:
        assigned = self._attributes.end_passes()
        self._carried.close_probe()
        if self._has_passes:
            self._carried.end_passes(assigned)

    def leave(self) -> None:
        self._close_probe()
        self._carried.close_probe()
        self._attributes.end_passes()

    def _close_probe(self) -> Probe | None:
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.close()
        return probe
