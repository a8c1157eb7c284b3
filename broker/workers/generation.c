#include "broker/workers/generation.h"

#include <stdlib.h>

#include "broker/workers/supervisor.h"
#include "common/util/assert.h"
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

/* A step loop recovers by itself, so its ranks are not fixed, whatever else its program uses. */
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

/* A death is recorded even before the ranks are known to be fixed, since other ranks may already
 * have connected to the dead one. */
void generation_on_death(struct broker *broker, struct first_failure first_failure)
{
    struct generation_state *generation = &broker->generation;
    if (generation->first_failure == NULL)
        generation->follows = broker->collective.broken != NULL;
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
                                  generation->over, broker->collective.broken};
    if (generation->first_failure != NULL)
        heartbeat->first_failure = (struct first_failure){
            generation->first_failure, broker->now_ms - generation->first_failure_at_ms,
            generation->external, generation->final, generation->follows};
    heartbeat->idle = generation_is_idle(broker);
    heartbeat->grouped = broker->collective.world != NULL;
    heartbeat->rank_table = generation->rank_table_digest;
    heartbeat->master_port = broker->config.master_port;
}

void generation_clear(struct broker *broker)
{
    struct generation_state *generation = &broker->generation;
    message_unref(generation->rank_table_reply);
    free(generation->first_failure);
    *generation =
        (struct generation_state){.fixed = generation->fixed, .first_failure_at_ms = NEVER};
}

void generation_begin(struct broker *broker, const struct generation_facts *next)
{
    ASSERT(generation_is_idle(broker) && next->number > broker->generation.number);
    generation_clear(broker);
    broker->generation.number = next->number;
    broker->generation.failures = next->failures;
    EACH (worker, broker, workers)
        supervisor_begin_generation(worker);
    heartbeat_soon(broker);
}

bool generation_follow(struct broker *broker, const struct generation_facts *facts)
{
    struct generation_state *generation = &broker->generation;
    bool ends = !generation->over && (facts->over || facts->number > generation->number);
    generation->fixed |= facts->fixed;
    generation->over |= ends;
    if (ends)
        heartbeat_soon(broker);
    return ends;
}

bool generation_take_ranks(struct broker *broker, struct message *reply)
{
    struct generation_state *generation = &broker->generation;
    const struct rank_table *table = &reply->heartbeat_reply.rank_table;
    const struct ranking *ranking = &reply->heartbeat_reply.ranking;
    if (ranking->has_streams && (ranking->world_size != generation->ranking.world_size ||
                                 !ranges_equal(ranking->ranks, generation->ranking.ranks)))
        heartbeat_soon(broker);
    generation->ranking = *ranking;
    supervisor_on_new_ranks(broker);
    if (table->nodes_count == 0)
        return false;
    uint64_t digest = codec_digest(&rank_table_schema, table);
    if (digest == generation->rank_table_digest)
        return false;
    message_unref(generation->rank_table_reply);
    generation->rank_table_reply = message_ref(reply);
    generation->rank_table_digest = digest;
    return true;
}
