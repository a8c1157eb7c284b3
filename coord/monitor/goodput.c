#include "coord/monitor/goodput.h"

#include <math.h>

#include "coord/job/faults.h"
#include "coord/monitor/fault_report.h"

enum {
    SHORTEST_STRETCH_MS = 100,
    /* The usual time of a step is the mean over about this long, or this many steps. */
    USUAL_MS = 2000,
    USUAL_STEPS = 4,
};

static double usual_ms(const struct goodput *goodput)
{
    return goodput->usual_steps > 0 ? goodput->usual_ms / goodput->usual_steps : 0;
}

static const struct point *last_stored(const struct coord *coord, const char *name)
{
    const struct time_series *time_series = series_find(&coord->history.series_list, name, false);
    return time_series == NULL || time_series->points_count == 0
               ? NULL
               : &time_series->points[time_series->points_count - 1];
}

void goodput_restore(struct coord *coord)
{
    const struct point *seconds = last_stored(coord, SERIES_SECONDS);
    const struct point *lost = last_stored(coord, SERIES_LOST);
    if (seconds == NULL || lost == NULL)
        return;
    coord->goodput = (struct goodput){.step = seconds->step,
                                      .total_ms = seconds->value * 1000,
                                      .lost_ms = lost->value * 1000,
                                      .usual_ms = (seconds->value - lost->value) * 1000,
                                      .usual_steps = (double)seconds->step};
}

void goodput_on_plan(struct coord *coord)
{
    const struct plan *plan = &coord->change.next.plan;
    struct goodput *goodput = &coord->goodput;
    if (goodput->running || plan->base.plan == 0 || job_has_ended(plan->outcome))
        return;
    goodput->running = true;
    goodput->resuming = goodput->step > 0;
    goodput->step = max_u64(goodput->step, plan->base.step);
    /* A coordinator that found every node gone has been waiting since its start. */
    bool has_waited = coord->faults.current.open && plan->source.shares_count > 0;
    goodput->at_ms = has_waited ? coord->faults.current.since_ms : coord->now_ms;
}

/* How much of the time since the last known end of a step is lost, if `step` is reached at
 * `at_ms`. */
static double excess_ms(const struct coord *coord, uint64_t step, uint64_t at_ms)
{
    const struct goodput *goodput = &coord->goodput;
    double usual = usual_ms(goodput);
    double excess =
        (double)(at_ms - goodput->at_ms) - ((double)step - (double)goodput->step) * usual;
    bool stalled = usual > 0 && excess > STALL_MS + usual;
    return coord->faults.current.open || goodput->resuming || stalled ? fmax(0, excess) : 0;
}

static void learn_usual(struct goodput *goodput, double steps, double ms)
{
    /* The first stretch has the program's warming up in it. */
    if (goodput->stretches++ < 2)
        goodput->usual_ms = goodput->usual_steps = 0;
    while (goodput->usual_ms > USUAL_MS && goodput->usual_steps > USUAL_STEPS) {
        goodput->usual_ms /= 2;
        goodput->usual_steps /= 2;
    }
    goodput->usual_ms += ms;
    goodput->usual_steps += steps;
}

static void record_points(struct coord *coord, uint64_t step, uint64_t ms)
{
    const struct goodput *goodput = &coord->goodput;
    const struct spec *spec = &coord->job.record.spec;
    struct series_list *series_list = &coord->history.series_list;
    series_add(series_list, SERIES_SECONDS, false,
               (struct point){step, goodput->total_ms / 1000, 1});
    series_add(series_list, SERIES_LOST, false, (struct point){step, goodput->lost_ms / 1000, 1});
    if (step <= goodput->step || ms == 0)
        return;
    double steps = (double)(step - goodput->step);
    series_add(series_list, SERIES_STEPS, false,
               (struct point){step, steps * 1000 / (double)ms, ms});
    if (!spec_is_indexable(spec) || step > spec->total_steps)
        return;
    double samples =
        (double)(spec_samples_before(spec, step) - spec_samples_before(spec, goodput->step));
    series_add(series_list, SERIES_SAMPLES, false,
               (struct point){step, samples * 1000 / (double)ms, ms});
}

static void end_stretch(struct coord *coord, uint64_t step, uint64_t at_ms)
{
    struct goodput *goodput = &coord->goodput;
    uint64_t ms = at_ms - goodput->at_ms;
    double lost_ms = excess_ms(coord, step, at_ms);
    bool disturbed = coord->faults.current.open || goodput->resuming;
    /* Two stalls in a row are the job's new pace. */
    if (!disturbed && step > goodput->step && (lost_ms == 0 || goodput->stalled))
        learn_usual(goodput, (double)(step - goodput->step), (double)ms);
    goodput->stalled = !disturbed && lost_ms > 0;
    goodput->total_ms += (double)ms;
    goodput->lost_ms = fmin(goodput->total_ms, goodput->lost_ms + lost_ms);
    record_points(coord, step, ms);
    goodput->step = step;
    goodput->at_ms = at_ms;
    goodput->resuming = false;
    if (coord->faults.current.open)
        fault_report_recovery(coord, lost_ms);
}

void goodput_on_step(struct coord *coord, const struct node *node)
{
    const struct heartbeat *heartbeat = node->heartbeat;
    struct goodput *goodput = &coord->goodput;
    const struct plan *plan = &coord->change.current.plan;
    uint64_t at_ms = node->sent_at_ms - min_u64(node->sent_at_ms, heartbeat->head_age_ms);
    if (goodput->closed)
        return;
    /* Only a coordinator that has restarted finds steps under way. */
    if (!goodput->running) {
        goodput->running = true;
        goodput->step = heartbeat->head;
        goodput->at_ms = at_ms;
        return;
    }
    at_ms = max_u64(at_ms, goodput->at_ms);
    bool goes_on = coord->change.phase == PHASE_STEADY && heartbeat->plan == plan->number &&
                   heartbeat->head > plan->base.step;
    if (coord->faults.current.open || goodput->resuming
            ? goes_on
            : at_ms - goodput->at_ms >= SHORTEST_STRETCH_MS || heartbeat->head >= plan->stop_at)
        end_stretch(coord, heartbeat->head, at_ms);
}

void goodput_close(struct coord *coord)
{
    uint64_t step = faults_on_end(coord);
    struct goodput *goodput = &coord->goodput;
    if (goodput->running && !goodput->closed &&
        (coord->faults.current.open || step != goodput->step))
        end_stretch(coord, step, coord->now_ms);
    goodput->closed = true;
    if (coord->faults.current.open)
        fault_report_recovery(coord, (double)(coord->now_ms - coord->faults.current.since_ms));
}

void goodput_describe(const struct coord *coord, struct status *status)
{
    const struct goodput *goodput = &coord->goodput;
    double total_ms = goodput->total_ms;
    double lost_ms = goodput->lost_ms;
    if (goodput->running && !goodput->closed &&
        coord->job.head < coord->change.current.plan.stop_at) {
        total_ms += (double)(coord->now_ms - goodput->at_ms);
        lost_ms = fmin(total_ms, lost_ms + excess_ms(coord, coord->job.head, coord->now_ms));
    }
    status->seconds = total_ms / 1000;
    status->lost_seconds = lost_ms / 1000;
    status->goodput = total_ms > 0 ? 1 - lost_ms / total_ms : NAN;
}
