"""A model of many modules gets a buffer between two of the job's looks at it, and then leaves."""

import torch

import paceline.torch

model = torch.nn.Sequential(torch.nn.Linear(1, 1), *(torch.nn.Identity() for _ in range(600)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job = paceline.torch.Job(model, optimizer, data=torch.ones(64, 1), batch_size=2, epochs=1)
for step in job.steps():
    for batch in step:
        batch.backward(model(batch.data).mean())
    optimizer.step()
    if step.number == 20:
        model.register_buffer("late", torch.zeros(1))
    if step.number == 22:
        break
