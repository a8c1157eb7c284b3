"""When a worker completed each step, and how many samples the job had then trained on."""

import os
import time
from pathlib import Path


class StepClock:
    def __init__(self, rank: int) -> None:
        # Line by line, because workers get killed.
        self.file = (Path(os.environ["STEP_CLOCKS"]) / f"{rank}@{os.getpid()}").open("w", 1)

    def tick(self, samples: int = 0) -> None:
        self.file.write(f"{time.monotonic()} {samples}\n")
