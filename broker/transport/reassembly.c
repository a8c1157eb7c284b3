#include "broker/transport/reassembly.h"

#include "common/tensor/kernels.h"
#include "common/util/assert.h"

bool reassembly_open(struct reassembly *reassembly, struct pool *pool, uint64_t size,
                     struct error *error)
{
    return reassembly->whole.buffer != NULL || pool_take(pool, size, &reassembly->whole, error);
}

void reassembly_put(struct reassembly *reassembly, uint64_t offset, struct span fragment,
                    bool streaming)
{
    reassembly->received += fragment.size;
    if (reassembly->whole.buffer == NULL || fragment.size == 0)
        return;
    ASSERT(fragment_fits(reassembly->whole.size, offset, fragment));
    copy_part(span_bytes(reassembly->whole) + offset, span_bytes(fragment), fragment.size,
              streaming);
}

enum reassembly_status reassembly_append(struct reassembly *reassembly, struct pool *pool,
                                         uint64_t size, uint64_t offset, struct span fragment,
                                         struct error *error)
{
    bool has_begun = reassembly->whole.buffer != NULL;
    if (offset != reassembly->received || !fragment_fits(size, offset, fragment) ||
        (has_begun && (reassembly->whole.size != size || fragment.size == 0)))
        return REASSEMBLY_INCOMPLETE;
    if (size == 0)
        return REASSEMBLY_COMPLETE;
    if (fragment.size == size && !has_begun && !pool->shared)
        *reassembly = (struct reassembly){span_ref(fragment), size};
    else if (reassembly_open(reassembly, pool, size, error))
        reassembly_put(reassembly, offset, fragment, false);
    else
        return REASSEMBLY_NO_MEMORY;
    return reassembly->received == size ? REASSEMBLY_COMPLETE : REASSEMBLY_INCOMPLETE;
}

void reassembly_clear(struct reassembly *reassembly)
{
    span_drop(&reassembly->whole);
    reassembly->received = 0;
}
