"""Models that count the items of their workers' own streams, under a Job and under DataParallel."""

import os
import random
import signal
import time

import numpy as np
from cues import await_file, cue, dawdle, path, setting, write_final
from kits import kit_of, weights_of

ITEMS, EPOCHS, BATCH = 60, 3, 2


def batches_of(items):
    return [np.array(items[at : at + BATCH]) for at in range(0, len(items), BATCH)]


class Shuffled:
    """All ranks shuffle alike, with the script's seed, and then take turns."""

    def __init__(self, kit):
        self.rank, self.ranks = kit.api.rank(), kit.api.world_size()

    def items(self):
        return random.sample(range(ITEMS), ITEMS)[self.rank :: self.ranks]

    def __iter__(self):
        for batch in batches_of(self.items()):
            with path(f"read-{self.rank}").open("a") as reads:
                reads.write(".")
            yield batch


class Unseeded(Shuffled):
    def items(self):
        own = range(self.rank, ITEMS, self.ranks)
        return random.sample(own, len(own))


class Unrepeatable(Shuffled):
    def items(self):
        own = range(self.rank, ITEMS, self.ranks)
        return random.SystemRandom().sample(own, len(own))


class Whole(Shuffled):
    def items(self):
        return list(range(ITEMS))


class WholeAndShuffledApart(Shuffled):
    def items(self):
        return random.Random(self.rank).sample(range(ITEMS), ITEMS)


class Resumable(Shuffled):
    """Begins each epoch at the state that was loaded, as some libraries' streams do."""

    start = given = 0

    def __iter__(self):
        self.given = self.start
        for batch in batches_of(range(self.rank, ITEMS, self.ranks))[self.start :]:
            with path(f"read-{self.rank}").open("a") as reads:
                reads.write(".")
            time.sleep(0.03)
            self.given += 1
            yield batch

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = self.given = state["given"]


class Counting(Shuffled):
    """Its state has its epoch, on which the ranks must agree."""

    epoch = given = 0

    def __iter__(self):
        items = random.Random(self.epoch).sample(range(ITEMS), ITEMS)[self.rank :: self.ranks]
        for batch in batches_of(items)[self.given :]:
            self.given += 1
            yield batch
        self.epoch, self.given = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "given": self.given}

    def load_state_dict(self, state):
        self.epoch, self.given = state["epoch"], state["given"]


def loader(kit):
    class Items(kit.data.IterableDataset):
        def __iter__(self):
            return iter(Unseeded(kit).items())

    return kit.data.DataLoader(Items(), BATCH, num_workers=1, persistent_workers=True)


class Lossy(Resumable):
    """Its state leaves a buffer out."""

    def state_dict(self):
        return {"given": self.given + 3 * (self.given > 0)}


class Failing(Resumable):
    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            if number == 4 and self.rank == 1 and not path("repaired").exists():
                raise OSError("the disk is gone")
            yield batch


def hugging_face(kit):
    import datasets

    own = list(range(kit.api.rank(), ITEMS, kit.api.world_size()))
    return datasets.Dataset.from_dict({"id": own}).to_iterable_dataset().batch(BATCH)


def stream_of(kit):
    way = setting("way", "Shuffled")
    if way != "Unseeded":
        random.seed(0)
    return globals()[way](kit)


def hot(ids, epoch=0):
    counts = np.zeros((EPOCHS, ITEMS), "float32")
    np.add.at(counts[epoch], np.asarray(ids["id"] if isinstance(ids, dict) else ids), 1)
    return counts


def act_on_cues(number):
    if cue("kill", number):
        os.kill(os.getpid(), signal.SIGKILL)
    if cue("freeze", number):
        await_file("release")
    dawdle()


def with_job(kit):
    model, stream = kit.nn.Linear(1, 1), stream_of(kit)
    model.register_buffer("counts", kit.tensor(hot([0]) * 0))
    optimizer = kit.sgd(model.parameters())
    settings = {"epochs": int(setting("epochs", EPOCHS)), "buffers": {"counts": "sum"}}
    state = {"data": stream} if setting("as_state") else None
    job = kit.api.Job(model, optimizer, data=stream, state=state, **settings)
    for step in job.steps():
        for batch in step:
            act_on_cues(step.number)
            model.counts.add_(kit.tensor(hot(batch.data)))
            batch.backward(model(kit.tensor(np.ones((1, 1), "float32"))).mean(), weight=1)
        optimizer.step()
        if cue("pause", step.number):
            job.stop(resume=True)
    return {"counts": weights_of(kit, model)["counts"][0], "finished": job.finished}


def with_wrapper(kit):
    """An item's weight is its epoch's rate, times how often it has counted."""

    class Counter(kit.Module):
        def __init__(self):
            super().__init__()
            self.table = kit.nn.Embedding(EPOCHS, ITEMS)
            self.table.load_state_dict({"weight": kit.tensor(hot([0]) * 0)})

        def forward(self, ids, epoch):
            return -(self.table.weight * kit.tensor(hot(ids, epoch))).sum()

    model = Counter()
    if kit.name == "torch":
        optimizer = kit.sgd(model.parameters(), 1)
        scheduler = kit.core.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        given = {"scheduler": scheduler} if setting("schedule", "given") == "given" else {}
    else:
        scheduler, given = kit.core.optimizer.lr.ExponentialDecay(1.0, 0.5), {}
        optimizer = kit.sgd(model.parameters(), scheduler)
    parallel = kit.api.DataParallel(model, optimizer, **given)
    loader = stream_of(kit) if setting("unhelped") else parallel.batches(stream_of(kit))
    accumulated, caught_up = int(setting("accumulated", 1)), 0
    for epoch in range(EPOCHS):
        for number, ids in enumerate(loader):
            if not parallel.is_catching_up:
                act_on_cues(parallel.step_number)
            parallel.scale_loss(parallel(ids, epoch)).backward()
            if (number + 1) % accumulated:
                continue
            caught_up += not parallel.apply_collective_grads()
            if (gradient := kit.gradient(model.table.weight)) is not None:
                kit.set_gradient(model.table.weight, np.sign(gradient))
            optimizer.step()
            kit.zero_grad(optimizer)
            drawn = random.random()
            if setting("schedule") == "each_step":
                scheduler.step()
        scheduler.step()
        if setting("validates") and not parallel.is_catching_up:
            with kit.core.no_grad():
                assert len(list(parallel.batches(range(3)))) == 3
    counts = weights_of(kit, model)["table.weight"]
    return {
        "counts": counts,
        "caught_up": caught_up,
        "epochs": scheduler.last_epoch,
        "drawn": drawn,
    }


if __name__ == "__main__":
    kit = kit_of(setting("kit"))
    if setting("start"):
        path(f"started-{kit.api.rank()}-of-{kit.api.world_size()}").touch()
        await_file("start")
    write_final(**(with_wrapper if setting("wrapper") else with_job)(kit))
