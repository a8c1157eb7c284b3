/* time_series.h: named values over steps, in bounded memory. Pure.
 *
 * A point stands for a stretch of `stride` steps. When a curve is full, its stride doubles and
 * neighbours are averaged. The newest step always has a point to itself. */
#ifndef PACE_COMMON_PROTO_TIME_SERIES_H
#define PACE_COMMON_PROTO_TIME_SERIES_H

#include "common/proto/metrics.h"

enum { JOB_TIME_SERIES_POINTS = 512 };

struct series_list {
    uint32_t most_points; /* Of each. At least 4. */
    uint32_t most_logged; /* Names. */
    struct time_series *items;
    uint32_t items_count;
};

/* NULL if there is none. */
struct time_series *series_find(const struct series_list *series_list, const char *name,
                                bool logged);

/* What is not finite is left out. False if there is no room for another name. */
bool series_add(struct series_list *series_list, const char *name, bool logged, struct point point);

/* Drops the points above `step`. */
void series_cut(struct series_list *series_list, uint64_t step);
void series_clear(struct series_list *series_list);

/* The points from `time_series->from` on, which then count as stored. It borrows from the curve. */
struct time_series time_series_take_changes(struct time_series *time_series);

#endif
