#include "broker/ps/shard.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "broker/ps/rpc.h"
#include "broker/ps/server.h"
#include "broker/ps/stripe.h"
#include "common/util/xalloc.h"

#define BYTES_PER_TURN (8 * MIB)

enum task_kind { TASK_APPLY, TASK_SEND, TASK_ANSWER };

struct shard_task {
    enum task_kind kind;
    uint64_t stripes, left;
    struct staged *staged;
    uint64_t number;
    uint32_t peer_index;
    struct rpc rpc;
    struct arena *arena;
    struct range range;
    struct span changes;
    uint64_t filled;
    struct shard_task *prev, *next;
};

uint64_t shard_held(const struct shard *shard)
{
    uint64_t held = 0;
    for (uint32_t stripe = 0; stripe < STRIPES; stripe++)
        held |= shard->stripes[stripe] == NULL ? 0 : stripe_bit(stripe);
    return held;
}

static void end_task(struct shard *shard, struct shard_task *task)
{
    DL_DELETE(shard->tasks, task);
    staged_free(task->staged);
    arena_free(task->arena);
    span_drop(&task->changes);
    free(task);
}

void shard_keep_only(struct shard *shard, uint64_t stripes)
{
    struct shard_task *task;
    struct shard_task *following;
    for (uint32_t stripe = 0; stripe < STRIPES; stripe++) {
        if ((stripes & stripe_bit(stripe)) == 0) {
            buffer_unref(shard->stripes[stripe]);
            shard->stripes[stripe] = NULL;
        }
    }
    DL_FOREACH_SAFE (shard->tasks, task, following) {
        task->stripes &= stripes;
        task->left &= stripes;
        if (stripes == 0 && task->kind == TASK_APPLY)
            end_task(shard, task);
    }
}

void shard_forget_sending(struct shard *shard)
{
    struct shard_task *task;
    struct shard_task *following;
    DL_FOREACH_SAFE (shard->tasks, task, following)
        if (task->kind != TASK_APPLY)
            end_task(shard, task);
}

static struct shard_task *add_task(struct shard *shard, struct shard_task task)
{
    struct shard_task *added = xmemdup(&task, 1, sizeof task);
    added->left = added->stripes &= shard_held(shard);
    if (task.kind != TASK_APPLY &&
        !schema_own(&rpc_schema, &added->rpc, added->arena = or_abort(arena_new())))
        out_of_memory();
    DL_APPEND(shard->tasks, added);
    return added;
}

void shard_apply(struct shard *shard, struct staged *staged, uint64_t number)
{
    uint64_t stripes = staged->header.update.actions_count == 0 ? 0 : shard_stripes(&staged->shard);
    add_task(shard, (struct shard_task){TASK_APPLY, stripes, .staged = staged, .number = number});
}

void shard_send_stripes(struct shard *shard, uint32_t peer_index, uint64_t stripes,
                        const struct rpc *header)
{
    add_task(shard,
             (struct shard_task){TASK_SEND, stripes, .peer_index = peer_index, .rpc = *header});
}

void shard_answer(struct shard *shard, uint32_t peer_index, struct range stripes,
                  const struct rpc *answer)
{
    add_task(shard, (struct shard_task){TASK_ANSWER, stripes_in(stripes), .peer_index = peer_index,
                                        .rpc = *answer, .range = stripes});
}

/* Copies a stripe that is still being sent. Returns the bytes copied. */
static uint64_t make_writable(struct buffer **stripe)
{
    if (atomic_load(&(*stripe)->references) == 1)
        return 0;
    struct buffer *copy = or_abort(buffer_new_private((*stripe)->size));
    memcpy(copy->bytes, (*stripe)->bytes, copy->size);
    buffer_unref(*stripe);
    *stripe = copy;
    return copy->size;
}

