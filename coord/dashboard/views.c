#include "coord/dashboard/views.h"

#include <stdlib.h>
#include <string.h>

#include "common/os/clock.h"
#include "common/util/xalloc.h"

#define DELETE "\x7f"

/* A process that is not there has no pid, and 0 would be a dangerous thing to pass to kill. */
static void blank_pids(json_t *json)
{
    const char *key;
    json_t *value;
    size_t index;
    json_array_foreach (json, index, value)
        blank_pids(value);
    json_object_foreach (json, key, value) {
        blank_pids(value);
        if (strstr(key, "pid") != NULL && json_integer_value(value) == 0)
            json_object_set(json, key, json_null());
    }
}

static void blank_commits(const json_t *nodes)
{
    json_t *node;
    json_t *worker;
    size_t i;
    size_t k;
    json_array_foreach (nodes, i, node)
        json_array_foreach (json_object_get(node, "workers"), k, worker)
            json_object_set(worker, "commits", json_null());
}

json_t *view_status(const struct status *status)
{
    json_t *json = json_from_struct(&status_schema, status, JSON_ALL_FIELDS);
    json_t *metrics = or_abort(json_object());
    blank_pids(json);
    if (status->checkpoints == 0)
        json_object_set(json, "checkpoint", json_null());
    if (status->total_steps == 0)
        json_object_set(json, "total_steps", json_null());
    if (status->mode != MODE_ASYNC) {
        json_object_set(json, "staleness", json_null());
        blank_commits(json_object_get(json, "nodes"));
    }
    if (status->bottleneck.kind == BOTTLENECK_NONE)
        json_object_set(json, "bottleneck", json_null());
    EACH (metric, status, metrics)
        json_object_set_new(
            metrics, metric->name,
            json_pack("{sI,sf}", "step", (json_int_t)metric->step, "value", metric->value));
    json_object_set_new(json, "metrics", metrics);
    return json;
}

json_t *view_event(const struct event *event)
{
    json_t *json = json_from_struct(&event_schema, event, JSON_ALL_FIELDS);
    if (event->kind != EVENT_FAULT)
        json_object_set(json, "lost_steps", json_null());
    return json;
}

static json_t *view_time_series(const struct time_series *time_series)
{
    json_t *steps = or_abort(json_array());
    json_t *values = or_abort(json_array());
    EACH (point, time_series, points) {
        json_t *value = json_real(point->value);
        if (value == NULL)
            continue;
        json_array_append_new(steps, json_integer((json_int_t)point->step));
        json_array_append_new(values, value);
    }
    return json_pack("{ss,sb,so,so}", "name", time_series->name, "logged", time_series->logged,
                     "steps", steps, "values", values);
}

json_t *view_history(const struct history *history)
{
    json_t *series_list = or_abort(json_array());
    json_t *state_changes = or_abort(json_array());
    json_t *events = or_abort(json_array());
    EACH (time_series, history, series_list)
        json_array_append_new(series_list, view_time_series(time_series));
    EACH (state_change, history, state_changes)
        json_array_append_new(
            state_changes, json_from_struct(&state_change_schema, state_change, JSON_ALL_FIELDS));
    EACH (event, history, events)
        json_array_append_new(events, view_event(event));
    return or_abort(json_pack("{sf,so,so,so}", "time", clock_wall_seconds(), "curves", series_list,
                              "shifts", state_changes, "events", events));
}

char *view_text(json_t *json)
{
    char *text = json_into_text(json, JSON_REAL_PRECISION(15) | JSON_ENSURE_ASCII);
    for (const char *at; (at = strstr(text, DELETE)) != NULL;)
        xreplace(&text, "%.*s\\u007F%s", (int)(at - text), text, at + 1);
    return text;
}
