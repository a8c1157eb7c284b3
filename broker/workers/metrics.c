#include "broker/workers/metrics.h"

/* One name too many gets through, so that the coordinator can warn of it. */
#define NO_METRICS ((struct series_list){.most_points = 32, .most_logged = MAX_METRICS + 1})

void metrics_on_progress(struct broker *broker)
{
    const struct progress *progress = &broker->progress;
    struct series_list *gathered = &broker->supervision.metrics.gathered;
    series_add(gathered, SERIES_LOSS, false,
               (struct point){progress->state.step, progress->loss, 1});
    series_add(gathered, SERIES_LR, false, (struct point){progress->state.step, progress->lr, 1});
}

void metrics_add_logged(struct broker *broker, const struct metrics *metrics)
{
    EACH (metric, metrics, items)
        series_add(&broker->supervision.metrics.gathered, metric->name, true,
                   (struct point){metric->step, metric->value, 1});
}

void metrics_on_plan(struct broker *broker)
{
    if (broker->plan->base.plan == 0 || broker->plan->base.step >= broker->head)
        return;
    series_cut(&broker->supervision.metrics.gathered, broker->plan->base.step);
    series_cut(&broker->supervision.metrics.sent, broker->plan->base.step);
}

struct metric_batch metrics_next_batch(struct broker *broker)
{
    struct pending_metrics *pending = &broker->supervision.metrics;
    if (broker->last_reply->metrics_acked >= pending->number)
        series_clear(&pending->sent);
    if (pending->sent.items_count == 0 && pending->gathered.items_count > 0) {
        pending->sent = pending->gathered;
        pending->gathered = NO_METRICS;
        pending->number++;
    }
    return (struct metric_batch){pending->number, pending->sent.items, pending->sent.items_count};
}

void metrics_init(struct broker *broker)
{
    broker->supervision.metrics.gathered = NO_METRICS;
}

void metrics_clear(struct broker *broker)
{
    series_clear(&broker->supervision.metrics.sent);
    series_clear(&broker->supervision.metrics.gathered);
}
