#include "broker/collective/group.h"

#include <stdlib.h>
#include <utlist.h>

#include "broker/allreduce/allreduce.h"
#include "broker/collective/operations.h"
#include "broker/collective/p2p.h"
#include "broker/collective/world.h"
#include "broker/transport/messenger.h"
#include "broker/transport/reassembly.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

/* An error names at most this many of a subgroup's ranks. */
enum { RANKS_NAMED = 8 };

static bool is_group_of(const struct world *world, const uint64_t *ranks, uint32_t count)
{
    bool *seen = xcalloc(world->rank_table->world_size, sizeof *seen);
    bool distinct = true;
    bool here = false;
    for (uint32_t i = 0; distinct && i < count; i++) {
        distinct = ranks[i] < world->rank_table->world_size && !seen[ranks[i]];
        if (distinct) {
            seen[ranks[i]] = true;
            here |= world_peer_index_of(world, (uint32_t)ranks[i]) == world->own_peer_index;
        }
    }
    free(seen);
    return distinct && here;
}

/* Members may be in any order, but a node's slots must be consecutive. */
static void add_members(struct broker *broker, struct group *group)
{
    struct world *world = broker->collective.world;
    struct comm_member *participants = xcalloc(world->messenger.queues_count, sizeof *participants);
    uint32_t next = 0;
    for (uint32_t peer_index = 0; peer_index < world->messenger.queues_count; peer_index++) {
        struct range slots = {next, next};
        EACH (member, group, members)
            if (member->peer_index == peer_index)
                member->slot = slots.end++;
        if (slots.end == next)
            continue;
        participants[group->nodes_count] =
            (struct comm_member){world->messenger.queues[peer_index].peer, slots, true, true};
        *APPEND(group, nodes) =
            (struct group_node){peer_index, peer_index == world->own_peer_index};
        next = slots.end;
    }
    struct comm_config config = {group->id,
                                 participants,
                                 group->nodes_count,
                                 group->members_count,
                                 .resources = broker_comm_resources(broker),
                                 .of_group = true};
    config.resources.results = &world->results;
    group->comm = comm_new(&config);
    free(participants);
}

struct group *group_new(struct broker *broker, uint64_t id, const uint64_t *ranks, uint32_t count)
{
    struct world *world = broker->collective.world;
    if (id % 2 == 0 || !is_group_of(world, ranks, count))
        return NULL;
    struct group *group = xcalloc(1, sizeof *group);
    *group = (struct group){.id = id, .tell_at_ms = NEVER};
    for (uint32_t i = 0; i < count; i++) {
        uint32_t rank = (uint32_t)ranks[i];
        struct group_member *member = APPEND(group, members);
        *member = (struct group_member){rank, world_peer_index_of(world, rank),
                                        .left = world->departed[rank]};
        if (member->peer_index != world->own_peer_index)
            continue;
        member->worker =
            &broker->workers[rank - world->rank_table->nodes[member->peer_index].ranks.begin];
        *APPEND(group, locals) = i;
    }
    add_members(broker, group);
    /* A chunk on another connection may have overtaken the packet that opens its group. */
    if (broker->collective.missed_chunks)
        links_ask_again(&broker->links);
    broker->collective.missed_chunks = false;
    DL_APPEND(world->groups, group);
    /* Every node is told, since even one whose members never open the group owns chunks of each
     * allreduce. */
    group_tell(
        broker, group,
        (struct packet){.kind = PACKET_OPEN, .ranks = (uint64_t *)ranks, .ranks_count = count},
        false);
    return group;
}

static void stop_work(struct broker *broker, struct group *group, const char *reason)
{
    collective_clear(broker, group, reason);
    p2p_clear(broker, group, reason);
    messenger_cancel(&broker->collective.world->messenger, group->id);
    comm_free(group->comm);
    group->comm = NULL;
}

void group_free(struct broker *broker, struct group *group, const char *reason)
{
    stop_work(broker, group, reason);
    DL_DELETE(broker->collective.world->groups, group);
    free(group->members);
    free(group->locals);
    free(group->nodes);
    free(group->failure);
    free(group);
}

void group_tell(struct broker *broker, const struct group *group, struct packet packet,
                bool own_too)
{
    packet.group = group->id;
    EACH (node, group, nodes)
        if (own_too || node->peer_index != broker->collective.world->own_peer_index)
            messenger_send(&broker->collective.world->messenger, node->peer_index, packet);
}

uint32_t group_member_of(const struct group *group, uint32_t rank)
{
    EACH (member, group, members)
        if (member->rank == rank)
            return (uint32_t)(member - group->members);
    return NO_MEMBER;
}

/* The group's work is stopped later, by group_advance(), so that the caller's pointers stay
 * valid. */
