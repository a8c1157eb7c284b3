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


def cases_by_test(items):
    tests = {}
    for item in items:
        tests.setdefault((item.path, item.originalname), []).append(item)
    return list(tests.values())


def one_of_each_file(items):
    """The last case of its first test."""
    files = {}
    for cases in cases_by_test(items):
        files.setdefault(cases[0].path, cases[-1])
    return list(files.values())


def one_of_each_test(items):
    """The first and the last case in turn, so that both frameworks run."""
    return [cases[-(number % 2)] for number, cases in enumerate(cases_by_test(items))]


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    kept = [item for item in items if "full" not in item.keywords]
    if config.getoption("--sample"):
        kept = one_of_each_file(kept)
    elif not config.getoption("keyword") and "::" not in " ".join(config.args):
        kept = one_of_each_test(kept)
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
