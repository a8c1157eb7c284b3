#include "broker/collective/mode.h"

#include "broker/collective/world.h"
#include "broker/workers/generation.h"
#include "common/util/text.h"

static void on_plan(struct broker *broker)
{
    /* Groups outlast a plan, but a new plan drops the messages in flight, so those are sent
     * again. */
    EACH (link, &broker->links, items)
        world_rewind(broker, link->peer);
}

static void on_worker_exit(struct broker *broker, struct worker *worker, struct worker_exit exit)
{
    if (exit.has_left)
        world_on_departure(broker, worker);
    else if (exit.how != NULL)
        world_on_death(broker, worker, exit.how);
}

static void discount_absence(struct broker *broker, uint64_t absence_ms)
{
    EACH (worker, broker, workers)
        worker->group_session.orphaned_at_ms += absence_ms;
}

static void clear(struct broker *broker)
{
    EACH (worker, broker, workers)
        world_detach(broker, worker);
    world_clear(broker);
}

const struct mode_ops collective_mode = {
    .on_plan = on_plan,
    .on_loss = world_rewind,
    .on_worker_exit = on_worker_exit,
    .discount_absence = discount_absence,
    .trim = world_trim,
    .clear = clear,
};

void collective_follow_generation(struct broker *broker, struct message *message)
{
    const struct heartbeat_reply *reply = &message->heartbeat_reply;
    const struct generation_facts *facts = &reply->generation;
    const struct generation_state *own = &broker->generation;
    if (facts->number > own->number && generation_is_idle(broker)) {
        world_clear(broker);
        generation_begin(broker, facts);
    }
    if (facts->number < own->number)
        return;
    if (text_is_set(facts->broken) && facts->number == own->number)
        world_break(broker, facts->broken);
    if (generation_follow(broker, facts))
        world_break(broker, "this node was out of touch, and the job has restarted without it");
    /* A node keeps its ranks for as long as its workers may have groups. */
    bool keeps_ranks =
        broker->collective.world != NULL && !ranges_equal(reply->ranking.ranks, own->ranking.ranks);
    bool takes_ranks =
        reply->ranking.has_streams || (reply->ranking.world_size != 0 && !keeps_ranks);
    if (facts->number == own->number && takes_ranks && generation_take_ranks(broker, message))
        world_on_new_rank_table(broker);
}
