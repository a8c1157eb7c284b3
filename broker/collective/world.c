#include "broker/collective/world.h"

#include <stdlib.h>
#include <utlist.h>
#include <xxhash.h>

#include "broker/allreduce/allreduce.h"
#include "broker/allreduce/retransmit.h"
#include "broker/collective/deadlock.h"
#include "broker/collective/group.h"
#include "broker/collective/operations.h"
#include "broker/collective/p2p.h"
#include "broker/transport/link.h"
#include "broker/transport/messenger.h"
#include "broker/workers/generation.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    /* A worker's exit follows the closing of its channel within this time, unless a wrapper script
     * outlives the program. */
    ORPHAN_MS = 5000,
    MOST_KINDS_OF_GROUP = 65536,
    MOST_PACKETS = 1 << 20,
};

uint32_t world_peer_index_of(const struct world *world, uint32_t rank)
{
    uint32_t peer_index = 0;
    while (world->rank_table->nodes[peer_index].ranks.end <= rank)
        peer_index++;
    return peer_index;
}

uint32_t world_rank_of(const struct broker *broker, const struct worker *worker)
{
    return broker->generation.ranking.ranks.begin + worker->index;
}

struct strbuf world_name(const struct world *world, uint32_t rank)
{
    const struct rank_table_node *node =
        &world->rank_table->nodes[world_peer_index_of(world, rank)];
    struct strbuf name;
    strbuf_set(&name, "%s.%u", node->name, rank - node->ranks.begin);
    return name;
}

struct group *world_group(const struct world *world, uint64_t id)
{
    struct group *group = NULL;
    if (world != NULL)
        DL_SEARCH_SCALAR(world->groups, group, id, id);
    return group;
}

static void answer(struct broker *broker, struct task *task, struct message message)
{
    struct worker *worker = task->worker;
    task->worker = NULL;
    if (worker == NULL || worker->group_session.channel != task->channel)
        return;
    worker->group_session.tasks--;
    message.done.task = task->id;
    broker_tell(broker, worker, CHANNEL_GROUP, &message);
}

void task_finish(struct broker *broker, struct task *task, struct span result, struct done done)
{
    answer(broker, task, (struct message){MSG_DONE, .done = done, .data = result});
}

void task_fail(struct broker *broker, struct task *task, const char *error)
{
    answer(broker, task, (struct message){MSG_DONE, .done.error = error});
}

static void send_to_all(struct world *world, struct packet packet)
{
    for (uint32_t peer_index = 0; peer_index < world->messenger.queues_count; peer_index++)
        messenger_send(&world->messenger, peer_index, packet);
}

void world_break(struct broker *broker, const char *reason)
{
    struct world *world = broker->collective.world;
    if (broker->collective.broken != NULL)
        return;
    broker->collective.broken = xformat("%s", reason);
    heartbeat_soon(broker);
    if (world == NULL)
        return;
    send_to_all(world, (struct packet){.kind = PACKET_FAILED, .text = reason});
    while (world->groups != NULL)
        group_free(broker, world->groups, broker->collective.broken);
}

static void on_departure(struct world *world, uint32_t peer_index, uint32_t rank)
{
    struct group *group;
    if (rank >= world->rank_table->world_size || world_peer_index_of(world, rank) != peer_index)
        return;
    world->departed[rank] = true;
    DL_FOREACH (world->groups, group)
        EACH (member, group, members)
            member->left |= member->rank == rank;
}

static void take_packet(void *context, uint32_t peer_index, const struct packet *packet,
                        struct span data)
{
    struct broker *broker = context;
    struct group *group = world_group(broker->collective.world, packet->group);
    if (broker->collective.broken != NULL)
        return;
    if (group == NULL && packet->kind == PACKET_OPEN)
        group = group_new(broker, packet->group, packet->ranks, packet->ranks_count);
    if (packet->kind == PACKET_STUCK || packet->kind == PACKET_STUCK_TOO)
        deadlock_on_packet(broker, peer_index, packet);
    else if (group != NULL)
        group_on_packet(broker, group, peer_index, packet, data);
    else if (packet->group == 0 && packet->kind == PACKET_LEFT)
        on_departure(broker->collective.world, peer_index, packet->from);
    else if (packet->group == 0 && packet->kind == PACKET_FAILED && text_is_set(packet->text))
        world_break(broker, packet->text);
}

