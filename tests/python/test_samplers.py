"""Samplers, batch samplers and DataLoaders give one order for all workers."""

import collections
import itertools
import os
import random

import numpy as np
import pytest
import sampled
from jobs import program, small_job

from paceline import Refusal

WAYS = ["weighted", "budget", "counting", "mining", "loader"]


def passes_of(kit, **settings):
    settings = {"data": range(24), "micro_batch": None, "steps": None, "epochs": 2} | settings
    job, *_ = small_job(kit, **settings)
    return [[batch.indices for batch in step] for step in job.steps()]


def flat(steps):
    return [index for step in steps for batch in step for index in batch]


@pytest.mark.parametrize("way", WAYS)
def test_each_drawn_sample_counts_once(kit, way):
    counts, drawn, _ = sampled.train(kit, way)
    assert counts == [drawn.count(index) for index in range(sampled.SAMPLES)]
    if way == "weighted":
        by_weight = collections.Counter(index % 3 for index in drawn)
        assert by_weight[0] < by_weight[1] < by_weight[2]
        assert len(drawn) == 48 * sampled.EPOCHS
    else:
        assert counts == [sampled.EPOCHS] * sampled.SAMPLES


@pytest.mark.parametrize(
    "way",
    ["budget", "mining", *(pytest.param(w, marks=pytest.mark.full) for w in WAYS[::2])],
)
def test_a_kill_a_join_and_a_resume_change_no_bit(lab, other_lab, torch_kit, way):
    settings = {"program": program("sampled"), "kit": "torch", "way": way}
    lab.slow_down()
    lab.run("--exact", workers=2, kill="n0.1:7", pause="*:16", **settings).wait()
    assert (lab.status()["step"], len(lab.events("worker_died"))) == (17, 1)
    lab.drop_finals()
    lab.speed_up()
    lab.run("--exact", **settings).wait()
    other_lab.start(*settings.pop("program"), PACELINE_EXACT=1, **settings).wait()
    assert lab.take_finals()["n0.0"] == other_lab.take_finals()["solo"]
    assert not lab.events("replica_drift")


def test_a_sampler_is_told_its_epoch_and_needs_no_length_of_the_data(kit):
    class Letters:
        def set_epoch(self, epoch):
            self.first = epoch

        def __iter__(self):
            return iter("abcde"[self.first :] + "abcde"[: self.first])

    class Codes:
        def __getitem__(self, letter):
            return ord(letter)

    steps = passes_of(kit, data=Codes(), sampler=Letters(), batch_size=4, micro_batch=2)
    assert steps == [[["a", "b"], ["c", "d"]], [["e"]], [["b", "c"], ["d", "e"]], [["a"]]]


def test_a_batch_samplers_batches_are_the_passes(kit):
    batches = [[0, 1, 2], [3], [4, 5], [6, 7], [8, 9]]
    steps = passes_of(kit, batch_sampler=batches, batch_size=4, epochs=1)
    assert steps == [batches[:2], batches[2:4], batches[4:]]


def test_a_loader_gives_its_order_its_passes_and_its_collate_function(kit):
    data, seen = sampled.dataset_of(kit), []
    loader = kit.data.DataLoader(
        data, batch_size=7, drop_last=True, collate_fn=lambda s: np.float32(s)[:, :2]
    )
    job, *_ = small_job(kit, data=loader, batch_size=14, micro_batch=None, steps=None, epochs=1)
    for step in job.steps():
        seen += [(batch.indices, tuple(batch.data.shape)) for batch in step]
    assert seen == [(list(range(n, n + 7)), (7, 2)) for n in range(0, 56, 7)]


def test_a_distributed_sampler_stands_for_the_order_of_all_ranks(kit):
    data = sampled.dataset_of(kit)
    if kit.name == "torch":
        loader = kit.data.DataLoader(data, 4, sampler=kit.data.DistributedSampler(data, 7, 3))
    else:
        batches = kit.data.DistributedBatchSampler(data, 4, 7, 3, shuffle=True)
        loader = kit.data.DataLoader(data, batch_sampler=batches)
    assert passes_of(kit, data=loader) == passes_of(kit, data=data, micro_batch=4)


def test_another_seed_gives_another_order(torch_kit):
    def order(seed):
        own = torch_kit.core.Generator()
        sampler = torch_kit.data.SubsetRandomSampler(range(0, 24, 2), own)
        return flat(passes_of(torch_kit, sampler=sampler, seed=seed))

    assert order(0) == order(0) != order(1)
    assert order(0)[:12] != order(0)[12:]


