"""Word vectors from a dictionary, with two large sparse tables, for async mode.

apt-get install dict-gcide
paceline run --mode async --servers 2 --workers-per-node 2 -- python examples/torch_word2vec.py

The text is the GNU Collaborative International Dictionary of English, which is derived from
Webster's of 1913. The model is word2vec's bag of words, with negative sampling.
"""

import argparse
import gzip
import re
from collections import defaultdict
from itertools import count
from pathlib import Path

import torch
from torch import nn

import paceline.torch

WINDOW, NEGATIVES, WIDTH = 3, 5, 64
HELD_OUT, REPORTS = 20_000, 5

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--text", type=Path, default="/usr/share/dictd/gcide.dict.dz", help="gzipped")
parser.add_argument("--words", type=int, default=None, help="use only the first so many")
parser.add_argument("--batch-size", type=int, default=2048)
parser.add_argument("--epochs", type=int, default=1)
options = parser.parse_args()
if not options.text.exists():
    parser.error(f"{options.text} is missing; install dict-gcide, or give --text")

numbers: dict[bytes, int] = defaultdict(count().__next__)
# Pronunciations, sources and word histories are between backslashes or brackets.
plain = re.sub(rb"\\.*?\\|\[[^][]*\]", b" ", gzip.decompress(options.text.read_bytes()).lower())
text = torch.tensor([numbers[word] for word in re.findall(rb"[a-z]+", plain)[: options.words]])
held_out = min(HELD_OUT, len(text) // 10)
noise = (torch.bincount(text[:-held_out], minlength=len(numbers)).double() ** 0.75).cumsum(0)
around = torch.tensor([offset for offset in range(-WINDOW, WINDOW + 1) if offset != 0])


class Word2Vec(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.context = nn.EmbeddingBag(words, WIDTH, sparse=True)
        self.target = nn.Embedding(words, WIDTH, sparse=True)
        nn.init.normal_(self.context.weight, std=1 / WIDTH)
        nn.init.zeros_(self.target.weight)

    def forward(self, places: torch.Tensor, chance: torch.Generator | None = None) -> torch.Tensor:
        """The loss of telling the word at each place from random ones, by the words around it."""
        draws = torch.rand(len(places), NEGATIVES, generator=chance, dtype=noise.dtype)
        words = torch.cat([text[places, None], torch.searchsorted(noise, draws * noise[-1])], 1)
        scores = (self.target(words) * self.context(text[places[:, None] + around])[:, None]).sum(2)
        signs = torch.tensor([1] + [-1] * NEGATIVES)
        return -nn.functional.logsigmoid(scores * signs).sum(1).mean()


@torch.no_grad()
def held_out_loss() -> float:
    places = torch.arange(len(text) - held_out + WINDOW, len(text) - WINDOW)
    return float(model(places, torch.Generator().manual_seed(0)))


training = range(WINDOW, len(text) - held_out - WINDOW)
steps = paceline.torch.total_steps(len(training), options.batch_size, options.epochs)
model = Word2Vec(len(numbers))
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.2)
scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, steps, power=1.5)

job = paceline.torch.Job(
    model,
    optimizer,
    scheduler,
    data=training,
    batch_size=options.batch_size,
    micro_batch=options.batch_size // 2,
    epochs=options.epochs,
    collate=torch.tensor,
)
for step in job.steps():
    if job.leader and step.number % (steps // REPORTS + 1) == 0:
        print(f"step {step.number}: rate {step.lr:.3f}, held-out loss {held_out_loss():.3f}")
    for batch in step:
        batch.backward(model(batch.data))
    optimizer.step()
    scheduler.step()
if job.leader:
    print(f"{len(numbers)} words: held-out loss {held_out_loss():.3f}")
