/* reassembly.h: reassembly of a large object from its fragments, for transfers, RPCs and
 * collectives. */
#ifndef PACE_BROKER_TRANSPORT_REASSEMBLY_H
#define PACE_BROKER_TRANSPORT_REASSEMBLY_H

#include "common/mem/pool.h"

/* Zeroed before the first fragment. */
struct reassembly {
    struct span whole; /* Holds a reference. */
    uint64_t received; /* Bytes. */
};

/* Allocates `size` bytes, unless the reassembly has its memory already. */
bool reassembly_open(struct reassembly *reassembly, struct pool *pool, uint64_t size,
                     struct error *error);

/* Whether a fragment from a peer lies within an object of `size` bytes. */
static inline bool fragment_fits(uint64_t size, uint64_t offset, struct span fragment)
{
    return offset <= size && fragment.size <= size - offset;
}

/* Copies a fragment that fits. Fragments may come in any order, but each only once. If the
 * reassembly has no memory, the fragment is only counted. With `streaming`, the copy bypasses the
 * cache. */
void reassembly_put(struct reassembly *reassembly, uint64_t offset, struct span fragment,
                    bool streaming);

enum reassembly_status { REASSEMBLY_INCOMPLETE, REASSEMBLY_COMPLETE, REASSEMBLY_NO_MEMORY };

/* Takes the next of fragments that come in order, and ignores any other. An object that comes in
 * one fragment is copied only if the pool is shared with workers. */
enum reassembly_status reassembly_append(struct reassembly *reassembly, struct pool *pool,
                                         uint64_t size, uint64_t offset, struct span fragment,
                                         struct error *error);

void reassembly_clear(struct reassembly *reassembly);

#endif