static void confirm_payload(void *context, const struct packet *header)
{
    struct broker *broker = context;
    struct group *group = world_group(broker->collective.world, header->group);
    if (group != NULL && header->kind == PACKET_DATA)
        collective_on_confirmed(group, header);
    else if (group != NULL)
        p2p_on_confirmed(broker, group, header);
}

/* Finds this node in the rank table. Returns false unless the table has each rank exactly once. */
static bool find_own_peer_index(const struct broker *broker, const struct rank_table *rank_table,
                                uint32_t *own_peer_index)
{
    uint32_t next = 0;
    bool found = false;
    EACH (node, rank_table, nodes) {
        if (node->ranks.begin != next || range_length(node->ranks) == 0)
            return false;
        next = node->ranks.end;
        EACH (other, rank_table, nodes)
            if (other < node && other->incarnation == node->incarnation)
                return false;
        if (node->incarnation != broker->config.incarnation)
            continue;
        *own_peer_index = (uint32_t)(node - rank_table->nodes);
        found = ranges_equal(node->ranks, broker->generation.ranking.ranks) &&
                range_length(node->ranks) == broker->workers_count;
    }
    return found && next == rank_table->world_size && next <= MAX_SLOTS;
}

static void tell_departure(struct broker *broker, const struct worker *worker)
{
    struct group *group;
    DL_FOREACH (broker->collective.world->groups, group)
        collective_tell_calls(broker, group);
    send_to_all(broker->collective.world,
                (struct packet){.kind = PACKET_LEFT, .from = world_rank_of(broker, worker)});
}

/* Few jobs have groups, so the world is formed only on first use. */
static void form_world(struct broker *broker)
{
    const struct rank_table *rank_table = generation_rank_table(broker);
    uint32_t own_peer_index = 0;
    if (broker->collective.world != NULL || broker->collective.broken != NULL)
        return;
    if (!find_own_peer_index(broker, rank_table, &own_peer_index)) {
        world_break(broker, "a group needs every rank once, but the job's nodes have changed "
                            "since its workers were numbered");
        return;
    }
    struct world *world = broker->collective.world = xcalloc(1, sizeof *world);
    world->heartbeat_reply = message_ref(broker->generation.rank_table_reply);
    world->rank_table = rank_table;
    world->own_peer_index = own_peer_index;
    world->departed = xcalloc(rank_table->world_size, sizeof *world->departed);
    world->results =
        (struct pool){.shared = broker->config.shared_memory, .lazy = true, .varied = true};
    messenger_init(&world->messenger, &broker->links,
                   (struct packet_address){true, broker->generation.rank_table_digest},
                   (struct handler){broker, take_packet, confirm_payload});
    EACH (node, rank_table, nodes)
        messenger_add_peer(&world->messenger, node->incarnation);
    EACH (worker, broker, workers)
        if (worker->group_session.departed)
            tell_departure(broker, worker);
    heartbeat_soon(broker);
}

void world_clear(struct broker *broker)
{
    struct world *world = broker->collective.world;
    while (world != NULL && world->groups != NULL)
        group_free(broker, world->groups, "the job's workers are being restarted");
    EACH (worker, broker, workers) {
        free(worker->group_session.open_counts);
        worker->group_session =
            (struct group_session){.channel = worker->group_session.channel + 1};
    }
    free(broker->collective.broken);
    broker->collective.broken = NULL;
    if (world == NULL)
        return;
    messenger_clear(&world->messenger);
    pool_clear(&world->results);
    message_unref(world->heartbeat_reply);
    free(world->departed);
    free(world);
    broker->collective.world = NULL;
}

void world_on_new_rank_table(struct broker *broker)
{
    struct strbuf reason = {"a group's ranks are fixed, and a node has joined the job"};
    if (broker->collective.world == NULL) {
        if (broker->collective.missed_packets)
            links_ask_again(&broker->links);
        broker->collective.missed_packets = false;
        return;
    }
    EACH (node, broker->collective.world->rank_table, nodes) {
        bool present = false;
        EACH (other, generation_rank_table(broker), nodes)
            present |= other->incarnation == node->incarnation;
        if (!present)
            strbuf_set(&reason, "the node of rank %u (%s.0) has gone", node->ranks.begin,
                       node->name);
    }
    world_break(broker, reason.text);
}

