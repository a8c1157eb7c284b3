"""The examples, run as their docstrings say."""

import re
import sys
from pathlib import Path

import pytest
from harness import ROOT, pids_of, wait_for
from reader import read_checkpoint

FOREVER = 10**6


def cnn(name, data, epochs=FOREVER, patience=FOREVER):
    flags = ["--data", data, "--batch-size", 64, "--epochs", epochs, "--patience", patience]
    return [sys.executable, ROOT / f"examples/{name}_cnn.py", *flags]


def bits_at(lab, step):
    manifest, tensors = read_checkpoint(lab.dir, step)
    return manifest["state"], {name: values.tobytes() for name, values in tensors.items()}


def suffer(lab, program, nodes):
    """Runs four workers until one that chaos has killed is back, and for an epoch more."""
    flags = ["--exact", "--chaos", 5, "--checkpoint-every", 20]
    process = lab.run(*flags, nodes=nodes, workers=4 // nodes, program=program, PACELINE_PATIENCE=2)
    comeback = re.compile(r"chaos: killed (?:worker|node) (n\d).*?\1\.\d has joined", re.S)
    wait_for(lambda: comeback.search(process.err), "a killed worker come back", deadline=600)
    lab.wait_steps(12)
    process.press_ctrl_c()
    process.wait()
    assert not lab.events("replica_drift")
    return lab.status()["step"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_chaos_and_a_resume_change_no_bit_of_the_cnn(lab, other_lab, data, name):
    first = suffer(lab, cnn(name, data), nodes=2)
    last = suffer(lab, cnn(name, data), nodes=4)
    assert last > first
    assert lab.status()["loss"] < 1.5
    flags = ["--exact", "--checkpoint-every", last, "--keep", 1000]
    other_lab.run(*flags, program=cnn(name, data))
    other_lab.wait_checkpoint(last)
    assert bits_at(lab, last) == bits_at(other_lab, last)


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_the_cnn_stops_with_the_first_epoch_that_is_no_better(lab, data, name):
    out = lab.run("--exact", program=cnn(name, data, epochs=100, patience=1)).wait().out
    scores = [float(score) for score in re.findall(r", validation accuracy (.*)", out)]
    assert (lab.status()["state"], lab.status()["step"]) == ("stopped", 11 * len(scores))
    assert scores[-1] <= scores[-2] == max(scores)
    assert out.endswith(f"best validation accuracy {max(scores):.3f}\n")


@pytest.mark.full
def test_distilgpt2_survives_a_kill_learns_and_is_exported(lab):
    import torch
    import transformers

    text = Path("/usr/share/common-licenses/Apache-2.0")
    flags = ["--output", "tuned", "--epochs", 2, "--batch-size", 4, "--micro-batch", 2]
    program = [sys.executable, ROOT / "examples/torch_gpt2.py", text, *flags, "--length", 48]
    process = lab.run(workers=2, program=program)
    lab.kill(pids_of(lab.wait_training(2))["n0.1"])
    lab.wait_event("worker_joined")
    # Beside other tests a step takes seconds, so the deadline is for each and not for all.
    for goal in range(lab.status()["total_steps"]):
        lab.wait_status(lambda status, goal=goal: status["step"] >= goal, f"step {goal}")
    losses = re.findall(r"held-out loss (.*)", process.wait().out)
    assert float(losses[-1]) < float(losses[0]) - 0.1
    assert not lab.events("replica_drift")

    export = lab.ask("checkpoint", "export", "--dir", lab.dir, "tuned/model.safetensors")
    assert export.returncode == 0, export.stderr
    load = transformers.AutoModelForCausalLM.from_pretrained
    tuned, problems = load(lab.folder / "tuned", output_loading_info=True)
    assert not any(problems.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(lab.folder / "tuned")
    tokens = torch.tensor([tokenizer(" ".join(text.read_text().split()[100:200])).input_ids])
    original = load("distilbert/distilgpt2")
    assert tuned(tokens, labels=tokens).loss < original(tokens, labels=tokens).loss - 0.1


def test_the_language_model_learns_from_its_shards_through_a_kill(lab):
    maker = ROOT / "examples/make_text_shards.py"
    lab.start(sys.executable, maker, "shards", "--shards", 6, "--entries", 250).wait()
    flags = ["shards", "--batch-size", 32, "--length", 32, "--loaders", 1]
    process = lab.run(
        workers=2, program=[sys.executable, ROOT / "examples/torch_pretrain.py", *flags]
    )
    lab.kill(pids_of(lab.wait_training(2))["n0.1"])
    # To guess among 257 tokens gives 5.5.
    assert float(re.findall(r"held-out loss (.*)", process.wait().out)[-1]) < 3.2
    assert (lab.status()["state"], len(lab.events("worker_died"))) == ("finished", 1)


def test_the_script_that_the_diff_from_ddp_gives_learns(lab):
    diff = re.search("```diff\n(.*?)```", (ROOT / "docs/from-ddp.md").read_text(), re.S)[1]
    lines = [line[1:] for line in diff.splitlines() if not line.startswith("-")]
    (lab.folder / "train.py").write_text("\n".join(lines))
    out = lab.run(workers=2, program=[sys.executable, "train.py"]).wait().out
    assert re.fullmatch(r"epoch 0: .*\nepoch 1: .*\nepoch 2: loss 0\.0\d\d\n", out)
