/* The network. It loses, delays and repeats messages, and in some seeds has a bandwidth.
 *
 * Then each connection is a queue, and those of one node share its rate, or each has it. The
 * windows of such a seed are small, so that a few kilobytes take as long as megabytes do on a real
 * slow link. */
#include <string.h>

#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

enum {
    /* How often a receiver is told that further bytes of a message have come. */
    BYTES_NEWS_MS = 500,
    /* A message's head shrinks as the windows do. */
    HEAD_SCALE = 64,
};

struct ends {
    struct sim_node *from, *to; /* NULL for the coordinator. */
    struct sim_coord *coord;
};

struct sim_node *network_node(struct sim *sim, uint64_t incarnation)
{
    if (same_folder(sim->archive.incarnation, incarnation))
        return &sim->archive;
    EACH (node, sim, nodes)
        if ((incarnation >> INCARNATION_START_BITS) % SIM_FOLDERS ==
            (uint64_t)(node - sim->nodes) + 1)
            return node;
    sim_fail(sim, "a message went to a node that never was");
}

/* Received bytes are the receiver's own, and lie at an odd address. */
static void copy_data(struct message *message)
{
    if (message->data.size == 0) {
        span_drop(&message->data);
        return;
    }
    struct span copy = {or_abort(buffer_new_private(message->data.size + 1)), 1,
                        message->data.size};
    memcpy(span_bytes(copy), span_bytes(message->data), copy.size);
    span_drop(&message->data);
    message->data = copy;
}

static bool is_cut(const struct sim *sim, struct ends ends, bool direct)
{
    /* In a place, the coordinator is on a node's machine. */
    if (sim->has_place) {
        ends.from = ends.from == NULL ? ends.coord->host : ends.from;
        ends.to = ends.to == NULL ? ends.coord->host : ends.to;
        if (ends.from == ends.to)
            return false;
        /* A node that never reaches the coordinator is as good as lost. */
        direct |= ends.from->cut_until_ms[ends.to - sim->nodes] != NEVER;
    }
    return (ends.from != NULL && ends.from->mute_until_ms > sim->now_ms) ||
           (ends.to != NULL && ends.to->deaf_until_ms > sim->now_ms) ||
           (direct && ends.from != NULL &&
            ends.from->cut_until_ms[ends.to - sim->nodes] > sim->now_ms);
}

static struct connection *connection_of(struct sim *sim, struct ends ends,
                                        const struct action *action)
{
    if (action->kind == TO_NODE)
        return &ends.to->from_coord;
    if (action->kind == TO_COORD)
        return &ends.from->to_coord;
    return &ends.from->to_peers[ends.to == &sim->archive ? SIM_NODES : ends.to - sim->nodes]
                               [action->connection];
}

/* Returns the delay until the message has arrived. */
static uint64_t enqueue(struct sim *sim, struct ends ends, struct connection *connection,
                        const struct action *action)
{
    uint64_t sharers = 1;
    for (uint32_t i = 0; ends.from != NULL && !sim->limits_each_flow && i <= SIM_NODES; i++)
        for (uint32_t k = 0; k < LINK_CONNECTIONS; k++)
            sharers += &ends.from->to_peers[i][k] != connection &&
                       ends.from->to_peers[i][k].busy_until_us > 1000 * sim->now_ms;
    uint64_t bytes = action->data.size + action->bytes.size / HEAD_SCALE;
    uint64_t start_us = max_u64(connection->busy_until_us, 1000 * sim->now_ms);
    connection->busy_until_us = start_us + bytes * sharers * 1000000 / sim->bytes_per_second;
    /* What was queued earlier is not slowed down, so the sum of the rates needs its own bound. */
    if (action->kind == TO_PEER && !sim->limits_each_flow && action->data.size > 0) {
        uint64_t *drained_us = &(connection - action->connection)->link_busy_until_us;
        *drained_us =
            max_u64(*drained_us, 1000 * sim->now_ms) + bytes * 1000000 / sim->bytes_per_second;
        connection->busy_until_us = max_u64(connection->busy_until_us, *drained_us);
    }
    for (uint64_t at_ms = start_us / 1000 + BYTES_NEWS_MS;
         action->kind == TO_PEER && at_ms < connection->busy_until_us / 1000;
         at_ms += BYTES_NEWS_MS)
        sim_after(sim, at_ms + sim->latency_ms - sim->now_ms,
                  (struct sim_event){.kind = SIM_BROKER_EVENT,
                                     .life = &ends.to->life,
                                     .node = ends.to,
                                     .connection = connection,
                                     .broker = {ON_PEER_BYTES, .peer = ends.from->incarnation,
                                                .connection = action->connection}});
    return connection->busy_until_us / 1000 + sim->latency_ms - sim->now_ms;
}