void world_on_peer_message(struct broker *broker, struct message *message)
{
    if (message->type != MSG_PACKET) {
        struct group *group = world_group(broker->collective.world, message->part.comm);
        if (group != NULL && group->comm != NULL)
            comm_receive(group->comm, message);
        broker->collective.missed_chunks |= group == NULL;
        return;
    }
    if (message->packet.address.world == broker->generation.rank_table_digest)
        form_world(broker);
    if (broker->collective.world != NULL &&
        message->packet.address.world == broker->collective.world->messenger.address.world)
        messenger_receive(&broker->collective.world->messenger, message, broker->now_ms);
    else
        broker->collective.missed_packets = true;
}

void world_rewind(struct broker *broker, uint64_t peer)
{
    struct group *group;
    if (broker->collective.world == NULL)
        return;
    messenger_rewind(&broker->collective.world->messenger, peer);
    DL_FOREACH (broker->collective.world->groups, group)
        if (group->comm != NULL)
            comm_rewind(group->comm, peer);
}

static void break_for_worker(struct broker *broker, const struct worker *worker, const char *what)
{
    struct strbuf reason;
    strbuf_set(&reason, "rank %u (%s) %s", world_rank_of(broker, worker), worker->name, what);
    world_break(broker, reason.text);
}

static void break_for_invalid_call(struct broker *broker, const struct worker *worker)
{
    break_for_worker(
        broker, worker,
        "has made a call that its broker cannot take; use one version of Paceline for the "
        "whole job");
}

/* Members derive the same id without a message: from the group's ranks, and from how many groups of
 * those ranks each has opened. */
static uint64_t next_group_id(const struct broker *broker, struct group_session *group_session,
                              const struct open *open)
{
    uint64_t digest = XXH3_64bits_withSeed(open->ranks, open->ranks_count * sizeof *open->ranks,
                                           broker->collective.world->messenger.address.world);
    struct open_count *found = NULL;
    EACH (open_count, group_session, open_counts)
        if (open_count->digest == digest)
            found = open_count;
    if (found == NULL)
        *(found = APPEND(group_session, open_counts)) = (struct open_count){digest, 0};
    found->count++;
    /* No group has the id 0. */
    return XXH3_64bits(found, sizeof *found) | 1;
}

/* A handle of 0 finds any. */
static struct group *find_handle(const struct broker *broker, const struct worker *worker,
                                 uint64_t handle, uint32_t *member)
{
    struct group *group;
    DL_FOREACH (broker->collective.world == NULL ? NULL : broker->collective.world->groups, group) {
        EACH (local, group, locals) {
            *member = *local;
            const struct group_member *candidate = &group->members[*local];
            if (candidate->worker == worker && candidate->handle != 0 &&
                (handle == 0 || candidate->handle == handle))
                return group;
        }
    }
    return NULL;
}

static void on_open(struct broker *broker, struct worker *worker, const struct open *open)
{
    form_world(broker);
    if (broker->collective.broken != NULL)
        return;
    if (open->world_size != broker->collective.world->rank_table->world_size) {
        break_for_worker(broker, worker, "was started before the job's last node had joined");
        return;
    }
    if (worker->group_session.open_counts_count == MOST_KINDS_OF_GROUP) {
        break_for_worker(broker, worker,
                         "has opened groups of too many different ranks; reuse some");
        return;
    }
    uint64_t id = next_group_id(broker, &worker->group_session, open);
    struct group *group = world_group(broker->collective.world, id);
    if (group == NULL)
        group = group_new(broker, id, open->ranks, open->ranks_count);
    uint32_t member =
        group == NULL ? NO_MEMBER : group_member_of(group, world_rank_of(broker, worker));
    if (member == NO_MEMBER || open->handle == 0 || ++worker->group_session.groups > MAX_GROUPS)
        break_for_invalid_call(broker, worker);
    else
        group->members[member].handle = open->handle;
}

static void close_group(struct broker *broker, struct worker *worker, struct group *group,
                        uint32_t member, const char *how)
{
    struct strbuf reason;
    if (how != NULL) {
        strbuf_set(&reason, "rank %u (%s) %s", world_rank_of(broker, worker), worker->name, how);
        group_fail(broker, group, reason.text);
    }
    worker->group_session.groups--;
    group_leave(broker, group, member);
}

