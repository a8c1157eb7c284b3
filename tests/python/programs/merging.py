"""A script with BatchNorm, Adam and a schedule, whose model counts the samples it has seen."""

import numpy as np
from cues import dawdle, die_on_cue, hold_on_cue, note, setting, write_final
from kits import kit_of, weights_of

SAMPLES, EPOCHS, BATCH = 126, int(setting("epochs", 3)), 12

kit = kit_of(setting("kit"))
kit.seed(0)
rng = np.random.default_rng(0)
inputs = rng.normal(size=(SAMPLES, 4)).astype("float32")
targets = inputs @ rng.normal(size=(4, 2)).astype("float32")
model = kit.nn.Sequential(kit.nn.Linear(4, 8), kit.BatchNorm(8), kit.nn.Linear(8, 2))
model.register_buffer("seen", kit.tensor(np.zeros(SAMPLES, "float32")))
optimizer, scheduler, given = kit.adam(model.parameters())
job = kit.api.Job(
    model,
    optimizer,
    given,
    data=list(zip(inputs, targets, strict=True)),
    batch_size=BATCH,
    epochs=EPOCHS,
    buffers={"seen": "sum"},
)


def error(_=None):
    model.eval()
    value = float(((model(kit.tensor(inputs)) - kit.tensor(targets)) ** 2).mean())
    model.train()
    return value


for step in job.steps():
    for batch in step:
        batch.backward(((model(batch.data[0]) - batch.data[1]) ** 2).mean())
        model.seen.add_(kit.tensor(np.bincount(batch.indices, minlength=SAMPLES).astype("float32")))
        dawdle()
        die_on_cue("die", step.number)
    if setting("maps_early"):
        job.map(error, 1)
    optimizer.step()
    optimizer.zero_grad() if kit.name == "torch" else optimizer.clear_grad()
    scheduler.step()
    if step.merged and not step.discarded:
        note("merged", f"{step.number} {error()}")
    hold_on_cue(step.number)
write_final(weights=weights_of(kit, model), seen=model.seen.tolist(), error=error())
