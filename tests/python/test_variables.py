"""A script's own variables, which a restarted worker would start again."""

import argparse
import ast
import asyncio
import dataclasses
import inspect
import random
import runpy
import statistics
import textwrap
import weakref

import numpy as np
import pytest
from jobs import points, run_inner, small_job, square_loss

from paceline import Refusal
from paceline._script.dataflow import Flow, Roles
from paceline._script.scope import Scope

SCRIPT = """
class Box:
    count = other = 0
    def state_dict(self): return {{"count": self.count, "kept": kept}}
    def load_state_dict(self, state):
        global kept
        self.count, kept = state["count"], state["kept"]

def adjust_lr(optimizer, number): optimizer.last_set = number
def show(*values): pass
def get_lr(optimizer): pass
def train_on(batch, weight, shown):
    show(shown)
    batch.backward(weight * square_loss(model, batch.data))

class Trainer:
    done = 0
    def train(self, step):
        for batch in step:
            batch.backward(square_loss(model, batch.data) / (1 + self.done))
        self.done += 1

    hidden = 0
    def predict(self, x):
        self.hidden = self.hidden / 2 + x.mean()
        return self.hidden
    @property
    def weight(self): return self.done / 8
    def weigh(self, loss):
        return loss * self.done
    def measure(self, loss):
        self.done += 1
        return loss, self.done
    def outputs(self, loss):
        self.done += 1
        return {{"loss": loss, "count": self.done}}

class Centered(kit.Module):
    def __init__(self):
        super().__init__()
        self.center = 0
    def forward(self, x):
        self.center = 0.9 * self.center + 0.1 * x.mean()
        return (x - self.center).mean()

centered, settings, scratch = Centered(), {{"beta": 0.0}}, kit.tensor([0.0])

saved, unsaved, trainer, row = Box(), Box(), Trainer(), {{}}
weights = iter(range(99))
import random, numpy as np
core, init = kit.core, getattr(kit.nn, "init", None)
rng, dice = np.random.default_rng(0), random.Random(0)
def anneal(number):
    if uses_rnn:
        settings['beta'] = number / 100
        return
def noise(source): return float(source.normal())
n = kept = total = extra = offset = gain = calls = 0
w, best, last, hidden, uses_rnn = 1.0, 9.0, -1, None, True
class Data:
    size = epoch = shift = 0
    rows = points()
    def __len__(self): return len(self.rows)
    def __getitem__(self, index): return self.rows[index + offset]
    def resize(self, size): self.size = size
    def set_epoch(self, epoch): self.shift = epoch

class Net(kit.nn.Linear):
    def forward(self, x):
        global calls
        calls += 1
        if n % 2: show(n, self.tag())
        y = self.scaled(super().forward(x))
        if self.training: return y
        return y + total
    def tag(self): return n
    def scaled(self, y): return y * (1 + gain)

data = Data()
job, model, optimizer = small_job(kit, Net(3, 2), data=data, steps=8, state={{"saved": saved}})
group = getattr(optimizer, "param_groups", [None])[0]
for {head}:
{before}
    for batch in step:
        loss = square_loss(model, batch.data)
{inside}
        batch.backward(loss)
    optimizer.step()
{after}
"""

