"""The library's blocking calls, during which it may ask to save or load the state."""

from collections.abc import Callable
from typing import Any

from paceline._binding import abi
from paceline._data.sources import Source
from paceline._engine.step_start import PART, StepStart
from paceline._process.environment import is_supervised
from paceline._ps.replica import PsReplica
from paceline._replica.merged import MergedValues
from paceline._replica.replica import Replica


class Waiter:
    def __init__(
        self, replica: Replica, ps: PsReplica | None, start: StepStart, source: Source
    ) -> None:
        self.saved_instead: dict[str, Any] = {}
        """Parts of the state that stand for the present ones in a save."""
        self.before_save: Callable[[], None] = lambda: None
        """It may raise, to keep a state from being saved."""
        self._start, self._source = start, source
        self._replica = replica
        self._ps = ps
        self._needs_first_state = is_supervised()
        self.merged = MergedValues(replica) if replica.handle.has_local_steps else None

    def wait(self, function: Callable[..., int], *arguments: Any) -> bool:
        """Repeats the call until it returns PACE_OK, which gives True, or PACE_END."""
        replica, state = self._replica, self._replica.state
        replica.handle.has_started = True
        replica.framework.share_stream(replica.handle)
        # The weights are never written between a step's passes, so binding them would be wasted.
        ps = None if function is abi.pace_next_batch else self._ps
        try:
            # The first call measures the state, and counts the weights that are not finite.
            if self._needs_first_state:
                state.expose()
                self._needs_first_state = False
            while (status := self._call(ps, function, arguments)) > abi.END:
                state.release()
                if self.merged is not None and status in (abi.SET_VALUES, abi.SAVE_STATE):
                    self.merged.bind(for_save=status == abi.SAVE_STATE)
                if self.merged is not None and status == abi.NEW_VALUES:
                    self.merged.copy_back()
                elif status == abi.SAVE_STATE:
                    # Past its loop, a script may do what it likes to a model that has been copied.
                    if not self.saved_instead:
                        self.before_save()
                    if ps is not None:
                        ps.prepare_save()
                    state.expose(self._start.values(self.saved_instead))
                elif status == abi.READ_AHEAD:
                    self._source.read_ahead()
                elif self._ps is not None and status == abi.LOAD_STATE:
                    self._ps.load_state()
                elif status == abi.LOAD_STATE:
                    self._start.after_load(replica.load_state().get(PART))
                if self.merged is not None and status in (abi.NEW_VALUES, abi.LOAD_STATE):
                    self.merged.edits.note()
        finally:
            state.release()
        return status == abi.OK

    def _call(
        self, ps: PsReplica | None, function: Callable[..., int], arguments: tuple[Any, ...]
    ) -> int:
        if ps is None:
            return self._replica.handle.call(function, *arguments)
        ps.bind()
        try:
            return self._replica.handle.call(function, *arguments)
        finally:
            ps.copy_back()
