#include "coord/checkpoint/replication.h"

#include "common/util/assert.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/manifests.h"
#include "coord/membership/archive.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"

enum { NODE_COPIES = 2 };

/* The copies of one share. */
struct share_copies {
    struct share_id id;
    struct copies copies;
    uint32_t held; /* Copies on nodes that stay, or that are on their way there. */
    uint32_t safe; /* Those of them that are durable. */
    bool on_shared_dir, in_archive;
    const struct node
        *first; /* The first node that has one. Further copies go to the nodes after it. */
};

static bool is_draining(const struct pass *pass, const struct node *node)
{
    return node->state == NODE_DRAINING && pass->anyone_stays;
}

/* When all nodes leave a job in a place, copies among them would only slow the one that lasts. */
static uint32_t copies_wanted(const struct pass *pass)
{
    const struct coord *coord = pass->coord;
    const struct node *writer = nodes_find(coord, coord->shared_dir.writer);
    return context_has_place(coord) && !pass->anyone_stays &&
                   replication_storage_works(coord, writer, STORAGE_SHARED)
               ? 1
               : NODE_COPIES;
}

static bool is_linked(const struct coord *coord, const struct node *node)
{
    const struct plan_node *planned =
        planned_node(&coord->change.current.plan, node->name, node->incarnation);
    return node_is_connected(node) && planned != NULL && !planned->excluded;
}

bool replication_storage_works(const struct coord *coord, const struct node *node,
                               enum storage_kind kind)
{
    return inventory_is_healthy(copy_index_storage(coord, node, kind));
}

static bool is_on_disk(const struct copy *copy)
{
    return copy->stored_copy.condition == COPY_WRITTEN ||
           copy->stored_copy.condition == COPY_DURABLE;
}

static bool has(const struct share_copies *share, const struct node *node, enum storage_kind kind,
                enum condition from, enum condition to)
{
    EACH (copy, &share->copies, items)
        if (copy->incarnation == node->incarnation && copy->storage == kind &&
            copy->stored_copy.condition >= from && copy->stored_copy.condition <= to)
            return true;
    return false;
}

/* If the copies of a new share differ, the right one is that of the node which made it, and so
 * still has it in memory. */
static void learn_file(const struct coord *coord, struct target *target,
                       const struct share_copies *share)
{
    bool exists = false;
    bool written = false;
    EACH (copy, &share->copies, items) {
        const struct node *node = copy_index_node(coord, copy);
        if (node == NULL || !stored_copy_is_usable(&copy->stored_copy))
            continue;
        exists = true;
        if (is_on_disk(copy) &&
            (!written || has(share, node, copy->storage, COPY_IN_MEMORY, COPY_IN_MEMORY)))
            target->checkpoint->files[share->id.share] = copy->stored_copy.file;
        written |= is_on_disk(copy);
    }
    target->absent += !exists;
    target->unwritten += !written;
}

void replication_learn_files(const struct coord *coord, struct target *target)
{
    const struct checkpoint *checkpoint = target->checkpoint;
    ASSERT(!target->committed);
    for (struct share_id id = {checkpoint->id, 0, checkpoint->files_count}; id.share < id.shares;
         id.share++)
        learn_file(coord, target, &(struct share_copies){id, copy_index_of(coord, id)});
}

static bool is_good(const struct target *target, const struct copy *copy)
{
    return is_on_disk(copy) ? files_equal(copy->stored_copy.file,
                                          target->checkpoint->files[copy->stored_copy.id.share])
                            : copy->stored_copy.condition == COPY_IN_MEMORY && !target->committed;
}

static bool may_return(const struct coord *coord, const struct copy *copy)
{
    const struct node *node = nodes_find(coord, copy->incarnation);
    return node != NULL && node != &coord->membership.archive && node->state == NODE_DOWN &&
           coord->now_ms < node->heard_at_ms + ABSENCE_GRACE_MS && copy->storage == STORAGE_NODE &&
           copy->stored_copy.condition == COPY_DURABLE;
}

