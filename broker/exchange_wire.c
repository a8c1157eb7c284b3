/* Dense chunks as they travel: as they are, or with their float32 gradients as bfloat16. The size
 * tells which, so the members need not agree on it. */
#include <string.h>

#include "broker/exchange_state.h"

/* How many of the chunk's first bytes may be rounded. */
static uint64_t coarse_bytes(const struct exchange *exchange, uint32_t index)
{
    uint64_t offset = index * exchange->chunk_size;
    uint64_t coarse = exchange->table.coarse;
    return index >= exchange->dense_chunks
               ? 0
               : min_u64(coarse - min_u64(coarse, offset), exchange->chunk_size);
}

bool wire_rounds(const struct group *group, const struct exchange *exchange, uint32_t index)
{
    return group->seams.rounds && group->seats_count > 1 && coarse_bytes(exchange, index) > 0;
}

bool wire_is_rounded(const struct exchange *exchange, uint32_t index, struct span data)
{
    uint64_t coarse = coarse_bytes(exchange, index);
    return coarse > 0 && data.size == chunk_of(exchange, exchange->data, index).size - coarse / 2;
}

bool wire_round(struct group *group, const struct exchange *exchange, uint32_t index,
                struct span chunk, struct span *rounded)
{
    uint64_t coarse = coarse_bytes(exchange, index);
    if (!group_take_scratch(group, chunk.size - coarse / 2, rounded))
        return false;
    kernels_best()->to_bf16(span_bytes(*rounded), span_bytes(chunk), coarse / sizeof(float));
    memcpy(span_bytes(*rounded) + coarse / 2, span_bytes(chunk) + coarse, chunk.size - coarse);
    return true;
}

void wire_restore(const struct exchange *exchange, uint32_t index, struct span rounded,
                  struct span chunk)
{
    uint64_t coarse = coarse_bytes(exchange, index);
    kernels_best()->from_bf16(span_bytes(chunk), span_bytes(rounded), coarse / sizeof(float));
    memcpy(span_bytes(chunk) + coarse, span_bytes(rounded) + coarse / 2, chunk.size - coarse);
}
