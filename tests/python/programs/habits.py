"""What scripts for torch.distributed do beside plain operations. Each habit has a new group."""

import gc
import os
import sys
import threading
import traceback
import weakref
from datetime import timedelta

import pytest
import torch
from cues import await_file, path, setting, write_final
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import paceline.torch

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TOTAL = sum(range(1, SIZE + 1))
DEVICE = paceline.torch.device()
HABITS = []


def habit(function):
    HABITS.append(function)
    return function


def own(*shape):
    return torch.full(shape, RANK + 1.0, device=DEVICE)


def train(model, steps=4, optimizer=None, batches=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    rng = torch.Generator().manual_seed(RANK)
    for step in range(steps):
        rows = batches(step) if batches else torch.randn(4, 16, generator=rng)
        model(rows.to(DEVICE)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)).to(DEVICE)


def parallel(group, model=None, **settings):
    return DistributedDataParallel(model or net(), process_group=group, **settings)


@habit
def an_operation_goes_on_while_its_caller_does_something_else(group):
    tensor = own(2_000_000)
    if RANK == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        assert not work.is_completed()
        path("started").touch()
        await_file("summed")
    else:
        await_file("started")
        work = dist.all_reduce(tensor, group=group, async_op=True)
    work.wait()
    path("summed").touch()
    assert tensor.eq(TOTAL).all()


@habit
def a_future_completes_though_nobody_waits(group):
    done = threading.Event()
    future = dist.all_reduce(own(3), group=group, async_op=True).get_future()
    doubled = future.then(lambda summed: summed.value()[0] * 2)
    doubled.add_done_callback(lambda _: done.set())
    done.wait()
    assert doubled.value().tolist() == [2 * TOTAL] * 3


@habit
def a_barrier_completes_operations_that_were_forgotten(group):
    tensors = [own(5) for _ in range(600)]
    for tensor in tensors:
        dist.all_reduce(tensor, group=group, async_op=True)
    dist.barrier(group)
    assert torch.stack(tensors).eq(TOTAL).all()


@habit
def views_get_their_results_and_their_neighbours_stay(group):
    table = own(4, 6)
    dist.all_reduce(table[:, ::2], group=group)
    assert table[:, ::2].eq(TOTAL).all()
    assert table[:, 1::2].eq(RANK + 1).all()
    turned = torch.arange(6.0, device=DEVICE).view(2, 3).mul(RANK + 1).t()
    dist.broadcast(turned, SIZE - 1, group)
    assert turned.t().flatten().tolist() == [SIZE * each for each in range(6)]
    with torch.inference_mode():
        scalar = own(2, 2)[:, 0]
    dist.all_reduce(scalar, dist.ReduceOp.MAX, group)
    assert scalar.tolist() == [SIZE] * 2


