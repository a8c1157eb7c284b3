/* A worker's side of the sum by NCCL. A command stays at the head of the inbox while it is being
 * carried out. So while NCCL may be waiting for a peer, the program runs only after a
 * PACE_AGAIN. */
#include <string.h>
#include <utlist.h>

#include "worker/loop/mode.h"
#include "worker/loop/node_sum.h"

/* The host does not wait for the GPU, so the sum is on its way while that still computes. But a
 * gradient that is not finite is always reported before the broker can have a result. */
static bool hand_in(struct loop *loop, struct contribution *part)
{
    loop->gpu.device->mark(loop->gpu.device, MARK_OF_PASSES);
    loop->nccl_comm.computing = true;
    loop_tell(loop, (struct message){MSG_NCCL_READY,
                                     .nccl_ready = {loop->assign.state, loop->assign.plan,
                                                    part->slots, loop->assign.nccl_comm},
                                     .rows = part->rows});
    part->is_nccl_ready = true;
    return true;
}

static bool take(struct loop *loop, const struct message *result)
{
    const struct reduction *reduction = &loop->nccl_comm.reduction;
    const struct layout *layout = &loop->layout;
    if (reduction->stage != REDUCTION_DONE ||
        (!result->result.is_local &&
         range_length(reduction->sums->slots) != spec_slots(layout->spec))) {
        loop_broken(loop, "a result that this worker's GPU does not have");
        return false;
    }
    loop->totals = (struct totals){span_ref(reduction->sums->data), span_ref(result->rows)};
    if (result->data.size == layout->size)
        totals_use_host_copy(layout, &loop->totals, result->data);
    else
        loop->out_of_memory = !totals_download(layout, &loop->totals, &loop->pool, &loop->error);
    return !loop->out_of_memory;
}

const struct node_sum sum_with_nccl = {hand_in, take};

static void send_event(struct loop *loop, struct nccl_event event)
{
    event.nccl_comm = loop->nccl_comm.number;
    loop_tell(loop, (struct message){MSG_NCCL_EVENT, .nccl_event = event});
}

/* A failed GPU needs no event: it ends the worker, which the broker sees. */
static void send_outcome(struct loop *loop, enum nccl_status nccl_status,
                         enum nccl_event_kind success)
{
    const struct device *device = loop->gpu.device;
    if (nccl_status == NCCL_STATUS_BUSY || device->failed)
        return;
    if (nccl_status == NCCL_STATUS_DONE) {
        send_event(loop, (struct nccl_event){.kind = success});
        return;
    }
    loop->nccl_comm.failed = true;
    send_event(loop,
               (struct nccl_event){.kind = nccl_status == NCCL_STATUS_FAILED ? NCCL_COMM_FAILED
                                                                             : NCCL_COMM_FATAL,
                                   .problem = device->problem.text});
}

void nccl_comm_poll(struct loop *loop)
{
    struct device *device = loop->gpu.device;
    if (device == NULL)
        return;
    if (device->unpinned.text[0] != '\0' && !loop->nccl_comm.said_unpinned) {
        send_event(loop, (struct nccl_event){.kind = NCCL_COMM_UNPINNED,
                                             .problem = device->unpinned.text});
        loop->nccl_comm.said_unpinned = true;
    }
    if (loop->nccl_comm.computing && device->has_passed(device, MARK_OF_PASSES)) {
        /* Beside NCCL, a copy could wait for a dead peer. */
        if (!reduction_is_running(&loop->nccl_comm.reduction))
            loop_await_gradients(loop);
        send_event(loop, (struct nccl_event){.kind = NCCL_COMM_COMPUTED});
        loop->nccl_comm.computing = false;
    }
    if (!loop->nccl_comm.joining)
        return;
    enum nccl_status nccl_status = device->poll(device);
    loop->nccl_comm.joining = nccl_status == NCCL_STATUS_BUSY;
    send_outcome(loop, nccl_status, NCCL_COMM_JOINED);
}

bool loop_announce_abort(struct loop *loop)
{
    if (loop->nccl_comm.number == 0 || loop->nccl_comm.aborting)
        return false;
    send_event(loop, (struct nccl_event){.kind = NCCL_COMM_ABORTING});
    return loop->nccl_comm.aborting = true;
}

/* A sum that is complete stays, since the broker may have accepted it. */
void loop_abort(struct loop *loop)
{
    struct nccl_session *nccl_comm = &loop->nccl_comm;
    if (nccl_comm->number == 0)
        return;
    loop->gpu.device->abort(loop->gpu.device);
    if (reduction_is_running(&nccl_comm->reduction))
        reduction_clear(&nccl_comm->reduction);
    send_event(loop, (struct nccl_event){.kind = NCCL_COMM_ABORTED});
    nccl_comm->number = 0;
    nccl_comm->joining = nccl_comm->aborting = nccl_comm->failed = false;
}

static bool has_queued_abort(const struct loop *loop, uint32_t number)
{
    const struct message *message;
    DL_FOREACH (loop->inbox, message)
        if (message->type == MSG_NCCL_ABORT && message->nccl_abort.nccl_comm == number)
            return true;
    return false;
}

