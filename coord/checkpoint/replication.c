/* Orders copies and manifests until each share of each checkpoint is on two nodes, and on the
 * shared dir or in the archive.
 *
 * Each pass starts afresh from what the nodes hold, so saving, repairing and draining are one
 * thing. A storage with a problem is still given its chores, but nobody waits for it. */
#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

enum { NODE_COPIES = 2 };

struct pass {
    struct coord *coord;
    bool anyone_stays;
    bool may_repair;
};

/* One checkpoint, and how it stands. */
struct task {
    struct checkpoint *checkpoint;
    bool committed;
    uint32_t absent, unwritten, lacks_manifest; /* Shares without any copy that has come so far. */
    uint32_t copies_awaited, manifests_awaited;
    bool lacks_second, lacks_shared_dir, lacks_archive, shared_dir_lacks_manifest, in_doubt;
};

/* One share of it. */
struct spread {
    struct share_id id;
    struct copies copies;
    uint32_t held; /* Copies on nodes that stay, or that are on their way there. */
    uint32_t safe; /* Those that are sealed. */
    bool on_shared_dir, in_archive;
    const struct node *first; /* Others are asked in turn, from here. */
};

static bool is_going(const struct pass *pass, const struct node *node)
{
    return node->state == NODE_DRAINING && pass->anyone_stays;
}

static bool is_linked(const struct coord *coord, const struct node *node)
{
    const struct plan_node *planned =
        planned_node(&coord->current.plan, node->name, node->incarnation);
    return node_is_connected(node) && planned != NULL && !planned->excluded;
}

static bool is_intact(const struct coord *coord, const struct node *node, enum storage_kind kind)
{
    return inventory_is_healthy(copy_index_storage(coord, node, kind));
}

static bool is_on_disk(const struct copy *copy)
{
    return copy->stored_copy.condition == COPY_WRITTEN ||
           copy->stored_copy.condition == COPY_DURABLE;
}

static bool has(const struct spread *spread, const struct node *node, enum storage_kind kind,
                enum condition from, enum condition to)
{
    EACH (copy, &spread->copies, items)
        if (copy->incarnation == node->incarnation && copy->storage == kind &&
            copy->stored_copy.condition >= from && copy->stored_copy.condition <= to)
            return true;
    return false;
}

/* A new share is what its own node has written, if the copies differ. */
static void learn_file(const struct coord *coord, struct task *task, const struct spread *spread)
{
    bool exists = false;
    bool written = false;
    EACH (copy, &spread->copies, items) {
        const struct node *node = copy_index_node(coord, copy);
        if (node == NULL || !stored_copy_is_usable(&copy->stored_copy))
            continue;
        exists = true;
        if (is_on_disk(copy) &&
            (!written || has(spread, node, copy->storage, COPY_IN_MEMORY, COPY_IN_MEMORY)))
            task->checkpoint->files[spread->id.share] = copy->stored_copy.file;
        written |= is_on_disk(copy);
    }
    task->absent += !exists;
    task->unwritten += !written;
}

static bool is_good(const struct task *task, const struct copy *copy)
{
    return is_on_disk(copy) ? files_equal(copy->stored_copy.file,
                                          task->checkpoint->files[copy->stored_copy.id.share])
                            : copy->stored_copy.condition == COPY_IN_MEMORY && !task->committed;
}

static bool may_return(const struct coord *coord, const struct copy *copy)
{
    const struct node *node = find_node(coord, copy->incarnation);
    return node != NULL && node != &coord->archive && node->state == NODE_DOWN &&
           coord->now_ms < node->heard_at_ms + ABSENCE_GRACE_MS && copy->storage == STORAGE_NODE &&
           copy->stored_copy.condition == COPY_DURABLE;
}

