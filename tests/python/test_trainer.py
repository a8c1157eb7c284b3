"""The adapter for Trainer in one process, against the plain Trainer."""

import functools
from importlib.metadata import version

import pytest
from adapters import ProgramError, assert_alike, in_a_fork, lines_of


def enable(**settings):
    import paceline.transformers

    paceline.transformers.enable(**settings)


def plain(folder, settings, workers=1):
    """One process that accumulates the batches of all workers."""
    args = settings.get("args", {})
    args = args | {
        "gradient_accumulation_steps": workers * args.get("gradient_accumulation_steps", 1)
    }
    return in_a_fork("hf_trainer", folder / "plain", settings | {"args": args})


def adapted(folder, settings, workers=None):
    prepare = functools.partial(enable, world_size=workers)
    return in_a_fork("hf_trainer", folder / "adapted", settings, prepare)


TWO = {"gradient_accumulation_steps": 2}
BY_STEPS = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
BEST = BY_STEPS | {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
CASES = {
    "ragged tokens": {
        "args": TWO | {"warmup_steps": 2, "include_num_input_tokens_seen": "non_padding"}
    },
    "SGD without clipping": {
        "args": TWO | {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.5}
    },
    "an evaluation at the start": {"args": {"eval_on_start": True}, "habits": ["predict"]},
    "another model afterwards": {"habits": ["swaps"]},
    "an own step": {"args": TWO, "habits": ["own_step"]},
    "SFT with LoRA": {"task": "sft", "args": TWO, "habits": ["lora"]},
    "DPO": {"task": "dpo", "args": TWO},
    "gradient checkpointing": {
        "args": {"gradient_checkpointing": True, "dataloader_drop_last": True}
    },
    "loaders and a part of an epoch": {
        "args": {"dataloader_num_workers": 1, "num_train_epochs": 1.4}
    },
    "a stream": {"stream": "torch", "eval_stream": "torch", "args": TWO | {"max_steps": 12}},
    "a stream of datasets": {"stream": 1, "args": {"max_steps": 12, "logging_first_step": True}},
    "a plateau": {
        "args": BY_STEPS
        | {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        }
    },
    "the best model": {
        "args": BEST | {"greater_is_better": True, "save_total_limit": 1},
        "patience": 2,
    },
}


# The oldest plain Trainer leaves out the update of a stream's short last step, so it gets none.
if version("transformers").startswith("5.6."):
    for name in "a stream", "a stream of datasets":
        CASES[name]["samples"] = 48


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_the_plain_trainer_gives(tmp_path, case):
    ours, theirs = adapted(tmp_path, CASES[case], 2), plain(tmp_path, CASES[case], 2)
    for each in ours, theirs:
        each["predictions"] = each["predictions"] is None
    assert_alike(ours, theirs)
    outputs = [tmp_path / each / "output" for each in ("adapted", "plain")]
    assert len({frozenset(p.relative_to(each) for p in each.rglob("*")) for each in outputs}) == 1


@pytest.mark.parametrize("task", ["classify", "seq2seq"])
def test_a_loss_that_ignores_the_count_of_tokens_is_their_true_mean(tmp_path, task):
    """The plain Trainer adds up such losses when it accumulates, so here it has one large batch."""
    ours = adapted(tmp_path, {"task": task, "args": TWO}, 2)
    theirs = plain(tmp_path, {"task": task, "args": {"per_device_train_batch_size": 12}})
    for line in *ours["history"], *theirs["history"]:
        line.update(epoch=0, total_flos=0)
    assert_alike(ours, theirs)


def test_a_stream_of_several_shards_gives_each_sample_once_in_an_epoch(tmp_path):
    settings = {"stream": 5, "samples": 48, "args": {"max_steps": 8}}
    ours, theirs = adapted(tmp_path, settings, 2), plain(tmp_path, settings, 2)
    assert sorted(ours["lengths"]) == sorted(theirs["lengths"])


def test_mixed_precision_rounds_as_in_the_plain_trainer(tmp_path):
    settings = {"args": TWO | {"bf16": True, "optim": "sgd", "learning_rate": 0.3}}
    ours, theirs = adapted(tmp_path, settings, 2), plain(tmp_path, settings, 2)
    assert_alike(ours["weights"], theirs["weights"], tolerance=2e-3)
    assert_alike(ours["scores"], theirs["scores"], tolerance=2e-3)


def with_grpo():
    enable()
    import hf_trainer
    import trl

    trl.GRPOTrainer(
        hf_trainer.model_for("lm", 0.0),
        lambda completions, **_: [0] * len(completions),
        trl.GRPOConfig("output", use_cpu=True, bf16=False),
        hf_trainer.data("dpo", 8, 0),
        processing_class=hf_trainer.tokenizer(),
    )


def with_a_moved_name():
    import transformers

    del transformers.Trainer._finalize_training
    enable()


def after_another_training():
    enable()
    import hf_trainer

    hf_trainer.build({"args": {"max_steps": 1}})[0].train()


@pytest.mark.parametrize(
    ("args", "prepare", "cause"),
    [
        ({"deepspeed": "settings.json"}, enable, "DeepSpeed"),
        ({"fsdp": "full_shard"}, enable, "FSDP"),
        ({"auto_find_batch_size": True}, enable, "auto_find_batch_size"),
        ({"optim": "lomo"}, enable, "the optimizer lomo"),
        ({}, with_grpo, "GRPOTrainer trains on what it generates"),
        ({}, with_a_moved_name, "has no Trainer._finalize_training"),
        ({}, after_another_training, "a second time"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, args, prepare, cause):
    with pytest.raises(ProgramError, match=f"Refusal: .*{cause}"):
        in_a_fork("hf_trainer", tmp_path, {"args": args}, prepare)
    assert len(lines_of(tmp_path, "steps-solo")) == (prepare is after_another_training)
