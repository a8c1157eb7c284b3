#include "broker/sync/merge.h"

#include <string.h>

#include "broker/replica/replica.h"
#include "broker/sync/step.h"
#include "common/tensor/merge.h"

void merge_open_comm(struct broker *broker)
{
    const struct local_plan *local = &broker->plan->local;
    struct merge *merge = &broker->sync.merge;
    struct comm_config config = {.table = &local->table,
                                 .resources = broker_comm_resources(broker)};
    config.resources.wire = local->wire;
    merge->comm = step_new_comm(broker, config);
    merge->sequence = 0;
}

static void forget(struct merge *merge)
{
    merge->stage = MERGE_IDLE;
    merge->step = merge->heard_step = 0;
    merge->overlaps = false;
}

void merge_close_comm(struct broker *broker)
{
    struct merge *merge = &broker->sync.merge;
    comm_free(merge->comm);
    merge->comm = NULL;
    /* The merge may have ended on another node, and must not be corrected for twice. */
    if (merge->stage == MERGE_SUMMING)
        span_drop(&merge->last_excess);
    span_drop(&merge->excess);
    forget(merge);
}

void merge_clear(struct broker *broker)
{
    merge_close_comm(broker);
    span_drop(&broker->sync.merge.last_excess);
}

uint32_t merge_begin(struct broker *broker, const struct worker *sender, bool overlaps)
{
    struct merge *merge = &broker->sync.merge;
    merge->stage = MERGE_ORDERED;
    merge->sender = sender->index;
    merge->step = sender->session.replica.local.done;
    merge->overlaps = overlaps;
    merge->tell_at_ms = 0;
    broker_wake_now(broker);
    return ++merge->number;
}

void merge_withdraw(struct broker *broker)
{
    broker->sync.merge.stage = MERGE_IDLE;
}

static bool take_memory(struct broker *broker, uint64_t size, struct span *span)
{
    struct error error;
    bool ok = pool_take(&broker->scratch, size, span, &error);
    if (!ok)
        broker_fail(broker, error.text);
    return ok;
}

static double weight_in(const struct broker *broker, struct span data)
{
    double weight;
    memcpy(&weight,
           span_bytes(data) + broker->plan->local.footer_offset + FOOTER_WEIGHT * sizeof weight,
           sizeof weight);
    return weight;
}

static void contribute(struct broker *broker, struct span data)
{
    const struct local_plan *local = &broker->plan->local;
    struct merge *merge = &broker->sync.merge;
    bool rounds = local->wire != WIRE_FLOAT32 && broker->plan->nodes_count > 1;
    if (rounds && take_memory(broker, local->table.roundable_bytes, &merge->excess))
        memset(span_bytes(merge->excess), 0, merge->excess.size);
    comm_note_rounding(merge->comm, merge->excess);
    comm_contribute(merge->comm, merge->sequence, &local->table,
                    &(struct input){broker_planned_slots(broker), data});
    merge->stage = MERGE_SUMMING;
    broker_wake_now(broker);
}

void merge_abstain(struct broker *broker)
{
    const struct table *table = &broker->plan->local.table;
    const int64_t lowest = INT64_MIN;
    struct span data;
    if (!take_memory(broker, table_size(table), &data))
        return;
    uint8_t *at = memset(span_bytes(data), 0, data.size);
    EACH (region, table, regions) {
        for (uint64_t i = 0; region->dtype == DTYPE_I64 && i < region->size; i += sizeof lowest)
            memcpy(at + i, &lowest, sizeof lowest);
        at += region->size;
    }
    contribute(broker, data);
    span_drop(&data);
}

/* Error feedback: what rounding has added to the last merge is taken from this one. Each merge is
 * divided by its own weight, which for this one can only be estimated. */
