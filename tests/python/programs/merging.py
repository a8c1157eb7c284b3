"""A script with BatchNorm, Adam and a schedule, whose model counts the samples it has seen."""

import time

import numpy as np
from cues import WORKER, cue, dawdle, die_on_cue, hold_on_cue, note, path, setting, write_final
from kits import kit_of, weights_of

import paceline

SAMPLES, EPOCHS, BATCH = 126, int(setting("epochs", 3)), 12

kit = kit_of(setting("kit"))
kit.seed(0)
rng = np.random.default_rng(0)
inputs = rng.normal(size=(SAMPLES, 4)).astype("float32")
targets = inputs @ rng.normal(size=(4, 2)).astype("float32")
# A stream's last batches may have one sample.
norm = kit.nn.Tanh() if setting("stream") else kit.BatchNorm(8)
model = kit.nn.Sequential(kit.nn.Linear(4, 8), norm, kit.nn.Linear(8, 2))
model.register_buffer("seen", kit.tensor(np.zeros(SAMPLES, "float32")))
optimizer, scheduler, given = kit.adam(model.parameters())
samples = [(x, y, number) for number, (x, y) in enumerate(zip(inputs, targets, strict=True))]
shards = np.split(np.arange(SAMPLES), [5, 40, 41, 90, 100, 101, 101, 117, 120])
stream = paceline.ShardedStream(range(len(shards)), lambda n: [samples[e] for e in shards[n]], 16)
order = list(range(SAMPLES))
job = kit.api.Job(
    model,
    optimizer,
    given,
    data=stream if setting("stream") else samples,
    sampler=order if setting("reweights") else None,
    loaders=int(setting("loaders", 0)),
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
        model.seen.add_(
            kit.tensor(np.bincount(batch.data[2].numpy(), minlength=SAMPLES).astype("float32"))
        )
        dawdle()
        time.sleep(0.15 * (setting("straggler") == WORKER and path("slow").exists()))
    die_on_cue("die", step.number)
    if setting("maps_early"):
        job.map(error, 1)
    optimizer.step()
    optimizer.zero_grad() if kit.name == "torch" else optimizer.clear_grad()
    scheduler.step()
    if setting("reweights") and step.ends_epoch:
        order[:] = [each // 2 for each in order]
    if cue("pauses", step.number):
        job.stop(resume=True)
    if setting("resets") and step.ends_epoch:
        model.seen.zero_()
    if setting("edits") and step.number == int(setting("edits")):
        model[2].bias.detach().add_(100)
    if setting("edits_data") and step.ends_epoch and step.epoch == 0:
        model[2].bias.data.add_(100)
    if cue("spoils", step.number):
        for each in model.parameters():
            each.data.fill_(1e6)
        raise RuntimeError("in an evaluation with other weights")
    if not setting("never_asks") and step.merged and not step.discarded:
        note("merged", f"{step.number} {error()}")
    hold_on_cue(step.number)
write_final(
    weights=weights_of(kit, model),
    seen=model.seen.tolist(),
    error=error(),
    bias=model[2].bias.tolist(),
)
