/* The loss, the learning rate and the program's own metrics, on their way to the coordinator. One
 * batch is repeated until it has arrived, and the next gathers meanwhile. */
#include "broker/core.h"

void readings_on_progress(struct broker *broker)
{
    const struct progress *progress = &broker->progress;
    struct curves *gathered = &broker->readings.gathered;
    curves_add(gathered, CURVE_LOSS, false,
               (struct point){progress->state.step, progress->loss, 1});
    curves_add(gathered, CURVE_LR, false, (struct point){progress->state.step, progress->lr, 1});
}

void readings_on_metrics(struct broker *broker, const struct metrics *metrics)
{
    EACH (metric, metrics, items)
        curves_add(&broker->readings.gathered, metric->name, true,
                   (struct point){metric->step, metric->value, 1});
}

void readings_on_plan(struct broker *broker)
{
    if (broker->plan->base.plan == 0 || broker->plan->base.step >= broker->head)
        return;
    curves_cut(&broker->readings.gathered, broker->plan->base.step);
    curves_cut(&broker->readings.sent, broker->plan->base.step);
}

struct readings readings_to_report(struct broker *broker)
{
    struct pending_readings *pending = &broker->readings;
    if (broker->guide->readings_taken >= pending->number)
        curves_clear(&pending->sent);
    if (pending->sent.items_count == 0 && pending->gathered.items_count > 0) {
        pending->sent = pending->gathered;
        pending->gathered = NO_READINGS;
        pending->number++;
    }
    return (struct readings){pending->number, pending->sent.items, pending->sent.items_count};
}
