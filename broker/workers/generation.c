/* The node's side of a round, in which all workers are started together; see
 * coord/membership/generation.c. */
#include <stdlib.h>

#include "broker/core.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

static const struct rank_table no_rank_table;

const struct rank_table *generation_rank_table(const struct broker *broker)
{
    return broker->generation.rank_table_reply == NULL
               ? &no_rank_table
               : &broker->generation.rank_table_reply->heartbeat_reply.rank_table;
}

void generation_fix_ranks(struct broker *broker)
{
    if (!broker->generation.fixed)
        heartbeat_soon(broker);
    broker->generation.fixed = true;
}

/* A step loop heals by itself, whatever else its program uses. */
bool broker_has_fixed_ranks(const struct broker *broker)
{
    return broker->generation.fixed && broker->last_reply->spec_digest == 0;
}

bool generation_is_idle(const struct broker *broker)
{
    EACH (worker, broker, workers)
        if (worker->process.running)
            return false;
    return true;
}

bool broker_has_lost_master(const struct broker *broker)
{
    return broker->workers_count > 0 && broker->ranking.world_size > 1 &&
           broker->ranking.ranks.begin == 0 && broker->workers[0].process.gone &&
           broker->last_reply->spec_digest == 0;
}

/* Also before the ranks are known to be fixed: the others may already have met the dead one. */
void generation_on_death(struct broker *broker, struct first_failure first_failure)
{
    struct generation_state *generation = &broker->generation;
    if (generation->first_failure == NULL)
        generation->follows = generation->broken != NULL;
    if (generation->first_failure == NULL || (first_failure.final && !generation->final))
        xreplace(&generation->first_failure, "%s", first_failure.text);
    generation->first_failure_at_ms = min_u64(generation->first_failure_at_ms, broker->now_ms);
    generation->external |= first_failure.external;
    generation->final |= first_failure.final;
}

void generation_describe(const struct broker *broker, struct heartbeat *heartbeat)
{
    const struct generation_state *generation = &broker->generation;
    heartbeat->generation =
        (struct generation_facts){generation->number, generation->failures, generation->fixed,
                                  generation->over, generation->broken};
    if (generation->first_failure != NULL)
        heartbeat->first_failure = (struct first_failure){
            generation->first_failure, broker->now_ms - generation->first_failure_at_ms,
            generation->external, generation->final, generation->follows};
    heartbeat->idle = generation_is_idle(broker);
    heartbeat->grouped = broker->world != NULL;
    heartbeat->rank_table = generation->rank_table_digest;
    heartbeat->master_port = broker->config.master_port;
}

void generation_clear(struct broker *broker)
{
    struct generation_state *generation = &broker->generation;
    world_clear(broker);
    message_unref(generation->rank_table_reply);
    free(generation->broken);
    free(generation->first_failure);
    *generation = (struct generation_state){.fixed = generation->fixed,
                                            .missed_packets = generation->missed_packets,
                                            .first_failure_at_ms = NEVER};
}

static void begin(struct broker *broker, const struct generation_facts *next)
{
    generation_clear(broker);
    broker->generation.number = next->number;
    broker->generation.failures = next->failures;
    broker->ranking = (struct ranking){0};
    EACH (worker, broker, workers)
        supervisor_begin_generation(worker);
    heartbeat_soon(broker);
}

static void take_rank_table(struct broker *broker, struct message *message)
{
    struct generation_state *generation = &broker->generation;
    uint64_t digest = codec_digest(&rank_table_schema, &message->heartbeat_reply.rank_table);
    if (digest == generation->rank_table_digest)
        return;
    message_unref(generation->rank_table_reply);
    generation->rank_table_reply = message_ref(message);
    generation->rank_table_digest = digest;
    world_on_new_rank_table(broker);
}

void generation_on_heartbeat_reply(struct broker *broker, struct message *message)
{
    const struct heartbeat_reply *heartbeat_reply = &message->heartbeat_reply;
    struct generation_state *generation = &broker->generation;
    if (heartbeat_reply->generation.number > generation->number && generation_is_idle(broker))
        begin(broker, &heartbeat_reply->generation);
    if (heartbeat_reply->generation.number < generation->number)
        return;
    generation->fixed |= heartbeat_reply->generation.fixed;
    if (text_is_set(heartbeat_reply->generation.broken) &&
        heartbeat_reply->generation.number == generation->number)
        world_break(broker, heartbeat_reply->generation.broken);
    if (!generation->over && (heartbeat_reply->generation.over ||
                              heartbeat_reply->generation.number > generation->number)) {
        generation->over = true;
        world_break(broker, "this node was out of touch, and the job has restarted without it");
        heartbeat_soon(broker);
    }
    /* The world's ranks are the ranking's, which a node keeps for as long as it is in a round. */
    if (heartbeat_reply->generation.number > generation->number ||
        heartbeat_reply->ranking.world_size == 0 ||
        (broker->world != NULL &&
         !ranges_equal(heartbeat_reply->ranking.ranks, broker->ranking.ranks)))
        return;
    broker->ranking = heartbeat_reply->ranking;
    if (heartbeat_reply->rank_table.nodes_count > 0)
        take_rank_table(broker, message);
}
