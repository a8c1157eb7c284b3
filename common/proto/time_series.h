/* time_series.h: metrics over steps, downsampled to fit in bounded memory.
 *
 * A point covers `stride` steps. When a series is full, its stride doubles and neighbours are
 * averaged. The newest step always has a point to itself. */
#ifndef PACE_COMMON_PROTO_TIME_SERIES_H
#define PACE_COMMON_PROTO_TIME_SERIES_H

#include "common/proto/metrics.h"

enum { JOB_TIME_SERIES_POINTS = 512 };

struct series_list {
    uint32_t most_points; /* The limit for each series. At least 4. */
    uint32_t most_logged; /* The limit on series that the program logs. */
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

/* The points from `time_series->from` on, which then count as stored. It borrows from the
 * series. */
struct time_series time_series_take_changes(struct time_series *time_series);

#endif
