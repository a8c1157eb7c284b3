/* The workers' GPUs, with an NCCL that is as treacherous as the real one: it waits in silence for a
 * rank that has gone, and a rank's abort can let the others finish with garbage. */
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "tests/sim/sim.h"
#include "tests/support/host_device.h"

static bool is_unlucky(struct sim *sim, uint32_t percent)
{
    return sim->now_ms < sim->calm_at_ms && chance_percent(&sim->chance, percent);
}

/* NULL if that rank is not in the communicator now. */
static struct sim_gpu *peer_of(const struct sim_gpu *gpu, uint32_t rank)
{
    EACH (worker, gpu->worker->node, workers)
        if (worker->life.alive && worker->gpu.id == gpu->id && worker->gpu.rank == rank)
            return &worker->gpu;
    return NULL;
}

static enum nccl_status join(struct device *device, uint8_t id[COMMUNICATOR_ID_SIZE], uint32_t rank,
                             uint32_t size)
{
    struct sim_gpu *gpu = (struct sim_gpu *)device;
    if (gpu->id != 0)
        sim_fail(gpu->sim, "a worker joined a second communicator");
    if (rank == 0)
        memcpy(id, &(uint64_t){++gpu->sim->communicators}, sizeof gpu->id);
    memcpy(&gpu->id, id, sizeof gpu->id);
    gpu->rank = rank;
    gpu->size = size;
    gpu->connected = gpu->errs = false;
    return NCCL_STATUS_BUSY;
}

static enum nccl_status communicate(struct device *device, const struct collective_call *calls,
                                    size_t count)
{
    struct sim_gpu *gpu = (struct sim_gpu *)device;
    if (!gpu->connected || gpu->id == 0 || gpu->calls != NULL || gpu->errs)
        sim_fail(gpu->sim, "NCCL was called out of turn");
    gpu->calls = xmemdup(calls, count, sizeof *calls);
    gpu->calls_count = (uint32_t)count;
    gpu->errs = is_unlucky(gpu->sim, 1);
    return NCCL_STATUS_BUSY;
}

static void end_calls(struct sim_gpu *gpu)
{
    free(gpu->calls);
    gpu->calls = NULL;
    gpu->calls_count = 0;
}

static void spoil(struct sim_gpu *gpu)
{
    EACH (call, gpu, calls)
        if (call->out != NULL)
            memset(call->out, 0x55, call->size);
    end_calls(gpu);
}

/* The receive that goes with `send`: they pair up in order. */
static const struct collective_call *receive_for(const struct sim_gpu *from,
                                                 const struct collective_call *send)
{
    uint32_t earlier = 0;
    for (const struct collective_call *call = from->calls; call < send; call++)
        earlier += call->kind == CALL_SEND && call->peer == send->peer;
    EACH (call, peer_of(from, send->peer), calls)
        if (call->kind == CALL_RECEIVE && call->peer == from->rank && earlier-- == 0 &&
            call->size == send->size)
            return call;
    sim_fail(from->sim, "a send has no receive");
}

/* Call `index` of every rank. It adds from the last rank down, unlike the tree of exact mode. */
static void run_collective(const struct sim_gpu *gpu, uint32_t index)
{
    struct collective_call first = gpu->calls[index];
    bool gathers = first.kind == CALL_ALLGATHER;
    uint8_t *all = xcalloc(gpu->size, first.size);
    for (uint32_t rank = gpu->size; rank-- > 0;) {
        const struct sim_gpu *peer = peer_of(gpu, rank);
        if (peer->calls_count != gpu->calls_count || peer->calls[index].kind != first.kind ||
            peer->calls[index].size != first.size || peer->calls[index].dtype != first.dtype)
            sim_fail(gpu->sim, "the ranks' calls differ");
        if (gathers || rank + 1 == gpu->size)
            memcpy(all + gathers * rank * first.size, peer->calls[index].in, first.size);
        else
            kernels_best()
                ->combine[first.dtype == DTYPE_I64 ? REDUCE_MAX : REDUCE_SUM][first.dtype](
                    all, all, peer->calls[index].in, first.size / dtype_size(first.dtype));
    }
    for (uint32_t rank = 0; rank < gpu->size; rank++)
        memcpy(peer_of(gpu, rank)->calls[index].out, all, first.size * (gathers ? gpu->size : 1));
    free(all);
}