static uint64_t apply_to(struct ps_state *ps, const struct staged *staged, uint32_t stripe)
{
    const struct striping *striping = &ps->striping;
    struct buffer **buffer = &ps->server.shard.stripes[stripe];
    bool primary = (stripes_in(staged->shard.primary) & stripe_bit(stripe)) != 0;
    struct range before = {(primary ? staged->shard.primary : staged->shard.backup).begin, stripe};
    struct span section = staged->sections[primary ? SECTION_PRIMARY : SECTION_BACKUP].whole;
    uint64_t copied = make_writable(buffer);
    stripe_update(striping, stripe, (*buffer)->bytes, &staged->header.update,
                  span_bytes(span_slice(section, striping_extent(striping, before).size, 0)));
    return copied + striping->slice;
}

static uint64_t apply_rows(struct ps_state *ps, const struct shard_task *task)
{
    uint8_t *stripes[STRIPES] = {0};
    struct span rows = task->staged->sections[SECTION_ROWS].whole;
    for (uint32_t stripe = 0; stripe < STRIPES; stripe++)
        if ((task->stripes & stripe_bit(stripe)) != 0)
            stripes[stripe] = ps->server.shard.stripes[stripe]->bytes;
    stripes_update_rows(&ps->striping, stripes, &task->staged->header.update, rows, task->number);
    return rows.size;
}

static void begin_answer(struct broker *broker, struct shard_task *task)
{
    struct ps_state *ps = &broker->ps;
    struct error error;
    uint64_t size = task->filled = striping_extent(&ps->striping, task->range).size;
    for (uint32_t stripe = task->range.begin; stripe < task->range.end; stripe++)
        if ((task->stripes & stripe_bit(stripe)) != 0)
            size += stripe_changes(&ps->striping, stripe, ps->server.shard.stripes[stripe]->bytes,
                                   task->rpc.since, NULL);
    if (!pool_take(&ps->inbound, size, &task->changes, &error))
        out_of_memory();
}

static uint64_t answer_with(struct broker *broker, struct shard_task *task, uint32_t stripe)
{
    const struct striping *striping = &broker->ps.striping;
    const uint8_t *bytes = broker->ps.server.shard.stripes[stripe]->bytes;
    if (task->changes.buffer == NULL)
        begin_answer(broker, task);
    uint8_t *out = span_bytes(task->changes);
    uint64_t dense = striping_extent(striping, (struct range){stripe, stripe + 1}).size;
    memcpy(out + striping_extent(striping, (struct range){task->range.begin, stripe}).size, bytes,
           dense);
    uint64_t rows = stripe_changes(striping, stripe, bytes, task->rpc.since, out + task->filled);
    task->filled += rows;
    return dense + rows;
}

/* Returns about how many bytes it has touched. */
static uint64_t work_on(struct broker *broker, struct shard_task *task, uint32_t stripe)
{
    struct ps_state *ps = &broker->ps;
    if (task->kind == TASK_APPLY)
        return apply_to(ps, task->staged, stripe);
    if (task->kind == TASK_ANSWER)
        return answer_with(broker, task, stripe);
    task->rpc.index = stripe;
    rpc_send_payload(broker, task->peer_index, task->rpc,
                     (struct span){ps->server.shard.stripes[stripe], 0,
                                   scope_size(&ps->striping, task->rpc.scope)});
    return 0;
}

void shard_advance(struct broker *broker)
{
    struct shard *shard = &broker->ps.server.shard;
    for (uint64_t bytes = 0; shard->tasks != NULL && bytes < BYTES_PER_TURN;) {
        struct shard_task *task = shard->tasks;
        if (task->left != 0) {
            uint32_t stripe = (uint32_t)__builtin_ctzll(task->left);
            task->left &= ~stripe_bit(stripe);
            bytes += work_on(broker, task, stripe);
            continue;
        }
        if (task->kind == TASK_APPLY)
            bytes += apply_rows(&broker->ps, task);
        if (task->kind == TASK_ANSWER)
            rpc_send_payload(broker, task->peer_index, task->rpc, task->changes);
        end_task(shard, task);
    }
    if (shard->tasks != NULL)
        broker_wake_now(broker);
}
