/* Two ranks' groups match if each is the next that involves the other. Before any data moves, each
 * rank tells the other which calls it must find there. */
#include <stdlib.h>

#include "tests/gpu_double/nccl/internals.h"

struct agenda {
    size_t count;
    struct signature calls[];
};

_Static_assert(sizeof(struct agenda) + MOST_CALLS * sizeof(struct signature) <= WIRE_SIZE,
               "all ranks send their agendas before they receive any");

uint32_t group_peers(const struct group *group)
{
    uint32_t peers = 0;
    for (const struct call *call = group->calls; call < group->calls + group->count; call++)
        peers |= is_collective(call) ? all_ranks(group->comm) : RANK_BIT(call->peer);
    return peers;
}

static void add_messages(struct agenda *agenda, const struct group *group, int peer, enum kind kind,
                         enum kind listed_as)
{
    for (const struct call *call = group->calls; call < group->calls + group->count; call++)
        if (call->signature.kind == kind && call->peer == peer) {
            agenda->calls[agenda->count] = call->signature;
            agenda->calls[agenda->count++].kind = listed_as;
        }
}

/* Collectives, sends and then receives: this rank's, or those that they ask of the peer. */
static struct agenda *new_agenda(const struct group *group, int peer, bool mirrored)
{
    struct agenda *agenda = bench_allocate(sizeof *agenda + group->count * sizeof *agenda->calls);
    for (size_t i = 0; i < group->count; i++)
        if (is_collective(&group->calls[i]))
            agenda->calls[agenda->count++] = group->calls[i].signature;
    add_messages(agenda, group, peer, mirrored ? KIND_RECEIVE : KIND_SEND, KIND_SEND);
    add_messages(agenda, group, peer, mirrored ? KIND_SEND : KIND_RECEIVE, KIND_RECEIVE);
    return agenda;
}

static bool tell(struct group *group, int peer)
{
    struct agenda *agenda = new_agenda(group, peer, true);
    size_t size = sizeof *agenda + agenda->count * sizeof *agenda->calls;
    bool told = wires_move(group, &(struct transfer){peer, true, (uint8_t *)agenda, size}, 1);
    free(agenda);
    return told;
}

static void compare(int rank, int peer, struct signature own, struct signature asked)
{
    static const char *const kinds[] = {"allreduce", "allgather", "send", "receive"};
    if (own.kind != asked.kind || own.count != asked.count || own.type != asked.type ||
        own.op != asked.op)
        violation("mismatched calls: rank %d has %s (count %zu, type %d, op %d) where rank %d "
                  "needs %s (count %zu, type %d, op %d)",
                  rank, kinds[own.kind], own.count, (int)own.type, (int)own.op, peer,
                  kinds[asked.kind], asked.count, (int)asked.type, (int)asked.op);
}

static bool hear(struct group *group, int peer)
{
    int rank = group->comm->rank;
    struct agenda *own = new_agenda(group, peer, false);
    struct signature *asked = bench_allocate(own->count * sizeof *asked);
    size_t count = own->count;
    bool heard =
        wires_move(group, &(struct transfer){peer, false, (uint8_t *)&count, sizeof count}, 1);
    if (heard && count != own->count)
        violation("mismatched calls: rank %d has %zu for rank %d in its group, which needs %zu",
                  rank, own->count, peer, count);
    struct transfer calls = {peer, false, (uint8_t *)asked, count * sizeof *asked};
    heard = heard && wires_move(group, &calls, 1);
    for (size_t i = 0; heard && (group->deserters & RANK_BIT(peer)) == 0 && i < count; i++)
        compare(rank, peer, own->calls[i], asked[i]);
    free(asked);
    free(own);
    return heard;
}

bool group_match(struct group *group)
{
    uint32_t peers = group_peers(group);
    for (int peer = 0; peer < group->comm->size; peer++)
        if ((peers & RANK_BIT(peer)) != 0 && !tell(group, peer))
            return false;
    for (int peer = 0; peer < group->comm->size; peer++)
        if ((peers & RANK_BIT(peer)) != 0 && !hear(group, peer))
            return false;
    return true;
}
