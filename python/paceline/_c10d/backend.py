"""The "paceline" backend of torch.distributed. PyTorch chooses the names of its methods."""

import itertools
import math
import sys
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from paceline._binding import abi
from paceline._binding.group import Group, everyone
from paceline._binding.handle import whole_number
from paceline._c10d.transfer import Transfer
from paceline._c10d.work import Completer, Effort, Work
from paceline._errors import Error
from paceline._process.environment import is_supervised

NAME = "paceline"


def _only(tensors: Any) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"got {len(tensors)} tensors for one rank; give each process one GPU")
    return tensors[0]


def _root(options: Any) -> int:
    return whole_number("the root", getattr(options, "rootRank", options or 0), 0, 31)


def _failure_in_hand() -> str | None:
    """`finally: destroy_process_group()` must not make a crash look like a rank that is done."""
    error = sys.exc_info()[1]
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return f"{type(error).__name__}: {error}"


def _forget_finished(works: dict[Work, None]) -> Work | None:
    """From the front, up to the first that is still under way, which it returns."""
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
        # By when they began. A script need not keep them, or wait for each.
        self._collectives: dict[Work, None] = {}
        self._pairs: dict[Work, None] = {}
        self._unfinished_lock = threading.Lock()

    def _begin(self, name: str, results: Sequence[Any], options: Any = None) -> Effort:
        timeout = getattr(options, "timeout", None)
        timeout = timeout if timeout is not None and timeout > timedelta(0) else self._timeout
        return Effort(name, list(results), timeout.total_seconds())

    def _transfer(self, effort: Effort, like: Tensor) -> Transfer:
        return Transfer(self._group, effort, like)

    def _work(self, effort: Effort, is_collective: bool = True) -> Work:
        # Collectives end in about their order. A pair's future must not hold them up.
        completer = self._completer if is_collective else Completer(once=True)
        work = Work(effort, completer, self._finish_before)
        with self._unfinished_lock:
            _forget_finished(self._collectives)
            # A receive may stay open for ever, so it goes to the back.
            if (open_pair := _forget_finished(self._pairs)) is not None:
                self._pairs[open_pair] = self._pairs.pop(open_pair)
            (self._collectives if is_collective else self._pairs)[work] = None
        return work

    def _finish_before(self, last: Work) -> None:
        """Every rank has begun the collectives before one that has ended, so they end soon."""
        with self._unfinished_lock:
            self._pairs.pop(last, None)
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
        effort = self._begin("all_reduce", tensors, opts)
        for tensor in tensors:
            if tensor.is_sparse:
                self._sum_sparse(effort, tensor, opts)
                continue
            it = self._transfer(effort, tensor)
            places = it.source(tensor), it.target(tensor)
            it.start(abi.pace_allreduce, *places, it.count(tensor), it.dtype, it.op(opts))
        return self._work(effort)

    def _gather_rows(self, effort: Effort, rows: Tensor, counts: list[int]) -> list[Tensor]:
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        it = self._transfer(effort, rows)
        flat = it.scratch(len(counts) * padded.numel())
        it.start(abi.pace_allgather, it.source(padded), flat.data_ptr(), it.count(padded), it.dtype)
        blocks = flat.view(len(counts), *padded.shape)
        return [block[:count] for block, count in zip(blocks, counts, strict=True)]

    def _sum_sparse(self, effort: Effort, tensor: Tensor, options: Any) -> None:
        """Everyone gets everyone's rows. It waits for how many those are."""
        own = tensor.detach().coalesce()
        if self._transfer(effort, own.values()).op(options) != abi.Op.SUM:
            raise ValueError("a sparse tensor can only be summed; use to_dense() first")
        sizes = torch.empty(self._group.size, dtype=torch.int64)
        self.all_gather_single(sizes, torch.tensor([len(own.values())])).wait()
        indices = self._gather_rows(effort, own.indices().t(), sizes.tolist())
        values = self._gather_rows(effort, own.values(), sizes.tolist())

        def add_up() -> None:
            parts = torch.cat(indices).t(), torch.cat(values), tensor.shape
            total = torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
            with torch.no_grad():
                tensor.copy_(total)

        effort.endings.append(add_up)

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor, root = _only(tensors), _root(opts)
        effort = self._begin("reduce", [tensor], opts)
        it = self._transfer(effort, tensor)
        places = it.source(tensor), it.target(tensor) if root == self._group.rank else None
        it.start(abi.pace_reduce, *places, it.count(tensor), it.dtype, it.op(opts), root)
        return self._work(effort)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor, root = _only(tensors), _root(opts)
        effort = self._begin("broadcast", [tensor], opts)
        it = self._transfer(effort, tensor)
        place = it.source(tensor) if root == self._group.rank else it.target(tensor)
        it.start(abi.pace_broadcast, place, it.count(tensor), it.dtype, root)
        return self._work(effort)

    def _allgather(self, effort: Effort, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        it = self._transfer(effort, tensor)
        it.require_blocks(outputs, tensor)
        places = it.source(tensor), it.target(*outputs)
        it.start(abi.pace_allgather, *places, it.count(tensor), it.dtype)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs = outputs if isinstance(inputs, Tensor) else _only(outputs)
        effort = self._begin("all_gather", outputs, opts)
        self._allgather(effort, outputs, _only(inputs))
        return self._work(effort)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        effort = self._begin("all_gather", [each for row in outputs for each in row], opts)
        for tensor, column in zip(inputs, zip(*outputs, strict=True), strict=True):
            self._allgather(effort, column, tensor)
        return self._work(effort)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        effort = self._begin("all_gather", outputs, opts)
        for output, tensor in zip(outputs, inputs, strict=True):
            it = self._transfer(effort, tensor)
            it.require("elements of output", output.numel(), self._group.size * tensor.numel())
            places = it.source(tensor), it.target(output)
            it.start(abi.pace_allgather, *places, it.count(tensor), it.dtype)
        return self._work(effort)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def _gather(self, outputs: Sequence[Tensor], tensor: Tensor, options: Any) -> Work:
        effort, root = self._begin("gather", outputs, options), _root(options)
        it = self._transfer(effort, tensor)
        target = None
        if root == self._group.rank:
            elements = sum(each.numel() for each in outputs)
            it.require("elements of output", elements, self._group.size * tensor.numel())
            if len(outputs) > 1:
                it.require_blocks(outputs, tensor)
            target = it.target(*outputs)
        it.start(abi.pace_gather, it.source(tensor), target, it.count(tensor), it.dtype, root)
        return self._work(effort)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._gather(_only(outputs) if outputs else [], _only(inputs), opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._gather([output], tensor, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        output, root = _only(outputs), _root(opts)
        effort = self._begin("scatter", [output], opts)
        it = self._transfer(effort, output)
        source = None
        if root == self._group.rank:
            it.require_blocks(_only(inputs), output)
            source = it.source(*_only(inputs))
        it.start(abi.pace_scatter, source, it.target(output), it.count(output), it.dtype, root)
        return self._work(effort)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        output, blocks, rank = _only(outputs), _only(inputs), self._group.rank
        effort = self._begin("reduce_scatter", [output], opts)
        it = self._transfer(effort, output)
        sizes = [block.numel() for block in blocks]
        it.require("tensors in its list", len(blocks), self._group.size)
        it.require("elements of output", output.numel(), sizes[rank])
        how = it.dtype, it.op(opts)
        if len(set(sizes)) == 1:
            places = it.source(*blocks), it.target(output)
            it.start(abi.pace_reduce_scatter, *places, it.count(output), *how)
            return self._work(effort)
        # An operation for each block, so that the ranks' sizes are compared one by one.
        sources, target = [it.source(block) for block in blocks], it.target(output)
        for owner, block in enumerate(blocks):
            place = target if owner == rank else None
            it.start(abi.pace_allreduce, sources[owner], place, it.count(block), *how)
        return self._work(effort)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        effort = self._begin("reduce_scatter", outputs, opts)
        for output, tensor in zip(outputs, inputs, strict=True):
            it = self._transfer(effort, output)
            it.require("elements of input", tensor.numel(), self._group.size * output.numel())
            places = it.source(tensor), it.target(output)
            it.start(abi.pace_reduce_scatter, *places, it.count(output), it.dtype, it.op(opts))
        return self._work(effort)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        effort = self._begin("all_to_all", outputs, opts)
        it = self._transfer(effort, inputs[0])
        for tensors in (inputs, outputs):
            it.require("tensors in each list", len(tensors), self._group.size)
        gives, takes = (it.counts([t.numel() for t in each]) for each in (inputs, outputs))
        it.start(
            abi.pace_alltoallv, it.source(*inputs), gives, it.target(*outputs), takes, it.dtype
        )
        return self._work(effort)

    def _split(self, it: Transfer, tensor: Tensor, rows: Sequence[int] | None) -> list[int]:
        size, length = self._group.size, len(tensor) if tensor.dim() > 0 else 1
        rows = [whole_number("a split", each, 0) for each in rows or [length // size] * size]
        it.require("splits", len(rows), size)
        it.require("rows for its splits", length, sum(rows))
        return [each * math.prod(tensor.shape[1:]) for each in rows]

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int] | None,
        input_rows: Sequence[int] | None,
        opts: Any = None,
    ) -> Work:
        effort = self._begin("all_to_all", [output], opts)
        it = self._transfer(effort, tensor)
        gives = it.counts(self._split(it, tensor, input_rows))
        takes = it.counts(self._split(it, output, output_rows))
        it.start(abi.pace_alltoallv, it.source(tensor), gives, it.target(output), takes, it.dtype)
        return self._work(effort)

    def barrier(self, opts: Any = None) -> Work:
        effort = self._begin("barrier", [], opts)
        deadline = time.monotonic() + effort.timeout
        effort.tasks.append(self._group.start(abi.pace_barrier, (), None, deadline))
        return self._work(effort)

    def monitored_barrier(self, timeout: timedelta | None = None, *_: Any, **__: Any) -> None:
        self.barrier().wait(timeout)

    def send(self, tensors: list[Tensor], to: int, tag: int = 0) -> Work:
        tensor, effort = _only(tensors), self._begin("send", tensors)
        it = self._transfer(effort, tensor)
        whither = whole_number("the rank", to, 0, 31), whole_number("the tag", tag, 0, 32)
        it.start(abi.pace_send, it.source(tensor), it.count(tensor), it.dtype, *whither)
        return self._work(effort, is_collective=False)

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> Work:
        tensor, effort = _only(tensors), self._begin("recv", tensors)
        it = self._transfer(effort, tensor)
        whence = whole_number("the rank", source, 0, 32), whole_number("the tag", tag, 0, 32)
        it.start(abi.pace_receive, it.target(tensor), it.count(tensor), it.dtype, *whence)
        return self._work(effort, is_collective=False)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, abi.ANY_RANK, tag)

    # As earlier versions of PyTorch spell them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def shutdown(self) -> None:
        self._group.close(_failure_in_hand())
        self._completer.close()

    def abort(self) -> None:
        self._group.close(_failure_in_hand() or "its script has called abort()")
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


def _create(options: Any, _: Any) -> ProcessGroup:
    world = everyone()
    ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
    size = len(ranks) if not options.global_ranks_in_group else distributed.get_world_size()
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


def register() -> None:
    distributed.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