static void count_copies(const struct pass *pass, struct task *task, struct spread *spread)
{
    const struct coord *coord = pass->coord;
    bool durable = false;
    EACH (copy, &spread->copies, items) {
        const struct node *node = copy_index_node(coord, copy);
        enum condition condition = copy->stored_copy.condition;
        if (task->committed && may_return(coord, copy)) {
            task->in_doubt = true;
            spread->held++;
        }
        if (node == NULL || !is_good(task, copy) ||
            (condition != COPY_DURABLE && !is_intact(coord, node, copy->storage)) ||
            (condition == COPY_IN_MEMORY &&
             has(spread, node, STORAGE_NODE, COPY_WRITTEN, COPY_DURABLE)))
            continue;
        durable |= condition == COPY_DURABLE;
        task->copies_awaited += condition == COPY_IN_MEMORY;
        task->manifests_awaited += condition == COPY_WRITTEN;
        spread->on_shared_dir |= copy->storage == STORAGE_SHARED;
        task->shared_dir_lacks_manifest |=
            copy->storage == STORAGE_SHARED && condition != COPY_DURABLE;
        spread->in_archive |= node == &coord->archive;
        if (copy->storage == STORAGE_SHARED || node == &coord->archive || is_going(pass, node))
            continue;
        spread->held++;
        spread->safe += condition == COPY_DURABLE;
        if (spread->first == NULL)
            spread->first = node;
    }
    task->lacks_manifest += !durable;
}

struct supplier {
    uint64_t incarnation;
    bool dependable;
};

/* From memory rather than a disk, and from the node itself rather than over the network. */
static struct supplier find_supplier(const struct coord *coord, const struct task *task,
                                     const struct spread *spread, const struct node *target)
{
    struct supplier best = {0};
    int best_rank = 0;
    EACH (copy, &spread->copies, items) {
        const struct node *node = copy_index_node(coord, copy);
        bool relayed = node == &coord->archive || target == &coord->archive;
        if (node == NULL || !is_good(task, copy) ||
            (node != target && !relayed && !(is_linked(coord, node) && is_linked(coord, target))))
            continue;
        bool dependable = !is_on_disk(copy) || is_intact(coord, node, copy->storage);
        int rank = 1 + 8 * dependable + 4 * !is_on_disk(copy) + 2 * (node == target) +
                   (node != &coord->archive);
        if (rank > best_rank) {
            best = (struct supplier){node->incarnation, dependable};
            best_rank = rank;
        }
    }
    return best;
}

/* Returns whether the copy is waited for. */
static bool order(const struct pass *pass, struct task *task, const struct spread *spread,
                  struct node *node, enum storage_kind kind)
{
    struct supplier supplier = find_supplier(pass->coord, task, spread, node);
    const struct inventory *storage = copy_index_storage(pass->coord, node, kind);
    struct tasks *tasks = &node->tasks;
    if (supplier.incarnation == 0 || (task->committed && !pass->may_repair))
        return false;
    if (tasks->copy_tasks_count < MAX_COPY_TASKS)
        tasks->copy_tasks[tasks->copy_tasks_count++] =
            (struct copy_task){spread->id, supplier.incarnation, kind};
    bool awaited = supplier.dependable && (storage == NULL || inventory_is_healthy(storage));
    task->copies_awaited += awaited;
    return awaited;
}

static void order_copies(const struct pass *pass, struct task *task, struct spread *spread)
{
    struct coord *coord = pass->coord;
    uint32_t start =
        spread->first == NULL ? spread->id.share : (uint32_t)(spread->first - coord->nodes);
    EACH (node, coord, nodes)
        if (node_is_member(node) && !is_going(pass, node) &&
            has(spread, node, STORAGE_NODE, COPY_UNREADABLE, COPY_DAMAGED))
            spread->held += order(pass, task, spread, node, STORAGE_NODE);
    for (uint32_t i = 0; i < coord->nodes_count && spread->held < NODE_COPIES; i++) {
        struct node *node = &coord->nodes[(start + i) % coord->nodes_count];
        if (node_is_member(node) && !is_going(pass, node) &&
            !has(spread, node, STORAGE_NODE, task->committed ? COPY_WRITTEN : COPY_IN_MEMORY,
                 COPY_DAMAGED))
            spread->held += order(pass, task, spread, node, STORAGE_NODE);
    }
    struct node *writer = find_node(coord, coord->shared_dir.writer);
    if (writer != NULL && !has(spread, writer, STORAGE_SHARED, COPY_WRITTEN, COPY_DURABLE))
        order(pass, task, spread, writer, STORAGE_SHARED);
    struct node *archive = &coord->archive;
    if (node_is_member(archive) && !has(spread, archive, STORAGE_NODE, COPY_WRITTEN, COPY_DURABLE))
        order(pass, task, spread, archive, STORAGE_NODE);
    task->copies_awaited += !task->committed && archive_is_expected(coord);
}

