"""Moves gradients into a pass's contribution, and out of a step's result."""

import ctypes
import itertools
import math
import operator
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

from paceline._binding import abi, dtypes
from paceline._binding.abi import Role
from paceline._binding.handle import Handle
from paceline._binding.table import Table
from paceline._errors import Refusal
from paceline._frameworks.base import Form, Framework, Model, Stateful, Tensor
from paceline._process.forks import before_fork
from paceline._replica.result_memory import ResultMemory

# The step takes the maximum over its passes, so a gradient is sparse only if it was in all of them.
_UNTOUCHED, _ZEROED, _SPARSE, _DENSE = range(4)
_FINGERPRINT_TENSORS, _FINGERPRINT_BYTES = 8, 4096
_LEAST_DORMANT_ELEMENTS = 2**18
_ROW_NUMBERS = ctypes.POINTER(ctypes.c_uint64)


class Parameter(NamedTuple):
    name: str
    tensor: Tensor
    form: Form
    by_rows: bool
    segment: int


def _are_there(gradients: list[Tensor | None]) -> list[bool]:
    return list(map(operator.is_not, gradients, itertools.repeat(None)))


class Group:
    """Some parameters whose dense gradients the library takes in one call."""

    def __init__(self, framework: Framework, parameters: list[Parameter]) -> None:
        self.table = Table([each.segment for each in parameters])
        self.fit = framework.check_for([each.form for each in parameters])