static enum loop_action finish_command(struct loop *loop)
{
    loop_consume(loop);
    return LOOP_SEND;
}

static enum loop_action handle_init(struct loop *loop, const struct nccl_init *order)
{
    struct nccl_session *nccl_comm = &loop->nccl_comm;
    uint8_t id[COMMUNICATOR_ID_SIZE] = {0};
    if (nccl_comm->number != 0 || order->nccl_comm == 0 || order->rank >= order->size ||
        order->size > MAX_NODE_WORKERS || order->id_count != (order->rank == 0 ? 0 : sizeof id))
        return loop_broken(loop, "an order to join an NCCL communicator that cannot be");
    if (has_queued_abort(loop, order->nccl_comm))
        return finish_command(loop);
    nccl_comm->number = order->nccl_comm;
    nccl_comm->rank = order->rank;
    nccl_comm->size = order->size;
    if (order->size == 1)
        return finish_command(loop);
    if (order->rank > 0)
        memcpy(id, order->id, sizeof id);
    enum nccl_status nccl_status =
        loop->gpu.device->join(loop->gpu.device, id, order->rank, order->size);
    nccl_comm->joining = nccl_status == NCCL_STATUS_BUSY;
    if (nccl_comm->joining && order->rank == 0)
        send_event(loop,
                   (struct nccl_event){.kind = NCCL_COMM_NAMED, .id = id, .id_count = sizeof id});
    else if (nccl_comm->joining)
        send_event(loop, (struct nccl_event){.kind = NCCL_COMM_JOINING});
    send_outcome(loop, nccl_status, NCCL_COMM_JOINED);
    return finish_command(loop);
}

static enum loop_action advance_abort(struct loop *loop)
{
    if (!loop_announce_abort(loop))
        loop_abort(loop);
    return LOOP_SEND;
}

static struct reduction *new_reduction(struct loop *loop)
{
    struct nccl_session *nccl_comm = &loop->nccl_comm;
    reduction_clear(&nccl_comm->reduction);
    nccl_comm->reduction = (struct reduction){
        .layout = &loop->layout, .rank = nccl_comm->rank, .size = nccl_comm->size};
    return &nccl_comm->reduction;
}

static bool can_reduce(const struct loop *loop, const struct reduce *order)
{
    const struct nccl_session *nccl_comm = &loop->nccl_comm;
    return !nccl_comm->joining && (loop->parts == NULL || !loop->parts->is_spent) &&
           (loop->assign.nccl_bf16 || !order->as_bf16) &&
           reduction_is_possible(order, loop->parts, nccl_comm->rank, nccl_comm->size,
                                 spec_slots(loop->layout.spec), loop->assign.exact);
}

/* Works on a REDUCE or an ALLGATHER. */
static enum loop_action communicate(struct loop *loop, uint32_t number)
{
    const struct message *order = loop->inbox;
    struct nccl_session *nccl_comm = &loop->nccl_comm;
    struct reduction *reduction = &nccl_comm->reduction;
    enum nccl_status nccl_status;
    if (number != nccl_comm->number || nccl_comm->number == 0)
        return finish_command(loop);
    if (nccl_comm->failed || nccl_comm->aborting || has_queued_abort(loop, nccl_comm->number))
        return advance_abort(loop);
    if (reduction_is_running(reduction)) {
        nccl_status = reduction_poll(reduction);
    } else if (order->type == MSG_ALLGATHER && reduction->stage == REDUCTION_UPLOADED) {
        nccl_status = reduction_start_allgather(reduction);
    } else if (order->type == MSG_REDUCE && can_reduce(loop, &order->reduce)) {
        loop->parts->is_spent =
            nccl_sums_in_place(loop->spec, loop->assign.exact) && nccl_comm->size > 1;
        nccl_status =
            reduction_start(new_reduction(loop), &order->reduce, loop->parts, loop->assign.exact);
    } else {
        return loop_broken(loop,
                           "an order to enter NCCL with what this worker does not have ready");
    }
    if (nccl_status == NCCL_STATUS_DONE && nccl_comm->size > 1)
        loop_await_gradients(loop);
    send_outcome(loop, nccl_status, NCCL_COMM_REDUCED);
    if (nccl_status == NCCL_STATUS_DONE)
        return finish_command(loop);
    return nccl_status == NCCL_STATUS_BUSY ? LOOP_POLL : LOOP_SEND;
}

static bool begin_copy_to_host(struct loop *loop, const struct copy_to_host *order, uint64_t chunks)
{
    const struct contribution *sum;
    struct contribution *part;
    uint64_t sums;
    DL_COUNT(loop->nccl_comm.reduction.sums, sum, sums);
    DL_FOREACH (loop->parts, part)
        part->is_nccl_ready = false;
    uint64_t passes = divide_up(chunks, order->stride);
    return pool_take(&loop->pool, sums * passes * min_u64(order->chunk_size, loop->layout.size),
                     &loop->nccl_comm.on_host, &loop->error);
}