@habit
def a_ring_of_sends_in_one_batch(group):
    after, before, got = (RANK + 1) % SIZE, (RANK - 1) % SIZE, own(3)
    batch = [
        dist.P2POp(dist.isend, own(3), after, group),
        dist.P2POp(dist.irecv, got, before, group),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert got.tolist() == [before + 1] * 3


@habit
def a_receive_from_any_rank_goes_by_its_tag(group):
    sends = [dist.isend(own(3) * tag, (RANK + 1) % SIZE, group, tag) for tag in (1, 2)]
    for tag in (2, 1):
        source = dist.recv(got := own(3), None, group, tag)
        assert (source, got.tolist()) == ((RANK - 1) % SIZE, [tag * (source + 1)] * 3)
    assert all(send.wait() for send in sends)


@habit
def ranks_that_disagree_see_both_calls(group):
    with pytest.raises(RuntimeError, match="the ranks disagree") as caught:
        dist.all_reduce(own(4 if RANK == 0 else 5), group=group)
    assert "allreduce(sum of 4 F32)" in str(caught.value)
    assert "allreduce(sum of 5 F32)" in str(caught.value)


@habit
def ranks_that_disagree_on_uneven_blocks_see_both_calls(group):
    sizes = [1 + (rank == RANK) for rank in range(SIZE)]
    with pytest.raises(RuntimeError, match="the ranks disagree"):
        dist.reduce_scatter(own(2), [own(size) for size in sizes], group=group)


@habit
def uneven_blocks_are_reduced_and_scattered(group):
    blocks = [own(rank) + torch.arange(rank, device=DEVICE) for rank in range(SIZE)]
    dist.reduce_scatter(got := own(RANK), blocks, dist.ReduceOp.AVG, group)
    assert got.tolist() == [TOTAL / SIZE + index for index in range(RANK)]


@habit
def a_receive_that_stays_open_keeps_no_later_tensor_alive(group):
    after, before, sent = (RANK + 1) % SIZE, (RANK - 1) % SIZE, []
    listener = dist.irecv(own(1), before, group, tag=9)
    for _ in range(50):
        summed, passed = own(3), own(3)
        sent += [weakref.ref(summed), weakref.ref(passed)]
        dist.all_reduce(summed, group=group, async_op=True)
        dist.isend(passed, after, group)
        dist.recv(own(3), before, group)
        dist.barrier()
    gc.collect()
    assert sum(tensor() is not None for tensor in sent) < 20
    dist.send(own(1), after, group, tag=9)
    listener.wait()


@habit
def a_disagreement_inside_ddp_fails_its_backward_pass(group):
    model = parallel(group)
    with pytest.raises(RuntimeError, match=r"the ranks disagree.*barrier\(\)"):
        dist.barrier(group) if RANK == 0 else train(model)


@habit
def a_wait_that_times_out_can_be_repeated(group):
    if RANK != 0:
        await_file("timed-out")
    work = dist.barrier(group, async_op=True)
    if RANK == 0:
        with pytest.raises(RuntimeError, match=r"barrier has timed out after 0\.05 seconds"):
            work.wait(timedelta(seconds=0.05))
        path("timed-out").touch()
    assert work.wait()


@habit
def a_rank_whose_wait_has_timed_out_is_in_no_deadlock(group):
    if RANK > 1:
        return
    if RANK == 1:
        await_file("gave-up-0")
    group.set_timeout(timedelta(seconds=0.7))
    work = dist.irecv(got := own(1), 1 - RANK, group)
    with pytest.raises(RuntimeError, match="recv has timed out"):
        work.wait()
    path(f"gave-up-{RANK}").touch()
    await_file("gave-up-1")
    group.set_timeout(timedelta(minutes=1))
    dist.send(own(1), 1 - RANK, group)
    work.wait(timedelta(minutes=1))
    assert got.item() == 2 - RANK


@habit
def wrong_arguments_are_refused_and_change_nothing(group):
    refusals = {
        "needs .* tensors in its list": lambda: dist.all_gather([own(1)] * 9, own(1), group),
        "needs 3 elements in each": lambda: dist.all_gather([own(2)] * SIZE, own(3), group),
        "no mean of I64": lambda: dist.all_reduce(own(2).long(), dist.ReduceOp.AVG, group),
        "on meta": lambda: group.allreduce([torch.ones(2, device="meta")]),
        "rows for its splits": lambda: dist.all_to_all_single(own(7), own(7), group=group),
    }
    for message, call in refusals.items() if RANK == 0 else ():
        with pytest.raises(ValueError, match=message):
            call()
    dist.barrier(group)


@habit
def hooks_and_sharding_train_as_plain_ddp_does(group):
    wanted = train(parallel(group))
    halved, sharded, viewed = parallel(group), parallel(group), parallel(group, static_graph=True)
    halved.register_comm_hook(group, default_hooks.fp16_compress_hook)
    zero = ZeroRedundancyOptimizer(sharded.parameters(), torch.optim.SGD, group, lr=0.1)
    torch.testing.assert_close(train(halved), wanted, atol=1e-3, rtol=0)
    torch.testing.assert_close(train(sharded, optimizer=zero), wanted)
    torch.testing.assert_close(train(viewed), wanted)
    mesh = DeviceMesh.from_group(group, DEVICE.type)
    torch.testing.assert_close(train(fully_shard(net(), mesh=mesh)), wanted)


def with_power_sgd(group):
    model = parallel(group)
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model)


def with_sparse_gradients(group):
    torch.manual_seed(0)
    model = parallel(group, nn.Embedding(9, 2, sparse=True).to(DEVICE))
    return train(model, batches=lambda step: torch.arange(step, step + 2 * RANK + 1) % 9)


def with_join(group):
    model = parallel(group)
    with model.join():
        train(model, steps=2 + RANK)
    return list(model.parameters())


@habit
def ddps_extras_train_as_on_gloo(group):
    gloo = dist.new_group(backend="gloo")
    for extra in (with_power_sgd, with_sparse_gradients, with_join):
        torch.testing.assert_close(extra(group), extra(gloo))
    dist.destroy_process_group(gloo)
    del gloo
    gc.collect()  # Its threads can abort a Python that is shutting down.


@habit
def a_failure_is_not_mistaken_for_leaving(group):
    if RANK != 0:
        with pytest.raises(RuntimeError, match=r"rank 0 .* has aborted the group: KeyError: 'x'"):
            dist.all_reduce(own(1), group=group)
        return
    with pytest.raises(KeyError):  # noqa: PT012
        try:
            raise KeyError("x")
        finally:
            dist.destroy_process_group(group)
    with pytest.raises(RuntimeError, match="has been destroyed"):
        group.barrier()


def main():
    dist.init_process_group("paceline")
    chosen = [each for each in HABITS if setting("habit", "") in each.__name__]
    for each in chosen:
        try:
            each(dist.new_group())
        except BaseException:
            traceback.print_exc()
            sys.exit(f"failed: {each.__name__}")
    dist.barrier()
    write_final(habits=len(chosen))


main()