static void run_calls(const struct sim_gpu *gpu)
{
    int unmatched = 0;
    for (uint32_t rank = 0; rank < gpu->size; rank++) {
        const struct sim_gpu *peer = peer_of(gpu, rank);
        EACH (call, peer, calls) {
            unmatched += (call->kind == CALL_RECEIVE) - (call->kind == CALL_SEND);
            if (call->kind == CALL_SEND)
                memcpy(receive_for(peer, call)->out, call->in, call->size);
            else if (call->kind != CALL_RECEIVE && rank == 0)
                run_collective(peer, (uint32_t)(call - peer->calls));
        }
    }
    if (unmatched != 0)
        sim_fail(gpu->sim, "a receive has no send");
    for (uint32_t rank = 0; rank < gpu->size; rank++)
        end_calls(peer_of(gpu, rank));
    gpu->sim->nccl_reductions++;
}

static bool all_are_there(const struct sim_gpu *gpu)
{
    for (uint32_t rank = 0; rank < gpu->size; rank++) {
        const struct sim_gpu *peer = peer_of(gpu, rank);
        if (peer == NULL || peer->errs || peer->worker->life.paused_until_ms > gpu->sim->now_ms ||
            (gpu->connected && peer->calls == NULL))
            return false;
    }
    return true;
}

static enum nccl_status poll_nccl(struct device *device)
{
    struct sim_gpu *gpu = (struct sim_gpu *)device;
    if (gpu->id == 0)
        sim_fail(gpu->sim, "a worker polled without a communicator");
    gpu->errs |= !gpu->connected && is_unlucky(gpu->sim, 1);
    if (gpu->errs && chance_percent(&gpu->sim->chance, 30)) {
        error_set(&device->problem, "a simulated error");
        return chance_percent(&gpu->sim->chance, 10) ? NCCL_STATUS_FATAL : NCCL_STATUS_FAILED;
    }
    if (gpu->connected && gpu->calls == NULL)
        return NCCL_STATUS_DONE;
    if (!all_are_there(gpu) || chance_percent(&gpu->sim->chance, 30))
        return NCCL_STATUS_BUSY;
    if (gpu->connected)
        run_calls(gpu);
    gpu->connected = true;
    return NCCL_STATUS_DONE;
}

static bool has_passed(struct device *device, uint32_t mark)
{
    struct sim_gpu *gpu = (struct sim_gpu *)device;
    (void)mark;
    return !gpu->hangs && chance_percent(&gpu->sim->chance, 60);
}

static void abort_nccl(struct device *device)
{
    struct sim_gpu *gpu = (struct sim_gpu *)device;
    for (uint32_t rank = 0; gpu->calls != NULL && rank < gpu->size; rank++) {
        struct sim_gpu *peer = peer_of(gpu, rank);
        if (peer != NULL && peer != gpu && !peer->errs && chance_percent(&gpu->sim->chance, 50))
            spoil(peer);
    }
    gpu->stuck = gpu->id != 0 && gpu->sim->severity >= LETHAL && is_unlucky(gpu->sim, 3);
    gpu->id = 0;
    spoil(gpu);
}

struct device *gpus_open(struct sim *sim, struct sim_worker *worker)
{
    struct sim_gpu *gpu = &worker->gpu;
    if (!worker->node->has_gpus)
        return NULL;
    *gpu = (struct sim_gpu){host_device(chance_percent(&sim->chance, 50)), sim, worker};
    gpu->device.has_passed = has_passed;
    gpu->device.join = join;
    gpu->device.communicate = communicate;
    gpu->device.poll = poll_nccl;
    gpu->device.abort = abort_nccl;
    return &gpu->device;
}

void gpus_close(struct sim_worker *worker)
{
    end_calls(&worker->gpu);
}
