"""The real models that are compared, each with its data, its loss and its optimizer."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mlp
import torch
from torch import nn

TEXT = Path("/usr/share/dictd/gcide.dict.dz")
SAMPLES = 16384


class Task(NamedTuple):
    model: nn.Module
    data: torch.utils.data.TensorDataset
    batch_size: int
    loss_of: Callable[..., torch.Tensor]
    """Takes the model, which may be wrapped, and then the tensors of a batch."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        trained = [each for each in self.model.parameters() if each.requires_grad]
        return torch.optim.AdamW(trained, 3e-4, fused=True)


def _classify(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(images.expand(-1, 3, -1, -1) / 255), labels)


def _predict(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
    return loss


def resnet() -> Task:
    """23.5 million parameters, on Fashion-MNIST's images of 28 by 28."""
    import torchvision

    images, labels = (each[:SAMPLES].clone() for each in mlp.load("train"))
    data = torch.utils.data.TensorDataset(images.view(-1, 1, 28, 28), labels)
    return Task(torchvision.models.resnet50(num_classes=10), data, 64, _classify)


def gpt2(layers: int = 12, width: int = 384) -> Task:
    """12 layers and 21.4 million parameters, on 32 bytes of a dictionary at a time."""
    import transformers

    length = 32
    with gzip.open(TEXT) as file:
        text = torch.frombuffer(bytearray(file.read(SAMPLES * length)), dtype=torch.uint8)
    sizes = {
        "vocab_size": 256,
        "n_positions": length,
        "n_layer": layers,
        "n_embd": width,
        "n_head": 6,
    }
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    data = torch.utils.data.TensorDataset(text.view(-1, length).long())
    return Task(transformers.GPT2LMHeadModel(config), data, 16, _predict)


def small() -> Task:
    """0.25 million parameters, so that the loop around the model counts."""
    return gpt2(layers=2, width=96)


def lora() -> Task:
    """The same GPT-2, frozen, with adapters of rank 8 on its attention."""
    import peft

    task = gpt2()
    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return task._replace(model=peft.get_peft_model(task.model, config))


def make(name: str) -> Task:
    torch.manual_seed(0)
    makers: dict[str, Callable[[], Task]]
    makers = {"resnet": resnet, "gpt2": gpt2, "lora": lora, "small": small}
    task = makers[name]()
    task.model.train()
    return task
