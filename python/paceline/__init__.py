"""Fault-tolerant data-parallel training. Import `paceline.torch` or `paceline.paddle`."""

from paceline._errors import Error, Stopped
from paceline._process.stack import offer_stack as _offer_stack

__all__ = ["Error", "Stopped", "__version__"]
__version__ = "0.1.0"

_offer_stack()
