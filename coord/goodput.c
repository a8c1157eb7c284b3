/* The share of the job's time that went into steps that stood.
 *
 * Its clock starts with the first plan, and stands still between runs. Reports tell when steps
 * ended. A stretch between two such moments counts in full, unless it has a fault or a stall in
 * it. Then only the usual time of the steps that it gained counts, and steps that were taken back
 * count against it. */
#include <math.h>

#include "coord/core.h"

enum {
    SHORTEST_STRETCH_MS = 100,
    /* The usual time of a step is the mean over about so much. */
    USUAL_MS = 2000,
    USUAL_STEPS = 4,
};

static double usual_ms(const struct account *account)
{
    return account->usual_steps > 0 ? account->usual_ms / account->usual_steps : 0;
}

static const struct point *last_stored(const struct coord *coord, const char *name)
{
    const struct curve *curve = curves_find(&coord->chronicle.curves, name, false);
    return curve == NULL || curve->points_count == 0 ? NULL
                                                     : &curve->points[curve->points_count - 1];
}

void goodput_recall(struct coord *coord)
{
    const struct point *seconds = last_stored(coord, CURVE_SECONDS);
    const struct point *lost = last_stored(coord, CURVE_LOST);
    if (seconds == NULL || lost == NULL)
        return;
    coord->account = (struct account){.step = seconds->step,
                                      .total_ms = seconds->value * 1000,
                                      .lost_ms = lost->value * 1000,
                                      .usual_ms = (seconds->value - lost->value) * 1000,
                                      .usual_steps = (double)seconds->step};
}

void goodput_on_plan(struct coord *coord)
{
    const struct plan *plan = &coord->next.plan;
    struct account *account = &coord->account;
    if (account->running || plan->base.plan == 0 || job_has_ended(plan->outcome))
        return;
    account->running = true;
    account->resuming = account->step > 0;
    account->step = max_u64(account->step, plan->base.step);
    account->at_ms = coord->now_ms;
}

/* How much of the time since the last known end of a step is lost, if `step` is reached then. */
static double excess_ms(const struct coord *coord, uint64_t step, uint64_t at_ms)
{
    const struct account *account = &coord->account;
    double usual = usual_ms(account);
    double excess =
        (double)(at_ms - account->at_ms) - ((double)step - (double)account->step) * usual;
    bool stalled = usual > 0 && excess > STALL_MS + usual;
    return coord->fault.open || account->resuming || stalled ? fmax(0, excess) : 0;
}

static void learn_usual(struct account *account, double steps, double ms)
{
    /* The first stretch has the program's warming up in it. */
    if (account->stretches++ < 2)
        account->usual_ms = account->usual_steps = 0;
    while (account->usual_ms > USUAL_MS && account->usual_steps > USUAL_STEPS) {
        account->usual_ms /= 2;
        account->usual_steps /= 2;
    }
    account->usual_ms += ms;
    account->usual_steps += steps;
}

static void draw(struct coord *coord, uint64_t step, uint64_t ms)
{
    const struct account *account = &coord->account;
    const struct spec *spec = &coord->record.spec;
    struct curves *curves = &coord->chronicle.curves;
    curves_add(curves, CURVE_SECONDS, false, (struct point){step, account->total_ms / 1000, 1});
    curves_add(curves, CURVE_LOST, false, (struct point){step, account->lost_ms / 1000, 1});
    if (step <= account->step || ms == 0)
        return;
    double steps = (double)(step - account->step);
    curves_add(curves, CURVE_STEPS, false, (struct point){step, steps * 1000 / (double)ms, ms});
    if (spec->stream || step > spec->total_steps)
        return;
    double samples =
        (double)(spec_samples_before(spec, step) - spec_samples_before(spec, account->step));
    curves_add(curves, CURVE_SAMPLES, false, (struct point){step, samples * 1000 / (double)ms, ms});
}

static void end_stretch(struct coord *coord, uint64_t step, uint64_t at_ms)
{
    struct account *account = &coord->account;
    uint64_t ms = at_ms - account->at_ms;
    double lost_ms = excess_ms(coord, step, at_ms);
    bool disturbed = coord->fault.open || account->resuming;
    /* Two stalls in a row are the job's new pace. */
    if (!disturbed && step > account->step && (lost_ms == 0 || account->stalled))
        learn_usual(account, (double)(step - account->step), (double)ms);
    account->stalled = !disturbed && lost_ms > 0;
    account->total_ms += (double)ms;
    account->lost_ms = fmin(account->total_ms, account->lost_ms + lost_ms);
    draw(coord, step, ms);
    account->step = step;
    account->at_ms = at_ms;
    account->resuming = false;
    if (coord->fault.open)
        faults_on_recovery(coord, lost_ms);
}

void goodput_on_step(struct coord *coord, const struct node *node)
{
    const struct report *report = node->report;
    struct account *account = &coord->account;
    const struct plan *plan = &coord->current.plan;
    uint64_t at_ms = node->sent_at_ms - min_u64(node->sent_at_ms, report->head_age_ms);
    if (account->closed)
        return;
    /* Only a coordinator that has restarted finds steps under way. */
    if (!account->running) {
        account->running = true;
        account->step = report->head;
        account->at_ms = at_ms;
        return;
    }
    at_ms = max_u64(at_ms, account->at_ms);
    bool goes_on = coord->phase == PHASE_STEADY && report->plan == plan->number &&
                   report->head > plan->base.step;
    if (coord->fault.open || account->resuming
            ? goes_on
            : at_ms - account->at_ms >= SHORTEST_STRETCH_MS || report->head >= plan->stop_at)
        end_stretch(coord, report->head, at_ms);
}

void goodput_close(struct coord *coord, uint64_t step)
{
    struct account *account = &coord->account;
    if (account->running && !account->closed && (coord->fault.open || step != account->step))
        end_stretch(coord, step, coord->now_ms);
    account->closed = true;
}

void goodput_describe(const struct coord *coord, struct status *status)
{
    const struct account *account = &coord->account;
    double total_ms = account->total_ms;
    double lost_ms = account->lost_ms;
    if (account->running && !account->closed && coord->head < coord->current.plan.stop_at) {
        total_ms += (double)(coord->now_ms - account->at_ms);
        lost_ms = fmin(total_ms, lost_ms + excess_ms(coord, coord->head, coord->now_ms));
    }
    status->seconds = total_ms / 1000;
    status->lost_seconds = lost_ms / 1000;
    status->goodput = total_ms > 0 ? 1 - lost_ms / total_ms : NAN;
}
