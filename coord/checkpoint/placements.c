#include "coord/checkpoint/placements.h"

#include <string.h>

#include "common/util/xalloc.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/kind.h"
#include "coord/membership/nodes.h"
#include "coord/membership/servers.h"

static const char *name_of(const struct coord *coord, const struct copy *copy)
{
    const struct node *node = copy_index_node(coord, copy);
    return placement_name(node->name, copy->storage, &node->heartbeat->storages[copy->storage],
                          copy->stored_copy.folder);
}

static struct placement *find(const struct checkpoint *checkpoint, const char *name)
{
    EACH (placement, checkpoint, placements)
        if (strcmp(placement->name, name) == 0)
            return placement;
    return NULL;
}

/* Returns a checkpoint in which only the placements are set, as the copy index has them now. */
static struct checkpoint find_placements(const struct coord *coord,
                                         const struct checkpoint *checkpoint)
{
    struct checkpoint found = {0};
    for (struct share_id id = {checkpoint->id, 0, checkpoint->files_count}; id.share < id.shares;
         id.share++) {
        struct copies copies = copy_index_of(coord, id);
        EACH (copy, &copies, items) {
            if (!copy_index_counts(coord, copy, checkpoint))
                continue;
            struct placement *placement = find(&found, name_of(coord, copy));
            if (placement == NULL)
                (placement = APPEND(&found, placements))->name =
                    xformat("%s", name_of(coord, copy));
            placement->shares |= (uint64_t)1 << id.share;
        }
    }
    return found;
}

static uint64_t shares_at(const struct checkpoint *checkpoint, const char *name)
{
    const struct placement *placement = find(checkpoint, name);
    return placement == NULL ? 0 : placement->shares;
}

static bool was_meant_to_go(const struct coord *coord, const char *name)
{
    EACH (node, &coord->membership, nodes)
        if (strcmp(node->name, name) == 0)
            return node->state == NODE_LEFT || node->state == NODE_DRAINING;
    return (strcmp(name, SHARED_DIR_NAME) == 0 && coord->job.record.shared_dir == NULL) ||
           (strcmp(name, ARCHIVE_NAME) == 0 && !coord->options.archive);
}

static bool has_been_searched(const struct coord *coord, const char *name)
{
    EACH_WITH_DISK (node, coord) {
        for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++) {
            const struct inventory *storage = copy_index_storage(coord, node, kind);
            for (uint32_t i = 0; storage != NULL && storage->scanned && i < storage->folders_count;
                 i++)
                if (strcmp(name, placement_name(node->name, kind, storage, i)) == 0)
                    return true;
        }
    }
    return false;
}

static bool may_come_back(const struct coord *coord, const char *name)
{
    bool known = false;
    EACH (node, &coord->membership, nodes)
        known |= strcmp(node->name, name) == 0;
    bool dropped_shared_dir = !known && was_meant_to_go(coord, name);
    return !has_been_searched(coord, name) && !dropped_shared_dir &&
           (known || !coord->options.one_machine);
}

/* A node that is away or has drained stays in the record for each share that lacks two other
 * copies, since a single one may turn out to be damaged. A place always stays. */
static void keep_absent(const struct coord *coord, const struct checkpoint *checkpoint,
                        struct checkpoint *found)
{
    uint64_t once = 0;
    uint64_t twice = 0;
    EACH (placement, found, placements) {
        twice |= once & placement->shares;
        once |= placement->shares;
    }
    EACH (placement, checkpoint, placements) {
        bool is_place = context_has_place(coord) && strcmp(placement->name, SHARED_DIR_NAME) == 0;
        uint64_t shares = is_place ? placement->shares : placement->shares & ~twice;
        if (shares != 0 && may_come_back(coord, placement->name))
            *APPEND(found, placements) = (struct placement){xformat("%s", placement->name), shares};
    }
}

void placements_update(struct coord *coord, struct checkpoint *checkpoint)
{
    struct checkpoint found = find_placements(coord, checkpoint);
    keep_absent(coord, checkpoint, &found);
    bool same = found.placements_count == checkpoint->placements_count;
    EACH (placement, &found, placements)
        same &= shares_at(checkpoint, placement->name) == placement->shares;
    checkpoints_set_placements(coord, checkpoint, &found, !same);
}

bool placements_lack_a_share(const struct coord *coord, const struct checkpoint *checkpoint)
{
    EACH (placement, checkpoint, placements)
        if (!has_been_searched(coord, placement->name))
            return false;
    for (struct share_id id = {checkpoint->id, 0, checkpoint->files_count}; id.share < id.shares;
         id.share++)
        if (copy_index_of(coord, id).items_count == 0)
            return true;
    return false;
}

static bool anyone_has_state(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes) {
        if (node_is_member(node) && kind_of_job(coord)->state_on_servers && servers_are_open(coord))
            return true;
        EACH (worker, node->heartbeat, workers)
            if (node_is_member(node) && lineage_contains(&coord->job.record.lineage, worker->holds))
                return true;
    }
    return false;
}

