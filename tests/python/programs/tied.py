"""Trains a model with tied weights for a step, beside a state with the rarer element types."""

import numpy as np
from cues import path, setting, write_final
from kits import kit_of, weights_of

FLOAT8 = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def tied_model(kit):
    model = kit.nn.Sequential(kit.nn.Linear(3, 3), kit.BatchNorm(3), kit.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def rare_tensors(kit):
    """With two workers, the shares cut the largest."""
    values = np.arange(1001) + 1j * np.arange(1001, 2002)
    tensors = {"complex128": kit.tensor(values), "complex64": kit.tensor(values[:3].astype("c8"))}
    tensors["bfloat16"] = kit.core.full([3], 2.0, dtype=kit.core.bfloat16)
    for name in FLOAT8 if kit.name == "torch" else ():
        tensors[name] = kit.tensor([0.5, 2.0]).to(getattr(kit.core, name))
    return tensors


class Rare:
    def __init__(self, kit):
        self.tensors = rare_tensors(kit)

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, tensors):
        self.tensors = tensors

    set_state_dict = load_state_dict


def gpt2():
    import transformers

    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    config.save_pretrained(path("."))
    return transformers.GPT2LMHeadModel(config)


def main():
    kit = kit_of(setting("framework"))
    model = gpt2() if setting("gpt2") else tied_model(kit)
    optimizer = kit.sgd(model.parameters())
    settings = {"data": np.zeros((2, 1)), "batch_size": 2, "steps": 1}
    job = kit.api.Job(model, optimizer, **settings, state={"rare": Rare(kit)})
    for step in job.steps():
        for batch in step:
            batch.backward(sum((weight**2).mean() for weight in model.parameters()))
        optimizer.step()
    write_final(weights=weights_of(kit, model))


if __name__ == "__main__":
    main()
