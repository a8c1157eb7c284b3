import shutil
import signal

import pytest
from buckets import WEED, Bucket, Server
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


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if WEED is None:
        pytest.skip("needs SeaweedFS: put `weed` on the PATH, or `micromamba` for scripts/test")
    own_lab = Lab(tmp_path_factory.mktemp("s3") / "data")
    try:
        yield Server(own_lab)
    finally:
        own_lab.kill_everything()
        shutil.rmtree(own_lab.folder)


@pytest.fixture
def bucket(lab, s3_server):
    made = Bucket(lab, s3_server)
    yield made
    made.close()


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "data")