CARRIED = {
    "counter": ("n", {"inside": "loss = loss * min(1, n / 4)", "after": "n += 1"}),
    "decay": ("w", {"inside": "loss *= w", "after": "if step.number > 1: w = w * 0.9"}),
    "set-once": ("w", {"before": "if step.index == 0: w = step.epoch", "inside": "loss *= w"}),
    "set-for-next": ("w", {"inside": "loss *= w", "after": "w = step.number"}),
    "rate-by-function": ("n", {"before": "adjust_lr(optimizer, n)", "after": "n = n + 1"}),
    "patience": ("n", {"after": "n += 1\nif n > 3: adjust_lr(optimizer, 1)"}),
    "phase": ("n", {"inside": "if n > 2: loss = 2 * loss", "after": "n += 1"}),
    "attribute": (
        "unsaved.count",
        {"inside": "loss += unsaved.count", "after": "unsaved.count += 1"},
    ),
    "enumerate": ("n", {"head": "n, step in enumerate(job.steps())", "inside": "loss *= n"}),
    "argument": ("w", {"inside": "train_on(batch, w, 0)\ncontinue", "after": "w /= 2"}),
    "method": ("self.done", {"before": "trainer.train(step)\ncontinue"}),
    "other-method": (
        "self.done",
        {"inside": "loss = trainer.weigh(loss)", "after": "trainer.done += 1"},
    ),
    "property": ("self.done", {"inside": "loss *= trainer.weight", "after": "trainer.done += 1"}),
    "iterator": ("weights", {"before": "w = next(weights)", "inside": "loss *= w"}),
    "of-the-dataset": ("self.size", {"before": "if step.index == 0: data.resize(step.epoch)"}),
    "read-by-the-model": ("gain", {"after": "gain += 0.1"}),
    "read-by-the-dataset": ("offset", {"after": "offset -= 1"}),
    "until": ("w", {"before": "if step.number <= 4: w = step.number / 4", "inside": "loss *= w"}),
    "plateau": (
        "best",
        {"after": "if step.loss != best: best = step.loss\nelse: adjust_lr(optimizer, 1)"},
    ),
    "item": (
        r"settings\['beta'\]",
        {"inside": "loss *= settings['beta']", "after": "settings['beta'] += 1"},
    ),
    "in-place": (
        "scratch",
        {"inside": "loss = loss + scratch", "after": "scratch.add_(scratch + 1)"},
    ),
    "in-a-helper": ("self.hidden from one", {"inside": "loss *= trainer.predict(batch.data[0])"}),
    "in-a-loss": ("self.center from one", {"inside": "loss *= centered(batch.data[0])"}),
    "begun-once": (
        "hidden from one",
        {
            "inside": "if hidden is None: hidden = 0\n"
            "hidden = hidden + batch.data[0].mean()\nloss *= hidden"
        },
    ),
    "left-out-of-the-state": (
        "saved.other",
        {"inside": "loss *= saved.other", "after": "saved.other += 1"},
    ),
    "hidden-state": (
        "hidden from one micro-batch",
        {
            "before": "hidden = 0",
            "inside": "hidden = hidden / 2 + batch.data[0].mean()\nloss = loss * hidden",
        },
    ),
    "last-batch": (
        "extra from one micro-batch",
        {"inside": "loss = loss + extra\nextra = batch.data[0].mean()"},
    ),
}
HARMLESS = {
    "shown": {"inside": "total += float(loss.detach())", "after": "n += 1\nshow(total / n)"},
    "derived-for-the-model": {"before": "gain = step.number / 8; offset = -step.epoch"},
    "set-for-the-model": {"inside": "gain = step.number\nloss = square_loss(model, batch.data)"},
    "derived": {"before": "w = 0.9 ** step.number", "inside": "loss *= w"},
    "from-then-on": {"before": "if step.number >= 3: w = 0.5", "inside": "loss *= w"},
    "either-way": {"before": "if step.index == 0: w = 1\nelse: w = 2", "inside": "loss *= w"},
    "on-a-new-epoch": {
        "before": "if step.epoch != last:\n    last = step.epoch\n    w = 1 + last",
        "inside": "loss *= w",
    },
    "same-test-twice": {
        "inside": "if step.index == 0: extra = loss / 2\nif step.index == 0: loss = loss + extra"
    },
    "reset-under-an-option": {
        "inside": "if uses_rnn: hidden = 0\nif uses_rnn == True:\n"
        "    hidden = hidden + batch.data[0].mean()\n    loss = loss * hidden"
    },
    "loop-in-a-pass": {
        "inside": "extra = 0\nfor _ in range(2): extra = extra + loss\nloss = extra"
    },
    "in-the-state": {
        "inside": "loss = loss + saved.count + kept",
        "after": "saved.count += 1\nkept += 1",
    },
    "unchanged": {"inside": "w = float(w)\nloss *= w"},
    "best": {
        "after": "if step.loss < best:\n    best = step.loss\n    show(model, optimizer, best)"
    },
    "argument-that-is-shown": {"inside": "train_on(batch, 0.5, n)\ncontinue", "after": "n += 1"},
    "rate-for-show": {"after": "n += 1\nif n % 2 == 0: row['lr'] = get_lr(optimizer)"},
    "comprehension": {
        "inside": "loss = loss + sum(w for w in (1, 2)) + (extra := 2 * loss) + extra",
        "after": "for w in range(step.number): pass",
    },
    "every-case": {
        "inside": "n = step.number % 2\nif n == 0: extra = loss\nelif n == 1: extra = loss / 2\n"
        "loss = extra"
    },
    "first-of-a-loop": {"inside": "for t in range(2):\n    if t == 0: extra = loss\nloss = extra"},
    "equal-by-chance": {
        "inside": "train_on(batch, step.number + 0, 7)\ncontinue",
        "after": "n += 8",
    },
    "sum-in-a-loop": {
        "inside": "for t in range(2):\n    if t == 0: extra = loss\n"
        "    else: extra = extra + loss\nloss = extra"
    },
    "dataset-in-every-step": {"before": "data.resize(step.epoch)"},
    "datasets-epoch": {
        "before": "if step.index == 0: data.set_epoch(step.epoch); data.epoch = step.epoch"
    },
    "second-result": {"inside": "loss, extra = trainer.measure(loss)"},
    "other-outputs": {"inside": "loss = trainer.outputs(loss)['loss']"},
    "made-once": {"inside": "if hidden is None: hidden = kit.tensor([1.0])\nloss = loss * hidden"},
    "overwritten": {"inside": "scratch.fill_(step.number)\nloss = loss + scratch"},
    "match": {
        "inside": "match step.number % 2:\n    case 0: extra = loss\n"
        "    case n: extra = loss * n\nextra = extra * 2\nloss = extra"
    },
    "other-side-leaves": {
        "inside": "if step.number % 2 == 0: extra = loss\nelse: continue\nloss = extra"
    },
    "same-test-in-an-expression": {
        "inside": "if step.number < 3: extra = loss\n"
        "loss = loss + extra if step.number < 3 else loss"
    },
    "early-return": {"before": "anneal(step.number)", "inside": "loss *= settings['beta']"},
    "seeded-generator": {"inside": "dice.seed(random.random())\nloss *= dice.random()"},
    "seeded-for-the-step": {
        "before": "dice.seed(step.number)\nw = dice.random()",
        "inside": "loss *= w",
    },
    "global-generators": {"inside": "loss *= random.random() + noise(np.random)"},
    "generator-for-show": {"after": "show(noise(rng))"},
    "enumerate-for-show": {"head": "n, step in enumerate(job.steps())", "after": "show(n)"},
}


