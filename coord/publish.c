/* Checkpoints: once every share is on a disk its holders write the manifest, and once each has
 * done so it is published. */
#include <stdlib.h>
#include <string.h>

#include "common/must.h"
#include "coord/core.h"

/* After this many checkpoints without a skip, saves are tried twice as often again. */
enum { SAVES_BEFORE_SPEEDING_UP = 4 };

const struct checkpoint *publish_newest(const struct coord *coord)
{
    const struct record *record = &coord->record;
    return record->checkpoints_count == 0 ? NULL
                                          : &record->checkpoints[record->checkpoints_count - 1];
}

const struct node *publish_holder(const struct coord *coord, const struct checkpoint *checkpoint,
                                  uint32_t share, bool *damaged)
{
    struct share_id id = {checkpoint->id, share, checkpoint->files_count};
    *damaged = false;
    EACH (node, coord, nodes) {
        EACH (holding, node->report, holdings) {
            if (!node_is_member(node) || !shares_equal(holding->id, id))
                continue;
            if (!holding->damaged && holding->file.hash == checkpoint->files[share].hash)
                return node;
            *damaged = true;
        }
    }
    return NULL;
}

void publish_withdraw_above(struct coord *coord, uint64_t step)
{
    struct record *record = &coord->record;
    while (record->checkpoints_count > 0 && publish_newest(coord)->id.state.step > step)
        free(record->checkpoints[--record->checkpoints_count].files);
}

static void publish(struct coord *coord, struct checkpoint checkpoint)
{
    struct record *record = &coord->record;
    uint64_t step = checkpoint.id.state.step;
    const struct checkpoint *newest = publish_newest(coord);
    /* A change of plan can save one state twice. */
    bool again = newest != NULL && newest->id.state.step == step;
    if (again)
        free(record->checkpoints[--record->checkpoints_count].files);
    checkpoint.files =
        must_copy(checkpoint.files, checkpoint.files_count, sizeof *checkpoint.files);
    *APPEND(record, checkpoints) = checkpoint;
    while (record->checkpoints_count > coord->options.keep) {
        free(record->checkpoints[0].files);
        memmove(record->checkpoints, record->checkpoints + 1,
                --record->checkpoints_count * sizeof checkpoint);
    }
    coord_revise(coord);
    coord->save_due_ms = coord->now_ms + coord->options.checkpoint_interval_ms;
    if (coord->save_every > coord->options.checkpoint_every &&
        ++coord->saves_in_time == SAVES_BEFORE_SPEEDING_UP) {
        coord->save_every /= 2;
        coord->saves_in_time = 0;
    }
    if (!again)
        coord_event(coord, EVENT_CHECKPOINT, NULL, NULL, "saved a checkpoint at step %" PRIu64,
                    step);
}

static bool is_candidate(const struct coord *coord, const struct holding *holding)
{
    const struct checkpoint *newest = publish_newest(coord);
    struct save_id id = holding->id.save;
    return id.epoch == coord->record.epoch && !holding->damaged &&
           holding->id.shares <= MAX_SHARES && holding->id.share < holding->id.shares &&
           lineage_holds(&coord->record.lineage, id.state) &&
           (newest == NULL ||
            (save_is_older(newest->id, id) && newest->id.state.step <= id.state.step));
}

struct tally {
    struct share_file files[MAX_SHARES];
    const struct node *unsealed[MAX_SHARES];
    bool found[MAX_SHARES];
    uint32_t count;
    bool layouts_differ;
};

static void count_shares(const struct coord *coord, const struct holding *like, struct tally *tally)
{
    EACH (node, coord, nodes) {
        EACH (holding, node->report, holdings) {
            uint32_t share = holding->id.share;
            if (!node_is_up(node) || holding->damaged || share >= like->id.shares ||
                !shares_equal(holding->id,
                              (struct share_id){like->id.save, share, like->id.shares}) ||
                tally->found[share])
                continue;
            tally->found[share] = true;
            tally->files[share] = holding->file;
            tally->unsealed[share] = holding->sealed ? NULL : node;
            tally->layouts_differ |= holding->layout != like->layout;
            tally->count++;
        }
    }
}

/* True while its manifests are being written. */
static bool pursue(struct coord *coord, const struct holding *holding)
{
    struct tally tally = {0};
    count_shares(coord, holding, &tally);
    if (tally.count < holding->id.shares)
        return false;
    if (tally.layouts_differ) {
        coord_conclude(coord, JOB_FAILED, false,
                       "the workers' states hold different tensors, so they cannot be saved; "
                       "describe the same state on every worker");
        return false;
    }
    struct checkpoint checkpoint = {holding->id.save, tally.files, tally.count};
    const struct node *asked = NULL;
    for (uint32_t share = 0; share < tally.count; share++) {
        if (tally.unsealed[share] == NULL || tally.unsealed[share] == asked)
            continue;
        asked = tally.unsealed[share];
        coord_send(coord, TO_NODE, asked->incarnation,
                   (struct message){MSG_SEAL, .seal = {checkpoint, coord->record.spec}});
    }
    if (asked == NULL)
        publish(coord, checkpoint);
    return asked != NULL;
}

/* Nodes that each skipped by themselves might never all write their shares of one step. */
static void slow_down_for(struct coord *coord, const struct node *node)
{
    const struct plan *plan = &coord->current.plan;
    if (plan->save_every == 0 || plan->save_every != coord->save_every ||
        node->report->skipped_save != plan->number || coord->save_every > MAX_BYTES)
        return;
    coord->save_every *= 2;
    coord->saves_in_time = 0;
    coord_event(coord, EVENT_CHECKPOINT_PROBLEM, node->name, NULL,
                "the disk of %s cannot keep up, so checkpoints are skipped: for now one is saved "
                "every %" PRIu64 " steps",
                node->name, coord->save_every);
}

void publish_on_report(struct coord *coord, const struct node *node)
{
    struct save_id last = {0};
    bool sealing = false;
    slow_down_for(coord, node);
    /* The final plan rests on the newest checkpoint, which must stay the newest. */
    if (job_has_ended(coord->outcome) && coord->ends_with_state)
        return;
    EACH (holding, node->report, holdings) {
        /* A plan's saves are sealed in order, since one that is overtaken is never published. */
        if (saves_equal(holding->id.save, last) ||
            (sealing && holding->id.save.attempt == last.attempt) || !is_candidate(coord, holding))
            continue;
        last = holding->id.save;
        sealing = pursue(coord, holding);
    }
}
