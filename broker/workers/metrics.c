#include "broker/workers/metrics.h"

#include "broker/transport/ack_queue.h"
#include "common/util/xalloc.h"

/* One name too many gets through, so that the coordinator can warn of it. */
#define NO_METRICS ((struct series_list){.most_points = 32, .most_logged = MAX_METRICS + 1})

void metrics_on_progress(struct broker *broker)
{
    const struct progress *progress = &broker->progress;
    struct series_list *gathered = &broker->supervision.metrics.gathered;
    series_add(gathered, SERIES_LOSS, false,
               (struct point){progress_step(progress), progress->loss, 1});
    series_add(gathered, SERIES_LR, false,
               (struct point){progress_step(progress), progress->lr, 1});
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
    EACH (batch, &broker->supervision.metrics.sent, items)
        series_cut(*batch, broker->plan->base.step);
}

static void free_batch(void *batch)
{
    series_clear(batch);
    free(batch);
}

struct metric_batch metrics_next_batch(struct broker *broker)
{
    struct pending_metrics *pending = &broker->supervision.metrics;
    ack_queue_ack(&pending->sent, broker->last_reply->metrics_acked, free_batch);
    if (pending->sent.items_count == 0 && pending->gathered.items_count > 0) {
        ack_queue_add(&pending->sent, xmemdup(&pending->gathered, 1, sizeof pending->gathered));
        pending->gathered = NO_METRICS;
    }
    if (pending->sent.items_count == 0)
        return (struct metric_batch){pending->sent.added};
    const struct series_list *batch = pending->sent.items[0];
    return (struct metric_batch){pending->sent.added, batch->items, batch->items_count};
}

void metrics_init(struct broker *broker)
{
    broker->supervision.metrics.gathered = NO_METRICS;
}

void metrics_clear(struct broker *broker)
{
    ack_queue_ack(&broker->supervision.metrics.sent, NEVER, free_batch);
    series_clear(&broker->supervision.metrics.gathered);
}