def run(kit, folder, head="step in job.steps()", before="", inside="", after=""):
    depths = {"before": (before, 4), "inside": (inside, 8), "after": (after, 4)}
    parts = {name: textwrap.indent(text, " " * depth) for name, (text, depth) in depths.items()}
    (script := folder / "train.py").write_text(SCRIPT.format(head=head, **parts))
    given = {"kit": kit, "small_job": small_job, "square_loss": square_loss, "points": points}
    return runpy.run_path(str(script), given)["job"]


@pytest.mark.parametrize(("name", "parts"), CARRIED.values(), ids=CARRIED)
def test_a_variable_that_is_carried_into_the_training_is_refused(kit, tmp_path, name, parts):
    with pytest.raises(Refusal, match=f"carries the variable {name} "):
        run(kit, tmp_path, **parts)


@pytest.mark.parametrize("parts", HARMLESS.values(), ids=HARMLESS)
def test_other_variables_are_not_refused(kit, tmp_path, parts):
    assert run(kit, tmp_path, **parts).finished


@pytest.mark.parametrize(
    ("when", "parts"),
    [
        ("micro-batch", {"before": "dice.seed(step.number)", "inside": "loss *= dice.random()"}),
        (
            "step",
            {"before": "if step.index == 0: dice.seed(0)\nadjust_lr(optimizer, dice.random())"},
        ),
    ],
)
def test_a_generator_that_the_script_seeds_too_rarely_is_refused(torch_kit, tmp_path, when, parts):
    with pytest.raises(Refusal, match=f"draws from the random generator .* in every {when}"):
        run(torch_kit, tmp_path, **parts)


