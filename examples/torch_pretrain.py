"""Pre-trains a small language model on bytes, from shards of compressed JSON Lines.

python examples/make_text_shards.py shards
paceline run --workers-per-node 2 -- python examples/torch_pretrain.py shards

Each line has a "text". The last shard is held out.
"""

import argparse
import gzip
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import paceline.torch

END_OF_TEXT, WIDTH, WARM_UP_STEPS, HELD_OUT_ROWS = 256, 128, 20, 256

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path, help="with files that end in .jsonl.gz")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=64, help="rows, over all workers")
parser.add_argument("--length", type=int, default=128, help="the tokens in a row")
parser.add_argument("--loaders", type=int, default=0)
options = parser.parse_args()
files = sorted(options.folder.glob("*.jsonl.gz"))
if len(files) < 2:
    parser.error(f"{options.folder} needs at least two shards; make_text_shards.py writes them")


def packed_rows(path: Path) -> Iterator[torch.Tensor]:
    """Joins the texts, and cuts them into rows. Each row's last token is the next one's first."""
    tokens: list[int] = []
    with gzip.open(path, "rt", encoding="utf-8-sig") as lines:
        for line in filter(str.strip, lines):
            tokens += [*json.loads(line)["text"].encode(), END_OF_TEXT]
            while len(tokens) > options.length:
                yield torch.tensor(tokens[: options.length + 1])
                del tokens[: options.length]


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(END_OF_TEXT + 1, WIDTH)
        self.places = nn.Parameter(torch.zeros(options.length, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, END_OF_TEXT + 1))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the loss of predicting each token from those before it."""
        hidden = self.tokens(rows[:, :-1]) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(options.length, rows.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(_: int) -> float:
    rows = list(itertools.islice(packed_rows(files[-1]), HELD_OUT_ROWS))
    return float(model(torch.stack(rows).to(device)))


device = paceline.torch.device()
torch.manual_seed(0)
model = LanguageModel().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
# Nobody knows the number of steps until the shards have been read, so the rate does not decay.
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=WARM_UP_STEPS)
data = paceline.ShardedStream(files[:-1], packed_rows, shuffle_buffer=10_000)
job = paceline.torch.Job(
    model,
    optimizer,
    scheduler,
    data=data,
    batch_size=options.batch_size,
    epochs=options.epochs,
    loaders=options.loaders,
)
for step in job.steps():
    for batch in step:
        batch.backward(model(batch.data.to(device)))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if step.ends_epoch:
        (loss,) = job.map(held_out_loss, 1)
        if job.leader:
            print(f"epoch {step.epoch}: held-out loss {loss:.3f}")
