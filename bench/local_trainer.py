"""Trains a task of local_tasks.py: local_trainer.py paceline|ddp|alone TASK STEPS LOOK_EVERY.

A line of its log has the step, the seconds and the bytes sent since the first step began, and the
held-out loss and accuracy. The time that those take is left out.
"""

import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from launchers import INTERFACE
from local_tasks import TASKS
from torch import distributed, nn

way, name = sys.argv[1:3]
steps, look_every = map(int, sys.argv[3:5])
planned = int(os.environ.get("BENCH_SCHEDULE", steps))
rank, folder = int(os.environ["RANK"]), Path(os.environ["STEP_CLOCKS"])
torch.set_num_threads(1)
torch.manual_seed(int(os.environ.get("BENCH_SEED", "0")))
model, optimizer, batch_size, train, held_out = TASKS[name]()
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer,
    lambda step: min((step + 1) / 30, 0.55 + 0.45 * math.cos(math.pi * step / planned)),
)


def loss_of(module: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(module(inputs), targets.long())


def update() -> None:
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()


def with_paceline() -> Iterator[int]:
    import paceline.torch

    data = torch.utils.data.TensorDataset(*train)
    job = paceline.torch.Job(
        model, optimizer, schedule, data=data, batch_size=batch_size, steps=steps
    )
    for step in job.steps():
        for batch in step:
            batch.backward(loss_of(model, *batch.data))
        update()
        yield step.number + 1


def with_torch() -> Iterator[int]:
    size, module = int(os.environ["WORLD_SIZE"]), model
    if way == "ddp":
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        module = nn.parallel.DistributedDataParallel(model)
    batches = torch.randperm(len(train[0])).split(batch_size)
    for step in range(steps):
        loss_of(module, *(each[batches[step][rank::size]] for each in train)).backward()
        update()
        yield step + 1


def bytes_sent() -> int:
    lines = map(str.split, Path("/proc/net/dev").read_text().splitlines())
    return sum(int(words[9]) for words in lines if words[0] == f"{INTERFACE}:")


@torch.no_grad()
def scores() -> tuple[float, float]:
    outputs = torch.cat([model.eval()(each) for each in held_out[0].split(256)])
    model.train()
    loss = nn.functional.cross_entropy(outputs, held_out[1].long())
    return loss.item(), (outputs.argmax(1) == held_out[1]).float().mean().item()


def main() -> None:
    with (folder / f"log-{rank}").open("w", buffering=1) as log:
        for done in with_paceline() if way == "paceline" else with_torch():
            if done == 1:
                began, sent_before = time.monotonic(), bytes_sent()
            if done == 1 or done % look_every == 0 or done == steps:
                now = time.monotonic()
                print(done, now - began, bytes_sent() - sent_before, *scores(), file=log)
                began += time.monotonic() - now


main()
