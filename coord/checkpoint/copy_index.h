/* copy_index.h: the copies of shares that the nodes have reported, as one sorted list. */
#ifndef PACE_COORD_CHECKPOINT_COPY_INDEX_H
#define PACE_COORD_CHECKPOINT_COPY_INDEX_H

#include "common/util/text.h"
#include "coord/context.h"

static inline bool inventory_is_healthy(const struct inventory *inventory)
{
    return inventory != NULL && !text_is_set(inventory->problem);
}

/* Rebuilds the index if the node's inventories have changed. */
void copy_index_on_heartbeat(struct coord *coord, struct node *node);

/* Has a node's copies made up for when it has gone, and indexed again if it comes back. */
void copy_index_on_absence(struct coord *coord, struct node *node);

/* Returns the copies of one share. They point into the index. */
struct copies copy_index_of(const struct coord *coord, struct share_id id);

/* How many kinds of storage a node should report: none unless it is a member. */
uint32_t copy_index_storages_expected(const struct coord *coord, const struct node *node);

/* Returns NULL unless the node is a member and has that storage. `node` may be NULL. */
const struct inventory *copy_index_storage(const struct coord *coord, const struct node *node,
                                           enum storage_kind kind);

/* Returns the node that has the copy, or NULL if the copy is out of reach. */
struct node *copy_index_node(const struct coord *coord, const struct copy *copy);

/* Whether the copy is a durable one of the checkpoint's share, and is in reach. */
bool copy_index_counts(const struct coord *coord, const struct copy *copy,
                       const struct checkpoint *checkpoint);

/* The incarnation from which a share is best loaded, or 0. `preferred` wins among equals. */
uint64_t copy_index_holder(const struct coord *coord, const struct checkpoint *checkpoint,
                           uint32_t share, uint64_t preferred);

/* Whether every share of the checkpoint has a copy that counts. */
bool copy_index_has_whole(const struct coord *coord, const struct checkpoint *checkpoint);

/* Whether every member has searched its folders. If not, it names one that has not. With `lenient`,
 * a storage that has a problem is not waited for. */
bool copy_index_is_complete(const struct coord *coord, bool lenient, struct error *why_not);

/* Whether the shared dir has the only copy of that share that counts. */
bool copy_index_is_only_shared(const struct coord *coord, const struct checkpoint *checkpoint,
                               uint32_t share);

#endif
