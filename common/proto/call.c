#include "common/proto/call.h"

#include <stdio.h>

static const char *const verb_names[] = {"allreduce", "reduce", "reduce_scatter", "broadcast",
                                         "allgather", "gather", "scatter",        "all_to_all",
                                         "barrier",   "send",   "receive",        NULL};

#define SELF struct call
SCHEMA(call, ENUM(verb, verb_names), ENUM(dtype, dtype_names), ENUM(op, reduce_op_names),
       PLAIN(mean), PLAIN(count), PLAIN(peer), PLAIN(tag), LIST(gives, u64), LIST(takes, u64));
#undef SELF

static bool has_root(const struct call *call)
{
    return call->verb == VERB_REDUCE || call->verb == VERB_BROADCAST || call->verb == VERB_GATHER ||
           call->verb == VERB_SCATTER;
}

static const char *op_name(const struct call *call)
{
    return call->mean ? "mean" : reduce_op_names[call->op];
}

/* The sum stops growing beyond MAX_BYTES, so that it cannot overflow. */
static uint64_t total(const uint64_t *counts, uint32_t end)
{
    uint64_t sum = 0;
    for (uint32_t i = 0; i < end && sum <= MAX_BYTES; i++)
        sum += min_u64(counts[i], MAX_BYTES + 1);
    return sum;
}

static bool check_sizes(const struct call *call, uint32_t rank, uint32_t size, struct error *error)
{
    uint32_t listed = call->verb == VERB_ALLTOALL ? size : 0;
    uint64_t most = MAX_BYTES / dtype_size(call->dtype);
    if (call->gives_count != listed || call->takes_count != listed)
        return FAIL(error, "an all-to-all, and nothing else, needs a count for each rank");
    if (call->count > most / size || total(call->gives, listed) > most ||
        total(call->takes, listed) > most)
        return FAIL(error, "it has more elements than any memory holds; check its counts");
    return listed == 0 || call->gives[rank] == call->takes[rank] ||
           FAIL(error,
                "rank %u gives itself %" PRIu64 " elements, but takes %" PRIu64
                " from itself; make the two equal",
                rank, call->gives[rank], call->takes[rank]);
}

bool call_check(const struct call *call, uint32_t rank, uint32_t size, struct error *error)
{
    bool any = call->verb == VERB_RECEIVE && call->peer == ANY_RANK;
    if (call_is_reduction(call) &&
        (kernels_best()->combine[call->op][call->dtype] == NULL ||
         (call->mean && (call->op != REDUCE_SUM || !dtype_is_float(call->dtype)))))
        return FAIL(error, "there is no %s of %s; convert the elements to another type first",
                    op_name(call), dtype_names[call->dtype]);
    if (call->peer >= size && !any)
        return FAIL(error, "there is no rank %u; the group has ranks 0 to %u", call->peer,
                    size - 1);
    if (call_is_for_pair(call) && (call->peer == rank || size == 1))
        return FAIL(error, "rank %u cannot send to itself; name another rank", rank);
    return check_sizes(call, rank, size, error);
}

uint64_t call_input_size(const struct call *call, uint32_t rank, uint32_t size)
{
    uint64_t block = call->count * dtype_size(call->dtype);
    switch (call->verb) {
    case VERB_REDUCE_SCATTER:
        return block * size;
    case VERB_BROADCAST:
        return rank == call->peer ? block : 0;
    case VERB_SCATTER:
        return rank == call->peer ? block * size : 0;
    case VERB_ALLTOALL:
        return total(call->gives, size) * dtype_size(call->dtype);
    case VERB_BARRIER:
    case VERB_RECEIVE:
        return 0;
    default:
        return block;
    }
}

uint64_t call_result_size(const struct call *call, uint32_t rank, uint32_t size)
{
    uint64_t block = call->count * dtype_size(call->dtype);
    switch (call->verb) {
    case VERB_REDUCE:
        return rank == call->peer ? block : 0;
    case VERB_BROADCAST:
        return rank == call->peer ? 0 : block;
    case VERB_ALLGATHER:
        return block * size;
    case VERB_GATHER:
        return rank == call->peer ? block * size : 0;
    case VERB_ALLTOALL:
        return total(call->takes, size) * dtype_size(call->dtype);
    case VERB_BARRIER:
    case VERB_SEND:
        return 0;
    default:
        return block;
    }
}

bool calls_agree(const struct call *a, uint32_t a_rank, const struct call *b, uint32_t b_rank)
{
    return a->verb == b->verb && a->dtype == b->dtype && a->op == b->op && a->mean == b->mean &&
           a->count == b->count && a->peer == b->peer &&
           (a->verb != VERB_ALLTOALL ||
            (a->gives[b_rank] == b->takes[a_rank] && a->takes[b_rank] == b->gives[a_rank]));
}

bool call_can_spare(const struct call *call, uint32_t rank)
{
    if (has_root(call) && rank == call->peer)
        return false;
    if (call_is_reduction(call))
        return call->op == REDUCE_SUM;
    return call->verb == VERB_BARRIER || call->verb == VERB_BROADCAST || call->verb == VERB_SCATTER;
}

struct route call_route(const struct call *giver, uint32_t from, const struct call *taker,
                        uint32_t to)
{
    uint64_t width = dtype_size(giver->dtype);
    uint64_t block = giver->count * width;
    uint32_t root = giver->peer;
    switch (giver->verb) {
    case VERB_BROADCAST:
        return (struct route){0, 0, from == root && to != root ? block : 0};
    case VERB_ALLGATHER:
        return (struct route){0, from * block, block};
    case VERB_GATHER:
        return (struct route){0, from * block, to == root ? block : 0};
    case VERB_SCATTER:
        return (struct route){to * block, 0, from == root ? block : 0};
    case VERB_ALLTOALL:
        return (struct route){total(giver->gives, to) * width, total(taker->takes, from) * width,
                              giver->gives[to] * width};
    default:
        return (struct route){0};
    }
}

static struct strbuf describe_elements(const struct call *call, uint32_t other)
{
    struct strbuf text;
    const char *type = dtype_names[call->dtype];
    if (call->verb != VERB_ALLTOALL)
        strbuf_set(&text, "%" PRIu64 " %s", call->count, type);
    else if (other < call->gives_count)
        strbuf_set(&text, "%" PRIu64 " %s to rank %u, %" PRIu64 " from it", call->gives[other],
                   type, other, call->takes[other]);
    else
        strbuf_set(&text, "%" PRIu64 " %s", total(call->gives, call->gives_count), type);
    return text;
}

struct call_text call_describe(const struct call *call, uint32_t other)
{
    struct call_text out;
    struct strbuf words = describe_elements(call, other);
    if (call_is_reduction(call))
        strbuf_set(&words, "%s of %s", op_name(call), words.text);
    if (has_root(call))
        strbuf_set(&words, "%s, root %u", words.text, call->peer);
    if (call_is_for_pair(call) && call->peer == ANY_RANK)
        strbuf_set(&words, "%s from any rank", words.text);
    else if (call_is_for_pair(call))
        strbuf_set(&words, "%s %s rank %u", words.text, call->verb == VERB_SEND ? "to" : "from",
                   call->peer);
    if (call->tag != 0)
        strbuf_set(&words, "%s, tag %u", words.text, call->tag);
    snprintf(out.text, sizeof out.text, "%s(%s)", verb_names[call->verb],
             call->verb == VERB_BARRIER ? "" : words.text);
    return out;
}
