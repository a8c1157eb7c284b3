#include "coord/checkpoint/copy_index.h"

#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/membership/archive.h"
#include "coord/membership/nodes.h"

static int by_share(const void *left, const void *right)
{
    const struct copy *a = left;
    const struct copy *b = right;
    const uint64_t first[] = {a->storage, a->incarnation, a->stored_copy.folder,
                              a->stored_copy.condition};
    const uint64_t second[] = {b->storage, b->incarnation, b->stored_copy.folder,
                               b->stored_copy.condition};
    int order = shares_compare(a->stored_copy.id, b->stored_copy.id);
    for (size_t i = 0; order == 0 && i < COUNT_OF(first); i++)
        order = (first[i] > second[i]) - (first[i] < second[i]);
    return order;
}

static void rebuild(struct coord *coord)
{
    struct copies *copy_index = &coord->copy_index;
    copy_index->items_count = 0;
    EACH_WITH_DISK (node, coord) {
        EACH (storage, node->heartbeat, storages) {
            EACH (stored_copy, storage, stored_copies) {
                if (!share_id_is_valid(stored_copy->id))
                    continue;
                struct copy *copy = APPEND(copy_index, items);
                *copy = (struct copy){*stored_copy, node->incarnation,
                                      (enum storage_kind)(storage - node->heartbeat->storages)};
                copy->stored_copy.flaw = NULL;
            }
        }
    }
    if (copy_index->items_count > 0)
        qsort(copy_index->items, copy_index->items_count, sizeof *copy_index->items, by_share);
}

void copy_index_on_heartbeat(struct coord *coord, struct node *node)
{
    uint64_t digest = node->state + 31 * node->heartbeat->writer_choice;
    EACH (storage, node->heartbeat, storages)
        digest = 31 * digest + codec_digest(&inventory_schema, storage);
    if (digest == node->storage.indexed)
        return;
    node->storage.indexed = digest;
    rebuild(coord);
    context_request_reconcile(coord);
}

void copy_index_on_absence(struct coord *coord, struct node *node)
{
    node->storage.indexed = 0;
    context_request_reconcile(coord);
}

struct copies copy_index_of(const struct coord *coord, struct share_id id)
{
    const struct copies *copy_index = &coord->copy_index;
    uint32_t begin = 0;
    for (uint32_t end = copy_index->items_count; begin < end;) {
        uint32_t middle = begin + (end - begin) / 2;
        if (shares_compare(copy_index->items[middle].stored_copy.id, id) < 0)
            begin = middle + 1;
        else
            end = middle;
    }
    uint32_t end = begin;
    while (end < copy_index->items_count && shares_equal(copy_index->items[end].stored_copy.id, id))
        end++;
    return (struct copies){begin == end ? NULL : copy_index->items + begin, end - begin};
}

uint32_t copy_index_storages_expected(const struct coord *coord, const struct node *node)
{
    return node_is_member(node) ? 1 + (node->incarnation == coord->shared_dir.writer) : 0;
}

const struct inventory *copy_index_storage(const struct coord *coord, const struct node *node,
                                           enum storage_kind kind)
{
    if (node == NULL || !node_is_member(node) || kind >= node->heartbeat->storages_count)
        return NULL;
    /* What the writer saw in an earlier turn lacks all that others have written since. */
    if (kind == STORAGE_SHARED && (node->incarnation != coord->shared_dir.writer ||
                                   node->heartbeat->writer_choice != coord->shared_dir.choice))
        return NULL;
    return &node->heartbeat->storages[kind];
}

struct node *copy_index_node(const struct coord *coord, const struct copy *copy)
{
    struct node *node = nodes_find(coord, copy->incarnation);
    return copy_index_storage(coord, node, copy->storage) == NULL ? NULL : node;
}

bool copy_index_counts(const struct coord *coord, const struct copy *copy,
                       const struct checkpoint *checkpoint)
{
    return copy->stored_copy.condition == COPY_DURABLE && copy_index_node(coord, copy) != NULL &&
           files_equal(copy->stored_copy.file, checkpoint->files[copy->stored_copy.id.share]);
}

uint64_t copy_index_holder(const struct coord *coord, const struct checkpoint *checkpoint,
                           uint32_t share, uint64_t preferred)
{
    struct copies copies =
        copy_index_of(coord, (struct share_id){checkpoint->id, share, checkpoint->files_count});
    uint64_t best = 0;
    int best_rank = 0;
    EACH (copy, &copies, items) {
        if (!copy_index_counts(coord, copy, checkpoint))
            continue;
        const struct node *node = copy_index_node(coord, copy);
        /* The archive comes last, since its data is relayed through the coordinator. */
        int rank = 1 + 8 * !node->excluded +
                   4 * inventory_is_healthy(&node->heartbeat->storages[copy->storage]) +
                   2 * (copy->incarnation == preferred) + (node != &coord->membership.archive);
        if (rank > best_rank) {
            best = copy->incarnation;
            best_rank = rank;
        }
    }
    return best;
}

bool copy_index_is_only_shared(const struct coord *coord, const struct checkpoint *checkpoint,
                               uint32_t share)
{
    struct copies copies =
        copy_index_of(coord, (struct share_id){checkpoint->id, share, checkpoint->files_count});
    uint32_t counts[STORAGE_KINDS] = {0};
    EACH (copy, &copies, items)
        counts[copy->storage] += copy_index_counts(coord, copy, checkpoint);
    return counts[STORAGE_SHARED] > 0 && counts[STORAGE_NODE] == 0;
}

bool copy_index_has_whole(const struct coord *coord, const struct checkpoint *checkpoint)
{
    for (uint32_t share = 0; share < checkpoint->files_count; share++)
        if (copy_index_holder(coord, checkpoint, share, 0) == 0)
            return false;
    return true;
}

bool copy_index_is_complete(const struct coord *coord, bool lenient, struct error *why_not)
{
    if (archive_is_expected(coord))
        return FAIL(why_not, "looking through the coordinator's copy of the checkpoints");
    EACH_WITH_DISK (node, coord) {
        for (enum storage_kind kind = 0; kind < copy_index_storages_expected(coord, node); kind++) {
            const struct inventory *storage = copy_index_storage(coord, node, kind);
            bool failed = storage != NULL && !inventory_is_healthy(storage);
            if ((storage == NULL || !storage->scanned) && !(lenient && failed))
                return FAIL(why_not, "waiting for %s to say which checkpoints %s holds%s%s",
                            node->name, kind == STORAGE_NODE ? "it" : "the " SHARED_DIR_NAME,
                            failed ? ": " : "", failed ? storage->problem : "");
        }
    }
    return true;
}
