/* state.h: the worker's training state, as a tree over the caller's memory, and an incoming state
 * that is to be loaded into it. */
#ifndef PACE_WORKER_STATE_STATE_H
#define PACE_WORKER_STATE_STATE_H

#include "common/proto/control.h"
#include "common/tensor/snapshot.h"
#include "worker/reduce/gpu.h"

/* Zeroed when empty. */
struct state {
    struct tree tree;
    void **data; /* For each entry, where its value is. */
    uint32_t capacity;
    /* Hash tables of ids, with 0 for a free place: one of all entries, and one of the first tensor
     * with each data pointer and shape. */
    uint32_t *by_key, *by_data;
    struct arena *arena;
    /* state_clear() keeps the rest. */
    struct device *device; /* The GPU on which its tensors may be, or NULL. */
    uint64_t
        least_frozen; /* The bytes of frozen tensors that are worth a share. 0 for the default. */
};

void state_clear(struct state *state);

/* Copies the entry. Its key and text are not NULL. Returns its id, or 0 on failure. */
uint32_t state_add(struct state *state, const struct entry *entry, void *data, struct error *error);

/* Takes back the last entry that was added. */
void state_remove_last(struct state *state);

/* The child of `parent` with the key of `like`, or 0. */
uint32_t state_find(const struct state *state, uint32_t parent, const struct entry *like);

/* The tensor with this data, and the type and shape of `like`, or 0. */
uint32_t state_find_twin(const struct state *state, const struct entry *like, const void *data);

/* Gives the tree the scalars' current values and the tensors' offsets. */
bool state_refresh(struct state *state, uint64_t *flat_size, struct error *error);

/* The first makes a snapshot buffer for one share, and the second fills it. `whole` holds a
 * reference. Frozen tensors are left out if their digest is `has_frozen`. */
bool state_begin_snapshot(struct state *state, uint32_t share, uint32_t shares, uint64_t has_frozen,
                          struct pool *pool, struct snapshot *snapshot, struct span *whole,
                          struct error *error);
void state_fill_snapshot(const struct state *state, const struct snapshot *snapshot);

/* What a snapshot takes: for the tree, and for all tensors but the frozen ones. Zeros on failure.
 */
struct state_size {
    uint64_t tree, tensors;
};

struct state_size state_measure(struct state *state);

/* Zeroed when empty. */
struct incoming {
    struct snapshot shares[MAX_SHARES]; /* Their bytes hold references. */
    uint32_t shares_count;
    struct arena *arena;
};

void incoming_clear(struct incoming *incoming);

/* Takes the next share, from an untrusted snapshot buffer. */
bool incoming_add(struct incoming *incoming, struct span whole, bool last, struct error *error);

static inline struct tree *incoming_tree(struct incoming *incoming)
{
    return &incoming->shares[0].tree;
}

/* The digest of the frozen tensors that it leaves out, or 0. */
static inline uint64_t incoming_omits(const struct incoming *incoming)
{
    return incoming->shares[0].omits_frozen ? incoming->shares[0].frozen : 0;
}

/* Whether that entry is one of those, or an alias of one. The worker's own then stays. */
bool incoming_lacks(struct incoming *incoming, uint32_t id);

/* Copies out a tensor, or the one that an alias stands for. */
void incoming_read(struct incoming *incoming, uint32_t id, void *data, struct device *device);

/* Copies everything into the caller's memory. If the trees differ, names the first difference and
 * changes nothing. */
bool state_load(struct state *state, struct incoming *incoming, struct error *error);

#endif
