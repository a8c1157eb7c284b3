"""The examples for Trainer, which download their models, through a kill."""

import gzip
import itertools
import json
import re
import sys

import pytest
from adapters import OFFLINE
from harness import ROOT, pids_of, wait_for

ENTRY = re.compile(r"\n\n(\w+) \\[^\n]*\\, (n|v\. t)\.\n   ([A-Z][^\n{\[]{20,70})\n")


def entries(count):
    """Words of the GNU dictionary, whether each is a verb, and the start of its definition."""
    with gzip.open("/usr/share/dictd/gcide.dict.dz", "rt", errors="replace") as file:
        found = [(word, kind != "n", text) for word, kind, text in ENTRY.findall(file.read())]
    verbs, nouns = ([each for each in found if each[1] == wanted] for wanted in (True, False))
    pairs = zip(verbs, nouns[:: len(nouns) // len(verbs)], strict=False)
    return list(itertools.islice(itertools.chain(*pairs), count))


def train_through_a_kill(lab, example, rows, *flags):
    """The leader is killed. Returns the Trainer's last state."""
    # The library takes the brackets in the lab's name for a pattern.
    file = lab.folder.parent / "rows.jsonl"
    file.write_text("".join(f"{json.dumps(each)}\n" for each in rows))
    script = [ROOT / f"examples/trainer_{example}.py", file, *flags]
    program = [sys.executable, "-m", "paceline.transformers", *script]
    process = lab.run(workers=2, program=program, **OFFLINE)
    wait_for(lambda: re.search("training for|job failed", process.err), "a start", deadline=600)
    before = pids_of(lab.wait_training(2, step=3))
    lab.kill(before["n0.0"])
    lab.wait_steps(2)
    assert pids_of(lab.status())["n0.1"] == before["n0.1"]
    process.wait(deadline=1200)
    assert [each["worker"] for each in lab.events("worker_died")] == ["n0.0"]
    assert not lab.events("replica_drift")
    return json.loads((lab.folder / "tuned/trainer_state.json").read_text())


@pytest.mark.full
def test_smollm2_learns_with_lora_and_peft_loads_the_adapter(lab):
    import peft
    import torch
    import transformers

    def chat(word, text):
        question = {"role": "user", "content": f"Define {word}."}
        return [question, {"role": "assistant", "content": text}]

    rows = [{"messages": chat(word, text)} for word, _, text in entries(81)]
    state = train_through_a_kill(lab, "sft", rows[:80])
    before, after = (each["eval_loss"] for each in state["log_history"] if "eval_loss" in each)
    print(f"the held-out loss went from {before} to {after}")
    assert after < before - 0.5
    model = peft.AutoPeftModelForCausalLM.from_pretrained(lab.folder / "tuned")
    tokenizer = transformers.AutoTokenizer.from_pretrained(lab.folder / "tuned")
    text = tokenizer.apply_chat_template(rows[80]["messages"], tokenize=False)
    tokens = torch.tensor([tokenizer(text).input_ids])
    tuned = model(tokens, labels=tokens).loss
    with model.disable_adapter():
        assert tuned < model(tokens, labels=tokens).loss - 0.5


@pytest.mark.full
def test_distilbert_stops_early_and_ends_with_its_best_model(lab):
    from safetensors.numpy import load_file

    rows = [{"text": text, "label": int(is_verb)} for _, is_verb, text in entries(800)]
    state = train_through_a_kill(lab, "classify", rows, "--evaluate-every", 6)
    scores = [each["eval_accuracy"] for each in state["log_history"] if "eval_accuracy" in each]
    print(f"the accuracies were {scores}")
    assert state["global_step"] < state["max_steps"]
    assert max(scores[-2:]) <= scores[-3] == state["best_metric"] > 0.9
    final = json.loads((lab.folder / "tuned/eval_results.json").read_text())
    assert final["eval_accuracy"] == state["best_metric"]
    folders = "tuned", state["best_model_checkpoint"]
    saved, best = (load_file(lab.folder / each / "model.safetensors") for each in folders)
    assert folders[1].endswith(f"checkpoint-{state['global_step'] - 12}")
    assert all((saved[name] == best[name]).all() for name in best)
