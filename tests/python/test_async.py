"""Async mode, against the frameworks' own optimizers and schedules."""

import json
import re
import sys

import numpy as np
import pytest
from harness import ROOT
from jobs import assert_close, points, program, small_job

from paceline import Refusal
from paceline._binding.handle import Handle
from paceline._frameworks.base import Stateful
from paceline._ps.schedule import Schedule

ASYNC = ["--mode", "async"]
SCHEDULE = [(1 - step / 80) ** 2 for step in range(60)]


def plain_weights(lab, kit):
    lab.start(*program("optimizers"), kit=kit.name, plain=1).wait()
    return lab.take_finals()["plain"]


def test_with_one_worker_each_optimizer_and_schedule_is_the_frameworks(lab, kit):
    flags = [*ASYNC, "--servers", 2, "--checkpoint-every", 7]
    lab.run(*flags, program=program("optimizers"), kit=kit.name).wait()
    assert_close(lab.take_finals()["n0.0"], plain_weights(lab, kit), 2e-5)


def test_the_optimizers_state_goes_from_mode_to_mode(lab, kit):
    legs = [([*ASYNC, "--servers", 3], {"stop": 7}), ([], {"stop": 15}), (ASYNC, {})]
    for seed, (flags, settings) in enumerate(legs):
        lab.run(*flags, program=program("optimizers"), kit=kit.name, seed=seed, **settings).wait()
    assert [event["step"] for event in lab.events("job_resumed")] == [8, 16]
    assert_close(lab.take_finals()["n0.0"], plain_weights(lab, kit), 2e-5)


def run_rates(lab, kit, *flags, **settings):
    return lab.run(*ASYNC, *flags, program=program("rates"), kit=kit.name, **settings)


def steps_that_counted(lab):
    """Both workers leave after a batch from 20 on. An earlier one that was too stale may still be
    waiting then, and the resume does it."""
    lines = [line for path in lab.folder.glob("log-*") for line in path.read_text().splitlines()]
    assert 20 <= len(lines) <= 22
    return len(lines)


def assert_schedule(lab):
    finals = list(lab.take_finals().values())
    for final in finals:
        np.testing.assert_allclose(final["rates"], SCHEDULE, rtol=1e-5)
        assert final["seen"] == len(SCHEDULE)
        assert final["frozen"] == finals[0]["frozen"]
    lines = [line for path in lab.folder.glob("log-*") for line in path.read_text().splitlines()]
    expected = [[step, rate, rate] for step, rate in enumerate(SCHEDULE)]
    np.testing.assert_allclose(sorted(map(json.loads, lines)), expected, rtol=1e-6)
    return finals


@pytest.mark.full
def test_with_four_workers_the_rate_is_the_schedules_also_after_a_resume(lab, kit):
    run_rates(lab, kit, "--servers", 2, nodes=2, workers=2, stop=25).wait()
    assert lab.status()["state"] == "stopped"
    lab.drop_finals()
    run_rates(lab, kit, "--servers", 1, workers=4).wait()
    assert len(assert_schedule(lab)) > 3
    assert any(lab.status()["lr"] == pytest.approx(rate) for rate in SCHEDULE[30:])


def test_workers_that_break_off_leave_a_checkpoint_though_no_exit_handler_runs(lab, kit):
    run_rates(lab, kit, workers=2, habit="vanishes", **{"break": 20}).wait()
    assert lab.status()["checkpoint"]["step"] == steps_that_counted(lab)
    lab.drop_finals()
    run_rates(lab, kit).wait()
    assert_schedule(lab)


def test_workers_that_break_off_and_exit_normally_save_and_succeed(lab, kit):
    error = run_rates(lab, kit, "--max-restarts", 0, workers=2, **{"break": 20}).wait().err
    assert "Traceback" not in error
    assert "without saving" not in error
    assert not lab.events("worker_died")
    status = lab.status()
    assert (status["state"], status["checkpoint"]["step"]) == ("stopped", steps_that_counted(lab))
    assert len(lab.take_finals()) == 2
    run_rates(lab, kit).wait()
    assert_schedule(lab)


def test_each_batch_of_each_stream_is_a_step(lab, kit):
    run_rates(lab, kit, "--servers", 2, workers=2, habit="stream").wait()
    assert (lab.status()["state"], lab.status()["step"]) == ("finished", 20)
    for final in lab.take_finals().values():
        assert np.count_nonzero(final["rates"]) == 20


