"""Kills one of four PyTorch workers under torchrun, and times the pause."""

import os
import signal
import time
from pathlib import Path

from trial import FAULT_STEP, Trial, new_trial

TRAINER = Path(__file__).with_name("ddp_trainer.py")
SURVIVORS = ["0", "1", "3"]
VICTIM = "2"
LOWEST_ACCURACY = 0.8


def start(trial: Trial, python: Path) -> None:
    flags = ["--nproc-per-node", 4, "--max-restarts", 3, "--monitor-interval", 0.01]
    # The workers meet through files, because PyTorch's TCP store listens beyond loopback.
    flags += ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--rdzv-id", "bench"]
    flags += ["--rdzv-endpoint", trial.folder / "rendezvous", "--local-addr", "127.0.0.1"]
    flags += ["--log-dir", trial.folder / "logs"]
    trial.start(
        python.with_name("torchrun"),
        *flags,
        TRAINER,
        trial.folder,
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )


def time_torchrun(python: Path) -> float:
    """Returns the longest pause in seconds. Steps redone since the checkpoint count as progress."""
    with new_trial(signal.SIGTERM) as trial:

        def victims_beyond(steps: int) -> set[int]:
            return {pid for pid, times in trial.clocks(VICTIM).items() if len(times) > steps}

        start(trial, python)
        (pid,) = trial.wait_for(lambda: victims_beyond(FAULT_STEP), f"step {FAULT_STEP}")
        struck = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        trial.wait_for(lambda: victims_beyond(0) - {pid}, "the victim trained again")
        back = time.monotonic()
        if trial.finish() < LOWEST_ACCURACY:
            trial.fail(f"the test accuracy is under {LOWEST_ACCURACY}")
        if len(trial.clocks(VICTIM)) != 2:
            trial.fail("torchrun needed more than one restart")
        return trial.longest_pause(SURVIVORS, struck, back)
