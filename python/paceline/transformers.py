"""Runs Hugging Face's Trainer, and its subclasses, on a job that survives faults.

python -m paceline.transformers SCRIPT [ARGUMENT...]
python -m paceline.transformers -m MODULE [ARGUMENT...]
"""

import functools
import os
import runpy
import sys
from collections.abc import Mapping

from paceline._binding.handle import checked_integer
from paceline._trainer.adapter import Adapter

__all__ = ["enable"]

_adapter = functools.cache(Adapter)


def enable(world_size: int | None = None, *, buffers: Mapping[str, str] | None = None) -> None:
    """Call it before TrainingArguments is made.

    A step has the per-device batch, times the accumulation, times `world_size` samples. That is by
    default the number of workers at the job's first start. `buffers` is as for a Job.
    """
    if world_size is not None:
        world_size = checked_integer("world_size", world_size, bits=32)
    adapter = _adapter()
    adapter.workers, adapter.buffers = world_size, buffers or {}


def _main() -> None:
    del sys.argv[0]
    is_module = sys.argv[:1] == ["-m"]
    if len(sys.argv) <= is_module or sys.argv[is_module].startswith("-"):
        sys.exit(f"usage:\n{__doc__.partition(chr(10) * 2)[2].rstrip()}")
    if not is_module and not os.path.exists(sys.argv[0]):
        sys.exit(f"paceline: there is no script {sys.argv[0]}; check its path")
    # The script may import this module too, and must find the same adapter.
    import paceline.transformers

    paceline.transformers.enable()
    if is_module:
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main()
