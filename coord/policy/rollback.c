/* Going back to the newest checkpoint, because the states since then are corrupt.
 *
 * A fault of the hardware does not come again, and one of the program does. So the job tries the
 * same steps once more, with closer checks, and fails if it meets the same fault. That also goes
 * for weights that are not finite: one damaged replica can make them so on all, and leave no trace.
 */
#include "common/util/xalloc.h"
#include "coord/core.h"

enum { MOST_FRUITLESS = 3, MOST_NOT_FINITE = 3 };

void rollback_distrust(struct coord *coord)
{
    uint64_t first = checkpoints_saved_step(coord) + 1;
    coord->record.corrupt =
        (struct state_version){first, lineage_at(&coord->record.lineage, NEVER).plan};
    coord->record.redo_from = first;
    coord_revise(coord);
}

static void spoil(struct coord *coord, uint64_t step)
{
    rollback_distrust(coord);
    coord->record.corrupt_from = step;
    coord->rollback.fruitless++;
    coord->rollback.began_ms = coord->now_ms;
    coord->first_admitted_ms = NEVER;
    coord->must_change = true;
}

static void fail(struct coord *coord, uint64_t step, struct strbuf text)
{
    if (checkpoints_newest_whole(coord) != NULL)
        strbuf_set(
            &text,
            "%s. The newest checkpoint is from before that, and --resume-from takes an older one",
            text.text);
    spoil(coord, step);
    coord_conclude(coord, JOB_FAILED, false, text.text);
}

void rollback_on_damage(struct coord *coord, const struct damage *damage)
{
    struct recheck *recheck = &coord->rollback.recheck;
    struct strbuf text;
    bool has_come_back =
        damage->step <= recheck->compare_at &&
        (ranges_overlap(damage->entries, recheck->focus) || range_length(damage->entries) == 0);
    if (has_come_back || coord->rollback.fruitless >= MOST_FRUITLESS) {
        strbuf_set(
            &text,
            "%s. That has come back after the job went back, so it is the program's doing: "
            "change the state only after the inner loop and in the same way on every worker, "
            "and draw random numbers for that from the step's seed%s",
            damage->text,
            coord->current.plan.exact ? ". --exact also needs processors of one kind" : "");
        fail(coord, damage->step, text);
        return;
    }
    if (coord->record.spec.stream) {
        strbuf_set(&text,
                   "%s. A stream's batches cannot be done again, so the job ends here; change the "
                   "state in the same way on every worker, or check the hardware",
                   damage->text);
        fail(coord, damage->step, text);
        return;
    }
    *recheck = (struct recheck){damage->step, recheck->watch_until, damage->entries};
    spoil(coord, damage->step);
}

void rollback_on_node_event(struct coord *coord, const struct node_event *node_event)
{
    if (node_event->kind != EVENT_GRADIENT_NOT_FINITE)
        return;
    if (coord->rollback.first_bad_gradient == 0 &&
        node_event->blamed.step >= checkpoints_saved_step(coord))
        coord->rollback.first_bad_gradient = node_event->blamed.step + 1;
    /* Only a save shows what the servers have. */
    if (coord_is_async(coord) && coord->head > 0)
        schedule_ask(coord, coord->head);
}

void rollback_on_commit(struct coord *coord)
{
    coord->rollback.fruitless = 0;
    if (coord->rollback.first_bad_gradient + COMMIT_WINDOW * coord_is_async(coord) <=
        checkpoints_saved_step(coord))
        coord->rollback.first_bad_gradient = 0;
}

void rollback_on_not_finite(struct coord *coord, const struct node *node,
                            const struct fingerprint *fingerprint)
{
    struct rollback *rollback = &coord->rollback;
    const struct check_order *order = &fingerprint->order;
    uint64_t step = max_u64(order->state.step, 1);
    struct strbuf text;
    if (coord->record.corrupt_from != 0 && !job_has_ended(coord->outcome))
        coord->record.corrupt_from = min_u64(coord->record.corrupt_from, step);
    if (coord->record.corrupt_from != 0 || job_has_ended(coord->outcome))
        return;
    strbuf_set(&text,
               "the weights stopped being finite %s step %" PRIu64
               ": '%s' has a NaN or an infinity on %s.%u",
               order->every_step ? "in" : "by the end of", step - 1, fingerprint->not_finite,
               node->name, fingerprint->worker);
    /* Only a sync job with indexable data can do the same steps again. */
    if (!order->every_step && !coord_is_async(coord) && !coord->record.spec.stream &&
        ++rollback->not_finite <= MOST_NOT_FINITE) {
        coord_event(coord, EVENT_WARNING, node->name, NULL,
                    "%s; doing those steps again, to find the first", text.text);
        rollback->recheck.watch_until = step;
        spoil(coord, step);
        return;
    }
    if (!order->every_step && rollback->first_bad_gradient != 0)
        strbuf_set(&text, "%s, after a gradient of step %" PRIu64 " was not finite", text.text,
                   rollback->first_bad_gradient - 1);
    strbuf_set(&text,
               "%s. Clip the gradients, or skip steps whose gradients are not finite. A resume "
               "restores the saved learning rate, so a lower one needs another --dir",
               text.text);
    fail(coord, step, text);
}
