"""What passes do to a callback's attributes is undone, sent and repeated on another worker."""

import collections
import random

import numpy as np
import pytest
import torch

from paceline._adapters.effects import Effects
from paceline._adapters.holders import Holder, Holders
from paceline._adapters.packing import pack, unpack


class Meter:
    def __init__(self):
        self.total, self.last = 0, None

    def update(self, value):
        self.total += value
        self.last = value


class Callback:
    def __init__(self):
        self.count, self.rest, self.values, self.latest = 0, 1000, [], None
        self.by_kind, self.lists = {}, collections.defaultdict(list)
        self.kinds, self.window = set(), collections.deque(maxlen=3)
        self.sums, self.table, self.bins = torch.zeros(4), np.zeros(4), [0, 0, 0]
        self.meter = Meter()

    def counts(self, value):
        self.count += value
        self.rest = self.rest - value

    def appends(self, value):
        self.values.append(value)
        self.lists[value % 3].append(value)

    def slides(self, value):
        self.window.append(value)

    def assigns(self, value):
        self.latest = [value, str(value)]

    def counts_kinds(self, value):
        self.by_kind[value % 4] = self.by_kind.get(value % 4, 0) + 1
        self.kinds.add(value % 5)
        self.bins[value % 3] += 1

    def adds_in_place(self, value):
        self.sums[value % 4] += value

    def fills_in(self, value):
        self.table[value % 4] = value + 1000

    def measures(self, value):
        self.meter.update(value)


HABITS = [name for name in vars(Callback) if not name.startswith("_")]


def plain(callback):
    values = vars(callback) | {"meter": vars(callback.meter), "window": list(callback.window)}
    return values | {"sums": callback.sums.tolist(), "table": callback.table.tolist()}


def worker():
    callback = Callback()
    holders = Holders([Holder("it", callback)], torch.nn.Linear(1, 1), [])
    holders.mark_start(False)
    return callback, holders, Effects(holders)


@pytest.mark.parametrize("seed", range(20))
def test_workers_end_like_one_process_whatever_is_lost_or_joins(seed):
    rng, alone, workers = random.Random(seed), Callback(), [worker(), worker()]
    values = iter(range(1, 10**6))
    for _ in range(8):
        records = []
        for _ in range(rng.randint(1, 5)):
            calls = [(habit, next(values)) for habit in rng.choices(HABITS, k=rng.randint(0, 4))]
            for _ in range(rng.randint(1, 2)):
                callback, _, effects = rng.choice(workers)
                effects.begin()
                for habit, value in calls:
                    getattr(callback, habit)(value)
                record = pack("effects", effects.end())
            records.append(record)
            for habit, value in calls:
                getattr(alone, habit)(value)
        for _, _, effects in workers:
            for record in records:
                effects.apply(unpack(record))
        if rng.random() < 0.3:
            workers.append(worker())
            for contents in unpack(pack("state", list(workers[0][1].read()))):
                workers[-1][1].load(contents)
        for callback, _, _ in workers:
            assert plain(callback) == plain(alone)


def test_an_open_file_stays_with_its_worker(tmp_path):
    (one, of_one, _), (other, of_other, _) = worker(), worker()
    with (tmp_path / "file").open("w") as one.file:
        one.count = 3
        of_other.load(unpack(pack("state", of_one.read()[0])))
    assert other.count == 3
    assert not hasattr(other, "file")
