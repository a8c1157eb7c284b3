#include "common/proto/fingerprint.h"

#include <float.h>
#include <math.h>

#include "common/proto/control.h"

/* How far rounding may move a replica, relative to the values' norm: FIRST_ULPS at first,
 * ULPS_PER_STEP more with each step, and never more than MOST_ROUNDING. */
#define FIRST_ULPS 1024.0
#define ULPS_PER_STEP 8.0
#define MOST_ROUNDING (1.0 / 32)
/* Zeros of different signs move a projection by a little. */
#define NEGLIGIBLE 1e-30

static const char *const check_kind_names[] = {"sample", "whole", "exit save", "weights", NULL};

#define SELF struct check_order
SCHEMA(check_order, STRUCT(state, state_version), ENUM(kind, check_kind_names), PLAIN(plan),
       STRUCT(focus, range), PLAIN(exact), PLAIN(alone), PLAIN(every_step), PLAIN(holder),
       PLAIN(holders));
#undef SELF
#define SELF struct fingerprint_part
SCHEMA(fingerprint_part, PLAIN(name), STRUCT(entries, range), PLAIN(leaves), HEX(digest),
       HEX(discrete), PLAIN(projection), PLAIN(squares), PLAIN(half_squares));
#undef SELF
#define SELF struct fingerprint
SCHEMA(fingerprint, STRUCT(order, check_order), PLAIN(worker), HEX(digest),
       LIST(parts, fingerprint_part), PLAIN(not_finite), HEX(frozen), HEX(modes));
#undef SELF

bool check_orders_match(const struct check_order *a, const struct check_order *b)
{
    return versions_equal(a->state, b->state) && a->kind == b->kind && a->plan == b->plan &&
           ranges_equal(a->focus, b->focus) && a->exact == b->exact && a->alone == b->alone;
}

/* The smaller norm counts, because damage can make a replica's own arbitrarily large. */
static bool is_rounding(const struct fingerprint_part *a, const struct fingerprint_part *b,
                        uint64_t steps)
{
    double fine = fmin(MOST_ROUNDING, FLT_EPSILON * (FIRST_ULPS + ULPS_PER_STEP * (double)steps));
    return a->discrete == b->discrete &&
           fabs(a->projection - b->projection) <=
               fine * sqrt(fmin(a->squares, b->squares)) +
                   MOST_ROUNDING * sqrt(fmin(a->half_squares, b->half_squares)) + NEGLIGIBLE;
}

const struct fingerprint_part *fingerprint_damage(const struct fingerprint *a,
                                                  const struct fingerprint *b, uint64_t steps,
                                                  bool strict)
{
    static const struct fingerprint_part whole = {"the state"};
    for (uint32_t i = 0; i < min_u64(a->parts_count, b->parts_count); i++)
        if (a->parts[i].digest != b->parts[i].digest &&
            (a->order.exact || strict || !is_rounding(&a->parts[i], &b->parts[i], steps)))
            return &a->parts[i];
    return a->parts_count == b->parts_count ? NULL : &whole;
}
