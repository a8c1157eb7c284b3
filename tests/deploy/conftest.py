import pytest
from engine import BUILD_DEADLINE, Compose, Engine
from harness import Lab
from machine import Machine


@pytest.fixture
def machine(lab):
    return Machine(lab)


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """With the images of deploy/compose.yaml built."""
    made = Engine(Lab(tmp_path_factory.mktemp("engine") / "lab"))
    try:
        made.boot()
        Compose(made).do("build", deadline=BUILD_DEADLINE)
        yield made
    finally:
        made.close()
