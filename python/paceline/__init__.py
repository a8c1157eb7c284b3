"""Fault-tolerant data-parallel training. Import `paceline.torch` or `paceline.paddle`."""

from paceline._data.sharded_stream import ShardedStream
from paceline._errors import Error, Refusal, Stopped
from paceline._process.stack import enable_stack_dumps as _enable_stack_dumps

__all__ = ["Error", "Refusal", "ShardedStream", "Stopped", "__version__"]
__version__ = "0.1.0"

_enable_stack_dumps()
