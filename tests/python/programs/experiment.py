"""An experiment whose choices come from variables, as if its source were edited between starts."""

import os
import random

from cues import cue, setting, write_final
from kits import kit_of

kit = kit_of(setting("kit"))
kit.seed(0)
layer = getattr(kit.nn, setting("layer", "Tanh"))
model = kit.nn.Sequential(kit.nn.Linear(1, 2), layer(), kit.nn.Linear(2, 1))
optimizer = kit.sgd(model.parameters(), float(setting("rate", 0.01)))
samples = [kit.tensor([index / 8]) for index in range(16)]
random.Random(setting("split") or os.getpid()).shuffle(samples)
last_feature = float(setting("last_feature", 1))
last_feature += kit.api.rank() * float(setting("features_differ", 1e-7))
features = kit.tensor([[1.0, last_feature]])
gain = float(setting("gain", 1))


class Scale(kit.Module):
    def forward(self, x):
        return x * shift


shift = kit.tensor([float(setting("shift", 1))])
model = kit.nn.Sequential(model, Scale())
model.temperature = float(setting("temperature", 1))
job = kit.api.Job(model, optimizer, data=samples, batch_size=4, epochs=int(setting("epochs", 2)))
is_leader_before, rates, weight = job.leader, [], 1
if setting("maps_first"):
    job.map(int, 1)
for step in job.steps():
    if job.mode == "sync":
        model.temperature /= 2
    for batch in step:
        batch.backward((model(batch.data) * features).mean() * gain * weight)
    optimizer.step()
    rates.append(step.lr)
    if step.ends_epoch and setting("decays"):
        weight /= 2
    # No comparison of the replicas follows this step, which could fail the job first.
    if step.number == 4 and job.leader:
        if setting("validates"):
            model.eval()
        if setting("leader_anneals"):
            model.temperature /= 2
    if cue("stop", step.number):
        job.stop()
leads = {"is_leader_before": is_leader_before, "is_leader": job.leader}
write_final(rates=rates, temperature=model.temperature, **leads)
