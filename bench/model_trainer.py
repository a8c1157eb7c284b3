"""Trains a real model until it is ended: model_trainer.py resnet|gpt2|lora plain|ddp|paceline"""

import os
import sys
from collections.abc import Iterator

import real_models
import torch
from step_clock import StepClock
from torch import distributed, nn

EPOCHS = 1000
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def in_pytorch(task: real_models.Task, model: nn.Module) -> Iterator[float]:
    optimizer = task.make_optimizer()
    sampler = torch.utils.data.DistributedSampler(task.data, SIZE, RANK)
    loader = torch.utils.data.DataLoader(task.data, task.batch_size // SIZE, sampler=sampler)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss = task.loss_of(model, *batch)
            loss.backward()
            optimizer.step()
            yield loss.item()


def under_ddp(task: real_models.Task) -> Iterator[float]:
    store = f"file://{os.environ['STEP_CLOCKS']}/store"
    distributed.init_process_group("gloo", store, rank=RANK, world_size=SIZE)
    return in_pytorch(
        task, nn.parallel.DistributedDataParallel(task.model, gradient_as_bucket_view=True)
    )


def under_paceline(task: real_models.Task) -> Iterator[float]:
    import paceline.torch

    model, optimizer = task.model, task.make_optimizer()
    job = paceline.torch.Job(
        model, optimizer, data=task.data, batch_size=task.batch_size, epochs=EPOCHS
    )
    for step in job.steps():
        for batch in step:
            batch.backward(task.loss_of(model, *batch.data))
        optimizer.step()
        yield step.loss


def main() -> None:
    task = real_models.make(sys.argv[1])
    loop = {"ddp": under_ddp, "paceline": under_paceline}.get(sys.argv[2])
    losses = in_pytorch(task, task.model) if loop is None else loop(task)
    clock = StepClock(RANK)
    for loss in losses:
        clock.tick()
        if RANK == 0:
            print(f"the loss is {loss}", flush=True)


if __name__ == "__main__":
    main()
