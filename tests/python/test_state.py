"""What travels, and what leaving the loop does to it."""

import collections
import dataclasses
import enum
import io
import math
import pathlib
import random

import numpy as np
import pytest
import tqdm
from jobs import assert_close, points, run_inner, small_job, square_loss
from kits import kit_of, weights_of
from trainer import Trainer

import paceline
from paceline._replica import tree


class Box:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def random_value(rng, kit, depth=0):
    shape = [rng.randrange(4) for _ in range(rng.randrange(3))]
    array = np.arange(math.prod(shape)).reshape(shape)
    leaves = [
        *(None, True, -(2**63), 2**63, -(3**99), math.inf, -0.0, math.nan, 1 + 2j),
        *("", "naïve", "a\0b", "\udc80", np.float64(0.1), np.uint32(7), np.bool_(True)),
        np.asarray(array.astype(rng.choice(["u2", ">f4", "?", "u8"]))).T,
        kit.tensor(np.asarray(array.astype(rng.choice(["f2", "f8", "i1", "?"])))),
    ]
    if depth == 3 or rng.random() < 0.3:
        return rng.choice(leaves)
    items = [random_value(rng, kit, depth + 1) for _ in range(rng.randrange(5))]
    keys = rng.sample([0, -1, 7, "0", "a/b", "", "é"], len(items))
    return rng.choice([items, tuple(items), dict(zip(keys, items, strict=True))])