static void count_copies(const struct pass *pass, struct target *target, struct share_copies *share)
{
    const struct coord *coord = pass->coord;
    bool durable = false;
    EACH (copy, &share->copies, items) {
        const struct node *node = copy_index_node(coord, copy);
        enum condition condition = copy->stored_copy.condition;
        if (target->committed && may_return(coord, copy)) {
            target->in_doubt = true;
            share->held++;
        }
        if (node == NULL || !is_good(target, copy) ||
            (condition != COPY_DURABLE && !replication_storage_works(coord, node, copy->storage)) ||
            (condition == COPY_IN_MEMORY &&
             has(share, node, STORAGE_NODE, COPY_WRITTEN, COPY_DURABLE)))
            continue;
        durable |= condition == COPY_DURABLE;
        target->copies_awaited += condition == COPY_IN_MEMORY;
        target->manifests_awaited += condition == COPY_WRITTEN;
        share->on_shared_dir |= copy->storage == STORAGE_SHARED;
        target->shared_dir_lacks_manifest |=
            copy->storage == STORAGE_SHARED && condition != COPY_DURABLE;
        share->in_archive |= node == &coord->membership.archive;
        if (copy->storage == STORAGE_SHARED || node == &coord->membership.archive ||
            is_draining(pass, node))
            continue;
        share->held++;
        share->safe += condition == COPY_DURABLE;
        if (share->first == NULL)
            share->first = node;
    }
    target->lacks_manifest += !durable;
}

struct supplier {
    uint64_t incarnation;
    bool dependable;
};

/* Prefers memory to a disk, and the receiving node itself to the network. */
static struct supplier find_supplier(const struct coord *coord, const struct target *target,
                                     const struct share_copies *share, const struct node *receiver)
{
    struct supplier best = {0};
    int best_rank = 0;
    EACH (copy, &share->copies, items) {
        const struct node *node = copy_index_node(coord, copy);
        bool relayed = node == &coord->membership.archive || receiver == &coord->membership.archive;
        if (node == NULL || !is_good(target, copy) ||
            (node != receiver && !relayed &&
             !(is_linked(coord, node) && is_linked(coord, receiver))))
            continue;
        bool dependable =
            !is_on_disk(copy) || replication_storage_works(coord, node, copy->storage);
        int rank = 1 + 8 * dependable + 4 * !is_on_disk(copy) + 2 * (node == receiver) +
                   (node != &coord->membership.archive);
        if (rank > best_rank) {
            best = (struct supplier){node->incarnation, dependable};
            best_rank = rank;
        }
    }
    return best;
}

/* Returns whether the copy is waited for. */
static bool order_copy(const struct pass *pass, struct target *target,
                       const struct share_copies *share, struct node *node, enum storage_kind kind)
{
    struct supplier supplier = find_supplier(pass->coord, target, share, node);
    const struct inventory *storage = copy_index_storage(pass->coord, node, kind);
    struct tasks *tasks = &node->storage.tasks;
    if (supplier.incarnation == 0 || (target->committed && !pass->may_repair))
        return false;
    if (tasks->copy_tasks_count < MAX_COPY_TASKS)
        tasks->copy_tasks[tasks->copy_tasks_count++] =
            (struct copy_task){share->id, supplier.incarnation, kind};
    bool awaited = supplier.dependable && (storage == NULL || inventory_is_healthy(storage));
    target->copies_awaited += awaited;
    return awaited;
}

static void survey_writer(const struct coord *coord, struct target *target)
{
    const struct checkpoint *checkpoint = target->checkpoint;
    const struct node *writer = nodes_find(coord, coord->shared_dir.writer);
    for (struct share_id id = {checkpoint->id, 0, checkpoint->files_count};
         writer != NULL && id.share < id.shares; id.share++) {
        struct share_copies share = {id, copy_index_of(coord, id)};
        target->writer_has_own |= has(&share, writer, STORAGE_NODE, COPY_IN_MEMORY, COPY_IN_MEMORY);
        target->writer_has_written |=
            has(&share, writer, STORAGE_SHARED, COPY_WRITTEN, COPY_WRITTEN);
        target->writer_has_manifest |=
            has(&share, writer, STORAGE_SHARED, COPY_DURABLE, COPY_DAMAGED);
    }
}

/* Returns false if the writer must copy the share. It gets the state's tree for the manifest only
 * with a share, so it copies the first if it has none of its own. */
