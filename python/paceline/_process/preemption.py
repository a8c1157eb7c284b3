"""Turns SIGTERM into a handover of the state."""

import os
import signal
import threading
from typing import Any

from paceline._binding import abi
from paceline._binding.handle import Handle


class PreemptionHandler:
    """Handles the first SIGTERM while it is armed, unless the script has its own handler."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        os.register_at_fork(after_in_child=self.disarm)

    def arm(self) -> None:
        self._swap(signal.SIG_DFL, self._on_signal)

    def disarm(self) -> None:
        self._swap(self._on_signal, signal.SIG_DFL)

    def _on_signal(self, *_: object) -> None:
        self._handle.query(abi.pace_job_preempt)
        self.disarm()

    def _swap(self, old: Any, new: Any) -> None:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGTERM) == old:
            signal.signal(signal.SIGTERM, new)
