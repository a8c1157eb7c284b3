"""The tensors that hold a step's combined gradients.

On the host they are lasting views of the flat buffer in which the library adds up the passes, which
is idle during the update. So they take no memory, and no time to make. A script that keeps one
beyond its step would see it change. That script gets new tensors in every step from then on.
"""

import ctypes
import itertools
import math
import os
from typing import Any

from paceline._binding import abi, dtypes
from paceline._binding.handle import Handle
from paceline._frameworks.base import Form, Framework, Tensor

_ALIGNMENT = 64
# The library takes turns among a few buffers. One that it has not lent for so long is let go.
_IDLE_STEPS = 4


def _lay_out(forms: list[Form]) -> list[int]:
    """Returns where each begins, and then the end."""
    sizes = (math.prod(each.shape) * dtypes.ITEM_SIZES[each.dtype] for each in forms)
    return list(itertools.accumulate((-(-e // _ALIGNMENT) * _ALIGNMENT for e in sizes), initial=0))


class _Loan:
    """Keeps a buffer mapped. While it has not been given back, the library leaves that alone."""

    def __init__(self, handle: Handle, size: int) -> None:
        self._buffer, self._pid = ctypes.c_void_p(), os.getpid()
        self._free = abi.pace_buffer_free
        handle.call(abi.pace_job_lend, size, self._buffer)
        self.address: int = abi.pace_buffer_data(self._buffer)

    def give_back(self) -> None:
        abi.pace_buffer_give_back(self._buffer)

    def __del__(self, getpid: Any = os.getpid) -> None:
        # A forked child does not have the memory.
        if getpid() == self._pid:
            self._free(self._buffer)


class _Views:
    def __init__(self, framework: Framework, forms: list[Form], address: int) -> None:
        *offsets, size = _lay_out(forms)
        # Every view refers to this object, so the loan that it carries lasts as long as they do.
        self.memory: Any = (ctypes.c_char * size).from_address(address)
        self.tensors = framework.views_of(self.memory, offsets, forms)
        self.addresses = [address + each for each in offsets]
        self.uses = framework.count_uses(self.tensors)
        self.first_uses = self.uses()
        self.last_step = 0


class ResultMemory:
    def __init__(self, handle: Handle, framework: Framework, forms: list[Form], lasts: bool):
        self._handle, self._framework, self._forms = handle, framework, forms
        self._lasts = lasts and bool(forms) and framework.has_views and framework.gpu is None
        self._by_address: dict[int, _Views] = {}
        self._lent: _Views | None = None
        self._steps, self._size = 0, _lay_out(forms)[-1]

    def take(self) -> tuple[list[Tensor], list[int]]:
        """Returns a tensor of each form, and their addresses."""
        if not self._lasts:
            tensors = self._framework.empty_of(self._forms)
            return tensors, self._framework.addresses_of(tensors)
        loan = _Loan(self._handle, self._size)
        if (views := self._by_address.get(loan.address)) is None:
            views = _Views(self._framework, self._forms, loan.address)
        self._steps += 1
        self._lent, views.memory.loan, views.last_step = views, loan, self._steps
        recent = self._steps - _IDLE_STEPS
        self._by_address = {at: v for at, v in self._by_address.items() if v.last_step > recent}
        self._by_address[loan.address] = views
        return views.tensors, views.addresses

    def lent(self) -> list[Tensor]:
        return [] if self._lent is None else self._lent.tensors

    def release(self) -> None:
        """Call it once no `.grad` has them any more, and before the next pass."""
        views, self._lent = self._lent, None
        if views is None:
            return
        if views.uses() == views.first_uses:
            views.memory.loan.give_back()
        else:
            self._lasts, self._by_address = False, {}
