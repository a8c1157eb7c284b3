"""gpu_step.py's model, of 25 million parameters on a GPU: gpu_trainer.py DDP|Paceline FOLDER"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from step_clock import StepClock
from torch import distributed, nn

import paceline.torch

# Without a GPU it is tiny, and only shows that the benchmark runs.
WIDTH, ROWS = (2048, 4096) if torch.cuda.is_available() else (32, 8)
LAYERS = 6
SECONDS = 8 if torch.cuda.is_available() else 1


def make_model(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer, torch.Tensor]:
    torch.manual_seed(0)
    layers = (each for _ in range(LAYERS) for each in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    return model, optimizer, torch.randn(ROWS, WIDTH, device=device)


def loss_of(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    with torch.autocast(rows.device.type, torch.bfloat16):
        return nn.functional.mse_loss(model(rows).float(), rows)


def under_ddp(folder: Path) -> Iterator[int]:
    """Like Paceline's, each step reads its loss."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{rank % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend, store = "nccl" if gpus else "gloo", f"file://{folder}/store"
    distributed.init_process_group(backend, store, rank=rank, world_size=size)
    model, optimizer, rows = make_model(device)
    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    # The ranks must stop at one step, so rank 0 names it well ahead.
    last, step, began = folder / "last", 0, 0.0
    while not last.exists() or step < int(last.read_text()):
        optimizer.zero_grad()
        loss = loss_of(parallel, rows)
        loss.backward()
        optimizer.step()
        loss.item()
        step, began = step + 1, began or time.monotonic()
        if rank == 0 and not last.exists() and time.monotonic() > began + SECONDS:
            (folder / "next").write_text(str(step + 3))
            (folder / "next").replace(last)
        yield rank
    distributed.destroy_process_group()


def under_paceline() -> Iterator[int]:
    model, optimizer, rows = make_model(paceline.torch.device())
    size, began = paceline.torch.world_size(), 0.0
    job = paceline.torch.Job(
        model, optimizer, data=range(size), batch_size=size, micro_batch=1, steps=10**9
    )
    for step in job.steps():
        for batch in step:
            batch.backward(loss_of(model, rows))
        optimizer.step()
        began = began or time.monotonic()
        # Twice as long, since the first steps go through shared memory while NCCL connects.
        if job.leader and time.monotonic() > began + 2 * SECONDS:
            job.stop()
        yield paceline.torch.rank()


def main() -> None:
    steps = under_ddp(Path(sys.argv[2])) if sys.argv[1] == "DDP" else under_paceline()
    clock = StepClock(next(steps))
    for _ in steps:
        clock.tick()


if __name__ == "__main__":
    main()
