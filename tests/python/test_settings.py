"""What a script has changed since its job began wins over the state that it loads."""

import copy
from types import SimpleNamespace

import pytest
from jobs import points, run_inner

from paceline._replica.settings import PART


class InTurn(list):
    """A warm-up and then a decay, which the job is given as a list."""

    def step(self):
        self[self[0].last_epoch == 2].step()


def start(kit, make, steps=10, frozen=False):
    kit.seed(0)
    model = kit.nn.Linear(3, 2)
    kit.freeze(model.bias, frozen)
    optimizer, scheduler = make(list(model.parameters()), steps)
    outer = scheduler if kit.name == "torch" else None
    job = kit.api.Job(model, optimizer, outer, data=points(), batch_size=8, steps=steps)
    return SimpleNamespace(
        job=job, model=model, optimizer=optimizer, scheduler=scheduler, replica=job._engine.replica
    )


def train(run, steps):
    rates = []
    for step in run.job.steps():
        run_inner(step, run.model)
        run.optimizer.step()
        rates.append(step.lr)
        if run.scheduler is not None:
            run.scheduler.step(*[1.0] * hasattr(run.scheduler, "patience"))
        if len(rates) == steps:
            return rates


@pytest.fixture
def resume(monkeypatch):
    def resume(first, second, without=()):
        train(first, 6)
        parts = first.replica.state.parts
        values = {name: part.get() for name, part in parts.items() if name not in without}
        monkeypatch.setattr(second.replica.state, "receive", lambda: copy.deepcopy(values))
        second.replica.load_state()
        return second

    return resume


def cosine(kit, rate=0.1):
    def make(parameters, steps):
        if kit.name == "paddle":
            scheduler = kit.core.optimizer.lr.CosineAnnealingDecay(rate, steps)
            return kit.sgd(parameters, scheduler, 0.5), scheduler
        optimizer = kit.sgd(parameters, rate, 0.5)
        return optimizer, kit.core.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    return make


def constant(kit, rate=0.1, momentum=0.5):
    return lambda parameters, _: (kit.sgd(parameters, rate, momentum), None)


@pytest.mark.parametrize(("rate", "steps"), [(0.1, 10), (0.1, 30), (0.3, 10)])
def test_the_schedule_is_the_scripts_at_the_checkpoints_step(kit, resume, rate, steps):
    resumed = resume(start(kit, cosine(kit)), start(kit, cosine(kit, rate), steps))
    assert train(resumed, 3) == pytest.approx(train(start(kit, cosine(kit, rate), steps), 9)[6:])


def test_a_scheduler_may_come_and_go(kit, resume):
    gained = resume(start(kit, constant(kit)), start(kit, cosine(kit)))
    assert train(gained, 3) == pytest.approx(train(start(kit, cosine(kit)), 3))
    assert train(resume(start(kit, cosine(kit)), start(kit, constant(kit))), 2) == [0.1, 0.1]


def test_only_what_the_script_has_changed_wins(kit, resume):
    framework = kit.api.Job._framework_class()

    def halved():
        run = start(kit, constant(kit))
        framework.set_hyperparameter(run.optimizer, 0, "lr", 0.05)
        return run

    resumed = resume(halved(), start(kit, constant(kit, momentum=0.25), frozen=True))
    (settings,) = framework.hyperparameters(resumed.optimizer)
    assert (settings["lr"], settings["momentum"]) == (0.05, 0.25)
    assert not framework.requires_grad(resumed.model.bias)
    assert train(resume(halved(), start(kit, constant(kit, 0.2))), 1) == [0.2]


def test_an_optimizer_of_another_class_starts_afresh(kit, resume):
    def adam(parameters, _):
        return kit.adam(parameters)[:2]

    first = start(kit, constant(kit))
    resumed = resume(first, start(kit, adam))
    assert kit.array(resumed.model.weight).tolist() == kit.array(first.model.weight).tolist()
    assert train(resumed, 3) == pytest.approx([0.01, 0.01, 0.005])


def test_a_plateau_keeps_its_progress_and_takes_a_new_patience(torch_kit, resume):
    def plateau(patience):
        def make(parameters, _):
            optimizer = torch_kit.sgd(parameters)
            kind = torch_kit.core.optim.lr_scheduler.ReduceLROnPlateau
            return optimizer, kind(optimizer, patience=patience)

        return make

    resumed = resume(start(torch_kit, plateau(2)), start(torch_kit, plateau(9), steps=20))
    assert (resumed.scheduler.patience, resumed.scheduler.num_bad_epochs) == (9, 2)
    assert train(resumed, 1) == pytest.approx([0.01])


def test_modes_are_loaded_as_they_were_in_the_loop(kit, resume):
    first = start(kit, constant(kit))
    first.model.eval()
    assert not resume(first, start(kit, constant(kit))).model.training
    left = start(kit, constant(kit))
    train(left, 1)
    left.model.eval()
    assert left.replica.state.parts["train_mode"].get() == "1"


def test_the_modes_in_a_checkpoint_of_the_first_release_are_not_loaded(kit, resume):
    first = start(kit, constant(kit))
    first.model.eval()
    assert resume(first, start(kit, constant(kit)), without=[PART]).model.training


def test_a_job_that_ended_in_eval_mode_goes_on_in_train_mode(kit, resume):
    first = start(kit, constant(kit))
    step = first.optimizer.step
    first.optimizer.step = lambda: (
        step(),
        first.job._engine.step.info.number == 5 and first.model.eval(),
    )
    first.replica.modes.before_validation = first.replica.modes.train_mode
    assert resume(first, start(kit, constant(kit), steps=20)).model.training
    assert not first.model.training


@pytest.mark.parametrize("way", ["chained", "in turn", "function"])
def test_a_longer_schedule_keeps_the_optimizers_own_progress(torch_kit, resume, way):
    kinds = torch_kit.core.optim.lr_scheduler

    def make(parameters, steps):
        optimizer = torch_kit.sgd(parameters)
        optimizer.param_groups[0]["progress"] = 0
        if way == "function":
            return optimizer, kinds.LambdaLR(optimizer, lambda step: 1 - step / steps)
        both = [kinds.LinearLR(optimizer, total_iters=2), kinds.PolynomialLR(optimizer, steps)]
        return optimizer, kinds.ChainedScheduler(both) if way == "chained" else InTurn(both)

    first = start(torch_kit, make)
    first.optimizer.param_groups[0]["progress"] = 7
    resumed = resume(first, start(torch_kit, make, steps=30))
    assert resumed.optimizer.param_groups[0]["progress"] == 7
    assert train(resumed, 2) == pytest.approx(train(start(torch_kit, make, steps=30), 8)[6:])


def test_a_longer_job_keeps_a_rate_that_was_lowered_by_hand(torch_kit, resume):
    def make(parameters, _):
        optimizer = torch_kit.sgd(parameters)
        return optimizer, torch_kit.core.optim.lr_scheduler.StepLR(optimizer, 100)

    first = start(torch_kit, make)
    first.optimizer.param_groups[0]["lr"] = 0.01
    assert train(resume(first, start(torch_kit, make, steps=30)), 1) == [0.01]
