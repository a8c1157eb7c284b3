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
        self.total, self.count, self.mean, self.last = 0, 0, 0, None

    def update(self, value):
        self.total += value
        self.count += 1
        self.mean = self.total / self.count
        self.last = value


class Callback:
    def __init__(self):
        self.count, self.rest, self.values, self.latest = 0, 1000, [], None
        self.by_kind, self.lists = {}, collections.defaultdict(list)
        self.kinds, self.window = set(), collections.deque(maxlen=3)
        self.sums, self.table, self.bins = torch.zeros(4), np.zeros(4), [0, 0, 0]
        self.meter, self.tally = Meter(), collections.Counter()
        self.rows, self.array, self.most, self.least = None, np.zeros(0), 0, torch.tensor(99)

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

    def joins(self, value):
        row = torch.tensor([[value, 1]])
        self.rows = row if self.rows is None else torch.cat([self.rows, row], dim=0)
        self.array = np.append(self.array, value)

    def compares(self, value):
        self.most = max(self.most, value * 37 % 101)
        self.least = torch.minimum(torch.tensor(value * 37 % 101), self.least)

    def tallies(self, value):
        self.tally.update([value % 2, value % 3])

    def measures(self, value):
        self.meter.update(value)


HABITS = [name for name in vars(Callback) if not name.startswith("_")]


def plain(callback):
    values = vars(callback) | {"meter": vars(callback.meter), "window": list(callback.window)}
    return {name: getattr(each, "tolist", lambda e=each: e)() for name, each in values.items()}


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


class Orderly(Callback):
    def __init__(self):
        super().__init__()
        self.smooth, self.median, self.few = 0.0, None, [1, 2]

    def smooths(self, value):
        self.smooth = 0.9 * self.smooth + value

    def divides(self, value):
        self.values.append(value)
        self.median = np.median(self.values)

    def keeps_a_few(self, value):
        self.few.append(value)
        self.few.pop(0)

    def keeps_objects(self, value):
        self.values.append(object())


@pytest.mark.parametrize("habit", [*HABITS, "smooths", "divides", "keeps_a_few", "keeps_objects"])
def test_an_evaluation_is_shared_only_if_its_parts_add_up(habit):
    callback = Orderly()
    effects = Effects(Holders([Holder("it", callback)], torch.nn.Linear(1, 1), []))
    effects.begin()
    getattr(callback, habit)(7)
    effects.end(is_evaluation=True)
    assert bool(effects.unshared) == (habit not in HABITS)
    assert plain(callback) == plain(Orderly())


def test_an_open_file_stays_with_its_worker(tmp_path):
    (one, of_one, _), (other, of_other, _) = worker(), worker()
    with (tmp_path / "file").open("w") as one.file:
        one.count = 3
        of_other.load(unpack(pack("state", of_one.read()[0])))
    assert other.count == 3
    assert not hasattr(other, "file")
