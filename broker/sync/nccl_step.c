#include "broker/sync/nccl_step.h"

#include <stdlib.h>

#include "broker/allreduce/allreduce.h"
#include "broker/replica/replica.h"
#include "broker/replica/result_log.h"
#include "broker/sync/nccl_comm.h"
#include "broker/sync/nccl_upload.h"
#include "broker/sync/round.h"
#include "broker/sync/step.h"
#include "broker/workers/session.h"
#include "common/tensor/sparse_rows.h"
#include "common/util/xalloc.h"

enum { REDUCE_MARGIN = 4, MOST_DOUBLINGS = 10 };

/* The choice is remembered, since workers get their slots at different times and must all agree. */
uint32_t nccl_step_choose(struct broker *broker, uint64_t step)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    struct state_version version = {step, step_plan(broker)};
    if (!versions_equal(nccl_comm->chosen_for, version))
        nccl_comm->chosen = nccl_comm->formed ? nccl_comm->number : 0;
    nccl_comm->chosen_for = version;
    return nccl_comm->chosen == nccl_comm->number ? nccl_comm->chosen : 0;
}

void nccl_step_forget(struct nccl_comm *nccl_comm)
{
    EACH (ready, nccl_comm, ready_parts)
        span_drop(&ready->rows);
    free(nccl_comm->ready_parts);
    nccl_comm->ready_parts = NULL;
    nccl_comm->ready_parts_count = nccl_comm->ready_slots = 0;
}

void nccl_step_withdraw(struct broker *broker)
{
    nccl_step_forget(&broker->nccl_comm);
    broker->nccl_comm.in_reduction = false;
    broker->nccl_comm.copied = broker->nccl_comm.uploading = (struct state_version){0};
    EACH (worker, broker, workers) {
        struct session *session = &worker->session;
        session->sync.delivered -= session->sync.nccl_rank.ready_slots;
        session->sync.nccl_rank.ready_slots = 0;
        session->sync.nccl_rank.computing = session->sync.nccl_rank.reducing = false;
    }
}

bool nccl_step_on_ready(struct broker *broker, struct worker *worker, const struct message *message)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    struct session *session = &worker->session;
    struct range slots = message->nccl_ready.slots;
    if (message->nccl_ready.nccl_comm != nccl_comm->number || !nccl_comm_has(nccl_comm, worker))
        return true;
    bool assigned = session_was_assigned(session, &message->nccl_ready) &&
                    session->sync.assigned.nccl_comm == nccl_comm->number;
    if (assigned) {
        session->sync.delivered += range_length(slots);
        session->sync.nccl_rank.ready_slots += range_length(slots);
        session->sync.nccl_rank.computing = true;
    }
    if (broker->sync.comm == NULL || message->nccl_ready.plan != step_plan(broker))
        return true;
    EACH (ready, nccl_comm, ready_parts)
        if (ranges_overlap(ready->part.slots, slots))
            return false;
    if (!assigned || message->nccl_ready.state.step != step_current(broker) ||
        !rows_are_valid(message->rows) ||
        (broker->plan->exact && !range_is_subtree(slots, broker->plan->slots)))
        return false;
    *APPEND(nccl_comm, ready_parts) =
        (struct ready_part){{slots, session->sync.nccl_rank.rank}, span_ref(message->rows)};
    nccl_comm->ready_slots += range_length(slots);
    return true;
}

static int by_slots(const void *a, const void *b)
{
    return ((const struct ready_part *)a)->part.slots.begin <
                   ((const struct ready_part *)b)->part.slots.begin
               ? -1
               : 1;
}

static void enter_nccl(struct broker *broker, const struct message *order)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    EACH (worker, broker, workers) {
        worker->session.sync.nccl_rank.reducing = nccl_comm_has(nccl_comm, worker);
        if (nccl_comm_has(nccl_comm, worker))
            broker_tell(broker, worker, CHANNEL_JOB, order);
    }
    nccl_comm->in_reduction = true;
    nccl_comm->since_ms = broker->now_ms;
}

static void begin_reduce(struct broker *broker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    struct reduce order = {.nccl_comm = nccl_comm->number, .as_bf16 = true};
    qsort(nccl_comm->ready_parts, nccl_comm->ready_parts_count, sizeof *nccl_comm->ready_parts,
          by_slots);
    EACH (ready, nccl_comm, ready_parts)
        *APPEND(&order, parts) = ready->part;
    EACH (worker, broker, workers)
        if (nccl_comm_has(nccl_comm, worker))
            order.as_bf16 &= worker->session.sync.assigned.nccl_bf16;
    enter_nccl(broker, &(struct message){MSG_REDUCE, .reduce = order});
    free(order.parts);
    nccl_comm->reduce_plan = step_plan(broker);
}

