"""Prints a plain step of ResNet-50 on the host, and what Paceline adds to it, in milliseconds.

The model has ResNet-50's modules and tensors, but two channels everywhere, so that the arithmetic
takes next to no time. Plain steps and Paceline's take turns, in two processes on one core.
"""

import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection

import torch
import torchvision
from torch import nn

import paceline.torch

WIDTH, BATCH_SIZE, STEPS, WARM_UP_STEPS = 2, 4, 600, 200
IMAGES, LABELS = torch.linspace(-1, 1, 512).view(BATCH_SIZE, WIDTH, 8, 8), torch.arange(BATCH_SIZE)


def narrow_resnet() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = torchvision.models.resnet50()
    for module in list(model.modules()):
        for name, old in module.named_children():
            if isinstance(old, nn.Conv2d):
                form = (old.kernel_size[0], old.stride[0], old.padding[0])
                setattr(module, name, nn.Conv2d(WIDTH, WIDTH, *form, bias=False))
            elif isinstance(old, nn.BatchNorm2d):
                setattr(module, name, nn.BatchNorm2d(WIDTH))
    model.fc = nn.Linear(WIDTH, 10)
    return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def loss_of(model: nn.Module) -> torch.Tensor:
    return nn.functional.cross_entropy(model(IMAGES), LABELS)


def time_plain_steps(pipe: Connection) -> None:
    model, optimizer = narrow_resnet()
    for _ in range(STEPS):
        pipe.recv()
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        loss.item()
        pipe.send(time.perf_counter() - began)


def main() -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    pipe, other_end = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(
        target=time_plain_steps, args=[other_end], daemon=True
    ).start()
    model, optimizer = narrow_resnet()
    job = paceline.torch.Job(
        model,
        optimizer,
        data=range(BATCH_SIZE * STEPS),
        batch_size=BATCH_SIZE,
        epochs=1,
        collate=len,
    )
    times = []
    began = time.perf_counter()
    for step in job.steps():
        for batch in step:
            batch.backward(loss_of(model))
        optimizer.step()
        took = time.perf_counter() - began
        pipe.send(None)
        times.append((took, pipe.recv()))
        began = time.perf_counter()
    ours, plain = map(statistics.median, zip(*times[WARM_UP_STEPS:], strict=True))
    print(plain * 1000, (ours - plain) * 1000)


if __name__ == "__main__":
    main()
