/* Moves bytes between ranks. Nothing here notices that a peer is gone: it just goes on waiting. */
#include <limits.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "tests/gpu_double/nccl/internals.h"

void wires_ring(ncclComm_t comm, int rank)
{
    atomic_uint *bell = &comm->meeting->members[rank].bell;
    atomic_fetch_add(bell, 1);
    syscall(SYS_futex, bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static atomic_uint *own_bell(const struct group *group)
{
    return &group->comm->meeting->members[group->comm->rank].bell;
}

/* It wakes now and then by itself, since a fault of the GPU rings no bell. */
static void sleep_unless_rung(const struct group *group, unsigned rings)
{
    struct timespec limit = {.tv_nsec = 250000000};
    syscall(SYS_futex, own_bell(group), FUTEX_WAIT, rings, &limit, NULL, 0);
}

static bool is_over(const struct group *group)
{
    return group->comm->aborted || *group->faulted;
}

void wires_await_abort(const struct group *group)
{
    for (unsigned rings = *own_bell(group); !is_over(group); rings = *own_bell(group))
        sleep_unless_rung(group, rings);
}

void wires_give_up(ncclComm_t comm, uint32_t peers)
{
    for (int peer = 0; peer < comm->size; peer++)
        if ((peers & RANK_BIT(peer)) != 0) {
            comm->meeting->wires[comm->rank][peer].given_up = true;
            wires_ring(comm, peer);
        }
}

/* Moves as much as the wire allows, and is whether that was anything. */
static bool advance(struct group *group, struct transfer *transfer)
{
    ncclComm_t comm = group->comm;
    int from = transfer->sends ? comm->rank : transfer->peer;
    int to = transfer->sends ? transfer->peer : comm->rank;
    struct wire *wire = &comm->meeting->wires[from][to];
    _Atomic uint64_t *position = transfer->sends ? &wire->written : &wire->read;
    /* Read first, so that all that was sent before it counts as filled. */
    bool given_up = !transfer->sends && wire->given_up;
    size_t filled = wire->written - wire->read;
    if (given_up && filled == 0) {
        wire->given_up = false;
        group->deserters |= RANK_BIT(transfer->peer);
        return true;
    }
    size_t size = min_u64(transfer->size, transfer->sends ? WIRE_SIZE - filled : filled);
    for (size_t left = size, piece; left > 0; left -= piece) {
        size_t at = *position % WIRE_SIZE;
        uint8_t *queued = comm->meeting->bytes[from][to] + at;
        piece = min_u64(left, WIRE_SIZE - at);
        memcpy(transfer->sends ? queued : transfer->bytes,
               transfer->sends ? transfer->bytes : queued, piece);
        transfer->bytes += piece;
        transfer->size -= piece;
        *position += piece;
    }
    return size > 0;
}

/* Goes through the transfers once, and is whether all are done. */
static bool sweep(struct group *group, struct transfer *transfers, size_t count)
{
    uint32_t busy[2] = {0};
    uint32_t served = 0;
    for (struct transfer *transfer = transfers; transfer < transfers + count; transfer++) {
        uint32_t peer = RANK_BIT(transfer->peer);
        if (transfer->size == 0 || ((busy[transfer->sends] | group->deserters) & peer) != 0)
            continue;
        if (advance(group, transfer))
            served |= peer;
        if (transfer->size > 0)
            busy[transfer->sends] |= peer;
    }
    for (int peer = 0; peer < group->comm->size; peer++)
        if ((served & RANK_BIT(peer)) != 0)
            wires_ring(group->comm, peer);
    return ((busy[0] | busy[1]) & ~group->deserters) == 0;
}

bool wires_move(struct group *group, struct transfer *transfers, size_t count)
{
    for (unsigned rings = *own_bell(group); !is_over(group); rings = *own_bell(group)) {
        if (sweep(group, transfers, count))
            return true;
        sleep_unless_rung(group, rings);
    }
    return false;
}
