"""Tunes an adapter beside a large frozen table, in PyTorch, with the default passes."""

import math
import os
import signal

import torch
from cues import cue, dawdle, setting, write_final
from torch import nn

import paceline.torch

WIDTH = 256


class Tuned(nn.Module):
    """The frozen table has 8 MiB, and the adapter half a MiB."""

    def __init__(self, base_seed=0):
        super().__init__()
        torch.manual_seed(base_seed)
        self.base = nn.Embedding(8192, WIDTH).requires_grad_(False)
        torch.manual_seed(1)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))

    def forward(self, rows):
        return (self.adapter(self.base(rows)) - self.base(rows + 1)).square().mean()


def make_optimizer(model):
    given = model if setting("optimizes_all") else model.adapter
    return torch.optim.AdamW(given.parameters(), 0.001)


def summary(tensors):
    """Unlike PyTorch's sum, fsum() gives the same bits on any number of threads."""
    return {name: math.fsum(t.double().square().flatten().tolist()) for name, t in tensors.items()}


def main():
    model = Tuned(7 if cue("other_base", 0) else 0)
    optimizer = make_optimizer(model)
    steps = int(setting("steps", 10**6))
    job = paceline.torch.Job(
        model, optimizer, data=range(64), batch_size=16, steps=steps, shuffle=False
    )
    for step in job.steps():
        model.base.requires_grad_(step.number >= int(setting("thaw", 10**9)))
        for batch in step:
            dawdle()
            batch.backward(model(batch.data))
        optimizer.step()
        if cue("kill", step.number):
            os.kill(os.getpid(), signal.SIGKILL)
    write_final(summary=summary(model.state_dict()))


if __name__ == "__main__":
    main()