def spell(value):
    if isinstance(value, dict):
        return [(key, spell(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [spell(item) for item in value]
    if hasattr(value, "shape"):
        array = value.numpy() if hasattr(value, "numpy") else value
        return type(value), array.dtype.name, array.shape, array.tolist()
    return repr(value)


def test_every_allowed_value_comes_back_the_same(kit):
    values = [random_value(random.Random(seed), kit) for seed in range(150)]
    job, _, _ = small_job(kit, state={"box": Box(values)})
    assert spell(job.map(values.__getitem__, len(values))) == spell(values)


Pair = collections.namedtuple("Pair", "a b")
Stage = enum.IntEnum("Stage", "WARM_UP DECAY")


@dataclasses.dataclass(frozen=True)
class Best:
    score: float
    stage: Stage


def test_ordinary_values_come_back_with_their_classes(kit):
    values = [b"\0a", bytearray(b"b"), b"", {3, "a"}, frozenset([(1, 2)]), range(1, 9, 2)]
    values += [collections.deque([1, 2], 2), pathlib.Path("a/b"), np.dtype("f2"), kit.core.bfloat16]
    values += [Pair(1, Pair("a", None)), Best(0.5, Stage.DECAY), {1.5: 0, (1, 2): 1, None: 2}]
    values += [{True: 1}, {"__paceline__": 1}, collections.Counter("aab")]
    values += [collections.defaultdict(list, a=[1]), collections.OrderedDict(b=1, a=2)]
    job, _, _ = small_job(kit, state={"box": Box(values)})
    ((back, file),) = job.map(lambda _: [values, io.BytesIO(b"recipe")], 1)
    assert back == values
    assert [type(each) for each in back] == [type(each) for each in values]
    assert (back[6].maxlen, back[11].stage.name, file.read()) == (2, "DECAY", b"recipe")


def test_a_checkpoint_can_name_no_class_that_runs_code(kit):
    framework = kit.api.Job._framework_class()
    for value in (Best(0.5, Stage.DECAY), [Pair(1, 2)]):
        data = tree.encode("value", value, framework)
        forged = data.replace(b":Best", b":Box").replace(b":Pair", b":Box")
        with pytest.raises(ValueError, match="Box, which this script has not imported"):
            tree.decode(forged, framework)


def test_containers_get_their_classes_back():
    pair = collections.namedtuple("Pair", "a b")
    own = {"counts": collections.Counter([1]), "pairs": [pair(1, 2)]}
    styled = tree.restore_classes({"counts": {5: 2}, "pairs": [(3, 4)]}, own)
    assert (list(styled["counts"].elements()), styled["pairs"][0].b) == ([5, 5], 4)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"box": Box([1, {"f": print}])}, r"box\['value'\]\[1\]\['f'\] is a builtin_function"),
        ({"box": Box(np.array(["a"]))}, "ndarray of <U1, which cannot travel"),
        ({"box": Box(Box(1))}, "is a Box, which cannot travel"),
        ({"best": 0.5}, "best is a float; give it the methods state_dict"),
        ({"model": Box(1)}, "the name 'model'"),
    ],
)
def test_the_job_checks_the_state_when_it_is_made(kit, state, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small_job(kit, state=state)


def test_a_map_leaves_no_trace_and_is_seeded(kit):
    def call(number):
        model.train() if number else model.eval()
        model(kit.core.rand([4, 3]))
        return number, random.random()

    results = []
    for count in (3, 1):
        job, model, optimizer = small_job(
            kit, kit.nn.Sequential(kit.BatchNorm(3), kit.nn.Linear(3, 2))
        )
        for step in job.steps():
            for _ in step:
                with pytest.raises(paceline.Error, match="inside the inner loop"):
                    job.map(call, 1)
            before = weights_of(kit, model)
            values = job.map(call, count)
            assert [value[0] for value in values] == list(range(count))
            assert (model[0].training, weights_of(kit, model)) == (True, before)
            optimizer.step()
        results.append((values[0], random.random()))
    assert results[0] == results[1]
    assert job.map(call, 0) == []


@pytest.mark.parametrize("way", ["break_both", "break_inner", "break_unapplied", "evaluate"])
def test_no_way_of_leaving_changes_the_result(kit, way, tmp_path, monkeypatch):
    undisturbed = Trainer(kit, steps=7).run()
    monkeypatch.setenv("TEST_DIR", str(tmp_path))
    monkeypatch.setenv(f"TEST_{way.upper()}", "solo:4")
    (tmp_path / "release").touch()
    assert Trainer(kit, steps=7).run() == undisturbed
    assert (tmp_path / f"{way}-solo").exists()


def test_a_step_is_applied_once_the_optimizer_has_stepped(kit):
    job, model, optimizer = small_job(kit, steps=4)
    numbers, slots = [], []
    for steps_too in (False, True, True, False):
        for step in job.steps():
            numbers.append(step.number)
            slots.append(len([b.backward(square_loss(model, b.data)) for b in step]))
            assert model.weight.grad is not None
            if steps_too:
                optimizer.step()
            break
    assert (numbers, slots) == ([0, 0, 1, 2], [3, 0, 3, 3])


def test_stop_ends_the_loop_and_it_stays_ended(kit):
    job, model, optimizer = small_job(kit, steps=9)
    for step in job.steps():
        run_inner(step, model)
        optimizer.step()
        if step.number == 2:
            job.stop()
    assert (step.number, job.finished, job.leader, list(job.steps())) == (2, False, True, [])


def test_a_break_is_noticed_while_a_progress_bar_is_kept(kit):
    job, model, optimizer = small_job(kit)
    bar = tqdm.tqdm(job.steps(), disable=True)
    for step in bar:
        run_inner(step, model)
        optimizer.step()
        break
    assert job._engine.step is None
    assert next(job.steps()).number == 1


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_skipped_step_is_applied_once_the_scheduler_has_stepped(kit):
    model = kit.nn.Linear(3, 2)
    optimizer, scheduler, given = kit.adam(model.parameters())
    job = kit.api.Job(model, optimizer, given, data=points(), batch_size=8, steps=3)
    for number in range(2):
        for step in job.steps():
            assert step.number == number
            run_inner(step, model)
            scheduler.step()
            break


def test_a_step_whose_inner_loop_is_left_undoes_changes_to_the_model(kit):
    job, model, _ = small_job(kit, steps=2)
    before, losses = kit.array(model.bias), []
    for step in job.steps():
        for batch in step:
            batch.backward(square_loss(model, batch.data))
            if len(losses) == 1:
                break
        assert step.discarded == (len(losses) == 1)
        losses.append(step.loss)
        model.bias.detach().add_(kit.core.ones([2]))
    assert losses[0] == losses[1] != losses[2]
    assert_close(kit.array(model.bias), before + 2)


def test_paddles_warm_restarts_keep_their_place_in_the_cycle():
    kit = kit_of("paddle")

    def make():
        model = kit.nn.Linear(3, 2)
        scheduler = kit.core.optimizer.lr.CosineAnnealingWarmRestarts(0.1, T_0=2, T_mult=2)
        job = kit.api.Job(
            model, kit.sgd(model.parameters(), scheduler), data=[0], batch_size=1, steps=1
        )
        return scheduler, job._engine.replica.state.parts["optimizer"]

    (first, saved), (second, loaded) = make(), make()
    for _ in range(3):
        first.step()
    loaded.set(saved.get())
    first.step()
    second.step()
    assert first() == second()
