"""Logs metrics, and on the cue HOLD gets stuck in C while it holds the interpreter's lock."""

import ctypes

import numpy as np
from cues import cue, dawdle, path, setting
from kits import kit_of


def stuck_in_here():
    path("stuck").touch()
    while not path("release").exists():
        ctypes.PyDLL(None).sleep(100)


kit = kit_of(setting("kit"))
model = kit.nn.Linear(3, 1)
optimizer = kit.sgd(model.parameters())
job = kit.api.Job(model, optimizer, data=np.ones((40, 3), "float32"), batch_size=2, epochs=1)
for step in job.steps():
    for batch in step:
        batch.backward(model(batch.data).mean())
        job.log(rank=kit.api.rank())
        dawdle()
        if cue("hold", step.number):
            stuck_in_here()
    optimizer.step()
    job.log({"val/twice": kit.tensor(2.0 * (step.number + 1))}, nothing=float("nan"))
job.log(final=np.float32(0.5))
