/* Compression of dense chunks on the wire: float32 values may travel in a smaller type. Each chunk
 * says in which, so the members need not agree. */
#include <string.h>

#include "broker/allreduce/internal.h"

/* Returns how many of the chunk's leading values may be rounded. */
static uint64_t count_roundable(const struct allreduce *allreduce, uint32_t index)
{
    uint64_t offset = index * allreduce->chunk_size;
    uint64_t bytes = allreduce->table.roundable_bytes;
    return index >= allreduce->dense_chunks
               ? 0
               : min_u64(bytes - min_u64(bytes, offset), allreduce->chunk_size) / sizeof(float);
}

static uint64_t rounded_size(const struct allreduce *allreduce, uint32_t index, enum wire_type type)
{
    uint64_t count = count_roundable(allreduce, index);
    return chunk_of(allreduce, allreduce->data, index).size - count * sizeof(float) +
           wire_size(type, count);
}

enum wire_type rounding_type(const struct comm *comm, const struct allreduce *allreduce,
                             uint32_t index)
{
    return comm->participants_count > 1 && count_roundable(allreduce, index) > 0
               ? comm->resources.wire
               : WIRE_FLOAT32;
}

bool rounding_fits(const struct allreduce *allreduce, const struct message *message)
{
    uint32_t index = message->part.index;
    return count_roundable(allreduce, index) > 0 &&
           message->data.size == rounded_size(allreduce, index, message->part.wire);
}

bool rounding_encode(struct comm *comm, const struct allreduce *allreduce, uint32_t index,
                     struct span chunk, struct span *rounded)
{
    enum wire_type type = comm->resources.wire;
    uint64_t count = count_roundable(allreduce, index);
    if (!comm_take_scratch(comm, rounded_size(allreduce, index, type), rounded))
        return false;
    wire_encode(type, span_bytes(*rounded), span_bytes(chunk), count);
    memcpy(span_bytes(*rounded) + wire_size(type, count), span_bytes(chunk) + count * sizeof(float),
           chunk.size - count * sizeof(float));
    if (comm->excess.buffer != NULL) {
        uint8_t *excess = span_bytes(comm->excess) + index * allreduce->chunk_size;
        wire_decode(type, excess, span_bytes(*rounded), count);
        kernels_best()->accumulate[DTYPE_F32](excess, span_bytes(chunk), -1, count);
    }
    return true;
}

void rounding_decode(const struct allreduce *allreduce, uint32_t index, enum wire_type type,
                     struct span rounded, struct span chunk)
{
    uint64_t count = count_roundable(allreduce, index);
    wire_decode(type, span_bytes(chunk), span_bytes(rounded), count);
    memcpy(span_bytes(chunk) + count * sizeof(float), span_bytes(rounded) + wire_size(type, count),
           chunk.size - count * sizeof(float));
}

void comm_note_rounding(struct comm *comm, struct span excess)
{
    comm->excess = excess;
}
