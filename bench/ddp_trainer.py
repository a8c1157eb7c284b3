"""The benchmarks' trainer in PyTorch DDP. See `train` for its flags."""

import os
import sys
from pathlib import Path

import mlp
import torch
from step_clock import StepClock
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

CHECKPOINT_EVERY = 100 if "--save" in sys.argv else sys.maxsize


def resume(checkpoint: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns how many steps are done."""
    if not checkpoint.exists():
        return 0
    steps, weights, moments = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    return int(steps)


def save(checkpoint: Path, model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
    unfinished = checkpoint.with_suffix(".new")
    torch.save((steps, model.state_dict(), optimizer.state_dict()), unfinished)
    unfinished.replace(checkpoint)


def train(model: nn.Module, folder: Path) -> None:
    rank, size = distributed.get_rank(), distributed.get_world_size()
    images, labels = mlp.load("train")
    optimizer = mlp.make_optimizer(model)
    checkpoint = folder / "checkpoint"
    done = resume(checkpoint, model, optimizer)
    parallel = model
    if "--alone" not in sys.argv:
        parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if "--halve" in sys.argv:
        parallel.register_comm_hook(None, default_hooks.fp16_compress_hook)
    clock = StepClock(rank)
    orders: dict[int, torch.Tensor] = {}
    distributed.barrier()
    for step in range(done, mlp.STEPS):
        share = mlp.draw_batch(step, len(labels), orders)[rank::size]
        optimizer.zero_grad()
        mlp.sleep(rank, mlp.SLOTS // size)
        nn.functional.cross_entropy(parallel(images[share] / 255), labels[share]).backward()
        optimizer.step()
        clock.tick((step + 1) * mlp.BATCH_SIZE)
        if rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0:
            save(checkpoint, model, optimizer, step + 1)
    distributed.barrier()


def main() -> None:
    folder = Path(os.environ["STEP_CLOCKS"])
    store = folder / f"store-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    model = mlp.make_model()
    train(model, folder)
    if rank == 0:
        mlp.print_accuracy(model)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