@pytest.mark.parametrize(
    "fill",
    [
        "scratch.resize_(1).normal_()",
        "scratch.data.normal_()",
        "init.normal_(scratch)",
        "core.randn(1, out=scratch)",
    ],
)
def test_a_tensor_that_each_pass_fills_is_neither_carried_nor_constant(torch_kit, tmp_path, fill):
    job = run(torch_kit, tmp_path, inside=f"{fill}\nloss = loss + scratch")
    assert job.finished
    assert not job._guards._constants._described


def test_what_a_hook_has_stored_is_no_constant(torch_kit):
    class Saver:
        def save(self, module, inputs, output):
            self.output = stored["output"] = output.detach()

    job, model, _ = small_job(torch_kit)
    saver, stored = Saver(), {}
    model.register_forward_hook(saver.save)
    model(torch_kit.core.rand(1, 3))
    for step in job.steps():
        for batch in step:
            batch.backward(
                square_loss(model, batch.data) * saver.output.sum() * stored["output"].sum()
            )
    assert (job._guards._constants._described, job._guards._constants._sums) == (set(), (0, 0))


def test_a_script_keeps_its_locals(torch_kit):
    def main(rate=0.1):
        config = locals()
        job, model, _ = small_job(torch_kit)
        for step in job.steps():
            run_inner(step, model)
        return config["rate"]

    assert main() == 0.1


def test_the_scripts_own_generators_are_seeded_for_each_slot_and_step(torch_kit):
    torch = torch_kit.core

    def draws(seed):
        model = torch.nn.Linear(3, 2)
        model.blocks = torch.nn.Sequential(
            torch.nn.Sequential(torch.nn.Sequential(torch.nn.Tanh()))
        )
        model.blocks[0][0][0].source = torch.Generator().manual_seed(seed)
        job, *_ = small_job(torch_kit, model)
        transforms, rng, drawn = [random.Random(seed)], np.random.default_rng(seed), []
        for step in job.steps():
            for _ in step:
                drawn += [torch.rand(1, generator=model.blocks[0][0][0].source).item()]
                drawn += [each.random() for each in transforms]
            drawn += [*job.map(lambda _: rng.random(), 2), rng.random()]
        return drawn

    first = draws(0)
    assert first == draws(1)
    assert len(set(first)) == 27


@pytest.mark.parametrize(
    "make", [np.random.rand, lambda: np.random.rand(5), lambda: np.random.rand(5).tolist()]
)
def test_numbers_and_arrays_are_constants_too(torch_kit, make):
    def projection(constant):
        job, model, _ = small_job(torch_kit)
        job.map(int, 1)
        for step in job.steps():
            for batch in step:
                batch.backward(square_loss(model, batch.data) * np.sum(constant))
        return job._guards._constants._sums

    np.random.seed(0)
    one, other = make(), make()
    assert projection(one) == projection(one) != projection(other)


@pytest.mark.parametrize("rate", ["group['lr']", "for g in optimizer.param_groups: g['lr']"])
def test_a_rate_from_a_counter_is_refused(torch_kit, tmp_path, rate):
    with pytest.raises(Refusal, match="carries the variable n "):
        run(torch_kit, tmp_path, before=f"n += 1\n{rate} = 0.1 / n")


