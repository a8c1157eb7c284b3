import pytest
from harness import Lab
from network import Network


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long tests too")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if "full" in i.keywords])
        items[:] = [item for item in items if "full" not in item.keywords]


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
def network(lab):
    return Network(lab)
