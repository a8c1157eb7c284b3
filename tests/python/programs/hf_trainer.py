"""An ordinary script for Hugging Face's Trainer, which knows nothing of Paceline.

Its one argument is a JSON object. `args` there goes to the TrainingArguments, and the other keys
choose the task and the script's habits.
"""

import copy
import hashlib
import json
import os
import sys
import time
from pathlib import Path

import cues
import datasets
import numpy as np
import tokenizers
import torch
import transformers
from cues import die_on_cue, note
from transformers import TrainerCallback

WORDS = 40
TINY = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}


def tokenizer():
    words = {
        name: number for number, name in enumerate(["<pad>", "<end>", *map(str, range(2, WORDS))])
    }
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
    )


def rows(task, count, seed):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        first, length = rng.integers(2, 20), rng.integers(3, 14)
        ids = list(map(int, range(first, first + length)))
        text, reverse = " ".join(map(str, ids)), " ".join(map(str, ids[::-1]))
        yield {
            "lm": {"input_ids": ids},
            "classify": {"input_ids": ids, "label": int(first > 10)},
            "seq2seq": {"input_ids": ids, "labels": ids[: 1 + length // 2]},
            "sft": {"text": text},
            "dpo": {"prompt": "2 3 ", "chosen": text, "rejected": reverse},
        }[task]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def data(task, count, seed, stream=None):
    listed = list(rows(task, count, seed))
    if stream == "torch":
        return Stream(listed)
    dataset = datasets.Dataset.from_list(listed)
    return dataset.to_iterable_dataset(stream) if stream else dataset


def model_for(task, dropout):
    torch.manual_seed(0)
    if task == "classify":
        sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
        rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], dropout)
        config = transformers.DistilBertConfig(**TINY, **sizes, **rates)
        return transformers.DistilBertForSequenceClassification(config)
    if task == "seq2seq":
        sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(
            **TINY, **sizes, dropout_rate=dropout, decoder_start_token_id=0
        )
        return transformers.T5ForConditionalGeneration(config)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **TINY, **sizes, num_attention_heads=2, attention_dropout=dropout
    )
    return transformers.LlamaForCausalLM(config)


class Watcher(TrainerCallback):
    """It has what callbacks usually have: counts, a clock, an average, and a file on rank 0."""

    def __init__(self):
        self.steps, self.epochs, self.scores, self.file = 0, 0, [], None

    def on_train_begin(self, args, state, control, model, **_):
        self.average = {name: each.detach().clone() for name, each in model.named_parameters()}
        self.average["padding"] = torch.zeros(5000)
        if state.is_world_process_zero:
            self.file = cues.path("lines").open("a", buffering=1)

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1

    def on_step_end(self, args, state, control, model, **_):
        self.steps += 1
        self.last_step_at = time.time()
        if hasattr(model, "teacher"):
            model.teacher.data.lerp_(next(model.model.parameters()).detach()[2], 0.5)
        for name, each in model.named_parameters():
            self.average[name].lerp_(each.detach(), 0.1)
        note(f"steps-{cues.WORKER}", f"{state.global_step} {os.getpid()} {time.time()}")
        if any(getattr(each, "training_bar", None) is not None for each in self.others):
            note("bars", state.global_step)
        cues.dawdle()
        cues.hold_on_cue(state.global_step)
        die_on_cue("die_in_step", state.global_step)

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            die_on_cue("die_in_log", state.global_step)
            print(state.global_step, next(iter(logs)), file=self.file)

    def on_evaluate(self, args, state, control, metrics, **_):
        self.scores.append(metrics["eval_loss"])


class Impatient(TrainerCallback):
    """Its decision may differ between the workers, as that of a time limit does."""

    def on_step_end(self, args, state, control, **_):
        last = cues.setting("last_step", 3 + 2 * int(os.environ.get("RANK", "0")))
        control.should_training_stop |= state.global_step >= int(last)


class Alarmed(TrainerCallback):
    def on_log(self, args, state, control, **_):
        control.should_training_stop |= cues.cue("alarm", state.global_step)


def subclass_of(base, habits):
    class Subclass(base):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.seen, self.lengths = 0, []

        def compute_loss(self, model, inputs, *arguments, **keywords):
            if model.training:
                self.seen += len(inputs["input_ids"])
                self.lengths.extend(inputs["attention_mask"].sum(1).tolist())
            else:
                note(f"evaluated-{cues.WORKER}", len(inputs["input_ids"]))
                die_on_cue("die_in_evaluation", self.state.global_step)
                time.sleep(float(cues.setting("evaluation_pause", 0)))
            return super().compute_loss(model, inputs, *arguments, **keywords)

        def _save(self, output_dir=None, *arguments, **keywords):
            super()._save(output_dir, *arguments, **keywords)
            die_on_cue("die_in_save", os.path.basename(output_dir))
            note("saves", os.path.basename(output_dir))

    class OwnStep(Subclass):
        def training_step(self, model, inputs, num_items_in_batch=None):
            model.train()
            loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            (loss / 2).backward(retain_graph=True)
            self.accelerator.backward(loss / 2)
            return loss.detach()

    class OwnEvaluation(Subclass):
        def evaluation_loop(self, *arguments, **keywords):
            output = super().evaluation_loop(*arguments, **keywords)
            output.metrics["eval_rows"] = len(output.predictions)
            return output

    if "own_evaluation" in habits:
        return OwnEvaluation
    return OwnStep if "own_step" in habits else Subclass


