"""`paceline checkpoint export`, as the frameworks' own loaders read it."""

import numpy as np
import pytest
from checks import files_of
from jobs import program
from kits import weights_of
from safetensors import safe_open
from tied import FLOAT8, rare_tensors, tied_model


def train(lab, kit, workers=1, **settings):
    """Returns the final weights."""
    lab.run(workers=workers, program=program("tied"), framework=kit.name, **settings).wait()
    return lab.take_finals()["n0.0"]["weights"]


def export(lab, part="model"):
    path = str(lab.folder / f"{part}.safetensors")
    lab.do("checkpoint", "export", "--dir", lab.dir, "--state", part, path)
    return path


def metadata_of(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def assert_rare_types(kit, found):
    wanted = rare_tensors(kit)
    assert found.keys() == wanted.keys()
    pairs = found.pop("complex128").numpy()
    np.testing.assert_array_equal(pairs[:, 0] + 1j * pairs[:, 1], wanted["complex128"].numpy())
    assert all(tensor.dtype == wanted[name].dtype for name, tensor in found.items())
    assert found["complex64"].tolist() == wanted["complex64"].tolist()
    assert kit.array(found["bfloat16"]).tolist() == [2, 2, 2]


def test_an_export_of_pytorch_loads_in_safetensors(lab, torch_kit):
    from safetensors.torch import load_file, load_model

    weights, model = train(lab, torch_kit, workers=2), tied_model(torch_kit)
    path = export(lab)
    load_model(model, path)
    assert weights_of(torch_kit, model) == weights
    assert weights.keys() - load_file(path).keys() == {"2.weight"}
    assert metadata_of(path) == {"format": "pt", "paceline_step": "1", "2.weight": "0.weight"}

    rare = load_file(export(lab, "rare"))
    assert [rare[name].float().tolist() for name in FLOAT8] == [[0.5, 2]] * 3
    assert_rare_types(torch_kit, rare)
    # A share is a safetensors file too.
    names = [name for share in files_of(lab.folder, 1, "share-*") for name in load_file(share)]
    assert any(name.startswith("rare/complex128") for name in names)


@pytest.mark.parametrize("kit", ["paddle"], indirect=True)
def test_an_export_of_paddle_loads_in_its_tools(lab, kit):
    from safetensors.paddle import load_file

    weights = train(lab, kit)
    path = export(lab)
    assert metadata_of(path)["format"] == "np"
    for loaded in (load_file(path), kit.core.load(path, safetensors=True)):
        model = tied_model(kit)
        assert model.set_state_dict(loaded) == ([], [])
        assert weights_of(kit, model) == weights
    assert_rare_types(kit, load_file(export(lab, "rare")))


@pytest.mark.full
def test_an_export_with_a_tied_head_loads_in_transformers(lab, torch_kit):
    from transformers import AutoModelForCausalLM

    weights = train(lab, torch_kit, gpt2=1)
    export(lab)
    model, problems = AutoModelForCausalLM.from_pretrained(lab.folder, output_loading_info=True)
    assert not any(problems.values())
    assert weights_of(torch_kit, model) == weights
