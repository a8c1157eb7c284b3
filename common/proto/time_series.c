#include "common/proto/time_series.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"

enum { MAX_OWN_SERIES = 16 };

/* Steps are stored as signed numbers, and a stride must be able to cover them all. */
#define LAST_STEP ((uint64_t)INT64_MAX)

struct time_series *series_find(const struct series_list *series_list, const char *name,
                                bool logged)
{
    EACH (time_series, series_list, items)
        if (time_series->logged == logged && strcmp(time_series->name, name) == 0)
            return time_series;
    return NULL;
}

static struct time_series *open_time_series(struct series_list *series_list, const char *name,
                                            bool logged)
{
    struct time_series *time_series = series_find(series_list, name, logged);
    if (time_series != NULL)
        return time_series;
    uint32_t alike = 0;
    EACH (other, series_list, items)
        alike += other->logged == logged;
    if (alike >= (logged ? series_list->most_logged : MAX_OWN_SERIES))
        return NULL;
    time_series = APPEND(series_list, items);
    *time_series = (struct time_series){xformat("%s", name), logged, NEVER, .stride = 1};
    return time_series;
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

static bool share_stretch(const struct time_series *time_series, uint64_t step, uint64_t other)
{
    return step / time_series->stride == other / time_series->stride;
}

/* Merges neighbours from the point at `first` on, except the newest. */
static void thin(struct time_series *time_series, uint32_t first)
{
    uint32_t kept = first + 1;
    for (uint32_t i = kept; i < time_series->points_count; i++) {
        struct point *last = &time_series->points[kept - 1];
        if (i + 1 < time_series->points_count &&
            share_stretch(time_series, last->step, time_series->points[i].step)) {
            time_series->from = min_u64(time_series->from, last->step);
            merge(last, time_series->points[i]);
        } else {
            time_series->points[kept++] = time_series->points[i];
        }
    }
    time_series->points_count = kept;
}

static void place(struct time_series *time_series, struct point point)
{
    uint32_t at = time_series->points_count;
    while (at > 0 && time_series->points[at - 1].step >= point.step)
        at--;
    time_series->from = min_u64(time_series->from, point.step);
    if (at < time_series->points_count && time_series->points[at].step == point.step) {
        merge(&time_series->points[at], point);
        return;
    }
    APPEND(time_series, points)->step = point.step;
    memmove(time_series->points + at + 1, time_series->points + at,
            (time_series->points_count - 1 - at) * sizeof point);
    time_series->points[at] = point;
    thin(time_series, at < 2 ? 0 : at - 2);
}

bool series_add(struct series_list *series_list, const char *name, bool logged, struct point point)
{
    if (!isfinite(point.value) || point.count == 0 || point.count > UINT32_MAX ||
        point.step > LAST_STEP || !metric_name_is_valid(name))
        return true;
    struct time_series *time_series = open_time_series(series_list, name, logged);
    if (time_series == NULL)
        return false;
    place(time_series, point);
    while (time_series->points_count > series_list->most_points) {
        time_series->stride *= 2;
        thin(time_series, 0);
    }
    return true;
}

void series_cut(struct series_list *series_list, uint64_t step)
{
    EACH (time_series, series_list, items)
        while (time_series->points_count > 0 &&
               time_series->points[time_series->points_count - 1].step > step)
            time_series->from =
                min_u64(time_series->from, time_series->points[--time_series->points_count].step);
}

void series_clear(struct series_list *series_list)
{
    EACH (time_series, series_list, items) {
        free((char *)time_series->name);
        free(time_series->points);
    }
    free(series_list->items);
    *series_list = (struct series_list){series_list->most_points, series_list->most_logged};
}

struct time_series time_series_take_changes(struct time_series *time_series)
{
    struct time_series changes = *time_series;
    for (; changes.points_count > 0 && changes.points->step < time_series->from;
         changes.points_count--)
        changes.points++;
    time_series->from = NEVER;
    return changes;
}