/* The chunks that lie in buckets go first and from the last down, as they become final. */
static uint64_t chunk_of_turn(struct buckets buckets, uint64_t chunk_size, uint64_t turn)
{
    uint64_t early = buckets.end / chunk_size;
    return turn < early ? early - 1 - turn : turn;
}

/* Copies one chunk at a time, so that the network sends each while the next is copied. */
static enum loop_action copy_to_host(struct loop *loop, const struct copy_to_host *order)
{
    struct nccl_session *nccl_comm = &loop->nccl_comm;
    const struct contribution *sum;
    if (nccl_comm->reduction.stage != REDUCTION_DONE || order->chunk_size == 0 ||
        order->first >= order->stride || order->stride > MAX_NODE_WORKERS)
        return loop_broken(loop,
                           "an order to copy to the host a sum that this worker does not have");
    uint64_t chunks = divide_up(loop->layout.size, order->chunk_size);
    if (nccl_comm->on_host.buffer == NULL) {
        nccl_comm->next_turn = order->first;
        loop->out_of_memory = !begin_copy_to_host(loop, order, chunks);
        if (loop->out_of_memory)
            return LOOP_BROKEN;
    }
    if (nccl_comm->next_turn + 1 >= chunks)
        loop_await_gradients(loop);
    if (nccl_comm->next_turn >= chunks) {
        span_drop(&nccl_comm->on_host);
        reduction_clear(&nccl_comm->reduction);
        return finish_command(loop);
    }
    struct buckets buckets = loop->assign.exact ? (struct buckets){0} : loop->gpu.buckets;
    uint64_t chunk = chunk_of_turn(buckets, order->chunk_size, nccl_comm->next_turn);
    uint64_t offset = chunk * order->chunk_size;
    uint64_t size = min_u64(order->chunk_size, loop->layout.size - offset);
    DL_FOREACH (nccl_comm->reduction.sums, sum) {
        struct span data = span_slice(nccl_comm->on_host, 0, size);
        nccl_comm->on_host = span_slice(nccl_comm->on_host, size, nccl_comm->on_host.size - size);
        loop->gpu.device->copy_to_host(loop->gpu.device, data, span_bytes(sum->data) + offset,
                                       buckets_awaited(buckets, offset, size));
        if (!gpu_has_failed(&loop->gpu))
            loop_tell(loop, (struct message){MSG_HOST_CHUNK,
                                             .host_chunk = {loop->progress.state, loop->assign.plan,
                                                            sum->slots, (uint32_t)chunk},
                                             .data = data});
    }
    nccl_comm->next_turn += order->stride;
    return LOOP_SEND;
}

/* The result takes the place of the node's sum, which has gone to the host. */
static enum loop_action upload(struct loop *loop, const struct nccl_order *order,
                               struct span result)
{
    const struct nccl_session *nccl_comm = &loop->nccl_comm;
    const struct contribution *own = loop->parts;
    if (order->nccl_comm != nccl_comm->number || nccl_comm->number == 0)
        return finish_command(loop);
    if (own == NULL || own->is_nccl_ready || nccl_comm->joining || nccl_comm->size < 2 ||
        result.size != loop->layout.size)
        return loop_broken(loop, "a part of a result that this worker is not waiting for");
    reduction_upload(new_reduction(loop), result, own->is_spent ? &own->data : NULL);
    send_outcome(loop, NCCL_STATUS_DONE, NCCL_COMM_UPLOADED);
    return finish_command(loop);
}

static enum loop_action handle_abort(struct loop *loop, const struct nccl_order *order)
{
    if (loop->nccl_comm.number != 0 && loop->nccl_comm.number == order->nccl_comm)
        return advance_abort(loop);
    if (loop->assign.nccl_comm != order->nccl_comm)
        return finish_command(loop);
    loop->assign.nccl_comm = 0;
    if (loop->parts != NULL && loop->parts->is_spent && loop->parts->is_nccl_ready) {
        reduction_clear(&loop->nccl_comm.reduction);
        loop_drop_part(loop, loop->parts);
    }
    return finish_command(loop);
}

bool nccl_comm_knows(const struct message *message)
{
    return message->type == MSG_NCCL_INIT || message->type == MSG_REDUCE ||
           message->type == MSG_COPY_TO_HOST || message->type == MSG_UPLOAD ||
           message->type == MSG_ALLGATHER || message->type == MSG_NCCL_ABORT;
}

enum loop_action nccl_comm_obey(struct loop *loop)
{
    const struct message *message = loop->inbox;
    if (loop->gpu.device == NULL)
        return loop_broken(loop, "an order for a GPU, which this worker does not have");
    if (message->type == MSG_NCCL_INIT)
        return handle_init(loop, &message->nccl_init);
    if (message->type == MSG_REDUCE)
        return communicate(loop, message->reduce.nccl_comm);
    if (message->type == MSG_ALLGATHER)
        return communicate(loop, message->allgather.nccl_comm);
    if (message->type == MSG_UPLOAD)
        return upload(loop, &message->upload, message->data);
    return message->type == MSG_COPY_TO_HOST ? copy_to_host(loop, &message->copy_to_host)
                                             : handle_abort(loop, &message->nccl_abort);
}
