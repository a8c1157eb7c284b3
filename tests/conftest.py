import signal

import pytest
from gpus import Gpus
from harness import Lab
from images import write_images
from network import Network


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long tests too")
    parser.addoption(
        "--sample",
        action="store_true",
        help="only the tests marked `sample`, unless there is --full, -k or a test's name",
    )


def pytest_configure():
    """A shell's background job ignores SIGINT, which the tests' processes would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    """Only marks leave a case out, so adding or moving a test never changes what else runs."""
    if config.getoption("--full"):
        return
    named = config.getoption("keyword") or any("::" in each for each in config.args)
    only_samples = config.getoption("--sample") and not named

    def runs(item):
        marks = {mark.name for mark in item.iter_markers()}
        return "full" not in marks and ("sample" in marks or not only_samples)

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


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
