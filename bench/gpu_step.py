"""Times real models on GPUs, beside plain PyTorch and DDP on NCCL. scripts/gpu-check runs it."""

import argparse
import os
import signal
import statistics
import sys
from itertools import pairwise
from pathlib import Path

import torch
from models import MODELS
from trial import DEADLINE_SECONDS, Trial, new_trial

TRAINER = Path(__file__).with_name("gpu_trainer.py")
# NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
APART = ["sh", "-c", 'NCCL_HOSTID=$PACELINE_WORKER$RANK exec "$@"', "sh"]


def start(trial: Trial, model: str, under: str, ranks: int, gpus: int) -> None:
    program = [
        *(APART if ranks > gpus else ()),
        sys.executable,
        TRAINER,
        model,
        under,
        trial.folder,
    ]
    variables = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    # Paceline divides the cores among its workers, so the peer gets the same.
    variables["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    if under != "Paceline":
        for rank in range(ranks):
            trial.start(*program, RANK=str(rank), WORLD_SIZE=str(ranks), **variables)
        return
    flags = ["--dir", trial.folder / "job", "--workers-per-node", ranks, "--patience", 30]
    flags += ["--gpus", ",".join(map(str, range(min(ranks, gpus))))] if gpus else []
    trial.start(sys.executable, "-m", "paceline", "run", *flags, "--", *program, **variables)


def time_step(model: str, under: str, ranks: int, gpus: int) -> float:
    """The median of the last half of the steps, in milliseconds."""
    with new_trial(signal.SIGTERM) as trial:
        start(trial, model, under, ranks, gpus)
        if any(process.wait(DEADLINE_SECONDS) != 0 for process in trial.processes):
            trial.fail(f"{under} has failed")
        if under == "Paceline" and ranks > 1 and gpus and "sums with NCCL" not in trial.output():
            trial.fail("Paceline did not use NCCL")
        (times,) = trial.clocks("0").values()
        times = times[len(times) // 2 :]
        return statistics.median(b - a for a, b in pairwise(times)) * 1000


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    gpus = torch.cuda.device_count()
    print("| Model | Ranks | Peer | Its step, ms | Paceline's | Speed |" + "\n|" + "---|" * 6)
    for model, ranks in [*((each, 1) for each in MODELS), ("resnet", max(2, gpus))]:
        peer = "PyTorch" if ranks == 1 else "DDP"
        theirs, ours = (time_step(model, under, ranks, gpus) for under in (peer, "Paceline"))
        place = "" if ranks <= gpus else ", on one GPU over sockets" if gpus else ", on the CPU"
        times = f"{theirs:.2f} | {ours:.2f} | {theirs / ours:.2f}x"
        print(f"| {MODELS[model]} | {ranks}{place} | {peer} | {times} |", flush=True)


if __name__ == "__main__":
    main()
