"""The benchmarks' trainer under Paceline."""

import time

import mlp
import torch
from step_clock import StepClock

import paceline.torch

images, labels = mlp.load("train")
model = mlp.make_model()
optimizer = mlp.make_optimizer(model)
job = paceline.torch.Job(
    model,
    optimizer,
    data=range(len(labels)),
    collate=torch.tensor,
    batch_size=mlp.BATCH_SIZE,
    micro_batch=mlp.BATCH_SIZE // mlp.SLOTS if mlp.SLEEP_SECONDS else None,
    steps=mlp.STEPS,
    drop_last=True,
)
rank = paceline.torch.rank()
clock = StepClock(rank)
for step in job.steps():
    for batch in step:
        mlp.sleep(rank)
        if mlp.SAMPLE_SECONDS:
            time.sleep(mlp.SAMPLE_SECONDS * len(batch.data))
        output = model(images[batch.data] / 255)
        batch.backward(torch.nn.functional.cross_entropy(output, labels[batch.data]))
    optimizer.step()
    if not step.discarded:
        clock.tick((step.number + 1) * mlp.BATCH_SIZE)
if job.leader:
    mlp.print_accuracy(model)
