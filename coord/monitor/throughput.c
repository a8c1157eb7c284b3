#include "coord/monitor/throughput.h"

#include <math.h>
#include <string.h>

#include "coord/job/events.h"
#include "coord/job/progress.h"

enum { SAMPLE_MS = 250 };

/* Progress events come at most this often in a job, and this often in time. */
enum { PROGRESS_EVENTS = 100, PROGRESS_MS = 1000, OPEN_ENDED_PROGRESS_MS = 60000 };

void throughput_report_progress(struct coord *coord)
{
    const struct progress *progress = &coord->job.progress;
    uint64_t total = progress_total_steps(coord);
    bool due = total == OPEN_ENDED
                   ? coord->now_ms >= coord->throughput.reported_ms + OPEN_ENDED_PROGRESS_MS
                   : coord->now_ms >= coord->throughput.reported_ms + PROGRESS_MS &&
                         progress_step(progress) >=
                             coord->throughput.reported_step + total / PROGRESS_EVENTS;
    /* A state that has only been loaded has no loss. */
    bool is_loaded =
        isnan(progress->loss) && progress_step(progress) == coord->change.current.plan.base.step;
    if (is_loaded || isnan(progress->lr) ||
        !(due || !coord->throughput.has_reported || progress_step(progress) == total))
        return;
    coord->throughput.has_reported = true;
    coord->throughput.reported_step = progress_step(progress);
    coord->throughput.reported_ms = coord->now_ms;
    events_emit(coord, EVENT_PROGRESS, NULL, NULL,
                "loss %.4g after %" PRIu64 " steps, at a learning rate of %g", progress->loss,
                progress_step(progress), progress->lr);
}

void throughput_on_step(struct coord *coord)
{
    coord->throughput.head_moved_ms = coord->now_ms;
    uint32_t *count = &coord->throughput.samples_count;
    if (*count > 0 && coord->now_ms - coord->throughput.samples[*count - 1].at_ms < SAMPLE_MS)
        return;
    if (*count == RATE_SAMPLES)
        memmove(coord->throughput.samples, coord->throughput.samples + 1,
                --*count * sizeof *coord->throughput.samples);
    coord->throughput.samples[(*count)++] =
        (struct rate_sample){coord->now_ms, progress_steps(coord)};
}

void throughput_on_plan(struct coord *coord, const struct plan *plan)
{
    if (!progress_follows_plan(coord, plan))
        return;
    if (progress_is_set_back(coord, plan))
        coord->throughput.samples_count = 0;
    coord->throughput.head_moved_ms = coord->now_ms;
    if (coord->throughput.samples_count == 0)
        coord->throughput.samples[coord->throughput.samples_count++] =
            (struct rate_sample){coord->now_ms, plan->base.step};
}

bool throughput_is_stalled(const struct coord *coord)
{
    const struct rate_sample *oldest = &coord->throughput.samples[0];
    uint64_t usual_ms = 0;
    if (coord->throughput.samples_count > 0 && progress_steps(coord) > oldest->step)
        usual_ms = (coord->throughput.head_moved_ms - oldest->at_ms) /
                   (progress_steps(coord) - oldest->step);
    return coord->now_ms - coord->throughput.head_moved_ms > STALL_MS + 2 * usual_ms;
}

void throughput_describe(const struct coord *coord, struct status *status)
{
    const struct spec *spec = &coord->job.record.spec;
    const struct rate_sample *oldest = &coord->throughput.samples[0];
    if (status->state != JOB_RUNNING || coord->throughput.samples_count == 0 ||
        progress_steps(coord) <= oldest->step || coord->throughput.head_moved_ms <= oldest->at_ms ||
        throughput_is_stalled(coord))
        return;
    double seconds = (double)(coord->throughput.head_moved_ms - oldest->at_ms) / 1000;
    status->steps_per_second = (double)(progress_steps(coord) - oldest->step) / seconds;
    if (spec_is_indexable(spec))
        status->samples_per_second = (double)(spec_samples_before(spec, progress_steps(coord)) -
                                              spec_samples_before(spec, oldest->step)) /
                                     seconds;
    uint64_t total = progress_total_steps(coord);
    if (total != OPEN_ENDED && total >= progress_steps(coord))
        status->seconds_left = (double)(total - progress_steps(coord)) * seconds /
                               (double)(progress_steps(coord) - oldest->step);
}
