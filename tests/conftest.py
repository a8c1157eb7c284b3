import pytest
from gpus import Gpus
from harness import Lab
from images import write_images
from network import Network


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long tests too")
    parser.addoption(
        "--sample", action="store_true", help="without --full, an eighth of each file's tests"
    )


def sample_of(items):
    """One case of every eighth test in each file."""
    files = {}
    for item in items:
        files.setdefault(item.path, {})[item.originalname] = item
    return [item for tests in files.values() for item in list(tests.values())[::8]]


def ends_of(items):
    """The first and the last case of each test."""
    cases = {}
    for item in items:
        cases.setdefault((item.path, item.originalname), []).append(item)
    return [item for its in cases.values() for item in its[:1] + its[1:][-1:]]


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    kept = [item for item in items if "full" not in item.keywords]
    if config.getoption("--sample"):
        kept = sample_of(kept)
    elif not config.getoption("keyword") and "::" not in " ".join(config.args):
        kept = ends_of(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.fixture
def lab(tmp_path):
    made = Lab(tmp_path / "a läb [1]")
    yield made
    made.close()


@pytest.fixture
def other_lab(tmp_path):
    made = Lab(tmp_path / "other")
    yield made
    made.close()


@pytest.fixture
def gpus(lab):
    return Gpus(lab)


@pytest.fixture
def network(lab):
    return Network(lab)


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "data")
