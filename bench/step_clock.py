"""When a worker completed each step, and how many samples the job had then trained on."""

import os
import time
from pathlib import Path


class StepClock:
    def __init__(self, rank: int) -> None:
        folder = Path(os.environ["STEP_CLOCKS"])
        (folder / f"start-cpu-{os.getpid()}").write_text(str(time.process_time()))
        # Line by line, because workers get killed.
        self.file = (folder / f"{rank}@{os.getpid()}").open("w", 1)

    def tick(self, samples: int = 0) -> None:
        self.file.write(f"{time.monotonic()} {samples}\n")