def test_reading_the_variables_keeps_no_tensor_alive(torch_kit):
    job, model, _ = small_job(torch_kit)
    for step in job.steps():
        for batch in step:
            output = model(batch.data[0])
            watched = weakref.ref(output)
            batch.backward(output.mean())
            del output
            assert watched() is None


def test_any_loop_can_be_followed():
    """The standard library has every kind of statement and expression."""
    followed = 0
    for module in (argparse, dataclasses, asyncio.base_events, statistics):
        code = compile("", "", "exec")
        for loop in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(loop, ast.For):
                flow = Flow(Roles(*[lambda _: False] * 3))
                flow.follow(loop.body, Scope(code, vars(module), {}))
                assert not flow.carried()
                followed += 1
    assert followed > 50


def test_the_jobs_own_weights_are_no_constants(torch_kit):
    """A joiner first sees them in another step than the others did."""
    torch = torch_kit.core

    def projection(steps_before):
        torch_kit.seed(0)
        model = torch.nn.Linear(3, 2)
        model.weight.data = model.weight.data.T.contiguous().T
        both = [*model.parameters(), torch.ones(3)]
        model.weight.data.add_(steps_before)
        job, *_ = small_job(torch_kit, model)
        job.map(int, 1)
        for step in job.steps():
            for batch in step:
                batch.backward(sum(each.sum() for each in both))
        return job._guards._constants._sums

    assert projection(0) == projection(5) != (0, 0)


def test_a_variable_in_the_models_closure_is_followed(torch_kit):
    class Net(torch_kit.nn.Linear):
        def forward(self, x):
            return super().forward(x) * gain

    gain = 1.0
    job, model, _ = small_job(torch_kit, Net(3, 2))
    with pytest.raises(Refusal, match="carries the variable gain "):  # noqa: PT012
        for step in job.steps():
            run_inner(step, model)
            gain /= 2


@pytest.mark.parametrize("place", ["loop", "forward"])
def test_a_change_through_data_in_one_late_step_is_refused(torch_kit, place):
    class Net(torch_kit.nn.Linear):
        def forward(self, x, shrinks):
            if shrinks:
                self.weight.data.mul_(0.5)
            return super().forward(x)

    def in_loop(job, model):
        for step in job.steps():
            for batch in step:
                if step.number == 65:
                    model.weight.data[0] = 0
                batch.backward(square_loss(model, batch.data))

    def in_forward(job, model):
        for step in job.steps():
            for batch in step:
                batch.backward(model(batch.data[0], step.number == 65).mean())

    job, model, _ = small_job(torch_kit, Net(3, 2) if place == "forward" else None, steps=66)
    with pytest.raises(Refusal, match="the inner loop changes the weights weight"):
        (in_loop if place == "loop" else in_forward)(job, model)


CALLS = 0


def test_a_global_that_the_forward_pass_counts_up_is_refused(torch_kit):
    class Net(torch_kit.nn.Linear):
        def forward(self, x):
            global CALLS
            CALLS += 1
            return super().forward(x) / CALLS

    job, model, _ = small_job(torch_kit, Net(3, 2))
    with pytest.raises(Refusal, match="carries the variable CALLS from one micro"):  # noqa: PT012
        for step in job.steps():
            run_inner(step, model)


def test_constants_of_one_name_add_up_and_rounding_or_a_log_does_not_count(torch_kit):
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, loss):
            return loss * self.factor

    class Net(torch_kit.nn.Linear):
        def forward(self, x):
            self.norms[0] = float(x.norm())
            return super().forward(x)

    def sums(one, other):
        (model := Net(3, 2)).norms = [0.0, 0.0]
        job, *_ = small_job(torch_kit, model, seed=int(10 * one.factor))
        for step in job.steps():
            for batch in step:
                batch.backward(one(other(square_loss(model, batch.data))))
        return job._guards._constants._sums.of_schedule

    assert sums(Scale(0.5), Scale(0.0)) == pytest.approx(sums(Scale(1e-9), Scale(0.5)), abs=10)
    assert sums(Scale(0.5), Scale(0.1)) != sums(Scale(0.5), Scale(0.2))
