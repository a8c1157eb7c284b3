"""Fine-tunes a language model from Hugging Face on a text file.

pip install transformers
paceline run --workers-per-node 2 -- python examples/torch_gpt2.py book.txt --output tuned
paceline checkpoint export tuned/model.safetensors

Then AutoModelForCausalLM.from_pretrained("tuned") loads the result.
"""

import argparse
from pathlib import Path

import torch
import transformers

import paceline.torch

HELD_OUT_EVERY, IGNORED = 10, -100

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=Path, help="UTF-8, with blank lines between paragraphs")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--output", type=Path, help="a folder for the configuration and tokenizer")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=16, help="passages, over all workers")
parser.add_argument("--micro-batch", type=int, default=4)
parser.add_argument("--length", type=int, default=128, help="the most tokens in a passage")
options = parser.parse_args()

device = paceline.torch.device()
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model).to(device).train()

paragraphs = (" ".join(part.split()) for part in options.text.read_text("utf-8").split("\n\n"))
passages = [
    passage
    for tokens in tokenizer(list(paragraphs), verbose=False).input_ids
    for passage in torch.tensor(tokens, dtype=torch.int64).split(options.length)
    if len(passage) > 1
]
held_out = passages[::HELD_OUT_EVERY]
training = [passage for number, passage in enumerate(passages) if number % HELD_OUT_EVERY]
if not training:
    parser.error(f"{options.text} is too short to train on")


def pad(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)


def loss_and_tokens(rows: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The padding comes last, so no real token attends to it."""
    logits = model(rows[:, :-1].clamp(min=0).to(device), use_cache=False).logits
    targets = rows[:, 1:].to(device)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return loss, int((targets != IGNORED).sum())


@torch.no_grad()
def score(number: int) -> tuple[float, int]:
    model.eval()  # job.map() puts the mode back.
    loss, tokens = loss_and_tokens(held_out[number][None])
    return float(loss) * tokens, tokens


def report(when: str) -> None:
    losses, tokens = zip(*job.map(score, len(held_out)), strict=True)
    if job.leader:
        print(f"{when}: held-out loss {sum(losses) / sum(tokens):.3f}")


def save_description(_: int) -> None:
    model.config.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)


optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
steps = paceline.torch.total_steps(len(training), options.batch_size, options.epochs)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, max(1, steps // 10), steps)
job = paceline.torch.Job(
    model,
    optimizer,
    scheduler,
    data=training,
    collate=pad,
    batch_size=options.batch_size,
    micro_batch=options.micro_batch,
    epochs=options.epochs,
)
for step in job.steps():
    for batch in step:
        loss, tokens = loss_and_tokens(batch.data)
        # Every token counts the same, however they are spread over the slots.
        batch.backward(loss, weight=tokens)
    if step.number == 0:
        report("before training")
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if step.ends_epoch:
        report(f"epoch {step.epoch}")
if options.output:
    job.map(save_description, 1)
