/* Orders copies and manifests until each share of each checkpoint is on two nodes, and on the
 * volume or in the archive.
 *
 * Each round starts afresh from what the nodes hold, so saving, repairing and draining are one
 * thing. A depot with a problem is still given its chores, but nobody waits for it. */
#include <stdlib.h>

#include "common/must.h"
#include "coord/core.h"

enum { NODE_COPIES = 2 };

struct round {
    struct coord *coord;
    bool anyone_stays;
    bool may_mend;
};

/* One checkpoint, and how it stands. */
struct task {
    struct checkpoint *checkpoint;
    bool published;
    uint32_t absent, unwritten, unsealed; /* Shares without any copy that has come so far. */
    uint32_t copies_awaited, seals_awaited;
    bool lacks_second, lacks_volume, lacks_archive, volume_unsealed, in_doubt;
};

/* One share of it. */
struct spread {
    struct share_id id;
    struct copies copies;
    uint32_t held; /* Copies on nodes that stay, or that are on their way there. */
    uint32_t safe; /* Those that are sealed. */
    bool on_volume, in_archive;
    const struct node *first; /* Others are asked in turn, from here. */
};

static bool is_going(const struct round *round, const struct node *node)
{
    return node->state == NODE_DRAINING && round->anyone_stays;
}

static bool is_linked(const struct coord *coord, const struct node *node)
{
    const struct plan_node *planned =
        planned_node(&coord->current.plan, node->name, node->incarnation);
    return node_is_connected(node) && planned != NULL && !planned->excluded;
}

static bool is_sound(const struct coord *coord, const struct node *node, enum depot_kind kind)
{
    return inventory_is_sound(census_depot(coord, node, kind));
}

static bool is_on_disk(const struct copy *copy)
{
    return copy->holding.condition == COPY_WRITTEN || copy->holding.condition == COPY_SEALED;
}

static bool has(const struct spread *spread, const struct node *node, enum depot_kind kind,
                enum condition from, enum condition to)
{
    EACH (copy, &spread->copies, items)
        if (copy->incarnation == node->incarnation && copy->depot == kind &&
            copy->holding.condition >= from && copy->holding.condition <= to)
            return true;
    return false;
}

/* A new share is what its own node has written, if the copies differ. */
static void learn_file(const struct coord *coord, struct task *task, const struct spread *spread)
{
    bool exists = false;
    bool written = false;
    EACH (copy, &spread->copies, items) {
        const struct node *node = census_node(coord, copy);
        if (node == NULL || !holding_is_usable(&copy->holding))
            continue;
        exists = true;
        if (is_on_disk(copy) &&
            (!written || has(spread, node, copy->depot, COPY_IN_MEMORY, COPY_IN_MEMORY)))
            task->checkpoint->files[spread->id.share] = copy->holding.file;
        written |= is_on_disk(copy);
    }
    task->absent += !exists;
    task->unwritten += !written;
}

static bool is_good(const struct task *task, const struct copy *copy)
{
    return is_on_disk(copy)
               ? files_equal(copy->holding.file, task->checkpoint->files[copy->holding.id.share])
               : copy->holding.condition == COPY_IN_MEMORY && !task->published;
}

static bool may_return(const struct coord *coord, const struct copy *copy)
{
    const struct node *node = members_find(coord, copy->incarnation);
    return node != NULL && node != &coord->archive && node->state == NODE_DOWN &&
           coord->now_ms < node->heard_at_ms + ABSENCE_GRACE_MS && copy->depot == DEPOT_NODE &&
           copy->holding.condition == COPY_SEALED;
}

