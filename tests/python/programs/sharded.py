"""A model that counts the samples of a sharded stream, and has weights that follow their order."""

import itertools
import os
import signal

import numpy as np
from cues import await_file, cue, dawdle, path, setting, write_final
from kits import kit_of, weights_of

import paceline

EPOCHS = 2
LENGTHS = {
    "uneven": [150, 0, 37, 64, 1, 0, 90, 128, 5, 70, 33],
    "few": [301, 130],
    "many": [number % 7 // 5 for number in range(2000)],
}


def sample_of(number):
    return {"id": number, "x": np.float32([np.sin(number), np.cos(number)])}


class Resumable:
    def __init__(self, begin, end):
        self.next, self.end = begin, end

    def __iter__(self):
        while self.next < self.end:
            self.next += 1
            yield sample_of(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def stream_of(lengths, way="plain", shuffle_buffer=80):
    ends = [0, *itertools.accumulate(lengths)]
    if way == "hugging_face":
        import datasets

        def rows(shards):
            for shard in shards:
                yield from ({"id": number} for number in range(ends[shard], ends[shard + 1]))

        shards = {"shards": list(range(len(lengths)))}
        whole = datasets.IterableDataset.from_generator(rows, gen_kwargs=shards)
        return whole.map(lambda row: sample_of(row["id"]))

    def read(shard):
        source = Resumable(ends[shard], ends[shard + 1])
        return source if way == "resumable" else iter(source)

    return paceline.ShardedStream(range(len(lengths)), read, shuffle_buffer)


def train(kit, data, total, epochs=EPOCHS, **settings):
    class Counter(kit.Module):
        def __init__(self):
            super().__init__()
            self.linear = kit.nn.Linear(2, 1)
            self.register_buffer("counts", kit.tensor(np.zeros((3, total), "float32")))

        def forward(self, batch, epoch):
            seen = np.zeros((3, total), "float32")
            np.add.at(seen[epoch], np.asarray(batch["id"]), 1)
            self.counts.add_(kit.tensor(seen))
            return ((self.linear(batch["x"]) - batch["x"][:, :1] ** 2) ** 2).mean()

    kit.seed(0)
    model = Counter()
    optimizer = kit.sgd(model.parameters(), 0.05, 0.9)
    settings = {"batch_size": 24, "micro_batch": 6, "epochs": epochs, **settings}
    job = kit.api.Job(model, optimizer, data=data, buffers={"counts": "sum"}, **settings)
    ends = []
    for step in job.steps():
        for batch in step:
            if cue("kill", step.number):
                os.kill(os.getpid(), signal.SIGKILL)
            if cue("freeze", step.number):
                await_file("release")
            dawdle()
            batch.backward(model(batch.data, step.epoch))
        optimizer.step()
        ends += [step.number] * step.ends_epoch
        if cue("pause", step.number):
            job.stop(resume=True)
    weights = weights_of(kit, model)
    return {
        "counts": weights.pop("counts"),
        "weights": weights,
        "ends": ends,
        "finished": job.finished,
    }


if __name__ == "__main__":
    lengths = list(LENGTHS[setting("shards", "uneven")])
    lengths[2 % len(lengths)] += path("grown").exists()
    stream = stream_of(lengths, setting("way", "plain"), int(setting("shuffle_buffer", 80)))
    settings = {"loaders": int(setting("loaders", 0)), "epochs": int(setting("epochs", EPOCHS))}
    write_final(
        **train(
            kit_of(setting("kit")),
            stream,
            sum(LENGTHS[setting("shards", "uneven")]) + 1,
            **settings,
        )
    )
