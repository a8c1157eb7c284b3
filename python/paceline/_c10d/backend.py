"""The "paceline" backend of torch.distributed. PyTorch chooses the names of its methods."""

import functools
import itertools
import math
import sys
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from paceline._binding import abi
from paceline._binding.group import Group, world_group
from paceline._binding.handle import checked_integer
from paceline._c10d.transfer import Transfer
from paceline._c10d.work import Completer, PendingOp, Work
from paceline._errors import Error
from paceline._process.collectives import Passed, is_late, late_error
from paceline._process.environment import is_supervised

NAME = "paceline"


def _only(tensors: Any) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"got {len(tensors)} tensors for one rank; give each process one GPU")
    return tensors[0]


def _root(options: Any) -> int:
    return checked_integer("the root", getattr(options, "rootRank", options or 0), 0, 31)


def _current_failure() -> str | None:
    """`finally: destroy_process_group()` must not make a crash look like a rank that is done."""
    error = sys.exc_info()[1]
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return f"{type(error).__name__}: {error}"


def _drop_finished(works: dict[Work, None]) -> Work | None:
    """Drops works from the front, and returns the first that is still under way."""
    while (oldest := next(iter(works), None)) is not None and oldest.poll(0):
        del works[oldest]
    return oldest


class ProcessGroup(distributed.ProcessGroup):
    supports_coalescing = supports_splitting = False

    def __init__(self, group: Group, timeout: timedelta) -> None:
        super().__init__(group.rank, group.size)
        self._group = group
        self._timeout = timeout
        self._completer = Completer()
        self._names = {"name": "", "description": ""}
        # These are ordered by their start. A script need not keep its works, or wait for each.
        self._collectives: dict[Work, None] = {}
        self._p2p: dict[Work, None] = {}
        self._unfinished_lock = threading.Lock()

    def _begin(self, name: str, results: Sequence[Any], options: Any = None) -> PendingOp:
        timeout = getattr(options, "timeout", None)
        timeout = timeout if timeout is not None and timeout > timedelta(0) else self._timeout
        return PendingOp(name, list(results), timeout.total_seconds())

    def _transfer(self, pending: PendingOp, like: Tensor) -> Transfer:
        return Transfer(self._group, pending, like)

    def _work(self, pending: PendingOp, is_collective: bool = True) -> Work:
        # Collectives end roughly in order, and a send or a receive must not hold their futures up.
        completer = self._completer if is_collective else Completer(once=True)
        work = Work(pending, completer, self._finish_before)
        with self._unfinished_lock:
            _drop_finished(self._collectives)
            # A receive may stay open for ever, so it goes to the back.
            if (open_p2p := _drop_finished(self._p2p)) is not None:
                self._p2p[open_p2p] = self._p2p.pop(open_p2p)
            (self._collectives if is_collective else self._p2p)[work] = None
        return work

    def _finish_before(self, last: Work) -> None:
        """Every rank has begun the collectives before one that has ended, so they end soon."""
        with self._unfinished_lock:
            self._p2p.pop(last, None)
            if last not in self._collectives:
                return
            earlier = list(itertools.takewhile(lambda work: work is not last, self._collectives))
        for work in earlier:
            work.finish()
        with self._unfinished_lock:
            for work in (*earlier, last):
                self._collectives.pop(work, None)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        pending = self._begin("all_reduce", tensors, opts)
        for tensor in tensors:
            if tensor.is_sparse:
                self._sum_sparse(pending, tensor, opts)
                continue
            transfer = self._transfer(pending, tensor)
            places = transfer.source(tensor), transfer.target(tensor)
            transfer.start(
                abi.pace_allreduce,
                *places,
                transfer.count(tensor),
                transfer.dtype,
                transfer.op(opts),
            )
        return self._work(pending)

    def _gather_rows(self, pending: PendingOp, rows: Tensor, counts: list[int]) -> list[Tensor]:
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        transfer = self._transfer(pending, rows)
        flat = transfer.scratch(len(counts) * padded.numel())
        transfer.start(
            abi.pace_allgather,
            transfer.source(padded),
            flat.data_ptr(),
            transfer.count(padded),
            transfer.dtype,
        )
        blocks = flat.view(len(counts), *padded.shape)
        return [block[:count] for block, count in zip(blocks, counts, strict=True)]

    def _sum_sparse(self, pending: PendingOp, tensor: Tensor, options: Any) -> None:
        """Gathers every rank's rows, which blocks until their counts have arrived."""
        own = tensor.detach().coalesce()
        if self._transfer(pending, own.values()).op(options) != abi.Op.SUM:
            raise ValueError("a sparse tensor can only be summed; use to_dense() first")
        sizes = torch.empty(self._group.size, dtype=torch.int64)
        self.all_gather_single(sizes, torch.tensor([len(own.values())])).wait()
        indices = self._gather_rows(pending, own.indices().t(), sizes.tolist())
        values = self._gather_rows(pending, own.values(), sizes.tolist())

        def add_up() -> None:
            parts = torch.cat(indices).t(), torch.cat(values), tensor.shape
            total = torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
            with torch.no_grad():
                tensor.copy_(total)

        pending.finalizers.append(add_up)

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor, root = _only(tensors), _root(opts)
        pending = self._begin("reduce", [tensor], opts)
        transfer = self._transfer(pending, tensor)
        places = (
            transfer.source(tensor),
            transfer.target(tensor) if root == self._group.rank else None,
        )
        transfer.start(
            abi.pace_reduce,
            *places,
            transfer.count(tensor),
            transfer.dtype,
            transfer.op(opts),
            root,
        )
        return self._work(pending)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor, root = _only(tensors), _root(opts)
        pending = self._begin("broadcast", [tensor], opts)
        transfer = self._transfer(pending, tensor)
        place = transfer.source(tensor) if root == self._group.rank else transfer.target(tensor)
        transfer.start(abi.pace_broadcast, place, transfer.count(tensor), transfer.dtype, root)
        return self._work(pending)

    def _allgather(self, pending: PendingOp, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        transfer = self._transfer(pending, tensor)
        transfer.require_blocks(outputs, tensor)
        places = transfer.source(tensor), transfer.target(*outputs)
        transfer.start(abi.pace_allgather, *places, transfer.count(tensor), transfer.dtype)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs = outputs if isinstance(inputs, Tensor) else _only(outputs)
        pending = self._begin("all_gather", outputs, opts)
        self._allgather(pending, outputs, _only(inputs))
        return self._work(pending)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pending = self._begin("all_gather", [each for row in outputs for each in row], opts)
        for tensor, column in zip(inputs, zip(*outputs, strict=True), strict=True):
            self._allgather(pending, column, tensor)
        return self._work(pending)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pending = self._begin("all_gather", outputs, opts)
        for output, tensor in zip(outputs, inputs, strict=True):
            transfer = self._transfer(pending, tensor)
            transfer.require(
                "elements of output", output.numel(), self._group.size * tensor.numel()
            )
            places = transfer.source(tensor), transfer.target(output)
            transfer.start(abi.pace_allgather, *places, transfer.count(tensor), transfer.dtype)
        return self._work(pending)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def _gather(self, outputs: Sequence[Tensor], tensor: Tensor, options: Any) -> Work:
        pending, root = self._begin("gather", outputs, options), _root(options)
        transfer = self._transfer(pending, tensor)
        target = None
        if root == self._group.rank:
            elements = sum(each.numel() for each in outputs)
            transfer.require("elements of output", elements, self._group.size * tensor.numel())
            if len(outputs) > 1:
                transfer.require_blocks(outputs, tensor)
            target = transfer.target(*outputs)
        transfer.start(
            abi.pace_gather,
            transfer.source(tensor),
            target,
            transfer.count(tensor),
            transfer.dtype,
            root,
        )
        return self._work(pending)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._gather(_only(outputs) if outputs else [], _only(inputs), opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._gather([output], tensor, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        output, root = _only(outputs), _root(opts)
        pending = self._begin("scatter", [output], opts)
        transfer = self._transfer(pending, output)
        source = None
        if root == self._group.rank:
            transfer.require_blocks(_only(inputs), output)
            source = transfer.source(*_only(inputs))
        transfer.start(
            abi.pace_scatter,
            source,
            transfer.target(output),
            transfer.count(output),
            transfer.dtype,
            root,
        )
        return self._work(pending)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        output, blocks, rank = _only(outputs), _only(inputs), self._group.rank
        pending = self._begin("reduce_scatter", [output], opts)
        transfer = self._transfer(pending, output)
        sizes = [block.numel() for block in blocks]
        transfer.require("tensors in its list", len(blocks), self._group.size)
        transfer.require("elements of output", output.numel(), sizes[rank])
        how = transfer.dtype, transfer.op(opts)
        if len(set(sizes)) == 1:
            places = transfer.source(*blocks), transfer.target(output)
            transfer.start(abi.pace_reduce_scatter, *places, transfer.count(output), *how)
            return self._work(pending)
        # Each block has its own operation, so that the ranks' sizes are compared one by one.
        sources, target = [transfer.source(block) for block in blocks], transfer.target(output)
        for owner, block in enumerate(blocks):
            place = target if owner == rank else None
            transfer.start(abi.pace_allreduce, sources[owner], place, transfer.count(block), *how)
        return self._work(pending)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pending = self._begin("reduce_scatter", outputs, opts)
        for output, tensor in zip(outputs, inputs, strict=True):
            transfer = self._transfer(pending, output)
            transfer.require("elements of input", tensor.numel(), self._group.size * output.numel())
            places = transfer.source(tensor), transfer.target(output)
            transfer.start(
                abi.pace_reduce_scatter,
                *places,
                transfer.count(output),
                transfer.dtype,
                transfer.op(opts),
            )
        return self._work(pending)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        pending = self._begin("all_to_all", outputs, opts)
        transfer = self._transfer(pending, inputs[0])
        for tensors in (inputs, outputs):
            transfer.require("tensors in each list", len(tensors), self._group.size)
        sent, received = (transfer.counts([t.numel() for t in each]) for each in (inputs, outputs))
        transfer.start(
            abi.pace_alltoallv,
            transfer.source(*inputs),
            sent,
            transfer.target(*outputs),
            received,
            transfer.dtype,
        )
        return self._work(pending)

    def _split(self, transfer: Transfer, tensor: Tensor, rows: Sequence[int] | None) -> list[int]:
        size, length = self._group.size, len(tensor) if tensor.dim() > 0 else 1
        rows = [checked_integer("a split", each, 0) for each in rows or [length // size] * size]
        transfer.require("splits", len(rows), size)
        transfer.require("rows for its splits", length, sum(rows))
        return [each * math.prod(tensor.shape[1:]) for each in rows]

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int] | None,
        input_rows: Sequence[int] | None,
        opts: Any = None,
    ) -> Work:
        pending = self._begin("all_to_all", [output], opts)
        transfer = self._transfer(pending, tensor)
        sent = transfer.counts(self._split(transfer, tensor, input_rows))
        received = transfer.counts(self._split(transfer, output, output_rows))
        transfer.start(
            abi.pace_alltoallv,
            transfer.source(tensor),
            sent,
            transfer.target(output),
            received,
            transfer.dtype,
        )
        return self._work(pending)

    def barrier(self, opts: Any = None) -> Work:
        pending = self._begin("barrier", [], opts)
        deadline = time.monotonic() + pending.timeout
        pending.tasks.append(self._group.start(abi.pace_barrier, (), None, deadline))
        return self._work(pending)

    def monitored_barrier(self, timeout: timedelta | None = None, *_: Any, **__: Any) -> None:
        self.barrier().wait(timeout)

    def send(self, tensors: list[Tensor], to: int, tag: int = 0) -> Work:
        tensor, pending = _only(tensors), self._begin("send", tensors)
        transfer = self._transfer(pending, tensor)
        destination = checked_integer("the rank", to, 0, 31), checked_integer("the tag", tag, 0, 32)
        transfer.start(
            abi.pace_send,
            transfer.source(tensor),
            transfer.count(tensor),
            transfer.dtype,
            *destination,
        )
        return self._work(pending, is_collective=False)

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> Work:
        tensor, pending = _only(tensors), self._begin("recv", tensors)
        transfer = self._transfer(pending, tensor)
        origin = checked_integer("the rank", source, 0, 32), checked_integer("the tag", tag, 0, 32)
        transfer.start(
            abi.pace_receive,
            transfer.target(tensor),
            transfer.count(tensor),
            transfer.dtype,
            *origin,
        )
        return self._work(pending, is_collective=False)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, abi.ANY_RANK, tag)

    # Earlier versions of PyTorch use these names.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def shutdown(self) -> None:
        self._group.close(_current_failure())
        self._completer.close()

    def abort(self) -> None:
        self._group.close(_current_failure() or "its script has called abort()")
        self._completer.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def getBackendName(self) -> str:
        return NAME

    # PyTorch keeps the rest in a C++ backend for each device, and this group has none.
    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        try:
            distributed.get_backend(self)
        except ValueError:  # While it sets a group up, PyTorch would look for those backends.
            return []
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.backends.cuda.is_built()]

    def _set_group_name(self, name: str) -> None:
        self._names["name"] = name

    def _set_group_desc(self, description: str) -> None:
        self._names["description"] = description

    def getGroupName(self) -> str:
        return self._names["name"]

    def getGroupDesc(self) -> str:
        return self._names["description"]

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


class _AbsentGroup(Group):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def start(self, *_: Any, **__: Any) -> NoReturn:
        raise late_error()

    def close(self, failure: str | None = None) -> None:
        pass


class _LateProcessGroup(ProcessGroup):
    """Stands in for a group of any backend, which the other workers have formed earlier."""

    def barrier(self, opts: Any = None) -> Any:
        return Passed()


def _create(options: Any, _: Any) -> ProcessGroup:
    ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
    size = len(ranks) if not options.global_ranks_in_group else distributed.get_world_size()
    if is_late(size):
        return _LateProcessGroup(_AbsentGroup(options.group_rank, len(ranks)), options.timeout)
    world = world_group()
    if not is_supervised() and size > 1:
        raise Error(
            f'the "{NAME}" backend needs its own launcher; start the script with '
            f"`paceline run --nproc-per-node {size} -- python SCRIPT`"
        )
    if (ranks[options.group_rank], size) != (world.rank, world.size):
        raise Error(
            f"the script takes this process for rank {ranks[options.group_rank]} of {size}, but it "
            f"is {world.rank} of {world.size}; let `paceline run` start one process for each "
            "rank, and use its RANK and WORLD_SIZE"
        )
    return ProcessGroup(world.subset(ranks), options.timeout)


@functools.cache
def register() -> None:
    distributed.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
