"""A model that sends its gradients early, until it clamps one in the inner loop of step 4."""

import hashlib

import torch
from cues import write_final

import paceline.torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1100, 1100), torch.nn.Linear(1100, 1100))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job = paceline.torch.Job(
    model, optimizer, data=torch.randn(8, 1100), batch_size=4, micro_batch=2, steps=7
)
passes = []
for step in job.steps():
    for batch in step:
        passes.append(step.number)
        batch.backward(model(batch.data).square().mean())
        if step.number >= 4:
            model[1].weight.grad.data.clamp_(-1e-5, 1e-5)
    optimizer.step()
weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
write_final(passes=passes, weights=hashlib.sha256(weights).hexdigest())
