#include "broker/collective/deadlock.h"

#include <string.h>
#include <utlist.h>

#include "broker/collective/group.h"
#include "broker/collective/operations.h"
#include "broker/collective/world.h"
#include "broker/transport/messenger.h"

enum {
    ASK_MS = 200,
    /* A peer with this many unacknowledged packets is asked nothing more. */
    MOST_UNANSWERED = 4096,
    /* Shorter waits are normal, and are not shown. */
    SHOWN_FROM_MS = HEARTBEAT_MS,
    NAMES_SHOWN = 4,
};

/* A task, with either its collective operation or its point-to-point request. */
struct pending {
    struct group *group;
    const struct task *task;
    const struct call *call;
    const struct operation *operation;
    const struct p2p_request *p2p_request;
};

/* Whether the task cannot end until that member makes a call, or leaves. */
static bool awaits(const struct pending *pending, uint32_t member)
{
    const struct p2p_request *p2p_request = pending->p2p_request;
    if (member == NO_MEMBER || pending->group->members[member].left)
        return false;
    if (p2p_request == NULL)
        return !pending->operation->parts[member].called;
    if (p2p_request->call.peer == ANY_RANK)
        return pending->group->members_count == 2 && member != p2p_request->member;
    return !p2p_request->matched && p2p_request->call.peer == member;
}

static bool awaits_rank(const struct pending *pending, uint32_t rank)
{
    return pending->group != NULL && awaits(pending, group_member_of(pending->group, rank));
}

/* A search of a worker's tasks for the one with this id, or for the oldest with ANY_TASK. */
struct query {
    const struct worker *worker;
    uint64_t id;
    uint32_t rank;
    struct pending found; /* Its group is NULL if there is none. */
    uint32_t awaiting;    /* How many of the matching tasks await `rank`. */
};

static void consider(struct query *query, struct pending one)
{
    if (one.task->worker != query->worker ||
        one.task->channel != query->worker->group_session.channel ||
        (query->id != ANY_TASK && one.task->id != query->id))
        return;
    query->awaiting += awaits_rank(&one, query->rank);
    if (query->found.task == NULL || one.task->id < query->found.task->id)
        query->found = one;
}

static struct query find(const struct broker *broker, struct query query)
{
    struct group *group;
    const struct operation *operation;
    const struct p2p_request *p2p_request;
    DL_FOREACH (broker->collective.world->groups, group) {
        uint32_t member = group_member_of(group, world_rank_of(broker, query.worker));
        if (member == NO_MEMBER || group->failure != NULL)
            continue;
        DL_FOREACH (group->operations, operation) {
            const struct member_part *part = &operation->parts[member];
            consider(&query, (struct pending){group, &part->task, &part->call, operation});
        }
        DL_FOREACH (group->sends, p2p_request)
            consider(&query, (struct pending){group, &p2p_request->task, &p2p_request->call, NULL,
                                              p2p_request});
        DL_FOREACH (group->receives, p2p_request)
            consider(&query, (struct pending){group, &p2p_request->task, &p2p_request->call, NULL,
                                              p2p_request});
    }
    return query;
}

static struct pending find_task(const struct broker *broker, const struct worker *worker,
                                uint64_t id)
{
    return find(broker, (struct query){worker, id, ANY_RANK}).found;
}

/* Returns the task that the worker is stuck in. Its group is NULL unless only `rank` can end the
 * wait. */
static struct pending find_stuck(const struct broker *broker, const struct worker *worker,
                                 uint32_t rank)
{
    uint64_t id = worker->group_session.stuck_in;
    if (id == 0)
        return (struct pending){0};
    struct query query = find(broker, (struct query){worker, id, rank});
    return query.awaiting == (id == ANY_TASK ? MAX_TASKS : 1) ? query.found : (struct pending){0};
}

static struct strbuf describe_stuck(const struct worker *worker, const struct pending *pending)
{
    struct strbuf text;
    strbuf_set(&text, "%s", call_describe(pending->call, ANY_RANK).text);
    if (worker->group_session.stuck_in == ANY_TASK)
        strbuf_set(&text, "%s and has the %d tasks in flight that a rank may have", text.text,
                   MAX_TASKS);
    return text;
}

static struct strbuf name_awaited(const struct broker *broker, const struct pending *pending)
{
    struct strbuf names = {""};
    uint32_t count = 0;
    for (uint32_t member = 0; member < pending->group->members_count; member++)
        if (awaits(pending, member) && count++ < NAMES_SHOWN)
            strbuf_set(
                &names, "%s%s%s", names.text, count > 1 ? ", " : "",
                world_name(broker->collective.world, pending->group->members[member].rank).text);
    if (count > NAMES_SHOWN)
        strbuf_set(&names, "%s and %u more", names.text, count - NAMES_SHOWN);
    if (count == 0 && pending->call->peer == ANY_RANK)
        strbuf_set(&names, "any rank");
    return names;
}

