"""ddp_trainer.py under Paceline. As there, each worker has one micro-batch in a step."""

import time

import torch
from mlp import BATCH_SIZE, EPOCHS, load, make_model, make_optimizer, open_clock, print_accuracy

import paceline.torch

images, labels = load("train")
model = make_model()
optimizer = make_optimizer(model)
job = paceline.torch.Job(
    model,
    optimizer,
    data=range(len(labels)),
    collate=torch.tensor,
    batch_size=BATCH_SIZE,
    micro_batch=BATCH_SIZE // paceline.torch.world_size(),
    epochs=EPOCHS,
)
with open_clock(paceline.torch.rank()) as clock:
    for step in job.steps():
        for batch in step:
            output = model(images[batch.data] / 255)
            batch.backward(torch.nn.functional.cross_entropy(output, labels[batch.data]))
        optimizer.step()
        clock.write(f"{time.monotonic()}\n")
if job.leader:
    print_accuracy(model)
