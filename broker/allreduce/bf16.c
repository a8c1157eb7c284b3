/* Compression of dense chunks on the wire: float32 gradients may travel as bfloat16. Each chunk
 * says whether it does, so the members need not agree. */
#include <string.h>

#include "broker/allreduce/internal.h"

/* Returns how many of the chunk's leading bytes may be rounded. */
static uint64_t count_bf16_bytes(const struct allreduce *allreduce, uint32_t index)
{
    uint64_t offset = index * allreduce->chunk_size;
    uint64_t bf16_bytes = allreduce->table.bf16_bytes;
    return index >= allreduce->dense_chunks
               ? 0
               : min_u64(bf16_bytes - min_u64(bf16_bytes, offset), allreduce->chunk_size);
}

bool bf16_applies(const struct comm *comm, const struct allreduce *allreduce, uint32_t index)
{
    return comm->resources.wire_bf16 && comm->participants_count > 1 &&
           count_bf16_bytes(allreduce, index) > 0;
}

bool bf16_fits(const struct allreduce *allreduce, uint32_t index, struct span data)
{
    uint64_t bf16_bytes = count_bf16_bytes(allreduce, index);
    return bf16_bytes > 0 &&
           data.size == chunk_of(allreduce, allreduce->data, index).size - bf16_bytes / 2;
}

bool bf16_encode(struct comm *comm, const struct allreduce *allreduce, uint32_t index,
                 struct span chunk, struct span *rounded)
{
    uint64_t bf16_bytes = count_bf16_bytes(allreduce, index);
    if (!comm_take_scratch(comm, chunk.size - bf16_bytes / 2, rounded))
        return false;
    kernels_best()->to_bf16(span_bytes(*rounded), span_bytes(chunk), bf16_bytes / sizeof(float));
    memcpy(span_bytes(*rounded) + bf16_bytes / 2, span_bytes(chunk) + bf16_bytes,
           chunk.size - bf16_bytes);
    return true;
}

void bf16_decode(const struct allreduce *allreduce, uint32_t index, struct span rounded,
                 struct span chunk)
{
    uint64_t bf16_bytes = count_bf16_bytes(allreduce, index);
    kernels_best()->from_bf16(span_bytes(chunk), span_bytes(rounded), bf16_bytes / sizeof(float));
    memcpy(span_bytes(chunk) + bf16_bytes, span_bytes(rounded) + bf16_bytes / 2,
           chunk.size - bf16_bytes);
}
