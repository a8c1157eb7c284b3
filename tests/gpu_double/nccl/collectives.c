/* What the calls of a group do, once the ranks agree on them. */
#include <stdlib.h>

#include "common/tensor/half.h"
#include "tests/gpu_double/nccl/internals.h"

static void reduce(struct signature signature, void *out, const void *in, size_t count)
{
    if (signature.type == ncclFloat32 && signature.op == ncclSum) {
        for (size_t i = 0; i < count; i++)
            ((float *)out)[i] += ((const float *)in)[i];
    } else if (signature.type == ncclFloat64 && signature.op == ncclSum) {
        for (size_t i = 0; i < count; i++)
            ((double *)out)[i] += ((const double *)in)[i];
    } else if (signature.type == ncclBfloat16 && signature.op == ncclSum) {
        uint16_t *sums = out;
        for (size_t i = 0; i < count; i++)
            sums[i] =
                bf16_from_float(bf16_to_float(sums[i]) + bf16_to_float(((const uint16_t *)in)[i]));
    } else if (signature.type == ncclInt64 && signature.op == ncclMax) {
        for (size_t i = 0; i < count; i++)
            if (((const int64_t *)in)[i] > ((int64_t *)out)[i])
                ((int64_t *)out)[i] = ((const int64_t *)in)[i];
    } else {
        violation("the double cannot reduce type %d with op %d", (int)signature.type,
                  (int)signature.op);
    }
}

/* The transfer of the part of `bytes` that `owner` reduces. */
static struct transfer slice(const struct call *call, int ranks, int owner, bool sends, void *bytes)
{
    size_t count = call->signature.count;
    size_t element = call->size / count;
    size_t begin = divide_up(count * (size_t)owner, (size_t)ranks);
    size_t end = divide_up(count * ((size_t)owner + 1), (size_t)ranks);
    return (struct transfer){owner, sends, (uint8_t *)bytes + begin * element,
                             (end - begin) * element};
}

/* Each rank reduces one slice, going backwards around the ring from its neighbour. So the order of
 * addition depends on the offset, and yet all ranks get the same bits. */
static bool allreduce(struct group *group, const struct call *call)
{
    int ranks = group->comm->size;
    int rank = group->comm->rank;
    void *in = call->in == NULL ? call->out : call->in;
    size_t size = slice(call, ranks, rank, false, in).size;
    uint8_t *parts = bench_allocate(size * (size_t)ranks);
    struct transfer transfers[2 * MOST_RANKS];
    for (int peer = 0; peer < ranks; peer++) {
        size_t turn = (size_t)((rank - 1 - peer + ranks) % ranks);
        transfers[peer] = slice(call, ranks, peer, true, in);
        transfers[ranks + peer] = (struct transfer){peer, false, parts + turn * size, size};
    }
    bool moved = wires_move(group, transfers, 2 * (size_t)ranks);
    for (size_t turn = 1; turn < (size_t)ranks; turn++)
        reduce(call->signature, parts, parts + turn * size,
               size / (call->size / call->signature.count));
    for (int peer = 0; peer < ranks; peer++) {
        transfers[peer] = (struct transfer){peer, true, parts, size};
        transfers[ranks + peer] = slice(call, ranks, peer, false, call->out);
    }
    moved = moved && wires_move(group, transfers, 2 * (size_t)ranks);
    free(parts);
    return moved;
}

static bool allgather(struct group *group, const struct call *call)
{
    int ranks = group->comm->size;
    uint8_t *out = call->out;
    uint8_t *in = call->in == NULL ? out + (size_t)group->comm->rank * call->size : call->in;
    struct transfer transfers[2 * MOST_RANKS];
    for (int peer = 0; peer < ranks; peer++) {
        transfers[peer] = (struct transfer){peer, true, in, call->size};
        transfers[ranks + peer] =
            (struct transfer){peer, false, out + (size_t)peer * call->size, call->size};
    }
    return wires_move(group, transfers, 2 * (size_t)ranks);
}

bool group_move_data(struct group *group)
{
    struct transfer *messages = bench_allocate(group->count * sizeof *messages);
    size_t count = 0;
    bool moved = true;
    for (size_t i = 0; moved && i < group->count; i++) {
        const struct call *call = &group->calls[i];
        enum kind kind = call->signature.kind;
        if (!is_collective(call))
            messages[count++] =
                (struct transfer){call->peer, kind == KIND_SEND,
                                  kind == KIND_SEND ? call->in : call->out, call->size};
        else if (call->size > 0)
            moved = kind == KIND_ALLREDUCE ? allreduce(group, call) : allgather(group, call);
    }
    moved = moved && wires_move(group, messages, count);
    free(messages);
    return moved;
}