static struct span correct_rounding(struct broker *broker, struct span delta)
{
    const struct merge *merge = &broker->sync.merge;
    struct span corrected;
    if (merge->last_excess.buffer == NULL || !(merge->last_weight > 0) ||
        merge->last_excess.size != broker->plan->local.table.roundable_bytes ||
        !take_memory(broker, delta.size, &corrected))
        return span_ref(delta);
    double weight = weight_in(broker, delta) * broker->plan->slots /
                    range_length(broker->workers[merge->sender].session.sync.round.node_slots);
    memcpy(span_bytes(corrected), span_bytes(delta), delta.size);
    kernels_best()->accumulate[DTYPE_F32](span_bytes(corrected), span_bytes(merge->last_excess),
                                          -weight / merge->last_weight,
                                          merge->last_excess.size / sizeof(float));
    return corrected;
}

bool merge_on_delta(struct broker *broker, struct worker *worker, const struct message *message)
{
    worker->session.sync.round.owes_delta = false;
    if (!merge_awaits(broker, worker) || message->delta.number != broker->sync.merge.number)
        return true;
    if (message->data.size != table_size(&broker->plan->local.table))
        return false;
    struct span data = correct_rounding(broker, message->data);
    contribute(broker, data);
    span_drop(&data);
    return true;
}

void merge_on_begun(struct broker *broker, const struct merge_begun *begun)
{
    struct merge *merge = &broker->sync.merge;
    if (merge->comm != NULL && begun->sequence == merge->sequence)
        merge->heard_step = max_u64(merge->heard_step, begun->step);
}

/* The message is repeated, since it may be lost, or come before the peer has the last result. */
static void tell_peers(struct broker *broker)
{
    struct merge *merge = &broker->sync.merge;
    if (merge->stage == MERGE_IDLE || merge->step == 0 || !broker_is_due(broker, merge->tell_at_ms))
        return;
    EACH (link, &broker->links, items)
        links_send(
            &broker->links, link,
            &(struct message){MSG_MERGE_BEGUN, .merge_begun = {merge->sequence, merge->step}});
    merge->tell_at_ms = broker->now_ms + HEARTBEAT_MS;
    broker_wake_at(broker, merge->tell_at_ms);
}

/* A merge in which no node had steps has no result. */
static void log_result(struct broker *broker, struct span data)
{
    const struct plan *plan = broker->plan;
    int64_t header[MERGE_DONE];
    memcpy(header, span_bytes(data) + plan->local.header_offset, sizeof header);
    uint64_t from = (uint64_t)header[MERGE_FROM];
    uint64_t to = (uint64_t)header[MERGE_TO];
    if (from >= plan->base.step && from < to && to <= plan->local.total_steps)
        replicas_add_result(broker,
                            (struct result){{to, plan->number}, lineage_at(&plan->lineage, from)},
                            data, (struct span){0});
}

/* A value that is not finite must not outlast the rollback that follows it. */
static void keep_excess(struct broker *broker, struct span result)
{
    struct merge *merge = &broker->sync.merge;
    uint8_t *excess = span_bytes(merge->excess);
    comm_note_rounding(merge->comm, (struct span){0});
    span_drop(&merge->last_excess);
    if (excess != NULL &&
        kernels_best()->widen[DTYPE_F32](excess, excess, 1, merge->excess.size / sizeof(float)))
        merge->last_excess = span_ref(merge->excess);
    merge->last_weight = weight_in(broker, result);
    span_drop(&merge->excess);
}

bool merge_advance(struct broker *broker)
{
    struct merge *merge = &broker->sync.merge;
    bool has_ended = false;
    if (merge->comm == NULL)
        return false;
    tell_peers(broker);
    step_advance_comm(broker, merge->comm);
    for (struct allreduce_result outcome; comm_take(merge->comm, &outcome);) {
        log_result(broker, outcome.data);
        keep_excess(broker, outcome.data);
        merge->sequence = max_u64(merge->sequence, outcome.sequence + 1);
        forget(merge);
        span_drop(&outcome.data);
        span_drop(&outcome.rows);
        has_ended = true;
    }
    return has_ended;
}
