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
    EACH (series, series_list, items)
        if (series->logged == logged && strcmp(series->name, name) == 0)
            return series;
    return NULL;
}

static struct time_series *find_or_add_series(struct series_list *series_list, const char *name,
                                              bool logged)
{
    struct time_series *series = series_find(series_list, name, logged);
    if (series != NULL)
        return series;
    uint32_t alike = 0;
    EACH (other, series_list, items)
        alike += other->logged == logged;
    if (alike >= (logged ? series_list->most_logged : MAX_OWN_SERIES))
        return NULL;
    series = APPEND(series_list, items);
    *series = (struct time_series){xformat("%s", name), logged, NEVER, .stride = 1};
    return series;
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

static bool in_same_stride(const struct time_series *series, uint64_t step, uint64_t other)
{
    return step / series->stride == other / series->stride;
}

/* Merges neighbours from the point at `first` on, except the newest. */
static void downsample(struct time_series *series, uint32_t first)
{
    uint32_t kept = first + 1;
    for (uint32_t i = kept; i < series->points_count; i++) {
        struct point *last = &series->points[kept - 1];
        if (i + 1 < series->points_count &&
            in_same_stride(series, last->step, series->points[i].step)) {
            series->from = min_u64(series->from, last->step);
            merge(last, series->points[i]);
        } else {
            series->points[kept++] = series->points[i];
        }
    }
    series->points_count = kept;
}

static void insert_point(struct time_series *series, struct point point)
{
    uint32_t at = series->points_count;
    while (at > 0 && series->points[at - 1].step >= point.step)
        at--;
    series->from = min_u64(series->from, point.step);
    if (at < series->points_count && series->points[at].step == point.step) {
        merge(&series->points[at], point);
        return;
    }
    APPEND(series, points)->step = point.step;
    memmove(series->points + at + 1, series->points + at,
            (series->points_count - 1 - at) * sizeof point);
    series->points[at] = point;
    downsample(series, at < 2 ? 0 : at - 2);
}

bool series_add(struct series_list *series_list, const char *name, bool logged, struct point point)
{
    if (!isfinite(point.value) || point.count == 0 || point.count > UINT32_MAX ||
        point.step > LAST_STEP || !metric_name_is_valid(name))
        return true;
    struct time_series *series = find_or_add_series(series_list, name, logged);
    if (series == NULL)
        return false;
    insert_point(series, point);
    while (series->points_count > series_list->most_points) {
        series->stride *= 2;
        downsample(series, 0);
    }
    return true;
}

void series_cut(struct series_list *series_list, uint64_t step)
{
    EACH (series, series_list, items)
        while (series->points_count > 0 && series->points[series->points_count - 1].step > step)
            series->from = min_u64(series->from, series->points[--series->points_count].step);
}

void series_clear(struct series_list *series_list)
{
    EACH (series, series_list, items) {
        free((char *)series->name);
        free(series->points);
    }
    free(series_list->items);
    *series_list = (struct series_list){series_list->most_points, series_list->most_logged};
}

struct time_series time_series_take_changes(struct time_series *series)
{
    struct time_series changes = *series;
    for (; changes.points_count > 0 && changes.points->step < series->from; changes.points_count--)
        changes.points++;
    series->from = NEVER;
    return changes;
}
