import pytest
from gpus import Gpus
from harness import Lab
from images import write_images
from network import Network


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long tests too")
    parser.addoption(
        "--sample", action="store_true", help="without --full, the first test of each file"
    )


def sample_of(items):
    """One case of the first test in each file."""
    files = {}
    for item in items:
        files.setdefault(item.path, {})[item.originalname] = item
    return [next(iter(tests.values())) for tests in files.values()]


def ends_of(items):
    """One case of each test: the first and the last in turn, so that both frameworks run."""
    cases = {}
    for item in items:
        cases.setdefault((item.path, item.originalname), []).append(item)
    return [its[-(number % 2)] for number, its in enumerate(cases.values())]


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