/* Reduces the sparse rows of these slots. `out` holds a reference, if the job has rows at all. */
static bool add_rows(struct broker *broker, struct range slots, struct pool *pool, struct span *out)
{
    struct {
        struct reduce_input *items;
        uint32_t items_count;
    } lists = {0};
    struct error error;
    *out = (struct span){0};
    if (!broker->plan->table.has_rows)
        return true;
    EACH (ready, &broker->nccl_comm, ready_parts)
        if (range_contains(slots, ready->part.slots))
            *APPEND(&lists, items) = (struct reduce_input){ready->part.slots, ready->rows};
    reduce_arrange(lists.items, lists.items_count, broker->plan->slots, broker->plan->exact);
    bool ok = rows_reduce(lists.items, lists.items_count, ALL_ROWS, pool, out, &error);
    free(lists.items);
    if (!ok)
        broker_fail(broker, error.text);
    return ok;
}

/* A worker that the log no longer reaches will need a whole state anyway. */
static bool needs_this_result(const struct broker *broker, const struct session *session)
{
    if (session_needs_state(session))
        return session_awaits_state(session);
    return session_is_active(session) && !session->departing &&
           (session->replica.holds.step == broker->head ||
            result_log_find(&broker->result_log, session->replica.holds.step + 1) != NULL);
}

static bool only_nccl_ranks_need_result(const struct broker *broker)
{
    if (plan_has_local_steps(broker->plan))
        return true;
    EACH (worker, broker, workers)
        if (!nccl_comm_has(&broker->nccl_comm, worker) &&
            needs_this_result(broker, &worker->session))
            return false;
    return broker->plan->nodes_count == 1;
}

static void leave_on_gpus(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct result result = {
        {broker->head + 1, plan->number}, lineage_at(&plan->lineage, broker->head), .on_gpu = true};
    struct span rows;
    if (!add_rows(broker, step_slots(broker), &broker->results, &rows))
        return;
    comm_skip(broker->sync.comm, step_current(broker));
    if (plan_has_local_steps(plan)) {
        round_finish_step(broker, (struct span){0}, rows, true);
        span_drop(&rows);
        return;
    }
    EACH (worker, broker, workers)
        if (nccl_comm_has(&broker->nccl_comm, worker))
            replica_give_result(broker, worker,
                                &(struct logged_result){.result = result, .rows = rows});
    span_drop(&rows);
    broker_raise_head(broker, broker->head + 1);
    result_log_trim(&broker->result_log, NEVER, LOG_HOLDERS);
}

static void copy_to_host(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    uint64_t chunk_size = comm_chunk_size(broker->sync.comm, table_size(&plan->table));
    uint32_t chunks = (uint32_t)divide_up(table_size(&plan->table), chunk_size);
    uint32_t sums = 0;
    nccl_comm->copied = (struct state_version){broker->head + 1, plan->number};
    for (struct range left = step_slots(broker); range_length(left) > 0; sums++) {
        struct input input = {plan->exact ? range_first_subtree(left, plan->slots) : left};
        if (!add_rows(broker, input.slots, &broker->scratch, &input.rows))
            return;
        comm_announce_input(broker->sync.comm, broker->head, &input);
        span_drop(&input.rows);
        left.begin = input.slots.end;
    }
    EACH (worker, broker, workers) {
        struct nccl_rank *nccl_rank = &worker->session.sync.nccl_rank;
        if (!nccl_comm_has(nccl_comm, worker))
            continue;
        nccl_rank->host_chunks =
            sums * (chunks / nccl_comm->size + (nccl_rank->rank < chunks % nccl_comm->size));
        broker_tell(
            broker, worker, CHANNEL_JOB,
            &(struct message){MSG_COPY_TO_HOST,
                              .copy_to_host = {chunk_size, nccl_rank->rank, nccl_comm->size}});
    }
}

bool nccl_step_on_host_chunk(struct broker *broker, struct worker *worker,
                             const struct message *message)
{
    const struct host_chunk *host_chunk = &message->host_chunk;
    struct nccl_rank *nccl_rank = &worker->session.sync.nccl_rank;
    if (host_chunk->plan != broker->plan->number)
        return true;
    if (nccl_rank->host_chunks == 0)
        return false;
    nccl_rank->host_chunks--;
    return broker->sync.comm == NULL ||
           comm_add_input_chunk(broker->sync.comm, host_chunk->state.step, host_chunk->slots,
                                host_chunk->index, message->data);
}