def _sparse_only(model: Model, framework: Framework) -> set[int]:
    """A table that is tied to a dense layer gets dense gradients."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in framework.modules(model):
        own = {id(tensor) for name, tensor in framework.parameters(module) if "." not in name}
        (sparse if framework.has_sparse_gradients(module) else dense).update(own)
    return sparse - dense


class Gradients:
    def __init__(
        self, handle: Handle, framework: Framework, model: Model, trained: dict[str, Tensor]
    ) -> None:
        self._handle = handle
        self._framework = framework
        self.parameters: list[Parameter] = []
        sparse = _sparse_only(model, framework)
        for name, tensor in trained.items():
            form, by_rows = framework.form_of(tensor), id(tensor) in sparse
            # The servers of async mode keep everything row-major.
            form = form._replace(strides=None) if by_rows or handle.is_async else form
            role = Role.SPARSE_GRADIENT if by_rows else Role.GRADIENT
            part = dtypes.PARTS_OF_COMPLEX.get(form.dtype)
            sent = (form.dtype, form.shape) if part is None else (part, (*form.shape, 2))
            segment = handle.add_segment(name, role, *sent)
            self.parameters.append(Parameter(name, tensor, form, by_rows, segment))
        self._tensors = [each.tensor for each in self.parameters]
        known = self._by_identity = {id(each.tensor): each for each in self.parameters}
        self._frozen = {n: t for n, t in framework.parameters(model) if id(t) not in known}
        self._layouts = (ctypes.c_int8 * len(trained))()
        self._layouts_segment = handle.add_segment(
            "(sparse or dense)", Role.MAXIMUM, "int8", (len(trained),)
        )
        self._declare_order()
        self.results_last = False
        """The caller clears every gradient and calls `release` before each step's passes."""
        self._dormant = self._freeze_dormant()
        self._is_thawed = False
        self._choose_table()
        before_fork(self._copy_lent)

    def _copy_lent(self) -> None:
        """A forked child does not have the library's memory."""
        lent = [] if self._memory is None else self._memory.lent()
        for parameter, view in zip(self._of_table, lent, strict=False):
            if parameter.grad is view:
                self._framework.set_gradient(parameter, view.clone())

    def _freeze_dormant(self) -> dict[int, Tensor]:
        """Scripts often give the optimizer frozen weights too. Those have no room in a step until
        one is trained."""
        found = {
            number: each
            for number, each in enumerate(self.parameters)
            if not (each.by_rows or self._framework.requires_grad(each.tensor))
        }
        elements = sum(math.prod(each.form.shape) for each in found.values())
        needs_room = self._handle.is_async or self._handle.has_local_steps
        if needs_room or elements < _LEAST_DORMANT_ELEMENTS:
            return {}
        for each in found.values():
            self._handle.call(abi.pace_segment_freeze, each.segment)
        return {number: each.tensor for number, each in found.items()}

    def _choose_table(self) -> None:
        """A table's tensors are all in one kind of memory. The others go one by one."""
        framework, left_out = self._framework, {} if self._is_thawed else self._dormant
        self.in_table = [
            not each.by_rows and each.form.gpu == framework.gpu and number not in left_out
            for number, each in enumerate(self.parameters)
        ]
        self._group = Group(framework, list(itertools.compress(self.parameters, self.in_table)))
        self._of_table = list(itertools.compress(self._tensors, self.in_table))
        self._usual_layouts = bytes(_DENSE if each else _UNTOUCHED for each in self.in_table)
        self._usually_untouched = {n: False for n, each in enumerate(self.in_table) if not each}
        self._memory: ResultMemory | None = None
        self._fitting_at: list[int] = []

    def frozen(self) -> list[Tensor]:
        """The model's parameters that no step has trained. Every worker finds the same."""
        return [*self._frozen.values(), *({} if self._is_thawed else self._dormant).values()]

    def thawed_part(self) -> dict[str, Stateful]:
        part = Stateful(lambda: self._is_thawed, self._set_thawed)
        return {"(thawed)": part} if self._dormant else {}

    def _set_thawed(self, is_thawed: bool) -> None:
        if is_thawed != self._is_thawed:
            self._is_thawed = is_thawed
            self._choose_table()

    def begin_passes(self) -> None:
        """To ask for room ahead of a pass spares computing that twice."""
        if any(self._framework.which_require_grad(list(self._dormant.values()))):
            self._handle.call(abi.pace_job_thaw)

    def _declare_order(self) -> None:
        """Gradients are summed as they lie in memory, so workers must not differ in that."""
        strides = [each.form.strides for each in self.parameters]
        if any(strides):
            name = f"(memory format {zlib.crc32(repr(strides).encode()):08x})"
            self._handle.add_segment(name, Role.MAXIMUM, "int8", (0,))

    def clear(self) -> bool:
        """Returns whether any parameter had a gradient."""
        return any(_are_there(self._framework.take_gradients(self._tensors)))

    def release(self) -> None:
        if self._memory is not None:
            self._memory.release()

    def take(self) -> list[Tensor | None]:
        stray = _are_there(self._framework.take_gradients(list(self._frozen.values())))
        for name in itertools.compress(self._frozen, stray):
            raise Refusal(
                f"{name} has a gradient, but was frozen and in no optimizer when the job was "
                "made; give the optimizer every parameter that will be trained, from the start"
            )
        return self._framework.take_gradients(self._tensors)

    def add(
        self,
        gradients: list[Tensor | None],
        added: Collection[int] = (),
        zeroed: Collection[int] = (),
    ) -> None:
        """`added` has the numbers of those that were added earlier in this pass, and `zeroed` of
        those that the script has set to zeros."""
        wanted = _are_there(gradients)
        layouts = bytearray(bytes(wanted).replace(b"\1", bytes([_DENSE])))
        for number in zeroed:
            layouts[number] = layouts[number] or _ZEROED
        chosen = list(map(operator.and_, wanted, self.in_table))
        if chosen != wanted:
            for number in itertools.compress(range(len(wanted)), map(operator.ne, wanted, chosen)):
                layouts[number] = self._add(self.parameters[number], gradients[number])
        tensors = list(itertools.compress(gradients, chosen))
        if chosen != self.in_table or not self._group.fit(tensors):
            for at, number in enumerate(itertools.compress(range(len(chosen)), chosen)):
                if self._framework.is_sparse(tensors[at]):
                    layouts[number] = _SPARSE
                tensors[at] = self.readable(self.parameters[number], tensors[at])
        addresses = iter(self._framework.addresses_of(tensors))
        if chosen != self.in_table:
            flags = itertools.compress(chosen, self.in_table)
            addresses = iter([next(addresses) if each else 0 for each in flags])
        self._handle.call(abi.pace_add_table, self._group.table.at(addresses))
        for number in added:
            layouts[number] = _DENSE
        ctypes.memmove(self._layouts, bytes(layouts), len(layouts))
        self._handle.call(abi.pace_add, self._layouts_segment, self._layouts)

    def write(self, tensor: Tensor, gradient: Tensor) -> None:
        """Replaces the step's gradient, for the update that the library makes."""
        self._add(self._by_identity[id(tensor)], gradient, (abi.pace_write, abi.pace_write_rows))

    def readable(self, parameter: Parameter, gradient: Tensor) -> Tensor:
        framework = self._framework
        if framework.is_sparse(gradient):
            gradient = framework.to_dense(parameter.tensor, gradient)
        self._check(parameter, gradient, parameter.form.shape)
        return framework.in_order_of(parameter.form, gradient)

    def _add(
        self,
        parameter: Parameter,
        gradient: Tensor,
        calls: tuple[Any, Any] = (abi.pace_add, abi.pace_add_rows),
    ) -> int:
        framework, (add_dense, add_rows) = self._framework, calls
        if parameter.by_rows:
            rows, values = map(framework.row_major, framework.rows_of(gradient))
            count = rows.shape[0]
            self._check(parameter, values, (count, *parameter.form.shape[1:]))
            addresses = (rows.data_ptr(), values.data_ptr()) if count else (None, None)
            self._handle.call(add_rows, parameter.segment, count, *addresses)
        else:
            dense = self.readable(parameter, gradient)
            self._handle.call(add_dense, parameter.segment, dense.data_ptr())
        return _SPARSE if framework.is_sparse(gradient) else _DENSE

    def _check(self, parameter: Parameter, values: Tensor, shape: tuple[int, ...]) -> None:
        """The library reads as many bytes as the segment was said to have."""
        framework = self._framework
        if (
            tuple(values.shape) != shape
            or framework.dtype_of(values) != parameter.form.dtype
            or framework.device_problem(values)
            or not (parameter.by_rows or framework.gpu_of(values) == parameter.form.gpu)
        ):
            raise Refusal(
                f"the shape, type or device of {parameter.name} has changed since the job was "
                "made; convert the model before that"
            )

    def read_result(self) -> dict[int, bool]:
        """Returns the numbers of those that get no gradient, with whether a pass has zeroed it."""
        ctypes.memset(self._layouts, _UNTOUCHED, len(self._layouts))
        self._handle.call(abi.pace_read, self._layouts_segment, self._layouts, None)
        layouts, framework = bytes(self._layouts), self._framework
        if layouts != self._usual_layouts and any(
            layouts[each] > _ZEROED for each in self._dormant
        ):
            self._set_thawed(True)
        if self._memory is None:
            forms = [each.form for each in itertools.compress(self.parameters, self.in_table)]
            self._memory = ResultMemory(self._handle, framework, forms, self.results_last)
        tensors, addresses = self._memory.take()
        self._handle.call(abi.pace_read_table, self._group.table.at(addresses))
        if layouts == self._usual_layouts and self._have_their_forms():
            framework.set_gradients(self._of_table, tensors)
            return self._usually_untouched
        read = iter(tensors)
        for parameter, layout, in_table in zip(
            self.parameters, layouts, self.in_table, strict=True
        ):
            dense = next(read) if in_table else None
            if layout > _ZEROED:
                framework.set_gradient(parameter.tensor, self._read(parameter, layout, dense))
        return {n: each == _ZEROED for n, each in enumerate(layouts) if each <= _ZEROED}

    def _have_their_forms(self) -> bool:
        """Fused optimizers need a gradient in its parameter's strides, and those may change."""
        if (addresses := self._framework.addresses_of(self._of_table)) != self._fitting_at:
            self._fitting_at = addresses if self._group.fit(self._of_table) else []
        return bool(self._fitting_at)

    def _read(self, parameter: Parameter, layout: int, dense: Tensor | None) -> Tensor:
        framework, call, segment = self._framework, self._handle.call, parameter.segment
        form = parameter.form
        if parameter.by_rows and layout == _SPARSE:
            count = ctypes.c_size_t()
            call(abi.pace_read_rows, segment, 0, None, None, count)
            rows = framework.empty("int64", (count.value,), form.gpu)
            values = framework.empty(form.dtype, (count.value, *form.shape[1:]), form.gpu)
            if count.value > 0:
                numbers = ctypes.cast(rows.data_ptr(), _ROW_NUMBERS)
                call(abi.pace_read_rows, segment, count, numbers, values.data_ptr(), count)
            return framework.from_rows(parameter.tensor, rows, values)
        if dense is None:
            (dense,) = framework.empty_of([form])
            call(abi.pace_read, segment, dense.data_ptr(), None)
        if layout == _DENSE:
            return dense
        return framework.from_rows(parameter.tensor, *framework.rows_of(dense))

    def set_zeros(self) -> None:
        for parameter in self.parameters:
            if self._framework.requires_grad(parameter.tensor):
                zeros = self._framework.zeros_like(parameter.tensor)
                self._framework.set_gradient(parameter.tensor, zeros)

    def fingerprint(self) -> list[bytes]:
        """Samples enough weights to notice an update or a load, and is cheap in every step."""
        chosen = self.parameters[:: 1 + len(self.parameters) // _FINGERPRINT_TENSORS]
        tensors = [each.tensor for each in chosen if each.tensor.is_contiguous()]
        return self._framework.bytes_of(tensors, _FINGERPRINT_BYTES)

    def are_finite(self) -> bool:
        gradients = (parameter.tensor.grad for parameter in self.parameters)
        return all(self._framework.is_finite(each) for each in gradients if each is not None)
