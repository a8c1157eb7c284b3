"""Fine-tunes DistilBERT to classify texts. The script knows nothing of Paceline.

paceline run --workers-per-node 2 -- \\
    python -m paceline.transformers examples/trainer_classify.py FILE

Each line of the file is JSON, with a "text" and a "label" that counts from 0.
"""

import argparse

import torch
import transformers
from datasets import Dataset

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("texts")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--output", default="tuned")
parser.add_argument("--evaluate-every", type=int, default=100, metavar="STEPS")
options = parser.parse_args()


def accuracy(prediction: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
texts = Dataset.from_json(options.texts)
texts = texts.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
parts = texts.train_test_split(0.1, seed=0)
transformers.set_seed(0)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    options.model, num_labels=max(texts["label"]) + 1
)
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        options.output,
        eval_strategy="steps",
        eval_steps=options.evaluate_every,
        save_steps=options.evaluate_every,
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="accuracy",
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=parts["train"],
    eval_dataset=parts["test"],
    processing_class=tokenizer,
    compute_metrics=accuracy,
    callbacks=[transformers.EarlyStoppingCallback(2)],
)
trainer.train()
trainer.save_model()
trainer.save_state()
trainer.save_metrics("eval", trainer.evaluate())
