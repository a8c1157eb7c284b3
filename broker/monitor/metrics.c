/* The loss, the learning rate and the program's own metrics, on their way to the coordinator. One
 * batch is repeated until it has arrived, and the next gathers meanwhile. */
#include "broker/core.h"

void metrics_on_progress(struct broker *broker)
{
    const struct progress *progress = &broker->progress;
    struct series_list *gathered = &broker->metric_batch.gathered;
    series_add(gathered, SERIES_LOSS, false,
               (struct point){progress->state.step, progress->loss, 1});
    series_add(gathered, SERIES_LR, false, (struct point){progress->state.step, progress->lr, 1});
}

void metrics_add_logged(struct broker *broker, const struct metrics *metrics)
{
    EACH (metric, metrics, items)
        series_add(&broker->metric_batch.gathered, metric->name, true,
                   (struct point){metric->step, metric->value, 1});
}

void metrics_on_plan(struct broker *broker)
{
    if (broker->plan->base.plan == 0 || broker->plan->base.step >= broker->head)
        return;
    series_cut(&broker->metric_batch.gathered, broker->plan->base.step);
    series_cut(&broker->metric_batch.sent, broker->plan->base.step);
}

struct metric_batch metrics_next_batch(struct broker *broker)
{
    struct pending_metrics *pending = &broker->metric_batch;
    if (broker->last_reply->metrics_acked >= pending->number)
        series_clear(&pending->sent);
    if (pending->sent.items_count == 0 && pending->gathered.items_count > 0) {
        pending->sent = pending->gathered;
        pending->gathered = NO_METRICS;
        pending->number++;
    }
    return (struct metric_batch){pending->number, pending->sent.items, pending->sent.items_count};
}
