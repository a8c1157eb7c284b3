#include "coord/integrity/rollback.h"

#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/kind.h"
#include "coord/job/lifecycle.h"
#include "coord/job/record.h"

enum { MOST_FRUITLESS = 3, MOST_NOT_FINITE = 3 };

void rollback_init(struct coord *coord)
{
    coord->rollback.began_ms = coord->now_ms;
}

void rollback_distrust(struct coord *coord)
{
    record_distrust_from(coord, checkpoints_saved_step(coord) + 1);
}

static void roll_back(struct coord *coord, uint64_t step)
{
    rollback_distrust(coord);
    record_set_corrupt_from(coord, step);
    coord->rollback.count++;
    coord->rollback.fruitless++;
    coord->rollback.began_ms = coord->now_ms;
    context_request_change(coord);
}

static void fail(struct coord *coord, uint64_t step, struct strbuf text)
{
    if (checkpoints_newest_whole(coord) != NULL)
        strbuf_set(
            &text,
            "%s. The newest checkpoint is from before that, and --resume-from takes an older one",
            text.text);
    roll_back(coord, step);
    lifecycle_conclude(coord, JOB_FAILED, false, text.text);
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
            coord->change.current.plan.exact ? ". --exact also needs processors of one kind" : "");
        fail(coord, damage->step, text);
        return;
    }
    if (coord->job.record.spec.stream) {
        strbuf_set(&text,
                   "%s. A stream's batches cannot be done again, so the job ends here; change the "
                   "state in the same way on every worker, or check the hardware",
                   damage->text);
        fail(coord, damage->step, text);
        return;
    }
    *recheck = (struct recheck){damage->step, recheck->watch_until, damage->entries};
    roll_back(coord, damage->step);
}

bool rollback_on_bad_gradient(struct coord *coord, uint64_t step)
{
    struct rollback *rollback = &coord->rollback;
    if (!rollback->has_bad_gradient && step >= checkpoints_saved_step(coord)) {
        rollback->has_bad_gradient = true;
        rollback->bad_gradient_step = step;
    }
    return kind_of_job(coord)->state_on_servers && coord->job.head > 0;
}

void rollback_on_commit(struct coord *coord)
{
    struct rollback *rollback = &coord->rollback;
    rollback->fruitless = 0;
    if (rollback->bad_gradient_step + kind_of_job(coord)->commit_window <
        checkpoints_saved_step(coord))
        rollback->has_bad_gradient = false;
}

void rollback_on_not_finite(struct coord *coord, const struct node *node,
                            const struct fingerprint *fingerprint)
{
    struct rollback *rollback = &coord->rollback;
    const struct check_order *order = &fingerprint->order;
    uint64_t step = max_u64(order->state.step, 1);
    struct strbuf text;
    if (coord->job.record.corrupt_from != 0 && !job_has_ended(coord->job.outcome))
        record_set_corrupt_from(coord, min_u64(coord->job.record.corrupt_from, step));
    if (coord->job.record.corrupt_from != 0 || job_has_ended(coord->job.outcome))
        return;
    strbuf_set(&text,
               "the weights stopped being finite %s step %" PRIu64
               ": '%s' has a NaN or an infinity on %s.%u",
               order->every_step ? "in" : "by the end of", step - 1, fingerprint->not_finite,
               node->name, fingerprint->worker);
    /* Only a sync job with indexable data can do the same steps again. */
    if (!order->every_step && kind_of_job(coord)->ordered_steps && !coord->job.record.spec.stream &&
        ++rollback->not_finite <= MOST_NOT_FINITE) {
        events_emit(coord, EVENT_WARNING, node->name, NULL,
                    "%s; doing those steps again, to find the first", text.text);
        rollback->recheck.watch_until = step;
        roll_back(coord, step);
        return;
    }
    if (!order->every_step && rollback->has_bad_gradient)
        strbuf_set(&text, "%s, after a gradient of step %" PRIu64 " was not finite", text.text,
                   rollback->bad_gradient_step);
    strbuf_set(&text,
               "%s. Clip the gradients, or skip steps whose gradients are not finite. A resume "
               "restores the saved learning rate, so a lower one needs another --dir",
               text.text);
    fail(coord, step, text);
}
