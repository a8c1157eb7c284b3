"""Under `paceline run`, no other machine can reach what the frameworks listen on."""

import sys

import pytest
from harness import PACELINE, wait_for
from ports import listeners, open_ports

SCRIPT = """
import os, time
{begin}
print("met")
while not os.path.exists("release"):
    time.sleep(0.01)
dist.barrier()
"""

TORCH = "import torch.distributed as dist\n"
NO_PLUGINS = "os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'\n"
OURS = f"{NO_PLUGINS}import paceline.torch\n{TORCH}"
OWN_PORT = """
place = {"rank": int(os.environ["RANK"]), "world_size": 2}
dist.init_process_group("gloo", init_method="tcp://localhost:23456", **place)
"""


def meet(lab, host, begin):
    flags = ["--dir", lab.dir, "--nproc-per-node", 2, "--max-restarts", 0]
    worker = [sys.executable, "-c", SCRIPT.format(begin=begin)]
    run = lab.start(*host.enter, PACELINE, "run", *flags, "--", *worker)
    wait_for(lambda: run.out.count("met") == 2 or run.popen.poll() is not None, "the ranks meet")
    assert run.popen.poll() is None, run.err
    return run


@pytest.mark.parametrize(
    "begin",
    [
        pytest.param(f"{OURS}dist.init_process_group('paceline')", id="backend"),
        pytest.param(f"{TORCH}dist.init_process_group('gloo')", id="stock"),
        pytest.param(f"{OURS}{OWN_PORT}", id="own-port", marks=pytest.mark.full),
        pytest.param(
            f"os.environ['USE_LIBUV'] = '0'\n{OURS}dist.init_process_group('gloo')",
            id="without-libuv",
            marks=pytest.mark.full,
        ),
    ],
)
def test_with_the_package_installed_the_store_is_opened_on_loopback(lab, network, begin):
    host = network.add_host()
    run = meet(lab, host, begin)
    assert {listener.split(".")[0] for listener in listeners(host)} == {"127"}
    lab.release()
    run.wait()


@pytest.mark.parametrize(
    "begin",
    [
        pytest.param(f"{NO_PLUGINS}{TORCH}dist.init_process_group('gloo')", id="torch"),
        pytest.param("import paddle.distributed as dist\ndist.init_parallel_env()", id="paddle"),
    ],
)
def test_any_other_store_is_closed_once_it_is_seen(lab, network, begin):
    host, stranger = network.add_host(), network.add_host()
    run = meet(lab, host, begin)
    wait_for(lambda: not open_ports(lab, host, stranger), "every port closed")
    lab.release()
    run.wait()
