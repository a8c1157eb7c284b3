"""Runs each recipe of the manual as it stands there."""

import hashlib
import os
import re
import shlex
import subprocess
import sys

import pytest
from harness import ROOT

PREAMBLE, *SECTIONS = (ROOT / "docs/recipes.md").read_text().split("\n## ")
RECIPES = {text.partition("\n")[0]: text for text in SECTIONS}


def blocks(text, language="python"):
    return re.findall(f"```{language}\n(.*?)```", text, re.S)


def script_of(title, number=0):
    return blocks(PREAMBLE)[0] + blocks(RECIPES[title])[number]


@pytest.fixture
def run(torch_kit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(title, *edits):
        names, script = {}, script_of(title)
        for old, new in edits:
            assert old in script
            script = script.replace(old, new)
        exec(script, names)
        assert names["job"].finished
        return names

    return run


def test_the_gan_learns_its_critic_from_the_critics_loss_alone(run):
    # In one step, the generator's loss can then make no difference to the critic.
    one_step = ('"epochs": 4', '"steps": 1')
    louder = (
        "backward(F.softplus(-gan.critic(fake))",
        "backward(9 * F.softplus(-gan.critic(fake))",
    )
    first, second = (run("A GAN", one_step, *more)["gan"] for more in ([], [louder]))
    assert first.critic[0].weight.equal(second.critic[0].weight)
    assert not first.generator.weight.equal(second.generator.weight)
    assert run("A GAN")["step"].loss < 3


def test_the_average_trails_the_weights(run):
    names = run("An average of the weights (EMA)")
    assert names["ema"].n_averaged == 32
    assert 0 < (names["ema"].module[0].weight - names["model"][0].weight).abs().max() < 0.2


def test_a_layer_is_trained_only_once_it_is_unfrozen(run):
    def first_layer(steps):
        return run("Unfreezing", ('"epochs": 4', f'"steps": {steps}'))["model"][0].weight

    assert first_layer(1).equal(first_layer(16))
    assert not first_layer(1).equal(first_layer(17))


def test_the_best_model_is_kept(run, torch_kit):
    spoiled = (
        "    if step.ends_epoch",
        "    model[2].bias.data += step.epoch == 3\n    if step.ends_epoch",
    )
    names = run("Keeping the best model", spoiled)
    model, loss_of = names["model"], lambda: sum(map(names["validate"], range(4))) / 4
    assert loss_of() > 2 * names["best"].loss
    model.load_state_dict(torch_kit.core.load("best.pt"))
    assert loss_of() == pytest.approx(names["best"].loss.item())


def test_tensorboard_has_each_step_once_though_they_were_written_twice(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run("TensorBoard", ('"epochs": 4', '"steps": 5'))
    last = run("TensorBoard")["step"]
    points = EventAccumulator("runs/first").Reload().Scalars("loss")
    assert [point.step for point in points] == list(range(32))
    assert points[-1].value == pytest.approx(last.loss)


def test_the_contrastive_loss_has_as_many_candidates_as_a_micro_batch(run):
    names = run("A contrastive loss")
    assert len(names["left"]) == 16
    assert names["step"].loss < 1


def test_a_rate_is_changed_in_the_loop(run):
    assert run("Changing the rate")["step"].lr == pytest.approx(0.005)


def test_a_rate_is_changed_on_a_resume_and_a_run_is_forked(lab):
    def contents():
        files = (path for path in (lab.folder / "first").rglob("*") if path.is_file())
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}

    def type_in(line):
        programs = {"paceline": lab.paceline, "python": sys.executable}
        return lab.start(*(programs.get(word, word) for word in shlex.split(line))).wait().out

    (lab.folder / "train.py").write_text(script_of("Changing the rate", 1))
    printed = [type_in(line) for line in blocks(RECIPES["Changing the rate"], "sh")[0].splitlines()]
    before = contents()
    printed.append(type_in(blocks(RECIPES["Forking a run"], "sh")[0]))
    rates = [re.search("rate .*", out)[0] for out in printed]
    assert rates == ["rate 0.05 after step 7", "rate 0.01 after step 15", "rate 0.2 after step 15"]
    assert contents() == before


def test_a_breakpoint_stops_in_the_loop():
    done = subprocess.run(
        [sys.executable, "-c", script_of("Debugging")],
        input="print('at step', step.number, model[0].weight.grad.shape)\ncontinue\n",
        capture_output=True,
        text=True,
        check=True,
        env={name: value for name, value in os.environ.items() if name != "PYTHONBREAKPOINT"},
    )
    assert "at step 3 torch.Size([16, 8])" in done.stdout
