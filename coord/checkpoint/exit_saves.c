#include "coord/checkpoint/exit_saves.h"

#include "common/util/text.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/integrity/rollback.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/kind.h"

/* Once a regular checkpoint has been built on an exit save, the two can no longer be told from
 * intact work. */
static bool can_be_given_up(const struct coord *coord, struct save_id id)
{
    EACH (checkpoint, &coord->job.record, checkpoints)
        if (!is_exit_save(checkpoint->id) && checkpoint->id.state.step >= id.state.step)
            return false;
    return lineage_contains(&coord->job.record.lineage, id.state) &&
           !save_is_corrupt(id, coord->job.record.corrupt);
}

/* A node that left some steps earlier may have had the damage too, and was compared with nobody. */
static bool is_suspect(const struct coord *coord, const struct checkpoint *checkpoint,
                       uint64_t step)
{
    uint64_t intact_until = coord->job.record.checked_at < step ? coord->job.record.checked_at : 0;
    return checkpoint != NULL && is_exit_save(checkpoint->id) &&
           checkpoint->id.state.step > intact_until;
}

static void reject_exit_saves(struct coord *coord, const struct copy *one, const struct copy *other)
{
    uint64_t step = one->stored_copy.id.save.state.step;
    struct strbuf text;
    strbuf_set(
        &text, "after %" PRIu64 " step%s the state that %s saved by itself differs from that of %s",
        step, plural(step), copy_index_node(coord, one)->name, copy_index_node(coord, other)->name);
    events_emit(coord, EVENT_REPLICA_DRIFT, NULL, NULL, "%s", text.text);
    while (is_suspect(coord, checkpoints_newest(coord), step))
        checkpoints_drop(coord, checkpoints_newest(coord));
    rollback_on_damage(coord, &(struct damage){step, .text = text.text});
}

void exit_saves_compare(struct coord *coord)
{
    const struct copy *last = NULL;
    /* With local steps each node has an optimizer of its own. */
    if (kind_of_job(coord)->state_on_servers || kind_local_steps(coord) > 0 ||
        job_has_ended(coord->job.outcome) ||
        !(kind_is_exact(coord) || coord->job.record.rounds_alike))
        return;
    EACH (copy, &coord->copy_index, items) {
        struct save_id id = copy->stored_copy.id.save;
        if (!is_exit_save(id) || copy->stored_copy.condition != COPY_DURABLE ||
            copy_index_node(coord, copy) == NULL)
            continue;
        if (last != NULL && shares_equal(last->stored_copy.id, copy->stored_copy.id) &&
            !files_equal(last->stored_copy.file, copy->stored_copy.file) &&
            can_be_given_up(coord, id))
            reject_exit_saves(coord, last, copy);
        last = copy;
    }
}