static uint32_t count_staying(const struct pass *pass)
{
    uint32_t count = 0;
    EACH (node, pass->coord, nodes)
        count += node_is_member(node) && !is_going(pass, node) &&
                 planned_node(&pass->coord->current.plan, node->name, node->incarnation) != NULL;
    return count;
}

static void reconcile_share(const struct pass *pass, struct task *task, uint32_t share)
{
    struct coord *coord = pass->coord;
    struct spread spread = {{task->checkpoint->id, share, task->checkpoint->files_count}};
    spread.copies = copy_index_of(coord, spread.id);
    count_copies(pass, task, &spread);
    order_copies(pass, task, &spread);
    task->lacks_second |= spread.held < NODE_COPIES && spread.held < count_staying(pass);
    task->lacks_shared_dir |= coord->record.shared_dir != NULL && !spread.on_shared_dir;
    task->lacks_archive |= coord->options.archive && !spread.in_archive;
    if (!task->committed || spread.safe > 0 || (spread.held == 0 && pass->may_repair))
        return;
    EACH (node, coord, nodes)
        if (is_going(pass, node) && has(&spread, node, STORAGE_NODE, COPY_DURABLE, COPY_DURABLE))
            node->handed_on = false;
}

/* Each storage writes one manifest at a time. */
static void order_manifests(struct coord *coord, const struct checkpoint *checkpoint)
{
    for (uint32_t share = 0; share < checkpoint->files_count; share++) {
        struct copies copies =
            copy_index_of(coord, (struct share_id){checkpoint->id, share, checkpoint->files_count});
        EACH (copy, &copies, items) {
            struct node *node = copy_index_node(coord, copy);
            if (node == NULL || copy->stored_copy.condition != COPY_WRITTEN ||
                node->tasks.manifests[copy->storage].due)
                continue;
            __auto_type manifest_info = &node->tasks.manifests[copy->storage];
            manifest_info->due = true;
            if (saves_equal(manifest_info->id, checkpoint->id) &&
                !coord_is_due(coord, manifest_info->at_ms + HEARTBEAT_MS / 2))
                continue;
            manifest_info->id = checkpoint->id;
            manifest_info->at_ms = coord->now_ms;
            coord_send(coord, TO_NODE, node->incarnation,
                       (struct message){MSG_WRITE_MANIFEST,
                                        .manifest_info = {copy->storage,
                                                          {checkpoint->id, checkpoint->files,
                                                           checkpoint->files_count},
                                                          coord->record.spec,
                                                          coord->record.threads,
                                                          coord->record.resumed_from}});
        }
    }
}

/* Manifests come last, so that a crash seldom leaves one beside too few shares. */
static bool reconcile(const struct pass *pass, struct task *task)
{
    for (uint32_t share = 0; share < task->checkpoint->files_count; share++)
        reconcile_share(pass, task, share);
    if (task->copies_awaited == 0 && task->unwritten == 0)
        order_manifests(pass->coord, task->checkpoint);
    return task->copies_awaited + task->manifests_awaited > 0;
}

