"""Jobs on GPUs: on the double's, or under scripts/gpu-check on this machine's own."""

import os
import struct
from collections import namedtuple

import pytest
from harness import COUNTER, DOUBLE, nodes_of, wait_for

REAL_GPUS = int(os.environ.get("TEST_REAL_GPUS", 0))

needs_cuda = pytest.mark.skipif(not (REAL_GPUS or DOUBLE.exists()), reason="built without CUDA")

# NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
APART = ["sh", "-c", 'NCCL_HOSTID=$PACELINE_WORKER exec "$@"', "sh"]

Counters = namedtuple(
    "Counters",
    "up down launches groups allreduces sends inits aborts device_waits ordinal copies waits "
    "allocated",
)


def counters(lab, worker):
    """What the double has counted, over all of a worker's starts."""
    return Counters(*struct.unpack("<13Q", (lab.folder / f"gpu-counters-{worker}").read_bytes()))


def path_with(folder):
    return ":".join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))


def only(lab, *libraries):
    """A library path on which these come first, and no other part of the double."""
    folder = lab.folder / "libraries"
    folder.mkdir()
    for library in libraries:
        (folder / library.name).symlink_to(library)
    return path_with(folder)


class Gpus:
    def __init__(self, lab):
        self.lab = lab
        self.count = REAL_GPUS or int(os.environ.get("TEST_GPUS", 8))
        self.variables = {"NCCL_RAS_ENABLE": 0}
        if not REAL_GPUS:
            self.variables |= {"LD_LIBRARY_PATH": path_with(DOUBLE)}
            self.variables |= {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}

    def run(self, *flags, nodes=1, workers=2, program=(COUNTER,), **settings):
        used = ",".join(map(str, range(min(self.count, nodes * workers))))
        program = [*(APART if nodes * workers > self.count else ()), *program]
        settings = {"nodes": nodes, "workers": workers, **self.variables, **settings}
        return self.lab.run("--gpus", used, *flags, program=program, **settings)

    def alone(self, *program, **settings):
        return self.lab.start(*program, **{**self.variables, **settings})

    def wait_nccl(self, workers):
        """Until so many train, and every node has added up some steps with NCCL."""

        def look():
            plan = self.lab.wait_training(workers)["plan"]
            self.lab.wait_status(all_use_nccl, "NCCL on every node")
            status = self.lab.wait_steps(4)
            return status["plan"] == plan and all_use_nccl(status) and status

        def all_use_nccl(status):
            for event in self.lab.events("nccl_failed"):
                assert "slower than NCCL" not in event["text"], "it will not be tried again"
            return all(node["sum"] == "NCCL" for node in nodes_of(status).values())

        return wait_for(look, "NCCL at work")
