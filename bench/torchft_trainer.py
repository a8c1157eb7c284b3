"""The benchmarks' trainer under torchft. Each process is a replica group of its own."""

import logging
import os
from datetime import timedelta
from typing import Any

import mlp
import torch
import torchft
from step_clock import StepClock
from torch import Tensor, distributed, nn

PATIENCE = timedelta(seconds=10)

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
images, labels = mlp.load("train")
model = mlp.make_model()
adam = mlp.make_optimizer(model)


def load(state: dict[str, Any]) -> None:
    model.load_state_dict(state["model"])
    adam.load_state_dict(state["adam"])


logging.disable(logging.INFO)
store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
manager = torchft.Manager(
    torchft.ProcessGroupGloo(PATIENCE),
    load,
    lambda: {"model": model.state_dict(), "adam": adam.state_dict()},
    min_replica_size=1,
    timeout=PATIENCE,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    replica_id=f"replica_{rank}",
    init_sync=False,
)
# torchft's wrapper for DDP fails an assertion when a peer dies on Gloo, so one buffer is summed.
sizes = [parameter.numel() for parameter in model.parameters()]
gradients = torch.zeros(sum(sizes))
for parameter, gradient in zip(model.parameters(), gradients.split(sizes), strict=True):
    parameter.grad = gradient.view_as(parameter)
optimizer = torchft.Optimizer(manager, adam)
clock = StepClock(rank)
orders: dict[int, Tensor] = {}
while (step := manager.current_step()) < mlp.STEPS:
    share = mlp.draw_batch(step, len(labels), orders)[rank::size]
    optimizer.zero_grad(set_to_none=False)
    mlp.sleep(rank, mlp.SLOTS // size)
    nn.functional.cross_entropy(model(images[share] / 255), labels[share]).backward()
    manager.allreduce(gradients).wait()
    optimizer.step()
    if manager.current_step() > step:
        clock.tick(manager.batches_committed() * len(share))
if rank == 0:
    mlp.print_accuracy(model)
manager.shutdown(wait=False)