static void on_close(struct broker *broker, struct worker *worker, const struct close *close)
{
    uint32_t member;
    struct group *group = find_handle(broker, worker, close->handle, &member);
    struct strbuf how;
    strbuf_set(&how, "has aborted the group: %s", close->reason);
    if (group != NULL)
        close_group(broker, worker, group, member, text_is_set(close->reason) ? how.text : NULL);
}

static void on_submit(struct broker *broker, struct worker *worker, const struct message *message)
{
    const struct call *call = &message->submit.call;
    struct task task = {worker, worker->group_session.channel, message->submit.task,
                        broker->now_ms};
    struct error ignored;
    uint32_t member;
    struct group *group = find_handle(broker, worker, message->submit.handle, &member);
    if (++worker->group_session.tasks > MAX_TASKS || group == NULL ||
        !call_check(call, member, group->members_count, &ignored) ||
        message->data.size != call_input_size(call, member, group->members_count)) {
        break_for_invalid_call(broker, worker);
        task_fail(broker, &task, broker->collective.broken);
    } else if (group->failure != NULL) {
        task_fail(broker, &task, group->failure);
    } else {
        (call_is_for_pair(call) ? p2p_submit : collective_submit)(broker, group, member, message,
                                                                  task);
    }
}

/* Fails the groups that a program left open, since nobody can tell whether it finished or
 * crashed. */
static void fail_orphans(struct broker *broker, struct worker *worker)
{
    uint32_t member;
    worker->group_session.orphaned = false;
    for (struct group *group; (group = find_handle(broker, worker, 0, &member)) != NULL;)
        close_group(broker, worker, group, member,
                    "has ended without closing its group, and the program that started it goes on; "
                    "close the group first, or start it with `exec`");
}

void world_on_worker_message(struct broker *broker, struct worker *worker,
                             const struct message *message)
{
    worker->group_session.stuck_in = message->type == MSG_STUCK ? message->stuck.task : 0;
    /* Any call may unblock a peer, and so invalidates the deadlock questions in flight. */
    worker->group_session.accepts += message->type != MSG_STUCK;
    if (message->type == MSG_HELLO) {
        fail_orphans(broker, worker);
        worker->group_session.connected = true;
        generation_fix_ranks(broker);
    }
    if (message->type == MSG_OPEN)
        on_open(broker, worker, &message->open);
    if (message->type == MSG_CLOSE)
        on_close(broker, worker, &message->close);
    if (message->type == MSG_SUBMIT)
        on_submit(broker, worker, message);
}

void world_detach(struct broker *broker, struct worker *worker)
{
    struct group_session *group_session = &worker->group_session;
    group_session->channel++;
    group_session->connected = false;
    group_session->tasks = 0;
    group_session->stuck_in = 0;
    group_session->orphaned = true;
    group_session->orphaned_at_ms = broker->now_ms;
}

void world_on_departure(struct broker *broker, struct worker *worker)
{
    uint32_t member;
    worker->group_session.departed = true;
    for (struct group *group; (group = find_handle(broker, worker, 0, &member)) != NULL;)
        close_group(broker, worker, group, member, NULL);
    if (broker->collective.world != NULL)
        tell_departure(broker, worker);
}

void world_on_death(struct broker *broker, const struct worker *worker, const char *how)
{
    if (broker->collective.world != NULL || broker_has_fixed_ranks(broker))
        break_for_worker(broker, worker, how);
}

static void deliver(struct broker *broker)
{
    struct messenger *messenger = &broker->collective.world->messenger;
    broker_wake_at(broker, messenger_advance(messenger, broker->now_ms));
    EACH (queue, messenger, queues)
        if (queue->packets_count > MOST_PACKETS)
            world_break(broker, "a link between two nodes has long been broken; check the network");
}

void world_advance(struct broker *broker)
{
    struct group *group;
    struct group *following;
    if (broker->collective.world == NULL)
        return;
    EACH (worker, broker, workers) {
        if (worker->group_session.orphaned &&
            broker_is_due(broker, worker->group_session.orphaned_at_ms + ORPHAN_MS))
            fail_orphans(broker, worker);
        deadlock_advance(broker, worker);
    }
    /* A peer must know of a group before it gets the group's chunks. */
    deliver(broker);
    DL_FOREACH_SAFE (broker->collective.world->groups, group, following)
        group_advance(broker, group);
    deliver(broker);
}

void world_trim(struct broker *broker)
{
    if (broker->collective.world != NULL)
        pool_trim(&broker->collective.world->results);
}
