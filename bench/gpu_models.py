"""ResNet-50 and GPT-2 in plain PyTorch, for a GPU machine that has no other package.

Their parameters have the shapes of torchvision's and transformers'.
"""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, POSITIONS, LORA_RANK = 50257, 1024, 8


def _normalized(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        layers = [*_normalized(inputs, width, 1), nn.ReLU(True)]
        layers += [*_normalized(width, width, 3, stride), nn.ReLU(True)]
        self.long = nn.Sequential(*layers, *_normalized(width, 4 * width, 1))
        short = [] if inputs == 4 * width else _normalized(inputs, 4 * width, 1, stride)
        self.short = nn.Sequential(*short)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.long(images) + self.short(images), True)


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [*_normalized(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
        inputs = 64
        for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
            for block in range(blocks):
                layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
                inputs = 4 * width
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
        self.layers = nn.Sequential(*layers)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.layers(images), labels)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU("tanh"), narrow)
        self.adapter: nn.Module | None = None

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        normal = self.norm(states)
        mixed = self.attend(normal)
        if self.adapter is not None:
            mixed = mixed + self.adapter(normal)
        query, key, value = mixed.unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.project(heads.transpose(1, 2).flatten(2))
        result: torch.Tensor = states + self.mlp(states)
        return result


class Gpt2(nn.Module):
    def __init__(self, width: int = 768, has_lora: bool = False) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(POSITIONS, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        blocks = [Block(width) for _ in range(12)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        self.requires_grad_(not has_lora)
        for block in blocks if has_lora else []:
            down, up = nn.Linear(width, LORA_RANK, False), nn.Linear(LORA_RANK, 3 * width, False)
            block.adapter = nn.Sequential(down, up)

    def forward(self, tokens: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
        states = self.blocks(self.tokens(tokens) + self.places.weight[: tokens.shape[1]])
        scores = functional.linear(states, self.tokens.weight)
        return functional.cross_entropy(scores.flatten(0, 1), following.flatten())
