"""A model whose weights count the samples that a sampler draws."""

import os
import random
import signal

import numpy as np
from cues import WORKER, await_file, cue, dawdle, path, setting, write_final
from kits import kit_of

SAMPLES, EPOCHS = 60, 6
LENGTHS = np.random.default_rng(0).integers(1, 10, SAMPLES)


def dataset_of(kit):
    class Numbers(kit.data.Dataset):
        def __len__(self):
            return SAMPLES

        def __getitem__(self, index):
            return np.float32(np.arange(SAMPLES) == index)

    return Numbers()


class Budget:
    """Fills each batch up to a number of tokens, so the epochs differ in their batches."""

    def __iter__(self):
        batch = []
        for index in random.sample(range(SAMPLES), SAMPLES):
            if sum(LENGTHS[[*batch, index]]) > 16:
                yield batch
                batch = []
            batch.append(index)
        yield batch


class Counting:
    """Counts its epochs by itself."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(SAMPLES))


class Mining:
    """The script changes it in every step."""

    def __init__(self):
        self.values = {"turn": 0}

    def __iter__(self):
        return iter(np.roll(np.arange(SAMPLES), self.values["turn"]))

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def train(kit, way):
    model = kit.nn.Linear(SAMPLES, 1)
    model.weight.detach().zero_()
    # Its bits follow the order in which the samples were added up.
    model.bias.detach().zero_()
    optimizer, data, mining = kit.sgd(model.parameters(), 1.0), dataset_of(kit), Mining()
    weighted = kit.data.WeightedRandomSampler([1.0 + n % 3 for n in range(SAMPLES)], 48)
    given = {
        "weighted": {"sampler": weighted},
        "budget": {"batch_sampler": Budget(), "loaders": 1},
        "counting": {"sampler": Counting()},
        "mining": {"sampler": mining, "state": {"sampler": mining}},
        "loader": {"data": kit.data.DataLoader(data, batch_size=3, shuffle=True)},
    }
    job = kit.api.Job(model, optimizer, **{"data": data} | given[way], batch_size=12, epochs=EPOCHS)
    drawn = []
    for step in job.steps():
        if cue("kill", step.number):
            os.kill(os.getpid(), signal.SIGKILL)
        if setting("kill") and step.number == 9:
            await_file("restarted")
        for batch in step:
            # A weight's gradient is its sample's share of the step.
            pull = kit.tensor(np.float32(np.sin(batch.indices)))
            bias = model.bias
            batch.backward((bias - model(batch.data)).mean() + ((bias - pull) ** 2).mean() / 3)
            drawn += batch.indices
        shares = kit.gradient(model.weight)
        size = 12 if way == "weighted" else -1 / shares[shares != 0].max()
        kit.set_gradient(model.weight, np.round(shares * size))
        optimizer.step()
        kit.zero_grad(optimizer)
        mining.values["turn"] += 7
        dawdle()
        if cue("pause", step.number):
            job.stop(resume=True)
    return kit.array(model.weight).ravel().tolist(), drawn, model.bias.item()


if __name__ == "__main__":
    if path(f"kill-{WORKER}").exists():
        path("restarted").touch()
    counts, _, bias = train(kit_of(setting("kit")), setting("way"))
    write_final(counts=counts, bias=bias)