void group_fail(struct broker *broker, struct group *group, const char *reason)
{
    if (group->failure != NULL)
        return;
    group->failure = xformat("%s", reason);
    group_tell(broker, group, (struct packet){.kind = PACKET_FAILED, .text = reason}, false);
    broker_wake_now(broker);
}

/* Returns the prefix of an error, which names a subgroup's ranks. It is empty for the group of
 * all. */
static struct strbuf error_prefix(const struct broker *broker, const struct group *group)
{
    struct strbuf text = {""};
    bool all = group->members_count == broker->collective.world->rank_table->world_size;
    for (uint32_t i = 0; i < group->members_count; i++)
        all &= group->members[i].rank == i;
    if (all)
        return text;
    for (uint32_t i = 0; i < min_u64(group->members_count, RANKS_NAMED); i++)
        strbuf_set(&text, "%s%s%u", text.text, i == 0 ? "" : ", ", group->members[i].rank);
    strbuf_set(&text, "in the group of the job's ranks %s%s: ", text.text,
               group->members_count > RANKS_NAMED ? " and more" : "");
    return text;
}

void group_fail_on_disagreement(struct broker *broker, struct group *group, const char *what,
                                const struct member_call *one, const struct member_call *other)
{
    if (one->member > other->member) {
        group_fail_on_disagreement(broker, group, what, other, one);
        return;
    }
    struct strbuf reason;
    strbuf_set(&reason,
               "%sthe ranks disagree on %s: rank %u (%s) called %s, but rank %u (%s) called %s; "
               "make matching calls, in the same order on every rank",
               error_prefix(broker, group).text, what, one->member,
               world_name(broker->collective.world, group->members[one->member].rank).text,
               call_describe(&one->call, other->member).text, other->member,
               world_name(broker->collective.world, group->members[other->member].rank).text,
               call_describe(&other->call, one->member).text);
    group_fail(broker, group, reason.text);
}

struct strbuf group_explain_absence(const struct broker *broker, const struct group *group,
                                    const struct call *call, uint32_t member)
{
    struct strbuf reason;
    strbuf_set(&reason,
               "%s%s needs rank %u (%s), which has exited or closed its group; keep it until the "
               "others are done, as with a barrier",
               error_prefix(broker, group).text, call_describe(call, ANY_RANK).text, member,
               world_name(broker->collective.world, group->members[member].rank).text);
    return reason;
}

void group_leave(struct broker *broker, struct group *group, uint32_t member)
{
    group->members[member].handle = 0;
    collective_tell_calls(broker, group);
    group_tell(broker, group, (struct packet){.kind = PACKET_LEFT, .from = member}, true);
}

void group_fill(struct broker *broker, struct group *group, struct reassembly *reassembly,
                uint64_t size, uint64_t offset, struct span fragment)
{
    struct error error;
    if (fragment.size == 0 || !fragment_fits(size, offset, fragment))
        return;
    if (!reassembly_open(reassembly, &broker->collective.world->results, size, &error))
        group_fail(broker, group, error.text);
    else if (fragment_fits(reassembly->whole.size, offset, fragment))
        reassembly_put(reassembly, offset, fragment, size >= STREAM_FROM);
}

void group_on_packet(struct broker *broker, struct group *group, uint32_t peer_index,
                     const struct packet *packet, struct span data)
{
    bool from_member = packet->from < group->members_count &&
                       group->members[packet->from].peer_index == peer_index;
    bool to_member = packet->to < group->members_count && group->members[packet->to].worker != NULL;
    EACH (node, group, nodes)
        node->greeted |= node->peer_index == peer_index;
    if (packet->kind == PACKET_LEFT && from_member)
        group->members[packet->from].left = true;
    if (group->failure != NULL)
        return;
    if (packet->kind == PACKET_FAILED && text_is_set(packet->text))
        group->failure = xformat("%s", packet->text);
    else if (packet->kind == PACKET_CALLS)
        collective_on_calls(broker, group, peer_index, packet);
    else if (packet->kind == PACKET_DATA && from_member && to_member)
        collective_on_data(broker, group, packet, data);
    else if (from_member && to_member)
        p2p_on_packet(broker, group, packet, data);
}

/* A group is kept until every node has been heard, since a late OPEN would create it again. */
static bool is_deserted(const struct group *group)
{
    EACH (member, group, members)
        if (!member->left || member->handle != 0)
            return false;
    EACH (node, group, nodes)
        if (!node->greeted)
            return false;
    return true;
}

void group_advance(struct broker *broker, struct group *group)
{
    if (group->failure == NULL) {
        collective_advance(broker, group);
        p2p_advance(broker, group);
    }
    if (group->failure != NULL && group->comm != NULL)
        stop_work(broker, group, group->failure);
    if (is_deserted(group))
        group_free(broker, group, "every rank has closed the group; wait for its tasks first");
}