void placements_note_absence(struct coord *coord, struct checkpoint *checkpoint, bool absent)
{
    if (!absent) {
        checkpoint->gone_since_ms = 0;
        checkpoint->told_gone = false;
        return;
    }
    if (job_has_ended(coord->job.outcome) || !anyone_has_state(coord))
        return;
    if (checkpoint->gone_since_ms == 0)
        checkpoint->gone_since_ms = coord->now_ms;
    if (checkpoint->told_gone ||
        !context_is_due(coord, checkpoint->gone_since_ms + ABSENCE_GRACE_MS))
        return;
    checkpoint->told_gone = true;
    events_emit(
        coord, EVENT_CHECKPOINT_PROBLEM, NULL, NULL,
        "the checkpoint of step %" PRIu64 " is gone: a share is lost or damaged in every copy%s",
        checkpoint->id.state.step,
        checkpoints_saved_step(coord) >= checkpoint->id.state.step ? ". A later one takes its place"
                                                                   : ". A new one is being saved");
}

static void list_name(struct strbuf *list, const char *name)
{
    strbuf_set(list, "%s%s%s%s", list->text, list->text[0] == '\0' ? "" : " and ",
               name[0] == '-' ? "the " : "", name);
}

void placements_report_losses(struct coord *coord, struct checkpoint *checkpoint, bool repairing,
                              bool whole)
{
    uint64_t step = checkpoint->id.state.step;
    struct checkpoint found = find_placements(coord, checkpoint);
    struct strbuf names = {""};
    unsigned lost = 0;
    /* In a place, nodes' disks are scratch, and new ones are the rule. */
    bool is_safe = context_has_place(coord) && checkpoint_is_on_shared_dir(checkpoint) &&
                   shares_at(&found, SHARED_DIR_NAME) == shares_at(checkpoint, SHARED_DIR_NAME);
    if (!repairing)
        keep_absent(coord, checkpoint, &found);
    EACH (placement, checkpoint, placements) {
        uint64_t shares = placement->shares & ~shares_at(&found, placement->name);
        if (shares == 0 || is_safe || was_meant_to_go(coord, placement->name))
            continue;
        lost += (unsigned)__builtin_popcountll(shares);
        list_name(&names, placement->name);
    }
    checkpoints_free_placements(&found);
    if (lost > 0 && !checkpoint->repairing)
        events_emit(coord, EVENT_CHECKPOINT_PROBLEM, NULL, NULL,
                    "the checkpoint of step %" PRIu64 " has lost %u cop%s of shares, with %s; %s",
                    step, lost, lost == 1 ? "y" : "ies", names.text,
                    repairing ? "repairing it from the others" : "the others are enough");
    if (checkpoint->repairing && !repairing)
        events_emit(coord, EVENT_CHECKPOINT_REPAIRED, NULL, NULL,
                    "the checkpoint of step %" PRIu64 " has been repaired%s", step,
                    whole ? "" : ", as far as the disks allow");
    checkpoint->repairing = repairing && (checkpoint->repairing || lost > 0);
}

bool placements_explain_absence(const struct coord *coord, const struct checkpoint *checkpoint,
                                uint32_t share, struct strbuf *reason)
{
    struct copies copies =
        copy_index_of(coord, (struct share_id){checkpoint->id, share, checkpoint->files_count});
    struct strbuf names = {""};
    struct strbuf searched = {""};
    bool damaged = false;
    bool may_turn_up = false;
    EACH (copy, &copies, items) {
        if (copy_index_node(coord, copy) == NULL)
            continue;
        damaged |= copy->stored_copy.condition == COPY_DAMAGED ||
                   copy->stored_copy.condition == COPY_DURABLE;
        may_turn_up |= copy->stored_copy.condition == COPY_UNREADABLE ||
                       copy->stored_copy.condition == COPY_WRITTEN;
    }
    EACH (placement, checkpoint, placements) {
        if ((placement->shares >> share & 1) == 0)
            continue;
        list_name(has_been_searched(coord, placement->name) ? &searched : &names, placement->name);
    }
    may_turn_up |= names.text[0] != '\0';
    if (names.text[0] == '\0')
        names = searched;
    strbuf_set(reason,
               "waiting for share %u of %u of the checkpoint of step %" PRIu64
               "%s%s; start a node whose folder has it",
               share, checkpoint->files_count, checkpoint->id.state.step,
               names.text[0] == '\0' ? "" : ", last seen with ", names.text);
    if (coord->job.record.shared_dir == NULL &&
        (shares_at(checkpoint, SHARED_DIR_NAME) >> share & 1) != 0)
        strbuf_set(reason, "%s, or give the coordinator that " SHARED_DIR_NAME " again",
                   reason->text);
    const struct checkpoint *older = NULL;
    EACH (other, &coord->job.record, checkpoints)
        if (other < checkpoint && copy_index_has_whole(coord, other))
            older = other;
    if (older != NULL)
        strbuf_set(reason, "%s, or start the job again with --resume-from %" PRIu64, reason->text,
                   older->id.state.step);
    return may_turn_up || !damaged;
}