/* Where nothing goes wrong, no byte of a transfer is sent twice. */
static void count_fragment(struct sim *sim, const struct message *message)
{
    const struct fragment *fragment = &message->fragment;
    if (message->type != MSG_FRAGMENT || message->data.size == 0 || sim->calm_at_ms > 0)
        return;
    EACH (ticket, sim, tickets) {
        if (ticket->id != fragment->ticket)
            continue;
        if (fragment->offset < ticket->sent)
            sim_fail(sim, "a piece was sent again, though the link has lost nothing");
        ticket->sent = fragment->offset + message->data.size;
        return;
    }
    *APPEND(sim, tickets) =
        (struct sim_ticket){fragment->ticket, fragment->offset + message->data.size};
}

static void transmit(struct sim *sim, struct ends ends, const struct action *action)
{
    struct chance *chance = &sim->chance;
    uint32_t trouble = sim->now_ms < sim->calm_at_ms ? sim->loss_percent : 0;
    if (sim->drops_chunks && action->kind == TO_PEER && action->data.size > 0)
        connection_of(sim, ends, action)->is_dead = true;
    if (is_cut(sim, ends, action->kind == TO_PEER) || connection_of(sim, ends, action)->is_dead ||
        chance_percent(chance, trouble) ||
        (action->kind == TO_RELAY &&
         (!sim->coordinator->life.alive || sim->coordinator->life.paused_until_ms > sim->now_ms)))
        return;
    for (int copies = 1 + chance_percent(chance, trouble); copies > 0; copies--) {
        struct sim_event event = {.node = ends.to, .message = sim_decode(sim, action)};
        uint64_t delay_ms = chance_percent(chance, trouble) ? chance_in(chance, 1, 400) : 1;
        copy_data(event.message);
        count_fragment(sim, event.message);
        if (action->kind == TO_NODE && sim->has_place)
            ledger_check_announcement(sim, event.message);
        event.kind = ends.to == NULL ? SIM_COORD_EVENT : SIM_BROKER_EVENT;
        event.life = ends.to == NULL ? &ends.coord->life : &ends.to->life;
        event.coord = (struct coord_event){COORD_MESSAGE,
                                           .from = ends.from == NULL ? 0 : ends.from->incarnation};
        event.broker.kind = action->kind == TO_PEER ? ON_PEER_MESSAGE : ON_COORD_MESSAGE;
        if (sim->bytes_per_second != 0) {
            event.connection = connection_of(sim, ends, action);
            delay_ms += enqueue(sim, ends, event.connection, action);
        }
        sim_after(sim, delay_ms, event);
    }
}

void network_from_coord(struct sim *sim, struct sim_coord *coord, const struct action *action)
{
    struct sim_node *to = network_node(sim, action->target);
    if (to->incarnation == action->target && to->coord == coord)
        transmit(sim, (struct ends){NULL, to, coord}, action);
}

void network_from_node(struct sim *sim, struct sim_node *node, const struct action *action)
{
    struct sim_node *to = action->kind == TO_COORD ? NULL : network_node(sim, action->target);
    struct ends ends = {node, to, node->coord};
    if (action->kind == DO_CONNECT || action->kind == DO_DISCONNECT || action->kind == DO_HANG_UP) {
        struct connection *first = connection_of(sim, ends, action);
        for (uint32_t i = 0; i < (action->kind == DO_DISCONNECT ? LINK_CONNECTIONS : 1); i++)
            first[i] = (struct connection){
                .number = first[i].number + 1,
                .is_dead = (sim->refused_connections >> (action->connection + i) & 1) != 0};
        return;
    }
    /* A new incarnation at the old address gets what was meant for the old one. */
    if (action->kind != TO_RELAY || to->incarnation == action->target)
        transmit(sim, ends, action);
}