struct group_wait deadlock_describe_wait(const struct broker *broker, const struct worker *worker,
                                         struct arena *arena)
{
    struct pending pending = worker->group_session.tasks == 0 || broker->collective.world == NULL
                                 ? (struct pending){0}
                                 : find_task(broker, worker, ANY_TASK);
    if (pending.group == NULL || broker->now_ms - pending.task->since_ms < SHOWN_FROM_MS)
        return (struct group_wait){0};
    struct strbuf names = name_awaited(broker, &pending);
    struct strbuf operation;
    strbuf_set(&operation, "%s", call_describe(pending.call, ANY_RANK).text);
    if (pending.operation != NULL)
        strbuf_set(&operation, "operation %" PRIu64 ", %s", pending.operation->sequence,
                   operation.text);
    return (struct group_wait){arena_text(arena, operation.text, strlen(operation.text)),
                               arena_text(arena, names.text, strlen(names.text)),
                               broker->now_ms - pending.task->since_ms};
}

static void send_after_calls(struct broker *broker, uint32_t peer_index, struct packet packet)
{
    struct group *group;
    DL_FOREACH (broker->collective.world->groups, group)
        collective_tell_calls(broker, group);
    if (broker->collective.world->messenger.queues[peer_index].packets_count < MOST_UNANSWERED)
        messenger_send(&broker->collective.world->messenger, peer_index, packet);
}

/* A broker accepts sends even for a stuck worker. So the question carries the count of accepts, and
 * an answer is ignored if that has changed. */
void deadlock_advance(struct broker *broker, struct worker *worker)
{
    struct group_session *group_session = &worker->group_session;
    if (group_session->stuck_in == 0 || !broker_is_due(broker, group_session->ask_at_ms))
        return;
    group_session->ask_at_ms = broker->now_ms + ASK_MS;
    struct pending pending = find_task(broker, worker, group_session->stuck_in);
    if (pending.group == NULL) {
        group_session->stuck_in = 0;
        return;
    }
    EACH (node, pending.group, nodes) {
        bool awaited = false;
        for (uint32_t member = 0; member < pending.group->members_count; member++)
            awaited |= pending.group->members[member].peer_index == node->peer_index &&
                       awaits(&pending, member);
        if (awaited)
            send_after_calls(broker, node->peer_index,
                             (struct packet){.kind = PACKET_STUCK,
                                             .sequence = group_session->stuck_in,
                                             .from = world_rank_of(broker, worker),
                                             .offset = group_session->accepts});
    }
}

static void on_question(struct broker *broker, uint32_t peer_index, struct packet packet)
{
    EACH (worker, broker, workers) {
        struct pending pending = find_stuck(broker, worker, packet.from);
        if (pending.group == NULL)
            continue;
        struct strbuf call = describe_stuck(worker, &pending);
        packet.kind = PACKET_STUCK_TOO;
        packet.group = pending.group->id;
        packet.to = world_rank_of(broker, worker);
        packet.text = call.text;
        send_after_calls(broker, peer_index, packet);
    }
}

static void on_answer(struct broker *broker, const struct worker *worker,
                      const struct packet *packet)
{
    struct pending pending = find_stuck(broker, worker, packet->to);
    struct group *theirs = world_group(broker->collective.world, packet->group);
    struct strbuf reason;
    if (worker->group_session.stuck_in != packet->sequence ||
        worker->group_session.accepts != packet->offset || pending.group == NULL ||
        theirs == NULL || theirs->failure != NULL)
        return;
    strbuf_set(&reason,
               "the ranks disagree, and wait for each other: rank %u (%s) called %s, but rank %u "
               "(%s) called %s%s; make matching calls, in the same order on every rank",
               packet->from, worker->name, describe_stuck(worker, &pending).text, packet->to,
               world_name(broker->collective.world, packet->to).text, packet->text,
               theirs == pending.group ? "" : " in another group");
    group_fail(broker, pending.group, reason.text);
    group_fail(broker, theirs, reason.text);
}

void deadlock_on_packet(struct broker *broker, uint32_t peer_index, const struct packet *packet)
{
    if (packet->kind == PACKET_STUCK) {
        on_question(broker, peer_index, *packet);
        return;
    }
    EACH (worker, broker, workers)
        if (world_rank_of(broker, worker) == packet->from)
            on_answer(broker, worker, packet);
}
