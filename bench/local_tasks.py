"""The models and data on which local steps are compared with sync steps."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mlp
import torch
from torch import nn

TEXT = Path("/usr/share/dictd/gcide.dict.dz")
LETTERS, CONTEXT, HEADS = 128, 64, 4

Pair = tuple[torch.Tensor, torch.Tensor]


class Task(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch_size: int
    train: Pair
    held_out: Pair


class LanguageModel(nn.Module):
    """A transformer that predicts the next letter."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.letters = nn.Embedding(LETTERS, width)
        self.places = nn.Parameter(torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, 0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, LETTERS))

    def forward(self, letters: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        values = self.letters(letters.long()) + self.places
        for layer in self.layers:
            values = layer(values, mask, is_causal=True)
        logits: torch.Tensor = self.head(values)
        return logits.transpose(1, 2)


def _language(width: int, depth: int, rate: float, batch_size: int, held_out: int) -> Task:
    text = torch.frombuffer(bytearray(gzip.decompress(TEXT.read_bytes())), dtype=torch.uint8)
    rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1).clamp(max=LETTERS - 1)
    rows = rows[torch.randperm(len(rows))]
    model = LanguageModel(width, depth)
    train, rest = ((each[:, :-1], each[:, 1:]) for each in (rows[held_out:], rows[:held_out]))
    return Task(
        model, torch.optim.AdamW(model.parameters(), rate, fused=True), batch_size, train, rest
    )


def _images(part: str) -> Pair:
    images, labels = mlp.load(part)
    return images / 255, labels


def _perceptron() -> Task:
    model = mlp.make_model()
    return Task(model, mlp.make_optimizer(model), 128, _images("train"), _images("t10k"))


def _convolutions() -> Task:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 28, 28))]
    for before, after in (1, 8), (8, 16):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 7 * 7, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    return Task(model, optimizer, 128, _images("train"), _images("t10k"))


TASKS: dict[str, Callable[[], Task]] = {
    "language": lambda: _language(256, 7, 1e-3, 16, 32),
    "small-language": lambda: _language(64, 2, 4e-3, 32, 2048),
    "perceptron": _perceptron,
    "convolutions": _convolutions,
}
