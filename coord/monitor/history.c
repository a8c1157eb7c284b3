#include "coord/monitor/history.h"

#include "common/util/xalloc.h"
#include "coord/job/events.h"
#include "coord/job/record.h"
#include "coord/membership/nodes.h"

enum { STORE_MS = 1000 };

static void take_time_series(struct coord *coord, const struct time_series *time_series)
{
    struct history_recorder *history = &coord->history;
    EACH (point, time_series, points) {
        if (series_add(&history->series_list, time_series->name, time_series->logged, *point) ||
            history->warned)
            continue;
        history->warned = true;
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "the metric '%s' and others are not kept, since a job has at most %d; keep "
                    "steps and the like out of their names",
                    time_series->name, MAX_METRICS);
    }
}

void history_init(struct coord *coord, const struct history *stored, bool new_run)
{
    coord->history.series_list = (struct series_list){JOB_TIME_SERIES_POINTS, MAX_METRICS};
    if (stored != NULL)
        EACH (time_series, stored, series_list)
            take_time_series(coord, time_series);
    if (new_run)
        context_send(coord, TO_DATABASE, 0, (struct message){.type = MSG_STATE_CHANGE});
}

void history_on_heartbeat(struct coord *coord, struct node *node)
{
    const struct metric_batch *metric_batch = &node->heartbeat->metric_batch;
    if (metric_batch->number <= node->history.metrics_acked ||
        node->heartbeat->plan < record_last_plan_with_base(coord))
        return;
    node->history.metrics_acked = metric_batch->number;
    EACH (time_series, metric_batch, series_list)
        take_time_series(coord, time_series);
}

void history_on_plan(struct coord *coord, bool from_nothing)
{
    struct state_version base = coord->change.next.plan.base;
    if (base.plan != 0 && (from_nothing || base.step + 1 < coord->job.head))
        series_cut(&coord->history.series_list, base.step);
}

void history_on_node(struct coord *coord, struct node *node)
{
    for (uint32_t i = 0; i < node->heartbeat->workers_count; i++) {
        enum worker_state state = node_worker_state(node, i);
        if (node->history.has_state[i] && node->history.state[i] == state)
            continue;
        node->history.has_state[i] = true;
        node->history.state[i] = (uint8_t)state;
        struct strbuf name;
        strbuf_set(&name, "%s.%u", node->name, i);
        context_send(coord, TO_DATABASE, 0,
                     (struct message){MSG_STATE_CHANGE,
                                      .state_change = {.worker = name.text, .state = state}});
    }
}

void history_advance(struct coord *coord)
{
    struct history_recorder *history = &coord->history;
    if (coord->store.database_problem != NULL ||
        (coord->now_ms < history->store_at_ms && !job_has_ended(coord->job.outcome)))
        return;
    history->store_at_ms = coord->now_ms + STORE_MS;
    EACH (time_series, &history->series_list, items)
        if (time_series->from != NEVER)
            context_send(coord, TO_DATABASE, 0,
                         (struct message){MSG_TIME_SERIES,
                                          .time_series = time_series_take_changes(time_series)});
}

void history_describe(const struct coord *coord, struct status *status, struct arena *arena)
{
    const struct series_list *series_list = &coord->history.series_list;
    status->metrics =
        or_abort(arena_alloc(arena, series_list->items_count, sizeof *status->metrics));
    EACH (time_series, series_list, items) {
        if (!time_series->logged || time_series->points_count == 0)
            continue;
        const struct point *last = &time_series->points[time_series->points_count - 1];
        status->metrics[status->metrics_count++] =
            (struct metric){time_series->name, last->step, last->value};
    }
}

void history_clear(struct history_recorder *history)
{
    series_clear(&history->series_list);
}
