/* curves.h: named values over steps, in bounded memory. Pure.
 *
 * A point stands for a stretch of `stride` steps. When a curve is full, its stride doubles and
 * neighbours are averaged. The newest step always has a point to itself. */
#ifndef PACE_CURVES_H
#define PACE_CURVES_H

#include "common/measures.h"

enum { JOB_CURVE_POINTS = 512 };

struct curves {
    uint32_t most_points; /* Of each. At least 4. */
    uint32_t most_logged; /* Names. */
    struct curve *items;
    uint32_t items_count;
};

/* NULL if there is none. */
struct curve *curves_find(const struct curves *curves, const char *name, bool logged);

/* What is not finite is left out. False if there is no room for another name. */
bool curves_add(struct curves *curves, const char *name, bool logged, struct point point);

/* Drops the points above `step`. */
void curves_cut(struct curves *curves, uint64_t step);
void curves_clear(struct curves *curves);

/* The points from `curve->from` on, which then count as stored. It borrows from the curve. */
struct curve curve_take_changes(struct curve *curve);

#endif
