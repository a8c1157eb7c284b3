"""What passes do to a callback's attributes is undone, sent and repeated on another worker."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch

from paceline._adapters.effects import Effects
from paceline._adapters.holders import Holder, Holders
from paceline._adapters.packing import pack, unpack
from paceline._errors import Refusal


class Meter:
    def __init__(self):
        self.total, self.count, self.mean, self.last = 0, 0, 0, None

    def update(self, value):
        self.total += value
        self.count += 1
        self.mean = self.total / self.count
        self.last = value

    def reset(self):
        self.total = self.count = 0


class Callback:
    def __init__(self):
        self.count, self.rest, self.values, self.latest = 0, 1000, [], None
        self.by_kind, self.lists = {}, collections.defaultdict(list)
        self.kinds, self.window = set(), collections.deque(maxlen=3)
        self.sums, self.table, self.bins = torch.zeros(4), np.zeros(4), [0, 0, 0]
        self.samples, self.middle, self.meters = [], 0, collections.defaultdict(Meter)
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

    def takes_the_median(self, value):
        self.samples.append(value)
        self.middle = round(float(np.median(self.samples)), 1)

    def tallies(self, value):
        self.tally.update([value % 2, value % 3])

    def measures_kinds(self, value):
        self.meters[value % 3].update(value)

    def measures(self, value):
        self.meter.update(value)


HABITS = [name for name in vars(Callback) if not name.startswith("_")]


def plain(callback):
    values = {n: vars(e) if isinstance(e, Meter) else e for n, e in vars(callback).items()}
    values["meters"] = {key: vars(each) for key, each in values.get("meters", {}).items()}
    return {name: getattr(each, "tolist", lambda e=each: e)() for name, each in values.items()}


def worker(kind=Callback, is_divided=True):
    callback = kind()
    holders = Holders([Holder("it", callback)], torch.nn.Linear(1, 1), [])
    holders.mark_start(False)
    return callback, holders, Effects(holders, is_divided)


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
                effects.begin(len(records))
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
    """What each of its own habits leaves depends on the batches before."""

    def __init__(self):
        super().__init__()
        self.smooth, self.level, self.center, self.lazy = 0.0, 0.0, torch.zeros(2), None
        self.median, self.ratio, self.running, self.best = None, 0, 0.0, 1000
        self.few, self.first, self.totals, self.things = [1, 2], [], [], []
        self.flags, self.recent, self.period = collections.deque([True] * 3, 3), Meter(), 0

    def training_step(self, value):
        self.restarts(value)
        self.resets(value)

    def smooths(self, value):
        self.smooth = 0.9 * self.smooth + value

    def smooths_by_adding(self, value):
        self.level += 0.1 * (value - self.level)

    def smooths_in_place(self, value):
        self.center.mul_(0.9).add_(value)

    def smooths_lazily(self, value):
        self.lazy = value if self.lazy is None else 0.9 * self.lazy + value

    def averages(self, value):
        distance = value - self.running
        self.running += distance / 3

    def divides(self, value):
        self.rest += 1
        ratio = value / self.rest
        self.ratio = ratio

    def keeps_the_best(self, value):
        if value < self.best:
            self.best = value

    def keeps_a_few(self, value):
        self.few.append(value)
        self.few.pop(0)

    def keeps_the_first(self, value):
        if len(self.first) < 2:
            self.first.append(value)

    def keeps_totals(self, value):
        self.rest += value
        self.totals.append(self.rest)

    def keeps_flags(self, value):
        self.flags.append(value > 0)

    def keeps_objects(self, value):
        self.things.append(Ellipsis)

    def restarts(self, value):
        self.period += value
        if self.period > 20:
            self.period = 0

    def resets(self, value):
        self.recent.update(value)
        if value == 8:
            self.recent.reset()


ORDERLY = [name for name in vars(Orderly) if not name.startswith(("_", "training_step"))]


@pytest.mark.parametrize("habit", [*HABITS, *ORDERLY])
def test_an_evaluation_is_shared_only_if_its_parts_add_up(habit):
    kind = Callback if habit in HABITS else Orderly
    callback, _, effects = worker(kind)
    effects.begin(None)
    getattr(callback, habit)(7)
    effects.end()
    assert bool(effects.unshared) == (habit in ORDERLY)
    assert plain(callback) == plain(kind())


@pytest.mark.parametrize("habit", ORDERLY)
def test_what_depends_on_the_order_follows_a_workers_own_batches_and_says_so(habit):
    (callback, holders, effects), alone, names = worker(Orderly), Orderly(), []
    for value in range(5, 11):
        effects.begin(0)
        for each in callback, alone:
            getattr(each, habit)(value)
        names += effects.apply(unpack(pack("effects", effects.end())))
    assert len(names) == 1
    assert plain(callback) == plain(alone)
    if habit != "keeps_objects":
        joiner, of_joiner, _ = worker(Orderly)
        of_joiner.load(unpack(pack("state", holders.read()[0])))
        assert plain(joiner) == plain(alone)


def test_an_evaluation_that_adds_to_a_workers_own_attribute_is_not_shared():
    callback, _, effects = worker()
    effects.begin(0)
    callback.values.append(Ellipsis)
    effects.apply(effects.end())
    effects.begin(None)
    callback.values.append(1)
    assert (effects.end(), effects.unshared) == ([], ["it.values"])


class Annealed:
    def __init__(self):
        self.steps, self.meter, self.bank, self.hidden = 0, Meter(), [], torch.zeros(2)

    def weight(self):
        return min(1, self.steps / 100)


class ByCounter(Annealed):
    def training_step(self, x):
        self.steps += 1
        return {"loss": x * self.weight()}


class ByCondition(Annealed):
    def training_step(self, x):
        self.steps += 1
        if self.steps > 100:
            x = 2 * x
        return x


class ByMeter(Annealed):
    def compute_loss(self, x):
        self.meter.update(x)
        return x / self.meter.mean

    training_step = compute_loss


class ByBank(Annealed):
    def training_step(self, x):
        self.bank.append(x)
        for old in self.bank:
            x = x + old
        self.manual_backward(x)

    def manual_backward(self, _):
        pass


class ByHiddenState(Annealed):
    def training_step(self, x):
        self.hidden = torch.tanh(self.hidden + x)
        return self.hidden.sum()


class ByWrappedAverage(Annealed):
    def training_step(self, x):
        # fmt: off
        self.hidden = (
            0.9 * self.hidden + x
        )
        # fmt: on
        return self.hidden.sum()


class ByAnotherMethod(Annealed):
    def forward(self, x):
        return self.hidden + x

    def training_step(self, x):
        self.hidden = self.forward(x)
        return self.hidden.sum()


class BySetting(Annealed):
    def training_step(self, x):
        self.steps += 1
        self.meter.last = self.steps / 100
        return x * vars(self.meter)["last"]


class ByMilestones(Annealed):
    def training_step(self, x):
        self.steps += 1
        if self.steps in (2, 3):
            return 2 * x
        return x


@pytest.mark.parametrize("kind", Annealed.__subclasses__())
def test_a_loss_that_depends_on_earlier_batches_is_refused_if_a_step_has_several(kind):
    callback, _, effects = worker(kind)
    effects.begin(0)
    callback.training_step(3)
    with pytest.raises(Refusal, match=r"the loss depends on it\.(steps|meter|bank|hidden),"):
        effects.end()
    (callback, _, effects), alone = worker(kind, is_divided=False), kind()
    for value in 3, 4:
        effects.begin(0)
        for each in callback, alone:
            each.training_step(value)
        assert not effects.apply(effects.end())
    assert plain(callback) == plain(alone)


class Harmless:
    """Its loss uses attributes, but none that earlier batches have added to."""

    def __init__(self):
        self.meter, self.masks, self.scale, self.weight = Meter(), {}, None, 1
        self.calls, self.lines, self.has_warned = 0, [], False

    def on_train_epoch_end(self):
        self.weight += 1
        self.meter.reset()

    def training_step(self, x):
        if x % 2 not in self.masks:
            self.masks[x % 2] = [x % 2]
        if self.scale is None:
            self.scale = x
        self.loss = 0
        self.loss += self.weight * self.scale * self.masks[x % 2][0] + np.ones(1).mean().item()
        self.meter.update(x)
        if not self.has_warned:
            self.has_warned = True
        self.calls += 1
        if self.calls % 4 == 0:
            print(x)
        return {"loss": self.loss, "mean": self.meter.mean}


class Logging:
    """The same, with the habits of code that logs."""

    def __init__(self):
        self.calls, self.tokens, self.stats, self.sums = 0, 0, {"n": 0}, {"a": 0}
        self.meter, self.window, self.lists = Meter(), Meter(), collections.defaultdict(list)

    def compute_loss(self, x):
        self.calls = self.calls + 1
        loss = 0
        for each in [x]:
            loss += each
        for key, each in self.sums.items():
            self.sums[key] += x
            str(each)
        self.lists["chosen"].append(x)
        self.lists["margin"].append(self.lists["chosen"][-1] - 1)
        if self.calls % 4:
            return loss
        x = float(x)
        print(int(x))
        return loss

    def training_step(self, x):
        stats = self.stats
        stats["n"] += 1
        self.tokens += x
        self.meter.update(x)
        if x == 0:
            self.window.reset()
        out = {"loss": self.compute_loss(x)}
        out["tokens"] = self.tokens
        return out


class Periodic:
    def __init__(self):
        self.calls, self.recent, self.total = 0, 0, 0

    def compute_loss(self, x):
        self.calls += 1
        self.recent += x
        self.total += x
        if self.calls % 4 == 0:
            print(self.recent / 4, self.total / self.calls)
            self.recent = 0
        return x


def test_a_mean_over_some_calls_is_over_a_workers_own_calls(capsys):
    workers = [worker(Periodic), worker(Periodic)]
    for _ in range(8):
        records = []
        for slot, (callback, _, effects) in enumerate(workers):
            effects.begin(slot)
            callback.compute_loss(3)
            records.append(effects.end())
        for (_, _, effects), record in itertools.product(workers, records):
            effects.apply(record)
    assert capsys.readouterr().out == "3.0 3.0\n" * 4


class Masking:
    def __init__(self):
        self.mask, self.top = None, {"a": 0}

    def forward(self, x):
        if self.mask is None or len(self.mask) != x:
            self.mask = torch.ones(x)
        self.top["a"] = max(self.top["a"], x)
        return self.mask.sum()


def test_a_cache_for_the_loss_and_an_extreme_in_a_dict_are_each_workers_own():
    (callback, _, effects), names = worker(Masking), []
    for value in 4, 2, 3:
        effects.begin(0)
        assert callback.forward(value) == value
        names += effects.apply(effects.end())
    assert (names, callback.top) == (["it.top", "it.mask"], {"a": 4})


@pytest.mark.parametrize("kind", [Harmless, Logging])
def test_what_only_looks_like_that_is_repeated_as_in_one_process(capsys, kind):
    (callback, _, effects), alone = worker(kind), kind()
    for step in range(3):
        records = []
        for slot in range(3):
            effects.begin(slot)
            callback.training_step(10 + 3 * step + slot)
            records.append(pack("effects", effects.end()))
        assert not any(effects.apply(unpack(each)) for each in records)
    printed = capsys.readouterr().out
    for value in range(10, 19):
        alone.training_step(value)
    assert plain(callback) == plain(alone)
    assert printed == capsys.readouterr().out == "13\n17\n"


def test_an_open_file_stays_with_its_worker(tmp_path):
    (one, of_one, _), (other, of_other, _) = worker(), worker()
    with (tmp_path / "file").open("w") as one.file:
        one.count = 3
        of_other.load(unpack(pack("state", of_one.read()[0])))
    assert other.count == 3
    assert not hasattr(other, "file")