def test_a_scheduler_for_epochs_is_found_out(lab, kit):
    error = run_rates(lab, kit, "--max-restarts", 0, habit="epochs").wait(1).err
    assert "has not stepped its scheduler" in error
    assert "steps its scheduler in only some steps" in error


def test_a_discarded_step_need_not_step_the_scheduler(lab, kit):
    flags = ["--staleness", 4, "--max-restarts", 0]
    assert "scheduler" not in run_rates(lab, kit, *flags, workers=2, habit="skips").wait().err
    assert lab.status()["staleness"]["recomputed"] > 0
    assert_schedule(lab)


@pytest.fixture
def as_if_async(monkeypatch):
    """There are no servers, so an optimizer's moments last for one step."""
    monkeypatch.setattr(Handle, "is_async", True)


def test_what_cannot_work_is_refused_at_the_start(kit, as_if_async):
    model = kit.nn.Linear(3, 2)
    parameters = list(model.parameters())

    def refused(what, optimizer, scheduler=None):
        with pytest.raises(ValueError, match=f"{what}.* cannot work in async mode; .*--mode sync"):
            kit.api.Job(model, optimizer, scheduler, data=points(), batch_size=4, steps=1).steps()

    if kit.name == "torch":
        optim, sgd = kit.core.optim, kit.sgd(parameters)
        refused("RMSprop", optim.RMSprop(parameters))
        refused("amsgrad", optim.Adam(parameters, amsgrad=True))
        refused("ReduceLROnPlateau", sgd, optim.lr_scheduler.ReduceLROnPlateau(sgd))
        refused("a scheduler that Paceline was not given", kit.adam(parameters)[0])
    else:
        optim = kit.core.optimizer
        refused("RMSProp", optim.RMSProp(0.1, parameters=parameters))
        refused("ReduceOnPlateau", optim.SGD(optim.lr.ReduceOnPlateau(0.1), parameters))
        refused("L1Decay", optim.SGD(0.1, parameters, kit.core.regularizer.L1Decay(0.1)))
    with pytest.raises(ValueError, match="state= cannot work"):
        small_job(kit, state={"other": kit.nn.Linear(1, 1)})
    with pytest.raises(ValueError, match="DataParallel cannot work"):
        kit.api.DataParallel(model)


def test_a_parameter_group_that_comes_late_is_refused(torch_kit, as_if_async):
    model = torch_kit.nn.Linear(3, 2)
    optimizer = torch_kit.sgd([model.bias])
    job = torch_kit.api.Job(model, optimizer, data=points(), batch_size=4, steps=2)
    optimizer.add_param_group({"params": [model.weight]})
    with pytest.raises(Refusal, match="parameters or scheduler have changed since the job"):
        job.steps()


def train_async(kit, before=None, after=None, scheduled=False, **settings):
    """The bias moves by the step's rate, so it ends as the sum of the rates."""
    model = kit.nn.Linear(1, 1)
    model.register_buffer("seen", kit.tensor([0]))
    model.scale = 1.0
    optimizer, scheduler, given = kit.sgd([model.bias], 1.0), None, None
    if scheduled:
        scheduler = given = kit.core.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
    job = kit.api.Job(model, optimizer, given, data=range(40), batch_size=2, epochs=1, **settings)
    first = model.bias.item()
    for step in job.steps():
        if before:
            before(step.number, model, optimizer)
        for batch in step:
            model.seen += bool(settings)
            batch.backward(-model.bias.sum())
        optimizer.step()
        if after:
            after(step.number, model, optimizer)
        if scheduler:
            scheduler.step()
    return model.bias.item() - first, model.seen.item()