def accuracy(prediction):
    predicted, labels = prediction.predictions, prediction.label_ids
    predicted = predicted[0] if isinstance(predicted, tuple) else predicted
    chosen = predicted if predicted.dtype.kind == "i" else predicted.argmax(-1)
    note("metrics", len(labels))
    cues.hold_on_cue(f"metrics-{len(cues.path('metrics').read_text().split())}")
    length = min(chosen.shape[-1], labels.shape[-1])
    matches = chosen[..., :length] == labels[..., :length]
    return {"accuracy": matches.mean(), "mean": float(predicted.mean(dtype="float64"))}


def build(settings):
    task, habits = settings.get("task", "lm"), settings.get("habits", [])
    model, words = model_for(task, settings.get("dropout", 0.0)), tokenizer()
    if "teacher" in habits:
        for name in "teacher", "constant":
            model.register_parameter(name, torch.nn.Parameter(torch.ones(16), requires_grad=False))
    given = {
        "output_dir": cues.setting("output", str(cues.path("output"))),
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 4,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    } | settings.get("args", {})
    base, arguments, more = transformers.Trainer, transformers.TrainingArguments, {}
    if task == "lm":
        more["data_collator"] = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    if task == "seq2seq":
        base, arguments = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
        given |= {"predict_with_generate": True, "generation_max_length": 6}
        more["data_collator"] = transformers.DataCollatorForSeq2Seq(words, model)
    if task in ("sft", "dpo"):
        import trl

        base, arguments = (
            getattr(trl, f"{task.upper()}Trainer"),
            getattr(trl, f"{task.upper()}Config"),
        )
        given = {"bf16": False} | given
    else:
        base, more["compute_metrics"] = subclass_of(base, habits), accuracy
    if task == "dpo" and "lora" not in habits:
        more["ref_model"] = model_for(task, 0.0)
    if "lora" in habits:
        import peft

        more["peft_config"] = peft.LoraConfig(
            r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        )
    if "wide_logits" in habits:
        more["preprocess_logits_for_metrics"] = lambda logits, _: logits.repeat(1, 1, 400)
    callbacks = [Watcher(), *[Impatient()] * ("impatient" in habits)]
    callbacks += [Alarmed()] * ("alarmed" in habits)
    if "patience" in settings:
        callbacks.append(transformers.EarlyStoppingCallback(settings["patience"]))
    trainer = base(
        model=model,
        args=arguments(**given),
        train_dataset=data(task, settings.get("samples", 50), 0, settings.get("stream")),
        eval_dataset=data(task, settings.get("held_out", 22), 1, settings.get("eval_stream")),
        processing_class=words,
        callbacks=callbacks,
        **more,
    )
    Watcher.others = trainer.callback_handler.callbacks
    return trainer, callbacks[0]


def untimed(values):
    clocks = ("_runtime", "_per_second", "_preparation_time")
    return {name: value for name, value in values.items() if not name.endswith(clocks)}


def flat(tensors):
    return torch.cat([each.detach().flatten().float() for each in tensors])


def part_of(items, first, stride):
    return items[first::stride]


def prepare(trainer):
    args = trainer.args
    if os.environ["RANK"] == "0":
        cues.await_file("others-have-come")
    cues.path("others-have-come").touch()
    with args.main_process_first():
        note("turns", cues.WORKER)
    firsts = [args.process_index == 0, trainer.accelerator.is_main_process]
    firsts += [args.local_process_index in (-1, 0), trainer.accelerator.process_index == 0]
    rank, size = args.process_index, args.world_size
    firsts += [rank == 0, not rank, rank < 1, rank % 8 == 0, copy.deepcopy(rank) in {0, -1}]
    kept = set(part_of(range(4), rank, size))
    kept &= {each for each in range(4) if each % size == rank}
    kept &= {*range(4)[int(rank) :: size]} & {*np.flatnonzero(np.arange(4) % max(1, size) == rank)}
    kept &= set(torch.utils.data.DistributedSampler(range(4), size, rank))
    kept &= set(datasets.Dataset.from_dict({"n": range(4)}).shard(size, rank)["n"])
    note(f"ranks-{cues.WORKER}", f"{sum(firsts)} {len(kept)}")


def main(settings):
    trainer, watcher = build(settings)
    if "prepares" in settings.get("habits", []):
        prepare(trainer)
    trainer.train(resume_from_checkpoint=settings.get("resume"))
    history = list(trainer.state.log_history)
    if trainer.is_world_process_zero():
        die_on_cue("die_in_export", 0)
        trainer.save_state()
    trainer.save_model()
    if "swaps" in settings.get("habits", []):
        trainer.model = model_for("lm", 0.0)
    metrics = trainer.evaluate()
    predictions = None
    if "predict" in settings.get("habits", []):
        predictions = hashlib.sha256(trainer.predict(trainer.eval_dataset).predictions).hexdigest()
    cues.write_final(
        weights=flat(trainer.model.parameters()).tolist(),
        average=flat(watcher.average.values()).sum().item(),
        history=list(map(untimed, history)),
        timed_history=history,
        metrics=untimed(metrics),
        predictions=predictions,
        counts=[
            watcher.steps,
            watcher.epochs,
            getattr(trainer, "seen", 0),
            trainer.state.global_step,
        ],
        scores=watcher.scores,
        lengths=getattr(trainer, "lengths", []),
        best=Path(trainer.state.best_model_checkpoint or "").name,
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