static void reconcile_committed(const struct pass *pass, struct checkpoint *checkpoint)
{
    struct coord *coord = pass->coord;
    struct task task = {checkpoint, .committed = true};
    bool busy = reconcile(pass, &task);
    coord->replication.repairing |= busy;
    if (checkpoint == checkpoints_newest(coord))
        coord->replication.lacks_shared_dir =
            task.lacks_shared_dir || task.shared_dir_lacks_manifest;
    if (pass->may_repair)
        placements_note_absence(coord, checkpoint,
                                task.lacks_manifest > 0 && task.manifests_awaited == 0);
    if (!pass->may_repair || task.in_doubt)
        return;
    if (busy || task.lacks_manifest == 0)
        placements_tell_losses(coord, checkpoint, busy,
                               !task.lacks_second && !task.lacks_shared_dir && !task.lacks_archive);
    if (!busy && task.lacks_manifest == 0)
        placements_update(coord, checkpoint);
}

static bool is_candidate(const struct coord *coord, const struct stored_copy *stored_copy)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    struct save_id id = stored_copy->id.save;
    return id.run_id == coord->record.run_id && stored_copy_is_usable(stored_copy) &&
           lineage_contains(&coord->record.lineage, id.state) &&
           (newest == NULL ||
            (save_is_older(newest->id, id) && newest->id.state.step <= id.state.step));
}

static bool is_exit_save_candidate(const struct coord *coord, const struct copy *copy)
{
    struct save_id id = copy->stored_copy.id.save;
    return is_exit_save(id) && copy->stored_copy.id.shares == 1 &&
           copy->stored_copy.condition <= COPY_WRITTEN && copy_index_node(coord, copy) != NULL &&
           lineage_contains(&coord->record.lineage, id.state) &&
           !drift_doubts(coord, id.state.step) && !save_is_corrupt(id, coord->record.corrupt) &&
           id.state.step > checkpoints_saved_step(coord);
}

/* They are committed in order, since one that is overtaken never is. */
static void reconcile_candidate(const struct pass *pass, const struct copy *first)
{
    struct coord *coord = pass->coord;
    struct replication *replication = &coord->replication;
    struct share_file files[MAX_SHARES] = {0};
    struct checkpoint checkpoint = {first->stored_copy.id.save, files,
                                    first->stored_copy.id.shares};
    struct task task = {&checkpoint};
    for (struct share_id id = {checkpoint.id, 0, checkpoint.files_count}; id.share < id.shares;
         id.share++)
        learn_file(coord, &task, &(struct spread){id, copy_index_of(coord, id)});
    if (task.absent > 0 || !drift_approves(coord, checkpoint.id))
        return;
    if (reconcile(pass, &task) || (task.lacks_manifest == 0 && replication->saving != NEVER))
        raise_to(&replication->saving, checkpoint.id.state.step);
    else if (task.lacks_manifest > 0)
        raise_to(&replication->stuck, checkpoint.id.state.step);
    else
        commit_checkpoint(coord, &checkpoint,
                          task.lacks_second ? ", with only one copy of some shares on the nodes"
                          : task.lacks_shared_dir ? ", but not in the " SHARED_DIR_NAME
                          : task.lacks_archive    ? ", but not on the coordinator's machine"
                                                  : "");
}

/* Its node seals it unbidden, and import.c then publishes it. If that disk fails, others take a
 * copy, and they seal only what they are told to. */
static void reconcile_exit_save(const struct pass *pass, const struct copy *copy)
{
    struct coord *coord = pass->coord;
    struct share_id id = copy->stored_copy.id;
    struct share_file file = {0};
    struct checkpoint checkpoint = {id.save, &file, 1};
    struct task task = {&checkpoint};
    learn_file(coord, &task, &(struct spread){id, copy_index_of(coord, id)});
    if (is_intact(coord, copy_index_node(coord, copy), copy->storage))
        order_manifests(coord, &checkpoint);
    else
        reconcile(pass, &task);
    /* Even if no disk works, since nobody else has this state. */
    raise_to(&coord->replication.saving, id.save.state.step);
}

