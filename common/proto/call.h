/* call.h: one rank's call of a group's operation, and what follows from it alone.
 *
 * Ranks are numbered within their group here. */
#ifndef PACE_COMMON_PROTO_CALL_H
#define PACE_COMMON_PROTO_CALL_H

#include "common/tensor/kernels.h"
#include "common/util/error.h"
#include "common/util/schema.h"

/* Reductions, then moves, then the two that only a pair takes part in. */
enum verb {
    VERB_ALLREDUCE,
    VERB_REDUCE,
    VERB_REDUCE_SCATTER,
    VERB_BROADCAST,
    VERB_ALLGATHER,
    VERB_GATHER,
    VERB_SCATTER,
    VERB_ALLTOALL,
    VERB_BARRIER,
    VERB_SEND,
    VERB_RECEIVE,
};

#define ANY_RANK UINT32_MAX

/* What a verb does not use is zero. */
struct call {
    enum verb verb;
    enum dtype dtype;
    enum reduce_op op;
    bool mean;      /* The rank divides the sum. */
    uint64_t count; /* Of the elements that one rank gives to another. */
    uint32_t peer;  /* The root, or the other one of a pair. */
    uint32_t tag;
    /* In place of `count`, for an all-to-all: to and from each rank. */
    uint64_t *gives, *takes;
    uint32_t gives_count, takes_count;
};

extern const struct schema call_schema;

static inline bool call_is_reduction(const struct call *call)
{
    return call->verb <= VERB_REDUCE_SCATTER;
}

static inline bool call_is_for_pair(const struct call *call)
{
    return call->verb >= VERB_SEND;
}

/* Whether every rank gets the same result. */
static inline bool call_has_one_result(const struct call *call)
{
    return call->verb == VERB_BROADCAST || call->verb == VERB_ALLGATHER;
}

/* Whether `rank` of a group of `size` can make this call. The rest take only such calls. */
bool call_check(const struct call *call, uint32_t rank, uint32_t size, struct error *error);

/* In bytes. The root of a broadcast has no result. */
uint64_t call_input_size(const struct call *call, uint32_t rank, uint32_t size);
uint64_t call_result_size(const struct call *call, uint32_t rank, uint32_t size);

/* Whether two ranks' calls, which are not for a pair, are of one operation. */
bool calls_agree(const struct call *a, uint32_t a_rank, const struct call *b, uint32_t b_rank);

/* Whether the others can do without a rank that has left. */
bool call_can_spare(const struct call *call, uint32_t rank);

/* Bytes of one rank's input that a move puts into another's result. */
struct route {
    uint64_t from_offset, to_offset, size;
};

struct route call_route(const struct call *giver, uint32_t from, const struct call *taker,
                        uint32_t to);

struct call_text {
    char text[256];
};

/* As in "allreduce(sum of 100 F32)". An all-to-all is told in what concerns `other`, unless that
 * is ANY_RANK. */
struct call_text call_describe(const struct call *call, uint32_t other);

#endif
