#include "coord/checkpoint/manifests.h"

#include "coord/checkpoint/copy_index.h"
#include "coord/membership/nodes.h"

static struct manifest_info describe(const struct coord *coord, const struct checkpoint *checkpoint)
{
    const struct record *record = &coord->job.record;
    uint64_t step = checkpoint->id.state.step;
    struct manifest_info info = {
        .checkpoint = {checkpoint->id, checkpoint->files, checkpoint->files_count},
        record->spec,
        record->threads,
        record->resumed_from,
        record->description,
        record->origin,
        .passes = record->passes};
    if (record->early_end.step == step)
        info.early_end = record->early_end;
    else if (coord->change.all_depart_at == step)
        info.early_end = (struct early_end){ENDED_BY_LEAVING, step};
    return info;
}

static struct copies copies_of(const struct coord *coord, const struct checkpoint *checkpoint,
                               uint32_t share)
{
    return copy_index_of(coord, (struct share_id){checkpoint->id, share, checkpoint->files_count});
}

/* A copy that has the manifest, on a storage that works, or NULL. */
static const struct copy *find_original(const struct coord *coord,
                                        const struct checkpoint *checkpoint)
{
    for (uint32_t share = 0; share < checkpoint->files_count; share++) {
        struct copies copies = copies_of(coord, checkpoint, share);
        EACH (copy, &copies, items)
            if (copy_index_counts(coord, copy, checkpoint) &&
                inventory_is_healthy(
                    copy_index_storage(coord, copy_index_node(coord, copy), copy->storage)))
                return copy;
    }
    return NULL;
}

static void order_write(struct coord *coord, const struct node *node, enum storage_kind storage,
                        struct manifest_info info)
{
    info.storage = storage;
    context_send(coord, TO_NODE, node->incarnation,
                 (struct message){MSG_WRITE_MANIFEST, .manifest_info = info});
}

/* Notes that the storage waits for this manifest. False if it has been ordered just now. */
static bool is_due(struct coord *coord, struct node *node, enum storage_kind storage,
                   struct save_id id)
{
    __auto_type manifest = &node->storage.tasks.manifests[storage];
    if (manifest->due)
        return false;
    manifest->due = true;
    if (saves_equal(manifest->id, id) && !context_is_due(coord, manifest->at_ms + HEARTBEAT_MS / 2))
        return false;
    manifest->id = id;
    manifest->at_ms = coord->now_ms;
    return true;
}

void manifests_order(struct coord *coord, const struct checkpoint *checkpoint)
{
    const struct copy *original = find_original(coord, checkpoint);
    bool is_wanted = false;
    for (uint32_t share = 0; share < checkpoint->files_count; share++) {
        struct copies copies = copies_of(coord, checkpoint, share);
        EACH (copy, &copies, items) {
            struct node *node = copy_index_node(coord, copy);
            if (node == NULL || copy->stored_copy.condition != COPY_WRITTEN ||
                !is_due(coord, node, copy->storage, checkpoint->id))
                continue;
            is_wanted = true;
            if (original == NULL)
                order_write(coord, node, copy->storage, describe(coord, checkpoint));
        }
    }
    if (is_wanted && original != NULL)
        context_send(coord, TO_NODE, original->incarnation,
                     (struct message){MSG_ASK_MANIFEST,
                                      .ask_manifest = {original->storage, checkpoint->id}});
}

void manifests_on_read(struct coord *coord, const struct manifest_info *manifest)
{
    EACH_WITH_DISK (node, coord)
        for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
            if (node->storage.tasks.manifests[kind].due &&
                saves_equal(node->storage.tasks.manifests[kind].id, manifest->checkpoint.id))
                order_write(coord, node, kind, *manifest);
}