static void reconcile_candidates(const struct pass *pass)
{
    struct coord *coord = pass->coord;
    struct save_id last = {0};
    /* The final plan rests on the newest checkpoint, which must stay the newest. */
    if (coord->resume_from != 0 || coord->database_problem != NULL ||
        coord->record.spec.total_steps == 0 ||
        (job_has_ended(coord->outcome) && coord->ends_with_state))
        return;
    EACH (copy, &coord->copy_index, items) {
        if (is_exit_save_candidate(coord, copy))
            reconcile_exit_save(pass, copy);
        if (coord->current.plan.number == 0 || saves_equal(copy->stored_copy.id.save, last) ||
            !is_candidate(coord, &copy->stored_copy))
            continue;
        last = copy->stored_copy.id.save;
        reconcile_candidate(pass, copy);
    }
}

static uint64_t digest_copy_tasks(const struct tasks *tasks)
{
    uint64_t digest = 0;
    EACH (copy_task, tasks, copy_tasks)
        digest = 31 * digest + codec_digest(&copy_task_schema, copy_task);
    return digest;
}

static struct pass begin_pass(struct coord *coord)
{
    struct error why_not;
    bool searched = copy_index_is_complete(coord, true, &why_not);
    bool known = coord->current.plan.number != 0 && searched;
    struct pass pass = {coord, .may_repair = known && coord->started &&
                                             coord->now_ms >= coord->leases.verifying_until_ms};
    EACH_WITH_DISK (node, coord) {
        pass.anyone_stays |=
            node_is_member(node) && node->state == NODE_UP && node != &coord->archive;
        node->handed_on = node->state == NODE_DRAINING;
        node->tasks.copy_tasks_count = 0;
        node->tasks.manifests[STORAGE_NODE].due = node->tasks.manifests[STORAGE_SHARED].due = false;
    }
    coord->replication =
        (struct replication){coord->now_ms + HEARTBEAT_MS, NEVER, NEVER,
                             .repairing = !pass.may_repair && coord->started, .searched = searched};
    return pass;
}

void replication_advance(struct coord *coord)
{
    if (coord->replication.closed || !coord_is_due(coord, coord->replication.due_ms))
        return;
    const struct checkpoint *newest = checkpoints_newest(coord);
    /* A lower --keep takes effect once the newest is known to load, even if no disk has room. */
    if (newest != NULL && (coord->head > newest->id.state.step || coord->outcome == JOB_FINISHED))
        checkpoints_trim(coord);
    drift_compare_files(coord);
    struct pass pass = begin_pass(coord);
    reconcile_candidates(&pass);
    import_take_durable(coord);
    for (uint32_t i = coord->record.checkpoints_count; i > 0; i--) {
        struct checkpoint *checkpoint = &coord->record.checkpoints[i - 1];
        reconcile_committed(&pass, checkpoint);
        if (checkpoint->told_gone && checkpoints_saved_step(coord) > checkpoint->id.state.step)
            checkpoints_drop(coord, checkpoint);
    }
    EACH_WITH_DISK (node, coord) {
        uint64_t digest = digest_copy_tasks(&node->tasks);
        if (node_is_member(node) && digest != node->tasks.told)
            send_heartbeat_reply(coord, node);
        node->tasks.told = digest;
    }
}

bool replication_may_find_more(const struct coord *coord)
{
    return coord->head > checkpoints_saved_step(coord) && !coord->replication.searched;
}

/* A job that has finished leaves every checkpoint checked and whole. A stop does not wait for that.
 * Nor does a job without a base, such as a group: brokers check nothing for it. */
bool replication_is_idle(const struct coord *coord)
{
    if (coord->outcome != JOB_FINISHED || coord->current.plan.base.plan == 0)
        return coord->replication.saving == NEVER;
    EACH (copy, &coord->copy_index, items)
        if (!copy->stored_copy.checked &&
            is_intact(coord, copy_index_node(coord, copy), copy->storage))
            return false;
    return !coord->replication.repairing;
}
