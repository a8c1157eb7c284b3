/* What the dashboard draws: the curves, and each worker's changes of state. */
#include <stdlib.h>
#include <string.h>

#include "common/must.h"
#include "coord/core.h"

enum { STORE_MS = 1000 };

static void take_curve(struct coord *coord, const struct curve *curve)
{
    struct chronicle *chronicle = &coord->chronicle;
    EACH (point, curve, points) {
        if (curves_add(&chronicle->curves, curve->name, curve->logged, *point) || chronicle->warned)
            continue;
        chronicle->warned = true;
        coord_event(coord, EVENT_WARNING, NULL, NULL,
                    "the metric '%s' and others are not kept, since a job has at most %d; keep "
                    "steps and the like out of their names",
                    curve->name, MAX_METRICS);
    }
}

void chronicle_begin(struct coord *coord, const struct history *stored, bool new_run)
{
    coord->chronicle.curves = (struct curves){JOB_CURVE_POINTS, MAX_METRICS};
    if (stored != NULL)
        EACH (curve, stored, curves)
            take_curve(coord, curve);
    if (new_run)
        coord_send(coord, TO_DATABASE, 0, (struct message){.type = MSG_SHIFT});
}

/* Those of an older plan may be of steps that no longer stand. The node will drop these. */
void chronicle_on_report(struct coord *coord, struct node *node)
{
    const struct readings *readings = &node->report->readings;
    if (readings->number <= node->readings_taken || node->report->plan < base_last_plan(coord))
        return;
    node->readings_taken = readings->number;
    EACH (curve, readings, curves)
        take_curve(coord, curve);
}

void chronicle_on_plan(struct coord *coord, bool from_nothing)
{
    struct state_name base = coord->next.plan.base;
    if (base.plan != 0 && (from_nothing || base.step + 1 < coord->head))
        curves_cut(&coord->chronicle.curves, base.step);
}

void chronicle_on_node(struct coord *coord, struct node *node)
{
    for (uint32_t i = 0; i < node->report->workers_count; i++) {
        enum worker_state state = overview_worker_state(node, i);
        if (node->shown[i] == state + 1)
            continue;
        node->shown[i] = (uint8_t)(state + 1);
        struct error name;
        error_set(&name, "%s.%u", node->name, i);
        coord_send(coord, TO_DATABASE, 0,
                   (struct message){MSG_SHIFT, .shift = {.worker = name.text, .state = state}});
    }
}

void chronicle_advance(struct coord *coord)
{
    struct chronicle *chronicle = &coord->chronicle;
    if (coord->database_problem != NULL ||
        (coord->now_ms < chronicle->store_at_ms && !job_has_ended(coord->outcome)))
        return;
    chronicle->store_at_ms = coord->now_ms + STORE_MS;
    EACH (curve, &chronicle->curves, items)
        if (curve->from != NEVER)
            coord_send(coord, TO_DATABASE, 0,
                       (struct message){MSG_CURVE, .curve = curve_take_changes(curve)});
}

void chronicle_describe(const struct coord *coord, struct status *status, struct arena *arena)
{
    const struct curves *curves = &coord->chronicle.curves;
    status->metrics = must(arena_alloc(arena, curves->items_count, sizeof *status->metrics));
    EACH (curve, curves, items) {
        if (!curve->logged || curve->points_count == 0)
            continue;
        const struct point *last = &curve->points[curve->points_count - 1];
        status->metrics[status->metrics_count++] =
            (struct metric){curve->name, last->step, last->value};
    }
}