static bool await_upload(const struct coord *coord, struct target *target,
                         const struct share_copies *share, struct node *writer)
{
    struct tasks *tasks = &writer->storage.tasks;
    if (target->committed || target->writer_has_manifest ||
        !replication_storage_works(coord, writer, STORAGE_SHARED))
        return false;
    EACH (copy, &share->copies, items) {
        const struct stored_copy *held = &copy->stored_copy;
        const struct node *node = copy_index_node(coord, copy);
        if (held->upload == UPLOAD_NONE || node == NULL)
            continue;
        if (held->upload == UPLOAD_DONE && share->id.share == 0 && !target->writer_has_own)
            return false;
        bool adopts = held->upload == UPLOAD_DONE && target->writer_has_written;
        if (adopts && tasks->copy_tasks_count < MAX_COPY_TASKS)
            tasks->copy_tasks[tasks->copy_tasks_count++] =
                (struct copy_task){share->id, node->incarnation, STORAGE_SHARED, held->file};
        target->copies_awaited += adopts || held->upload == UPLOAD_UNDER_WAY;
        return true;
    }
    return false;
}

static void order_copies(const struct pass *pass, struct target *target, struct share_copies *share)
{
    struct coord *coord = pass->coord;
    uint32_t start =
        share->first == NULL ? share->id.share : (uint32_t)(share->first - coord->membership.nodes);
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) && !is_draining(pass, node) &&
            has(share, node, STORAGE_NODE, COPY_UNREADABLE, COPY_DAMAGED))
            share->held += order_copy(pass, target, share, node, STORAGE_NODE);
    for (uint32_t i = 0; i < coord->membership.nodes_count && share->held < copies_wanted(pass);
         i++) {
        struct node *node = &coord->membership.nodes[(start + i) % coord->membership.nodes_count];
        if (node_is_member(node) && !is_draining(pass, node) &&
            !has(share, node, STORAGE_NODE, target->committed ? COPY_WRITTEN : COPY_IN_MEMORY,
                 COPY_DAMAGED))
            share->held += order_copy(pass, target, share, node, STORAGE_NODE);
    }
    struct node *writer = nodes_find(coord, coord->shared_dir.writer);
    if (writer != NULL && !has(share, writer, STORAGE_SHARED, COPY_WRITTEN, COPY_DURABLE) &&
        !await_upload(coord, target, share, writer))
        order_copy(pass, target, share, writer, STORAGE_SHARED);
    struct node *archive = &coord->membership.archive;
    if (node_is_member(archive) && !has(share, archive, STORAGE_NODE, COPY_WRITTEN, COPY_DURABLE))
        order_copy(pass, target, share, archive, STORAGE_NODE);
    target->copies_awaited += !target->committed && archive_is_expected(coord);
}

static uint32_t count_staying(const struct pass *pass)
{
    uint32_t count = 0;
    EACH (node, &pass->coord->membership, nodes)
        count +=
            node_is_member(node) && !is_draining(pass, node) &&
            planned_node(&pass->coord->change.current.plan, node->name, node->incarnation) != NULL;
    return count;
}

static void replicate_share(const struct pass *pass, struct target *target, uint32_t index)
{
    struct coord *coord = pass->coord;
    struct share_copies share = {{target->checkpoint->id, index, target->checkpoint->files_count}};
    share.copies = copy_index_of(coord, share.id);
    count_copies(pass, target, &share);
    order_copies(pass, target, &share);
    target->lacks_second |= share.held < copies_wanted(pass) && share.held < count_staying(pass);
    target->lacks_shared_dir |= coord->job.record.shared_dir != NULL && !share.on_shared_dir;
    target->lacks_archive |= coord->options.archive && !share.in_archive;
    /* A share that no other node can take stays on its disk. In a place, that may not last. */
    bool may_stay = pass->may_repair && (!context_has_place(coord) || share.on_shared_dir);
    if (!target->committed || share.safe > 0 || (share.held == 0 && may_stay))
        return;
    EACH (node, &coord->membership, nodes)
        if (is_draining(pass, node) && has(&share, node, STORAGE_NODE, COPY_DURABLE, COPY_DURABLE))
            node->storage.handed_on = false;
}

bool replication_order(const struct pass *pass, struct target *target)
{
    if (!target->committed)
        survey_writer(pass->coord, target);
    for (uint32_t i = 0; i < target->checkpoint->files_count; i++)
        replicate_share(pass, target, i);
    if (target->copies_awaited == 0 && target->unwritten == 0)
        manifests_order(pass->coord, target->checkpoint);
    return target->copies_awaited + target->manifests_awaited > 0;
}