def test_what_would_never_reach_the_servers_is_refused(kit, as_if_async):
    framework = kit.api.Job._framework_class()

    def set_rate(optimizer, rate):
        framework.set_hyperparameter(optimizer, 0, "lr", rate)

    habits = {
        "changes bias by itself": lambda n, model, _: kit.clamp_unseen(model.bias, 9),
        "changes seen by itself": lambda n, model, _: model.seen.add_(kit.tensor([1])),
        "optimizer's lr once": lambda n, _, optimizer: n == 5 and set_rate(optimizer, 0.5),
        "from its last value": lambda n, _, o: set_rate(o, framework.learning_rate(o) * 0.9),
        "the train mode once": lambda n, model, _: n == 2 and model.eval(),
        "are frozen once": lambda n, model, _: n == 2 and kit.freeze(model.weight),
        "attribute scale": lambda n, model, _: n == 2 and setattr(model, "scale", 0.5),
        "the attribute scale": lambda n, model, _: setattr(model, "scale", model.scale / 2),
    }
    for message, habit in habits.items():
        for when in ("before", "after"):
            for scheduled in {False, kit.name == "torch"}:
                with pytest.raises(Refusal, match=message):
                    train_async(kit, scheduled=scheduled, **{when: habit})

    def derive(number, model, optimizer):
        set_rate(optimizer, 1.0 if number < 5 else 0.5)
        kit.freeze(model.weight, number % 2 == 1)
        model.scale = 1.0 if number < 4 else 0.5
        model.train() if number < 3 else model.eval()

    for scheduled in {False, kit.name == "torch"}:
        moved, _ = train_async(kit, before=derive, scheduled=scheduled)
        assert moved == pytest.approx(5 + 15 / 2)
    assert train_async(kit, buffers={"seen": "sum"}) == pytest.approx((20, 20))
    with pytest.raises(ValueError, match='"max" for the buffer seen cannot work in async mode'):
        train_async(kit, buffers={"seen": "max"})


def test_a_sparse_gradient_of_a_dense_parameter_is_warned_of(torch_kit, as_if_async):
    model = torch_kit.nn.Linear(3, 8, bias=False)
    optimizer = torch_kit.core.optim.SparseAdam(model.parameters())
    job = torch_kit.api.Job(model, optimizer, data=range(8), batch_size=2, steps=2)
    for step in job.steps():
        for batch in step:
            rows = torch_kit.nn.functional.embedding(batch.data, model.weight, sparse=True)
            batch.backward(rows.sum())
        if step.number > 0:
            optimizer.step()
            continue
        with pytest.warns(UserWarning, match="weight has a sparse gradient.*every row"):
            optimizer.step()


def test_an_optimizers_state_may_be_loaded_after_the_job_is_made(torch_kit, as_if_async):
    model = torch_kit.nn.Linear(3, 2)
    optimizer = torch_kit.sgd([model.bias], lr=1, momentum=0.5)
    job = torch_kit.api.Job(model, optimizer, data=points(), batch_size=4, steps=1)
    state = {0: {"momentum_buffer": torch_kit.tensor([2.0, 4.0])}}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    before = torch_kit.array(model.bias)
    for step in job.steps():
        for batch in step:
            batch.backward(0 * model.bias.sum())
        optimizer.step()
    assert_close(before - torch_kit.array(model.bias), [1, 2])


@pytest.mark.parametrize("kit", ["paddle"], indirect=True)
def test_an_option_may_be_a_tensor(kit, as_if_async):
    import paddle

    model = kit.nn.Linear(3, 2)
    options = {name: paddle.to_tensor([0.25]) for name in ("beta1", "beta2", "epsilon")}
    optimizer = paddle.optimizer.Adam(1.0, parameters=[model.bias], **options)
    job = kit.api.Job(model, optimizer, data=points(), batch_size=4, steps=1)
    for step in job.steps():
        for batch in step:
            batch.backward(model.bias.sum())
        optimizer.step()
    assert_close(kit.array(model.bias), [-1 / (1 + 0.25)] * 2)


def test_a_schedule_goes_back_without_starting_over():
    class Counter:
        position = calls = 0

        def step(self):
            self.position += 1
            self.calls += 1

    counter = Counter()
    stateful = Stateful(lambda: counter.position, lambda value: setattr(counter, "position", value))
    schedule, rng = Schedule([counter], [stateful]), np.random.default_rng(0)
    for step in range(0, 20_000, 4):
        wanted = step if rng.random() < 0.95 else max(0, step - int(rng.integers(100)))
        schedule.move_to(wanted)
        assert counter.position == wanted
        counter.step()
    assert counter.calls < 5 * 20_000


@pytest.mark.parametrize("words", [100_000, pytest.param(10**8, marks=pytest.mark.full)])
def test_the_held_out_loss_of_word2vec_falls(lab, words):
    example = [sys.executable, ROOT / "examples/torch_word2vec.py", "--words", words]
    run = lab.run(*ASYNC, "--servers", 2, workers=2, program=example).wait(deadline=900)
    losses = [float(loss) for loss in re.findall(r"held-out loss (.*)", run.out)]
    assert losses[-1] < 0.75 * max(losses)