class Unseeded:
    def __iter__(self):
        return iter(random.Random(os.urandom(8)).sample(range(24), 24))


class Growing:
    def set_epoch(self, epoch):
        self.length = 8 + epoch

    def __iter__(self):
        return iter(range(self.length))


class Endless:
    def __iter__(self):
        return itertools.repeat(0)


class OfOneRank(list):
    num_replicas = 2


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"sampler": Unseeded()}, Refusal, "another order each time"),
        ({"sampler": Growing()}, Refusal, "9 samples in epoch 1, and 8 in the first"),
        ({"sampler": Endless()}, Refusal, "seems to have no end"),
        ({"sampler": OfOneRank([0])}, ValueError, "only one rank's samples"),
        ({"sampler": iter([0])}, TypeError, "__iter__ starts an epoch"),
        ({"sampler": []}, ValueError, "gives nothing"),
        ({"sampler": [0], "batch_sampler": [[0]]}, TypeError, "give one of them"),
        ({"sampler": [0], "data": iter([0])}, TypeError, "this is a stream"),
        ({"batch_sampler": [[0]], "micro_batch": 2}, ValueError, "which are the passes"),
    ],
)
def test_what_cannot_give_one_order_is_refused(torch_kit, settings, error, message):
    with pytest.raises(error, match=message):
        passes_of(torch_kit, **settings)


@pytest.mark.parametrize("kind", [int, str])
def test_an_epoch_goes_on_in_its_order_or_not_at_all(torch_kit, kind):
    sampler = list(map(kind, range(24)))
    job, *_ = small_job(torch_kit, data=dict.fromkeys(sampler, 0), sampler=sampler)
    part = job._engine.replica.state.parts["(order of the data)"]
    steps = job.steps()
    list(next(steps))
    sampler.reverse()
    part.set(part.get())
    if kind is int:
        assert [n for batch in next(steps) for n in batch.indices] == list(range(8, 16))
    else:
        with pytest.raises(Refusal, match="another order for epoch 0"):
            list(next(steps))


class Curriculum:
    """It counts its epochs, though the first two look alike."""

    def __init__(self):
        self.epochs, self.shift = 0, 0

    def __iter__(self):
        self.epochs += 1
        return iter([self.shift + self.epochs // 3] * 8)


def test_a_sampler_that_counts_its_epochs_still_follows_the_script(torch_kit):
    sampler, seen = Curriculum(), []
    job, *_ = small_job(torch_kit, data=range(50), sampler=sampler, steps=6)
    for step in job.steps():
        sampler.shift = 10 * (step.epoch // 2)
        seen += {index for batch in step for index in batch.indices}
    assert seen == [0, 0, 11, 11, 21, 22]


def test_epochs_of_more_or_fewer_batches_have_them_all_and_no_empty_step(torch_kit):
    class Uneven:
        def set_epoch(self, epoch):
            self.count = [6, 6, 6, 6, 3, 11][epoch]

        def __iter__(self):
            return (list(each) for each in np.array_split(np.arange(21), self.count))

    steps = passes_of(torch_kit, batch_sampler=Uneven(), batch_size=None, epochs=6)
    assert all(steps)
    assert sorted(flat(steps)) == sorted([*range(21)] * 6)


def test_a_loader_whose_own_code_would_not_run_is_refused(torch_kit):
    class Scaled(torch_kit.data.DataLoader):
        def __iter__(self):
            return (each / 255 for each in super().__iter__())

    def start(number):
        random.seed(number)
        os.chdir("/")

    with pytest.raises(TypeError, match="with its own __iter__"):
        passes_of(torch_kit, data=Scaled(range(24), 4))
    with pytest.raises(TypeError, match="with a worker_init_fn"):
        passes_of(torch_kit, data=torch_kit.data.DataLoader(range(24), 4, worker_init_fn=start))
    seeded = torch_kit.data.DataLoader(range(24), 4, worker_init_fn=np.random.seed)
    assert flat(passes_of(torch_kit, data=seeded)) == [*range(24)] * 2


def test_in_async_mode_each_drawn_sample_counts_once(lab, torch_kit):
    settings = {"program": program("sampled"), "kit": "torch", "way": "budget"}
    lab.run("--mode", "async", "--servers", 1, workers=2, **settings).wait()
    for final in lab.take_finals().values():
        assert final["counts"] == [sampled.EPOCHS] * sampled.SAMPLES
