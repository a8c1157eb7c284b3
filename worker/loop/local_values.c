/* The work of local steps on the program's values, and the merges that are made of them. */
#include <stdlib.h>
#include <string.h>

#include "worker/loop/local.h"

static uint8_t *header_word(const struct outer *outer, struct span merge, uint64_t index)
{
    return span_bytes(merge) + outer->layout.header_offset + index * sizeof(int64_t);
}

static uint8_t *footer_word(const struct outer *outer, struct span merge, uint64_t index)
{
    return span_bytes(merge) + outer->layout.footer_offset + index * sizeof(double);
}

/* In a merge, the header's own weight counts the nodes. */
static uint64_t index_of_nodes(const struct outer *outer)
{
    return FOOTER_SEGMENTS + outer->layout.spec.segments_count - 1;
}

static double real_at(const uint8_t *word)
{
    double value;
    return *(double *)memcpy(&value, word, sizeof value);
}

static void write_header(const struct loop *loop, const struct merge_order *order, struct span out)
{
    const struct outer *outer = &loop->local.outer;
    uint64_t from = loop->progress.state.step;
    uint64_t done = loop->local.done - from;
    const uint64_t header[] = {[MERGE_FROM] = from,
                               [MERGE_TO] = loop->local.done,
                               [MERGE_OVERLAPS] = order->node_overlaps,
                               [MERGE_EDITED] = loop->local.edited_in > from,
                               [MERGE_LARGEST_PASS] = order->passes.largest,
                               [MERGE_FIXED_PASSES] = order->passes.fixed};
    memcpy(header_word(outer, out, 0), header, sizeof header);
    memcpy(header_word(outer, out, MERGE_OUTER_LR), &order->outer.lr, sizeof(double));
    memcpy(header_word(outer, out, MERGE_OUTER_MOMENTUM), &order->outer.momentum, sizeof(double));
    for (uint32_t slot = order->slots.begin; slot < order->slots.end; slot++)
        memcpy(header_word(outer, out, MERGE_DONE + slot), &done, sizeof done);
}

static bool send_delta(struct loop *loop, const struct merge_order *order)
{
    const struct loop_local *local = &loop->local;
    const struct outer *outer = &local->outer;
    struct span out;
    /* Steps without samples count only if no node had any. */
    double weight = local->sums.weight > 0 ? local->sums.weight : 0x1p-40;
    if (!pool_take(&loop->pool, table_size(&outer->layout.table), &out, &loop->error))
        return false;
    memset(span_bytes(out), 0, out.size);
    outer_measure(outer, weight, local->owes_correction, span_bytes(out));
    write_header(loop, order, out);
    memcpy(footer_word(outer, out, FOOTER_LOSS), &local->sums.loss, sizeof(double));
    memcpy(footer_word(outer, out, FOOTER_WEIGHT), &weight, sizeof weight);
    memcpy(footer_word(outer, out, index_of_nodes(outer)), &(double){1}, sizeof(double));
    if (!gpu_has_failed(&loop->gpu))
        loop_tell(loop, (struct message){MSG_DELTA, .delta = {order->number}, .data = out});
    span_drop(&out);
    return true;
}

static bool obey_merge_order(struct loop *loop)
{
    struct loop_local *local = &loop->local;
    const struct merge_order *order = &loop->inbox->merge;
    if (order->sends && !send_delta(loop, order))
        return false;
    if (order->overlaps && !local->owes_correction) {
        if (!outer_keep(&local->outer))
            return FAIL(&loop->error, "out of memory while keeping the weights for a merge");
        local->kept_at = local->done;
        local->kept_sums = local->sums;
    }
    loop_consume(loop);
    return true;
}

bool local_merge_fits(const struct loop *loop, const struct message *result)
{
    const struct outer *outer = &loop->local.outer;
    uint64_t steps[MERGE_TO + 1];
    if (!versions_equal(result->result.parent, loop->progress.state) ||
        result->data.size != table_size(&outer->layout.table))
        return false;
    memcpy(steps, header_word(outer, result->data, 0), sizeof steps);
    return steps[MERGE_FROM] == result->result.parent.step &&
           steps[MERGE_TO] == result->result.version.step && steps[MERGE_FROM] < steps[MERGE_TO] &&
           steps[MERGE_TO] - steps[MERGE_FROM] <= merge_most_steps(loop->spec->local_steps);
}

double local_loss_of(const struct loop *loop, const struct message *result)
{
    const struct outer *outer = &loop->local.outer;
    return real_at(footer_word(outer, result->data, FOOTER_LOSS)) /
           real_at(footer_word(outer, result->data, FOOTER_WEIGHT));
}

bool local_apply_merge(struct loop *loop, const struct message *result)
{
    struct outer *outer = &loop->local.outer;
    struct span merge = result->data;
    size_t size = (MERGE_DONE + (size_t)spec_slots(loop->spec)) * sizeof(int64_t);
    int64_t *header = malloc(size);
    bool ok = header != NULL && owed_update(&loop->owed, loop_round(loop),
                                            memcpy(header, header_word(outer, merge, 0), size),
                                            &loop->pending_batches);
    bool is_edited = ok && header[MERGE_EDITED] > 0;
    free(header);
    uint64_t steps = result->result.version.step - result->result.parent.step;
    outer_apply(outer, span_bytes(merge),
                (struct outer_step){{real_at(header_word(outer, merge, MERGE_OUTER_LR)),
                                     real_at(header_word(outer, merge, MERGE_OUTER_MOMENTUM))},
                                    real_at(footer_word(outer, merge, FOOTER_WEIGHT)),
                                    (double)min_u64(steps, loop->spec->local_steps) /
                                        loop->spec->local_steps,
                                    real_at(footer_word(outer, merge, index_of_nodes(outer))) == 1,
                                    is_edited});
    return ok || FAIL(&loop->error, "out of memory while listing the passes that a merge lacks");
}

bool loop_use_values(struct loop *loop)
{
    struct loop_local *local = &loop->local;
    switch (local->use) {
    case VALUES_ADOPTED:
        outer_adopt(&local->outer);
        local->has_shared = true;
        return true;
    case VALUES_COMPARED:
        if (!loop->progress.is_unmerged && outer_differs(&local->outer, true))
            local->edited_in = local->done + 1;
        local->may_be_edited = false;
        return true;
    case VALUES_MERGED:
        return obey_merge_order(loop);
    case VALUES_CORRECTED:
        if (local->done > loop->progress.state.step)
            outer_correct(&local->outer);
        else
            outer_write(&local->outer);
        local->owes_correction = false;
        return true;
    case VALUES_REPLACED:
        if (local->written_at == 0 && !local_apply_merge(loop, local->merge))
            return false;
        outer_write(&local->outer);
        local->written_at = local->done;
        return true;
    }
    return true;
}
