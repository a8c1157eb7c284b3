/* The world group: each worker is a rank, and each operation is one exchange. */
#include <stdlib.h>

#include "broker/core.h"
#include "common/must.h"
#include "common/text.h"

static bool has_rank(const struct broker *broker, const struct worker *worker)
{
    return worker->ranked.wanted && broker->world.group != NULL &&
           worker->ranked.generation == broker->world.generation;
}

static void answer(struct broker *broker, struct worker *worker, const struct message *message)
{
    broker_tell(broker, worker, LINK_GROUP, message);
    worker->ranked.answered |= (uint64_t)1 << message->done.sequence % 64;
}

/* Fails each of its operations from `limit` on that has had no answer. */
static void fail_from(struct broker *broker, struct worker *worker, uint64_t limit,
                      const char *reason)
{
    uint64_t end = worker->ranked.submitted;
    for (uint64_t i = max_u64(limit, end - min_u64(end, MAX_TASKS)); i < end; i++)
        if ((worker->ranked.answered >> i % 64 & 1) == 0)
            answer(broker, worker, &(struct message){MSG_DONE, .done = {i, reason}});
}

static void expel(struct broker *broker, struct worker *worker, const char *reason)
{
    broker_tell(broker, worker, LINK_GROUP,
                &(struct message){MSG_END, .end = {END_FAILED, .reason = reason}});
    collective_detach(broker, worker);
}

static void on_submit(struct broker *broker, struct worker *worker, const struct message *message)
{
    const struct submit *submit = &message->submit;
    struct lane lane = {message->data.size, submit->dtype, submit->op};
    struct table table = {.lanes = &lane, .lanes_count = 1};
    uint32_t rank = broker->world.ranks.begin + worker->index;
    struct input input = {{rank, rank + 1}, .data = message->data};
    if (submit->sequence != worker->ranked.submitted || !table_is_valid(&table) ||
        (submit->sequence < broker->plan->world.limit &&
         !group_contribute(broker->world.group, submit->sequence, &table, &input))) {
        expel(
            broker, worker,
            "the broker cannot take this operation; use one version of Paceline for the whole job");
        return;
    }
    worker->ranked.answered &= ~((uint64_t)1 << worker->ranked.submitted++ % 64);
}

void collective_on_message(struct broker *broker, struct worker *worker, struct message *message)
{
    if (message->type == MSG_HELLO) {
        /* Its old rank stays on record as left, until the next group forms. */
        worker->ranked.wanted = true;
        report_soon(broker);
    }
    if (message->type == MSG_SUBMIT && has_rank(broker, worker) && !worker->ranked.left)
        on_submit(broker, worker, message);
}

void collective_detach(struct broker *broker, struct worker *worker)
{
    worker->ranked.wanted = false;
    worker->ranked.left = worker->ranked.generation != 0;
    report_soon(broker);
}

static void form(struct broker *broker, const struct world *world)
{
    struct group_member *members = must_alloc(world->members_count, sizeof *members);
    group_free(broker->world.group);
    broker->world = (struct world_state){.generation = world->generation};
    for (uint32_t i = 0; i < world->members_count; i++) {
        members[i] = (struct group_member){world->members[i].incarnation, world->members[i].ranks,
                                           true, true};
        if (members[i].peer == broker->config.incarnation)
            broker->world.ranks = members[i].slots;
    }
    if (broker->workers_count > 0 && cover_length(broker->world.ranks) == broker->workers_count)
        broker->world.group =
            group_new(&(struct group_config){.id = WORLD_GROUP(world->generation),
                                             .members = members,
                                             .members_count = world->members_count,
                                             .slots = world->size,
                                             .seams = broker_seams(broker)});
    free(members);
    EACH (worker, broker, workers) {
        if (broker->world.group == NULL)
            continue;
        bool present = worker->ranked.wanted;
        worker->ranked =
            (struct ranked){.wanted = present, .left = !present, .generation = world->generation};
        if (present)
            broker_tell(
                broker, worker, LINK_GROUP,
                &(struct message){
                    MSG_RANK, .rank = {broker->world.ranks.begin + worker->index, world->size}});
    }
}

void collective_on_plan(struct broker *broker)
{
    const struct world *world = &broker->plan->world;
    if (world->generation != broker->world.generation) {
        EACH (worker, broker, workers)
            if (has_rank(broker, worker) && !worker->ranked.left)
                expel(broker, worker,
                      "the group is gone, because its coordinator or a node was lost");
        form(broker, world);
    }
    if (broker->world.group != NULL)
        EACH (member, world, members)
            group_rewind(broker->world.group, member->incarnation);
}

static void hand_out_results(struct broker *broker)
{
    if (group_advance(broker->world.group))
        broker->wake_at_ms = broker->now_ms;
    for (struct outcome outcome; group_take(broker->world.group, &outcome);
         span_drop(&outcome.data))
        EACH (worker, broker, workers)
            if (has_rank(broker, worker) && !worker->ranked.left)
                answer(broker, worker,
                       &(struct message){MSG_DONE, .done = {.sequence = outcome.sequence},
                                         .data = outcome.data});
}

void collective_advance(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    if (broker->world.group != NULL)
        hand_out_results(broker);
    EACH (worker, broker, workers) {
        bool active = has_rank(broker, worker) && !worker->ranked.left;
        if (active && group_failure(broker->world.group) != NULL)
            fail_from(broker, worker, 0, group_failure(broker->world.group));
        else if (active)
            fail_from(broker, worker, plan->world.limit, plan->world.reason);
        else if (worker->ranked.wanted && text_is_set(plan->world.refusal))
            expel(broker, worker, plan->world.refusal);
    }
}