static struct nccl_history *history_of_call(struct nccl_comm *nccl_comm)
{
    return nccl_comm->uploading.plan != 0 ? &nccl_comm->gathers : &nccl_comm->sums;
}

static void end_reduce(struct broker *broker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    struct nccl_history *history = history_of_call(nccl_comm);
    history->last_ms = broker->now_ms - min_u64(nccl_comm->since_ms, broker->now_ms);
    history->timeouts = 0;
    history->finished += history->finished < UINT32_MAX;
    nccl_comm->in_reduction = false;
    if (nccl_comm->uploading.plan != 0) {
        nccl_upload_end(broker);
        return;
    }
    /* No sum outlives its plan. */
    if (broker->sync.comm == NULL || nccl_comm->reduce_plan != step_plan(broker))
        return;
    EACH (worker, broker, workers)
        worker->session.sync.nccl_rank.ready_slots = 0;
    if (only_nccl_ranks_need_result(broker))
        leave_on_gpus(broker);
    else
        copy_to_host(broker);
    nccl_step_forget(nccl_comm);
}

/* A false alarm costs a new communicator, so each time-out doubles the next deadline. A
 * communicator's first call of each kind gets longer, since it also makes NCCL's connections. */
static uint64_t reduce_limit_ms(struct broker *broker)
{
    const struct nccl_history *history = history_of_call(&broker->nccl_comm);
    uint64_t limit_ms =
        max_u64(broker->last_reply->patience_ms * (history->finished == 0 ? LENIENCE : 1),
                REDUCE_MARGIN * history->last_ms);
    return limit_ms << min_u64(history->timeouts, MOST_DOUBLINGS);
}

static bool any_is_computing(const struct broker *broker)
{
    EACH (worker, broker, workers)
        if (nccl_comm_has(&broker->nccl_comm, worker) && worker->session.sync.nccl_rank.computing)
            return true;
    return false;
}

bool nccl_step_is_summing(const struct broker *broker, const struct worker *worker)
{
    return worker->session.sync.nccl_rank.reducing && !any_is_computing(broker);
}

/* Only in the plan's own sum have the others delivered, so that a rank that computes is blamed. */
static bool shows_who_is_late(const struct broker *broker)
{
    return broker->nccl_comm.reduce_plan == step_plan(broker) &&
           broker->nccl_comm.uploading.plan == 0;
}

/* The deadline runs from when the last GPU has reached the sum. A lone rank has its sum before
 * that, and can begin to copy it. */
static void watch_reduce(struct broker *broker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    bool over = true;
    EACH (worker, broker, workers)
        over &= !worker->session.sync.nccl_rank.reducing;
    bool is_computing = any_is_computing(broker);
    if (over && !(is_computing && only_nccl_ranks_need_result(broker))) {
        end_reduce(broker);
    } else if (is_computing && shows_who_is_late(broker)) {
        nccl_comm->since_ms = NEVER;
    } else if (nccl_comm->since_ms == NEVER) {
        nccl_comm->since_ms = broker->now_ms;
        broker_wake_now(broker);
    } else if (nccl_comm->size > 1 &&
               broker_is_due(broker, nccl_comm->since_ms + reduce_limit_ms(broker))) {
        struct error cause;
        error_set(&cause, "NCCL has not finished step %" PRIu64 " in %.1f seconds",
                  step_current(broker), (double)reduce_limit_ms(broker) / 1000);
        history_of_call(nccl_comm)->timeouts++;
        nccl_comm_give_up(broker, NULL, cause.text);
    }
}

/* A rank that is taking a snapshot would keep the others waiting in NCCL, which looks like a
 * hang. */
static bool all_are_ready(const struct broker *broker)
{
    const struct nccl_comm *nccl_comm = &broker->nccl_comm;
    if (nccl_comm->ready_slots == 0 || nccl_comm->ready_slots != range_length(step_slots(broker)))
        return false;
    EACH (worker, broker, workers)
        if (nccl_comm_has(nccl_comm, worker) && worker->session.saves.snapshots > 0)
            return false;
    return true;
}

void nccl_step_advance(struct broker *broker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    bool is_uploading = nccl_comm->uploading.plan != 0;
    if (!nccl_comm->in_reduction && is_uploading && nccl_upload_is_ready(broker))
        enter_nccl(broker, &(struct message){MSG_ALLGATHER, .allgather = {nccl_comm->number}});
    else if (!nccl_comm->in_reduction && !is_uploading && all_are_ready(broker))
        begin_reduce(broker);
    if (nccl_comm->in_reduction)
        watch_reduce(broker);
}
