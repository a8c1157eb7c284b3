"""gpu_step.py's trainer: gpu_trainer.py resnet|gpt2|lora PyTorch|DDP|Paceline FOLDER

Each rank computes on one batch of noise that stays on its GPU, in bfloat16.
"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import gpu_models
import torch
from step_clock import StepClock
from torch import distributed, nn

import paceline.torch

# Without a GPU the work is small, and only shows that the benchmark runs.
HAS_GPU = torch.cuda.is_available()
IMAGES, PIXELS = (64, 224) if HAS_GPU else (2, 32)
TEXTS, TOKENS, WIDTH = (8, 1024, 768) if HAS_GPU else (1, 4, 64)
SECONDS, LEAST_STEPS = 6 if HAS_GPU else 1, 4

Task = tuple[nn.Module, torch.optim.Optimizer, list[torch.Tensor]]


def make(name: str, device: torch.device) -> Task:
    torch.manual_seed(0)
    model: nn.Module
    if name == "resnet":
        model = gpu_models.ResNet50()
        data = [torch.randn(IMAGES, 3, PIXELS, PIXELS), torch.randint(1000, (IMAGES,))]
    else:
        model = gpu_models.Gpt2(WIDTH, has_lora=name == "lora")
        data = list(torch.randint(gpu_models.VOCABULARY, (2, TEXTS, TOKENS)))
    trained = [each for each in model.to(device).parameters() if each.requires_grad]
    return model, torch.optim.AdamW(trained, 1e-5, fused=True), [each.to(device) for each in data]


def loss_of(model: nn.Module, data: list[torch.Tensor]) -> torch.Tensor:
    with torch.autocast(data[0].device.type, torch.bfloat16, enabled=HAS_GPU):
        loss: torch.Tensor = model(*data)
    return loss


def in_pytorch(name: str, folder: Path) -> Iterator[int]:
    """Like Paceline's, each step reads its loss."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device(f"cuda:{rank % torch.cuda.device_count()}" if HAS_GPU else "cpu")
    if HAS_GPU:
        torch.cuda.set_device(device)
    model, optimizer, data = make(name, device)
    if size > 1:
        backend, store = "nccl" if HAS_GPU else "gloo", f"file://{folder}/store"
        distributed.init_process_group(backend, store, rank=rank, world_size=size)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    # The ranks must stop at one step, so rank 0 names it well ahead.
    last, step, began = folder / "last", 0, 0.0
    while not last.exists() or step < int(last.read_text()):
        optimizer.zero_grad()
        loss = loss_of(model, data)
        loss.backward()
        optimizer.step()
        loss.item()
        step, began = step + 1, began or time.monotonic()
        if rank == 0 and not last.exists() and time.monotonic() > began + SECONDS:
            (folder / "next").write_text(str(step + LEAST_STEPS))
            (folder / "next").replace(last)
        yield rank
    if size > 1:
        distributed.destroy_process_group()


def under_paceline(name: str) -> Iterator[int]:
    model, optimizer, data = make(name, paceline.torch.device())
    size, began = paceline.torch.world_size(), 0.0
    # Among several ranks, the first steps go through shared memory while NCCL connects.
    seconds = SECONDS * min(size, 2)
    job = paceline.torch.Job(
        model, optimizer, data=range(2 * size), batch_size=2 * size, steps=10**9
    )
    for step in job.steps():
        for batch in step:
            batch.backward(loss_of(model, data))
        optimizer.step()
        began = began or time.monotonic()
        if job.leader and step.number > LEAST_STEPS and time.monotonic() > began + seconds:
            job.stop()
        yield paceline.torch.rank()


def main() -> None:
    name, under, folder = sys.argv[1:]
    steps = under_paceline(name) if under == "Paceline" else in_pytorch(name, Path(folder))
    clock = StepClock(next(steps))
    for _ in steps:
        clock.tick()


if __name__ == "__main__":
    main()
