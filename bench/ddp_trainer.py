"""The example trainer in PyTorch DDP. Run it under torchrun, with a folder for its files."""

import os
import sys
import time
from pathlib import Path

import torch
from mlp import BATCH_SIZE, EPOCHS, load, make_model, make_optimizer, open_clock, print_accuracy
from torch import distributed, nn

CHECKPOINT_EVERY = 100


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
    images, labels = load("train")
    torch.manual_seed(0)
    batches = [b for _ in range(EPOCHS) for b in torch.randperm(len(labels)).split(BATCH_SIZE)]
    optimizer = make_optimizer(model)
    checkpoint = folder / "checkpoint"
    done = resume(checkpoint, model, optimizer)
    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    with open_clock(rank) as clock:
        for steps, batch in enumerate(batches[done:], done + 1):
            share = batch[rank::size]
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(images[share] / 255), labels[share]).backward()
            optimizer.step()
            clock.write(f"{time.monotonic()}\n")
            if rank == 0 and steps % CHECKPOINT_EVERY == 0:
                save(checkpoint, model, optimizer, steps)


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    store = folder / f"store-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    model = make_model()
    train(model, folder)
    if rank == 0:
        print_accuracy(model)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
