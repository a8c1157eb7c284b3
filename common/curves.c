#include "common/curves.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/must.h"

enum { MAX_OWN_CURVES = 16 };

/* Steps are stored as signed numbers, and a stride must be able to cover them all. */
#define LAST_STEP ((uint64_t)INT64_MAX)

struct curve *curves_find(const struct curves *curves, const char *name, bool logged)
{
    EACH (curve, curves, items)
        if (curve->logged == logged && strcmp(curve->name, name) == 0)
            return curve;
    return NULL;
}

static struct curve *open_curve(struct curves *curves, const char *name, bool logged)
{
    struct curve *curve = curves_find(curves, name, logged);
    if (curve != NULL)
        return curve;
    uint32_t alike = 0;
    EACH (other, curves, items)
        alike += other->logged == logged;
    if (alike >= (logged ? curves->most_logged : MAX_OWN_CURVES))
        return NULL;
    curve = APPEND(curves, items);
    *curve = (struct curve){must_format("%s", name), logged, NEVER, .stride = 1};
    return curve;
}

static void merge(struct point *into, struct point point)
{
    uint64_t count = into->count + point.count;
    double weight = (double)point.count / (double)count;
    /* A constant must stay what it is, to the last bit. */
    if (into->value != point.value)
        into->value = into->value * (1 - weight) + point.value * weight;
    into->step = max_u64(into->step, point.step);
    into->count = min_u64(count, UINT32_MAX);
}

static bool share_stretch(const struct curve *curve, uint64_t step, uint64_t other)
{
    return step / curve->stride == other / curve->stride;
}

/* Merges neighbours from the point at `first` on, except the newest. */
static void thin(struct curve *curve, uint32_t first)
{
    uint32_t kept = first + 1;
    for (uint32_t i = kept; i < curve->points_count; i++) {
        struct point *last = &curve->points[kept - 1];
        if (i + 1 < curve->points_count &&
            share_stretch(curve, last->step, curve->points[i].step)) {
            curve->from = min_u64(curve->from, last->step);
            merge(last, curve->points[i]);
        } else {
            curve->points[kept++] = curve->points[i];
        }
    }
    curve->points_count = kept;
}

static void place(struct curve *curve, struct point point)
{
    uint32_t at = curve->points_count;
    while (at > 0 && curve->points[at - 1].step >= point.step)
        at--;
    curve->from = min_u64(curve->from, point.step);
    if (at < curve->points_count && curve->points[at].step == point.step) {
        merge(&curve->points[at], point);
        return;
    }
    APPEND(curve, points)->step = point.step;
    memmove(curve->points + at + 1, curve->points + at,
            (curve->points_count - 1 - at) * sizeof point);
    curve->points[at] = point;
    thin(curve, at < 2 ? 0 : at - 2);
}

bool curves_add(struct curves *curves, const char *name, bool logged, struct point point)
{
    if (!isfinite(point.value) || point.count == 0 || point.count > UINT32_MAX ||
        point.step > LAST_STEP || !metric_name_is_valid(name))
        return true;
    struct curve *curve = open_curve(curves, name, logged);
    if (curve == NULL)
        return false;
    place(curve, point);
    while (curve->points_count > curves->most_points) {
        curve->stride *= 2;
        thin(curve, 0);
    }
    return true;
}

void curves_cut(struct curves *curves, uint64_t step)
{
    EACH (curve, curves, items)
        while (curve->points_count > 0 && curve->points[curve->points_count - 1].step > step)
            curve->from = min_u64(curve->from, curve->points[--curve->points_count].step);
}

void curves_clear(struct curves *curves)
{
    EACH (curve, curves, items) {
        free((char *)curve->name);
        free(curve->points);
    }
    free(curves->items);
    *curves = (struct curves){curves->most_points, curves->most_logged};
}

struct curve curve_take_changes(struct curve *curve)
{
    struct curve changes = *curve;
    for (; changes.points_count > 0 && changes.points->step < curve->from; changes.points_count--)
        changes.points++;
    curve->from = NEVER;
    return changes;
}
