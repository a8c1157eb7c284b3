/* call.h: one rank's call of a collective or point-to-point operation: its checks, its sizes and
 * the routes of its data. Ranks are numbered within their process group here. */
#ifndef PACE_COMMON_PROTO_CALL_H
#define PACE_COMMON_PROTO_CALL_H

#include "common/tensor/kernels.h"
#include "common/util/error.h"
#include "common/util/schema.h"

/* The order matters: reductions, then data-movement collectives, then point-to-point. */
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

/* Fields that a verb does not use are zero. */
struct call {
    enum verb verb;
    enum dtype dtype;
    enum reduce_op op;
    bool mean;      /* The rank divides the sum. */
    uint64_t count; /* The number of elements that one rank gives to another. */
    uint32_t peer;  /* The root, or the other rank of a send or receive. */
    uint32_t tag;
    /* An all-to-all has these in place of `count`: the elements to and from each rank. */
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

/* Whether `rank` of a group of `size` can make this call. The functions below take only calls that
 * have passed. */
bool call_check(const struct call *call, uint32_t rank, uint32_t size, struct error *error);

/* Both sizes are in bytes. The root of a broadcast has no result. */
uint64_t call_input_size(const struct call *call, uint32_t rank, uint32_t size);
uint64_t call_result_size(const struct call *call, uint32_t rank, uint32_t size);

/* Whether two ranks' collective calls describe the same operation. */
bool calls_agree(const struct call *a, uint32_t a_rank, const struct call *b, uint32_t b_rank);

/* Whether the others can do without a rank that has left. */
bool call_can_spare(const struct call *call, uint32_t rank);

/* The bytes of one rank's input that a data-movement collective puts into another's result. */
struct route {
    uint64_t from_offset, to_offset, size;
};

struct route call_route(const struct call *giver, uint32_t from, const struct call *taker,
                        uint32_t to);

struct call_text {
    char text[256];
};

/* As in "allreduce(sum of 100 F32)". An all-to-all shows its counts to and from rank `other`,
 * unless that is ANY_RANK. */
struct call_text call_describe(const struct call *call, uint32_t other);

#endif
