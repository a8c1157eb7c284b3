import pytest
from kits import kit_of


@pytest.fixture(params=["torch", "paddle"])
def kit(request):
    return kit_of(request.param)


@pytest.fixture
def torch_kit():
    return kit_of("torch")