static void count_copies(const struct round *round, struct task *task, struct spread *spread)
{
    const struct coord *coord = round->coord;
    bool sealed = false;
    EACH (copy, &spread->copies, items) {
        const struct node *node = census_node(coord, copy);
        enum condition condition = copy->holding.condition;
        if (task->published && may_return(coord, copy)) {
            task->in_doubt = true;
            spread->held++;
        }
        if (node == NULL || !is_good(task, copy) ||
            (condition != COPY_SEALED && !is_sound(coord, node, copy->depot)) ||
            (condition == COPY_IN_MEMORY &&
             has(spread, node, DEPOT_NODE, COPY_WRITTEN, COPY_SEALED)))
            continue;
        sealed |= condition == COPY_SEALED;
        task->copies_awaited += condition == COPY_IN_MEMORY;
        task->seals_awaited += condition == COPY_WRITTEN;
        spread->on_volume |= copy->depot == DEPOT_VOLUME;
        task->volume_unsealed |= copy->depot == DEPOT_VOLUME && condition != COPY_SEALED;
        spread->in_archive |= node == &coord->archive;
        if (copy->depot == DEPOT_VOLUME || node == &coord->archive || is_going(round, node))
            continue;
        spread->held++;
        spread->safe += condition == COPY_SEALED;
        if (spread->first == NULL)
            spread->first = node;
    }
    task->unsealed += !sealed;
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
        const struct node *node = census_node(coord, copy);
        bool relayed = node == &coord->archive || target == &coord->archive;
        if (node == NULL || !is_good(task, copy) ||
            (node != target && !relayed && !(is_linked(coord, node) && is_linked(coord, target))))
            continue;
        bool dependable = !is_on_disk(copy) || is_sound(coord, node, copy->depot);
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
static bool order(const struct round *round, struct task *task, const struct spread *spread,
                  struct node *node, enum depot_kind kind)
{
    struct supplier supplier = find_supplier(round->coord, task, spread, node);
    const struct inventory *depot = census_depot(round->coord, node, kind);
    struct duties *duties = &node->duties;
    if (supplier.incarnation == 0 || (task->published && !round->may_mend))
        return false;
    if (duties->chores_count < MAX_CHORES)
        duties->chores[duties->chores_count++] =
            (struct chore){spread->id, supplier.incarnation, kind};
    bool awaited = supplier.dependable && (depot == NULL || inventory_is_sound(depot));
    task->copies_awaited += awaited;
    return awaited;
}

static void order_copies(const struct round *round, struct task *task, struct spread *spread)
{
    struct coord *coord = round->coord;
    uint32_t start =
        spread->first == NULL ? spread->id.share : (uint32_t)(spread->first - coord->nodes);
    EACH (node, coord, nodes)
        if (node_is_member(node) && !is_going(round, node) &&
            has(spread, node, DEPOT_NODE, COPY_UNREADABLE, COPY_DAMAGED))
            spread->held += order(round, task, spread, node, DEPOT_NODE);
    for (uint32_t i = 0; i < coord->nodes_count && spread->held < NODE_COPIES; i++) {
        struct node *node = &coord->nodes[(start + i) % coord->nodes_count];
        if (node_is_member(node) && !is_going(round, node) &&
            !has(spread, node, DEPOT_NODE, task->published ? COPY_WRITTEN : COPY_IN_MEMORY,
                 COPY_DAMAGED))
            spread->held += order(round, task, spread, node, DEPOT_NODE);
    }
    struct node *keeper = members_find(coord, coord->volume.keeper);
    if (keeper != NULL && !has(spread, keeper, DEPOT_VOLUME, COPY_WRITTEN, COPY_SEALED))
        order(round, task, spread, keeper, DEPOT_VOLUME);
    struct node *archive = &coord->archive;
    if (node_is_member(archive) && !has(spread, archive, DEPOT_NODE, COPY_WRITTEN, COPY_SEALED))
        order(round, task, spread, archive, DEPOT_NODE);
    task->copies_awaited += !task->published && archive_is_expected(coord);
}

static uint32_t count_staying(const struct round *round)
{
    uint32_t count = 0;
    EACH (node, round->coord, nodes)
        count += node_is_member(node) && !is_going(round, node) &&
                 planned_node(&round->coord->current.plan, node->name, node->incarnation) != NULL;
    return count;
}

static void tend_share(const struct round *round, struct task *task, uint32_t share)
{
    struct coord *coord = round->coord;
    struct spread spread = {{task->checkpoint->id, share, task->checkpoint->files_count}};
    spread.copies = census_of(coord, spread.id);
    count_copies(round, task, &spread);
    order_copies(round, task, &spread);
    task->lacks_second |= spread.held < NODE_COPIES && spread.held < count_staying(round);
    task->lacks_volume |= coord->record.volume != NULL && !spread.on_volume;
    task->lacks_archive |= coord->options.archive && !spread.in_archive;
    if (!task->published || spread.safe > 0 || (spread.held == 0 && round->may_mend))
        return;
    EACH (node, coord, nodes)
        if (is_going(round, node) && has(&spread, node, DEPOT_NODE, COPY_SEALED, COPY_SEALED))
            node->handed_on = false;
}

/* Each depot writes one manifest at a time. */
static void order_seals(struct coord *coord, const struct checkpoint *checkpoint)
{
    for (uint32_t share = 0; share < checkpoint->files_count; share++) {
        struct copies copies =
            census_of(coord, (struct share_id){checkpoint->id, share, checkpoint->files_count});
        EACH (copy, &copies, items) {
            struct node *node = census_node(coord, copy);
            if (node == NULL || copy->holding.condition != COPY_WRITTEN ||
                node->duties.seals[copy->depot].due)
                continue;
            __auto_type seal = &node->duties.seals[copy->depot];
            seal->due = true;
            if (saves_equal(seal->id, checkpoint->id) &&
                !coord_is_due(coord, seal->at_ms + HEARTBEAT_MS / 2))
                continue;
            seal->id = checkpoint->id;
            seal->at_ms = coord->now_ms;
            coord_send(coord, TO_NODE, node->incarnation,
                       (struct message){MSG_SEAL, .seal = {copy->depot,
                                                           {checkpoint->id, checkpoint->files,
                                                            checkpoint->files_count},
                                                           coord->record.spec,
                                                           coord->record.threads,
                                                           coord->record.resumed_from}});
        }
    }
}

/* Manifests come last, so that a crash seldom leaves one beside too few shares. */
static bool tend(const struct round *round, struct task *task)
{
    for (uint32_t share = 0; share < task->checkpoint->files_count; share++)
        tend_share(round, task, share);
    if (task->copies_awaited == 0 && task->unwritten == 0)
        order_seals(round->coord, task->checkpoint);
    return task->copies_awaited + task->seals_awaited > 0;
}

static void tend_published(const struct round *round, struct checkpoint *checkpoint)
{
    struct coord *coord = round->coord;
    struct task task = {checkpoint, .published = true};
    bool busy = tend(round, &task);
    coord->outlook.mending |= busy;
    if (checkpoint == publish_newest(coord))
        coord->outlook.lacks_volume = task.lacks_volume || task.volume_unsealed;
    if (round->may_mend)
        placements_note_absence(coord, checkpoint, task.unsealed > 0 && task.seals_awaited == 0);
    if (!round->may_mend || task.in_doubt)
        return;
    if (busy || task.unsealed == 0)
        placements_tell_losses(coord, checkpoint, busy,
                               !task.lacks_second && !task.lacks_volume && !task.lacks_archive);
    if (!busy && task.unsealed == 0)
        placements_update(coord, checkpoint);
}

static bool is_candidate(const struct coord *coord, const struct holding *holding)
{
    const struct checkpoint *newest = publish_newest(coord);
    struct save_id id = holding->id.save;
    return id.series == coord->record.series && holding_is_usable(holding) &&
           lineage_holds(&coord->record.lineage, id.state) &&
           (newest == NULL ||
            (save_is_older(newest->id, id) && newest->id.state.step <= id.state.step));
}

static bool is_parting_candidate(const struct coord *coord, const struct copy *copy)
{
    struct save_id id = copy->holding.id.save;
    return save_is_parting(id) && copy->holding.id.shares == 1 &&
           copy->holding.condition <= COPY_WRITTEN && census_node(coord, copy) != NULL &&
           lineage_holds(&coord->record.lineage, id.state) && !drift_doubts(coord, id.state.step) &&
           !save_is_spoilt(id, coord->record.spoilt) && id.state.step > publish_saved_step(coord);
}

/* They are published in order, since one that is overtaken never is. */
static void tend_candidate(const struct round *round, const struct copy *first)
{
    struct coord *coord = round->coord;
    struct outlook *outlook = &coord->outlook;
    struct share_file files[MAX_SHARES] = {0};
    struct checkpoint checkpoint = {first->holding.id.save, files, first->holding.id.shares};
    struct task task = {&checkpoint};
    for (struct share_id id = {checkpoint.id, 0, checkpoint.files_count}; id.share < id.shares;
         id.share++)
        learn_file(coord, &task, &(struct spread){id, census_of(coord, id)});
    if (task.absent > 0 || !drift_approves(coord, checkpoint.id))
        return;
    if (tend(round, &task) || (task.unsealed == 0 && outlook->saving != NEVER))
        raise_to(&outlook->saving, checkpoint.id.state.step);
    else if (task.unsealed > 0)
        raise_to(&outlook->stuck, checkpoint.id.state.step);
    else
        publish(coord, &checkpoint,
                task.lacks_second    ? ", with only one copy of some shares on the nodes"
                : task.lacks_volume  ? ", but not in the " VOLUME_NAME
                : task.lacks_archive ? ", but not on the coordinator's machine"
                                     : "");
}

/* Its node seals it unbidden, and adoption.c then publishes it. If that disk fails, others take a
 * copy, and they seal only what they are told to. */
static void tend_parting(const struct round *round, const struct copy *copy)
{
    struct coord *coord = round->coord;
    struct share_id id = copy->holding.id;
    struct share_file file = {0};
    struct checkpoint checkpoint = {id.save, &file, 1};
    struct task task = {&checkpoint};
    learn_file(coord, &task, &(struct spread){id, census_of(coord, id)});
    if (is_sound(coord, census_node(coord, copy), copy->depot))
        order_seals(coord, &checkpoint);
    else
        tend(round, &task);
    /* Even if no disk works, since nobody else has this state. */
    raise_to(&coord->outlook.saving, id.save.state.step);
}

static void tend_candidates(const struct round *round)
{
    struct coord *coord = round->coord;
    struct save_id last = {0};
    /* The final plan rests on the newest checkpoint, which must stay the newest. */
    if (coord->resume_from != 0 || coord->database_problem != NULL ||
        coord->record.spec.total_steps == 0 ||
        (job_has_ended(coord->outcome) && coord->ends_with_state))
        return;
    EACH (copy, &coord->census, items) {
        if (is_parting_candidate(coord, copy))
            tend_parting(round, copy);
        if (coord->current.plan.number == 0 || saves_equal(copy->holding.id.save, last) ||
            !is_candidate(coord, &copy->holding))
            continue;
        last = copy->holding.id.save;
        tend_candidate(round, copy);
    }
}

static uint64_t digest_chores(const struct duties *duties)
{
    uint64_t digest = 0;
    EACH (chore, duties, chores)
        digest = 31 * digest + codec_digest(&chore_schema, chore);
    return digest;
}

static struct round begin_round(struct coord *coord)
{
    struct error why_not;
    bool searched = census_is_complete(coord, true, &why_not);
    bool known = coord->current.plan.number != 0 && searched;
    struct round round = {coord, .may_mend = known && coord->started &&
                                             coord->now_ms >= coord->leases.verifying_until_ms};
    EACH_WITH_DISK (node, coord) {
        round.anyone_stays |=
            node_is_member(node) && node->state == NODE_UP && node != &coord->archive;
        node->handed_on = node->state == NODE_DRAINING;
        node->duties.chores_count = 0;
        node->duties.seals[DEPOT_NODE].due = node->duties.seals[DEPOT_VOLUME].due = false;
    }
    coord->outlook =
        (struct outlook){coord->now_ms + HEARTBEAT_MS, NEVER, NEVER,
                         .mending = !round.may_mend && coord->started, .searched = searched};
    return round;
}

void copies_advance(struct coord *coord)
{
    if (coord->outlook.closed || !coord_is_due(coord, coord->outlook.due_ms))
        return;
    const struct checkpoint *newest = publish_newest(coord);
    /* A lower --keep takes effect once the newest is known to load, even if no disk has room. */
    if (newest != NULL && (coord->head > newest->id.state.step || coord->outcome == JOB_FINISHED))
        publish_trim(coord);
    drift_compare_files(coord);
    struct round round = begin_round(coord);
    tend_candidates(&round);
    adoption_take_sealed(coord);
    for (uint32_t i = coord->record.checkpoints_count; i > 0; i--) {
        struct checkpoint *checkpoint = &coord->record.checkpoints[i - 1];
        tend_published(&round, checkpoint);
        if (checkpoint->told_gone && publish_saved_step(coord) > checkpoint->id.state.step)
            publish_drop(coord, checkpoint);
    }
    EACH_WITH_DISK (node, coord) {
        uint64_t digest = digest_chores(&node->duties);
        if (node_is_member(node) && digest != node->duties.told)
            members_guide(coord, node);
        node->duties.told = digest;
    }
}

bool copies_may_turn_up(const struct coord *coord)
{
    return coord->head > publish_saved_step(coord) && !coord->outlook.searched;
}

/* A job that has finished leaves every checkpoint checked and whole. A stop does not wait for that.
 * Nor does a job without a base, such as a group: brokers check nothing for it. */
bool copies_are_at_rest(const struct coord *coord)
{
    if (coord->outcome != JOB_FINISHED || coord->current.plan.base.plan == 0)
        return coord->outlook.saving == NEVER;
    EACH (copy, &coord->census, items)
        if (!copy->holding.checked && is_sound(coord, census_node(coord, copy), copy->depot))
            return false;
    return !coord->outlook.mending;
}
