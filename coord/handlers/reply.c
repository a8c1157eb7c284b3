#include "coord/handlers/reply.h"

#include <stdlib.h>

#include "coord/checkpoint/requests.h"
#include "coord/checkpoint/schedule.h"
#include "coord/checkpoint/shared_dir.h"
#include "coord/job/kind.h"
#include "coord/job/record.h"
#include "coord/job/store.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/membership/ranks.h"
#include "coord/membership/servers.h"
#include "coord/membership/stream_ranks.h"
#include "coord/plan/rounds.h"
#include "coord/policy/admission.h"
#include "coord/policy/stragglers.h"

/* These are multiples of context_pause_ms(). */
enum { ANSWER_PAUSES = 8, RESEND_PAUSES = 15 };

/* A takeover loses no step, so it comes soon even where steps are slow. But it may end a group. */
static uint64_t own_silence_ms(const struct coord *coord, uint64_t patience_ms)
{
    enum { LEAST_MS = 1000, MOST_MS = 2000 };
    return (coord->membership.generation.fixed ? SILENCE_MS
                                               : min_u64(max_u64(patience_ms, LEAST_MS), MOST_MS)) +
           2 * (uint64_t)ANSWER_PAUSES * context_pause_ms(coord);
}

void reply_invalidate_cache(struct coord *coord)
{
    coord->reply_cache.fresh = false;
}

static bool is_under_way_without(const struct coord *coord, const struct node *self)
{
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (coord->job.started && node != self && node_is_up(node) && worker->admitted)
                return true;
    return false;
}

void reply_send(struct coord *coord, const struct node *node)
{
    const struct generation_state *generation = &coord->membership.generation;
    bool writes_shared_dir = shared_dir_is_written_by(coord, node);
    struct reply_cache *cache = &coord->reply_cache;
    if (!cache->fresh) {
        struct rank_table rank_table = ranks_build_table(coord);
        *cache = (struct reply_cache){
            context_pause_ms(coord) > 0,    stragglers_patience_ms(coord),
            servers_staleness_bound(coord), codec_digest(&rank_table_schema, &rank_table),
            admission_job_beginning(coord), rounds_find_holders_ready(coord)};
        free(rank_table.nodes);
    }
    struct heartbeat_reply reply = {
        .answers = node->heartbeat->number,
        .fence = coord->change.fence,
        .spec_digest = coord->store.stored.spec_digest,
        .events_acked = node->replies.events_acked,
        .metrics_acked = node->history.metrics_acked,
        .max_restarts = coord->options.max_restarts,
        .threads = coord->options.exact ? coord->job.record.threads : 0,
        .ranking = {node->ranks, node->ranked ? coord->membership.world_size : 0,
                    coord->membership.generation.has_loop, stream_ranks_count(coord) > 0},
        .generation = {generation->number, generation->failures, generation->fixed,
                       generation->over, generation->broken},
        .rank_table = node->ranked && node->heartbeat->rank_table != cache->rank_table_digest
                          ? ranks_build_table(coord)
                          : (struct rank_table){0},
        .patience_ms = cache->patience_ms,
        .hang_timeout_ms = coord->options.hang_timeout_ms,
        .async = kind_of_job(coord)->async,
        .may_merge =
            coord->job.spec_digest != 0 ? coord->job.record.spec.merges : !coord->options.exact,
        .beginning = cache->beginning,
        .wire_bf16 = coord->options.wire == WIRE_BFLOAT16,
        .nccl_bf16 = coord->options.nccl_bf16,
        .staleness = cache->staleness,
        .drain = node->drain,
        .save_is_near = schedule_save_is_near(coord),
        .keep = requests_keep_list(coord),
        .copy_tasks = (struct copy_task *)node->storage.tasks.copy_tasks,
        .copy_tasks_count = node->storage.tasks.copy_tasks_count,
        .shared_dir = writes_shared_dir ? coord->job.record.shared_dir : NULL,
        .bucket = shared_dir_is_bucket(coord) && node != &coord->membership.archive
                      ? coord->job.record.shared_dir
                      : NULL,
        .writer_choice = coord->shared_dir.choice,
        .verification = coord->leases.verification,
        .is_verifying = coord->now_ms < coord->leases.verifying_until_ms,
        .dismissed = node->dismissed,
        .head = node->heartbeat->plan == record_last_plan_with_base(coord) ? coord->job.head : 0,
        .archive = coord->membership.archive.incarnation,
        .saver_step = node->incarnation == coord->saver.node ? coord->job.head : 0,
        .coordinator = coord->random,
        .resumed_from = coord->job.record.resumed_from,
        .has_settings = coord->job.record.description.settings_count > 0,
        .led_elsewhere = range_length(node->ranks) > 0 && node->ranks.begin == 0 &&
                         is_under_way_without(coord, node),
        .origin = coord->job.record.origin,
        .silence_ms = own_silence_ms(coord, cache->patience_ms),
        .local_steps = kind_local_steps(coord),
        .holders_ready = cache->holders_ready,
        .cannot_store = store_is_stuck(coord),
        .mark = node == &coord->membership.archive ? (struct shared_dir_mark){0}
                                                   : shared_dir_mark(coord)};
    context_send(coord, TO_NODE, node->incarnation,
                 (struct message){MSG_HEARTBEAT_REPLY, .heartbeat_reply = reply});
    free(reply.keep.saves);
    free(reply.rank_table.nodes);
}

void reply_to_nodes(struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        if (node_is_up(node))
            reply_send(coord, node);
}

void reply_to_storages(struct coord *coord, bool members_only)
{
    EACH_WITH_DISK (node, coord)
        if (members_only ? node_is_member(node) : node_is_up(node))
            reply_send(coord, node);
}

static uint64_t digest_copy_tasks(const struct tasks *tasks)
{
    uint64_t digest = 0;
    EACH (copy_task, tasks, copy_tasks)
        digest = 31 * digest + codec_digest(&copy_task_schema, copy_task);
    return digest;
}

void reply_with_new_tasks(struct coord *coord)
{
    EACH_WITH_DISK (node, coord) {
        uint64_t digest = digest_copy_tasks(&node->storage.tasks);
        if (node_is_member(node) && digest != node->replies.copy_tasks_digest)
            reply_send(coord, node);
        node->replies.copy_tasks_digest = digest;
    }
}

/* Returns false if the node is not in the current plan. */
static bool send_plan(struct coord *coord, struct node *node)
{
    const struct plan *plan = &coord->change.current.plan;
    if (planned_node(plan, node->name, node->incarnation) == NULL)
        return false;
    node->replies.plan_sent_ms = coord->now_ms;
    context_send(coord, TO_NODE, node->incarnation, (struct message){MSG_PLAN, .plan = *plan});
    return true;
}

void reply_with_plan(struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        if (!send_plan(coord, node) && node_is_up(node))
            reply_send(coord, node);
}

void reply_to_heartbeat(struct coord *coord, struct node *node)
{
    const struct heartbeat *heartbeat = node->heartbeat;
    /* In a large job replies cost the most, so only some heartbeats get one. News is sent at once
     * all the same. */
    if (coord->now_ms >= node->replies.answered_ms + ANSWER_PAUSES * context_pause_ms(coord)) {
        node->replies.answered_ms = coord->now_ms;
        reply_send(coord, node);
    }
    const struct plan *plan = &coord->change.current.plan;
    /* A large plan may still be on its way. */
    if (heartbeat->fenced == plan->number && heartbeat->plan < plan->number &&
        coord->now_ms >= node->replies.plan_sent_ms + RESEND_PAUSES * context_pause_ms(coord))
        send_plan(coord, node);
}
