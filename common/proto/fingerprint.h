/* fingerprint.h: a summary of a worker's state, for detecting replicas that have diverged.
 *
 * Equal digests mean equal bits. Where digests differ, a random projection tells rounding from
 * damage: each part of the state has a sum of its floats with fixed random factors, which a
 * difference moves by about its own norm. */
#ifndef PACE_COMMON_PROTO_FINGERPRINT_H
#define PACE_COMMON_PROTO_FINGERPRINT_H

#include "common/proto/lineage.h"
#include "common/util/range.h"

enum check_kind {
    CHECK_SAMPLE,    /* Reads only some blocks of a large state. */
    CHECK_WHOLE,     /* Reads the whole state, for a save. */
    CHECK_EXIT_SAVE, /* The same, by a worker that leaves. */
    CHECK_WEIGHTS,   /* Checks only that the weights are finite. */
};

/* An order to make a fingerprint. Only those of equal orders can be compared. */
struct check_order {
    struct state_version state;
    enum check_kind kind;
    uint32_t plan;      /* Of the save, for CHECK_WHOLE. */
    struct range focus; /* Entries of the state that get finer parts. */
    bool exact;         /* Any difference is damage, so the values are not needed. */
    bool alone;         /* There is no other replica, so only the weights matter. */
    /* The fields below may differ between orders that match. */
    bool every_step; /* The state before this one was checked too. */
    /* The worker's index among those with slots, and their number. It has none unless it is below
     * that. */
    uint32_t holder, holders;
};

/* Consecutive entries of the state. */
struct fingerprint_part {
    const char *name; /* The first one's path. */
    struct range entries;
    uint32_t leaves;
    uint64_t digest;
    uint64_t discrete; /* A digest of all that is not a finite float, which no rounding changes. */
    double projection;
    /* Rough sums of squares, of floats with 32 bits or more, and with 16. */
    double squares, half_squares;
};

enum { USUAL_PARTS = 64, FOCUS_PARTS = 192, MAX_PARTS = USUAL_PARTS + FOCUS_PARTS + 2 };

struct fingerprint {
    struct check_order order;
    uint32_t worker; /* Its broker adds this. */
    uint64_t digest;
    struct fingerprint_part *parts;
    uint32_t parts_count;
    const char *not_finite; /* A weight that has stopped being finite. */
    uint64_t frozen, modes; /* Digests of FROZEN_KEY and MODES_KEY, which are in no part. */
};

/* Under these keys the Python package records which parameters are frozen, and which modules are in
 * training mode. A script may set those in each step, so a difference is only reported. */
#define FROZEN_KEY "requires_grad"
#define MODES_KEY "train_mode"

extern const struct schema check_order_schema, fingerprint_schema;

bool check_orders_match(const struct check_order *a, const struct check_order *b);

/* The first part in which `a` and `b` differ by more than `steps` steps of rounding could explain,
 * or NULL. With an exact order, or if `strict`, any difference counts. */
const struct fingerprint_part *fingerprint_damage(const struct fingerprint *a,
                                                  const struct fingerprint *b, uint64_t steps,
                                                  bool strict);

#endif
