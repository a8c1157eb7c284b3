"""Weighs the checkpoints of GPT-2 with LoRA, and the state that a restarted worker is sent."""

import os
import re
import signal

import launchers
from command import figure, parse_options, print_table
from launchers import HERE, Layout
from trial import new_trial

# A weight and Adam's two moments, for 12 adapters of rank 8 from 384 values to three times as many.
TRAINED_MIB = 3 * 4 * 12 * 8 * 4 * 384 / 2**20


def main() -> None:
    options = parse_options("frozen", __doc__)
    with new_trial(signal.SIGTERM) as trial:
        trial.variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        program = [options.python, HERE / "model_trainer.py", "lora", "paceline"]
        launchers.under_paceline(trial, options, Layout(2, 1), program, "--checkpoint-every", 5)
        folder = trial.folder / "job/nodes/n0/checkpoints"
        trial.wait_for(lambda: list(folder.glob("step-000000010-*/manifest.json")), "it had saved")
        (frozen,) = (each.stat().st_size for each in folder.glob("frozen-*"))
        saved = sum(each.stat().st_size for each in folder.glob("step-000000010-*/*"))
        (pid,) = trial.clocks("1")
        os.kill(pid, signal.SIGKILL)
        pattern = r"n1\.0 loads the state of step [1-9]\d*, from a copy of (\S+) MiB"
        sent = trial.wait_for(lambda: re.search(pattern, trial.output()), "the worker was back")
    sizes = {"The frozen tensors, once": frozen / 2**20, "Each checkpoint": saved / 2**20}
    sizes["A join"] = float(sent[1])
    rows = ([name, figure(mib), f"{mib / TRAINED_MIB:.2f}x"] for name, mib in sizes.items())
    print_table(["", "MiB", f"Of the trained state's {figure(TRAINED_MIB)}"], rows)


if __name__ == "__main__":
    main()
