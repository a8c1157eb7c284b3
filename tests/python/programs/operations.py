"""Every operation, type and awkward shape, on Paceline and on Gloo, in groups of several sizes."""

import collections
import functools
import itertools
import json

import torch
from cues import setting, write_final
from torch import distributed as dist

import paceline.torch

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SHAPES = [(0,), (1,), (7, 3), (2, 0), (70_001,)]
REFERENCES = {
    "SUM": torch.add,
    "AVG": torch.add,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Case:
    def __init__(self, ranks, dtype, shape, op):
        self.ranks, self.dtype, self.shape, self.name = ranks, dtype, shape, op
        self.op = getattr(dist.ReduceOp, op)
        self.size, self.rank = len(ranks), ranks.index(dist.get_rank())
        self.root = (sum(shape) + len(op)) % self.size

    def given(self, rank, block=0):
        """Small whole numbers, so that the order of a sum or product does not matter."""
        rng = torch.Generator().manual_seed(rank * 100 + block)
        low = 0 if self.dtype in (torch.uint8, torch.bool) else -3
        tensor = torch.randint(low, 4, self.shape, generator=rng).to(self.dtype)
        return tensor * (1 + 2j) if self.dtype.is_complex else tensor

    def own(self, block=0):
        return self.given(self.rank, block)

    def empties(self, count):
        return [torch.ones(self.shape, dtype=self.dtype) for _ in range(count)]

    def total(self, block=0):
        parts = [self.given(rank, block) for rank in range(self.size)]
        total = functools.reduce(REFERENCES[self.name], parts)
        return total / self.size if self.name == "AVG" else total


# Each gives its results, and what they should be.
def all_reduce(case, group):
    tensor = case.own()
    dist.all_reduce(tensor, case.op, group, async_op=True).wait()
    return [tensor], [case.total()]


def reduce(case, group):
    tensor = case.own()
    dist.reduce(tensor, case.ranks[case.root], case.op, group)
    return ([tensor], [case.total()]) if case.rank == case.root else ([], [])


def reduce_scatter(case, group):
    outputs, blocks = case.empties(2), [case.own(block) for block in range(case.size)]
    dist.reduce_scatter(outputs[0], [each.clone() for each in blocks], case.op, group)
    dist.reduce_scatter_single(outputs[1], torch.cat(blocks), case.op, group)
    return outputs, [case.total(case.rank)] * 2


def broadcast(case, group):
    tensor = case.own()
    dist.broadcast(tensor, case.ranks[case.root], group)
    return [tensor], [case.given(case.root)]


def all_gather(case, group):
    outputs, whole = case.empties(case.size), torch.cat(case.empties(case.size))
    dist.all_gather(outputs, case.own(), group)
    dist.all_gather_single(whole, case.own(), group)
    wanted = [case.given(rank) for rank in range(case.size)]
    return [*outputs, whole], [*wanted, torch.cat(wanted)]


def gather(case, group):
    outputs = case.empties(case.size * (case.rank == case.root))
    dist.gather(case.own(), outputs or None, case.ranks[case.root], group)
    return outputs, [case.given(rank) for rank in range(len(outputs))]


def scatter(case, group):
    blocks = [case.own(block) for block in range(case.size)] if case.rank == case.root else None
    outputs = case.empties(1)
    dist.scatter(outputs[0], blocks, case.ranks[case.root], group)
    return outputs, [case.given(case.root, case.rank)]


def all_to_all(case, group):
    outputs, blocks = case.empties(case.size), [case.own(block) for block in range(case.size)]
    dist.all_to_all(outputs, blocks, group)
    return outputs, [case.given(rank, case.rank) for rank in range(case.size)]


def all_to_all_single(case, group):
    def block(giver, taker):
        return case.given(giver, taker)[: case.shape[0] * ((giver + 2 * taker) % 3) // 2]

    gives = [block(case.rank, rank) for rank in range(case.size)]
    takes = [block(rank, case.rank) for rank in range(case.size)]
    output = torch.ones_like(torch.cat(takes))
    dist.all_to_all_single(output, torch.cat(gives), [*map(len, takes)], [*map(len, gives)], group)
    return [output], [torch.cat(takes)]


def send_and_receive(case, group):
    """One at a time, since Gloo can hang on sends that cross."""
    if case.size == 1:
        return [], []
    before, after = ((case.rank + step) % case.size for step in (-1, 1))
    outputs = case.empties(1)
    for giver in range(case.size):
        if giver == case.rank:
            dist.send(case.own(), case.ranks[after], group, tag=3)
        if giver == before:
            dist.recv(outputs[0], case.ranks[before], group, tag=3)
        dist.barrier(group)
    return outputs, [case.given(before)]


def cases(ranks):
    moves = (broadcast, all_gather, gather, scatter, all_to_all, all_to_all_single)
    for dtype, shape in itertools.product([*FLOATS, *INTEGERS, torch.complex64], SHAPES):
        ops = ["SUM", "MIN", "MAX", "PRODUCT"]
        ops += ["BAND", "BOR", "BXOR"] if dtype in INTEGERS else ["AVG"]
        ops = ["SUM", "AVG"] if dtype.is_complex else ops
        for operation, op in itertools.product((all_reduce, reduce, reduce_scatter), ops):
            yield operation, Case(ranks, dtype, shape, op)
        for operation in (*moves, send_and_receive):
            yield operation, Case(ranks, dtype, shape, "SUM")


def is_same(case, found, wanted):
    if case.name == "AVG":
        close = functools.partial(torch.allclose, rtol=2 * torch.finfo(case.dtype).eps, atol=0)
        return all(map(close, found, wanted))
    return all(map(torch.equal, found, wanted))


def main():
    dist.init_process_group("paceline")
    assert (dist.get_rank(), dist.get_backend()) == (paceline.torch.rank(), "paceline")
    matched, refused, wrong = collections.Counter(), set(), []
    for ranks in [*json.loads(setting("groups", "[]")), list(range(dist.get_world_size()))]:
        ours = None if len(ranks) == dist.get_world_size() else dist.new_group(ranks)
        gloo = dist.new_group(ranks, backend="gloo")
        for operation, case in cases(ranks) if dist.get_rank() in ranks else ():
            name = f"{operation.__name__} {case.name} {case.dtype}"
            found, wanted = operation(case, ours)
            if len(found) != len(wanted) or not is_same(case, found, wanted):
                wrong.append(f"{name} {case.shape} {ranks}")
            try:
                theirs, _ = operation(case, gloo)
            except RuntimeError as error:
                refused.add(f"{name}: {error}"[:150])
                continue
            if is_same(case, found, theirs):
                matched[operation.__name__] += 1
            else:
                wrong.append(f"{name} {case.shape} {ranks}: not as Gloo, {found} {theirs}"[:300])
    dist.barrier()
    write_final(matched=matched, refused=sorted(refused), wrong=wrong)
    dist.destroy_process_group()


main()
