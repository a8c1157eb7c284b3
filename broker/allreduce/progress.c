#include <stdlib.h>
#include <utlist.h>

#include "broker/allreduce/allreduce.h"
#include "broker/allreduce/internal.h"
#include "broker/transport/link.h"
#include "common/tensor/sparse_rows.h"
#include "common/util/xalloc.h"

/* The bytes to reduce before the driver gets a turn to send and to receive. */
#define BYTES_PER_TURN (1 * MIB)
enum { LAST_SUMS = 2 };

struct pass {
    struct comm *comm;
    uint64_t reduced;
};

struct reduce_inputs {
    struct reduce_input *items;
    uint32_t items_count;
};

static bool is_dense(const struct allreduce *allreduce, uint32_t index)
{
    return index < allreduce->dense_chunks;
}

static struct span chunk_in(const struct allreduce *allreduce, const struct held_input *held,
                            uint32_t index)
{
    if (!is_dense(allreduce, index))
        return held->input.rows;
    return held->chunks != NULL ? held->chunks[index]
                                : chunk_of(allreduce, held->input.data, index);
}

static struct reduce_inputs local_inputs(const struct allreduce *allreduce, uint32_t index,
                                         struct range within)
{
    struct reduce_inputs inputs = {0};
    EACH (held, allreduce, inputs)
        if (range_contains(within, held->input.slots))
            *APPEND(&inputs, items) =
                (struct reduce_input){held->input.slots, chunk_in(allreduce, held, index)};
    return inputs;
}

/* Reduces chunk `index` of the inputs, and frees their list. The caller gives `out` for a dense
 * chunk of the result. Otherwise `out` is allocated here, and holds a reference. */
static bool reduce_chunk(struct pass *pass, const struct allreduce *allreduce, uint32_t index,
                         struct reduce_inputs *inputs, struct span *out)
{
    struct comm *comm = pass->comm;
    struct error error;
    bool ok = true;
    reduce_arrange(inputs->items, inputs->items_count, comm->slots, comm->exact);
    if (!is_dense(allreduce, index)) {
        struct row_filter filter = {comm->owners, index - allreduce->dense_chunks};
        ok = rows_reduce(inputs->items, inputs->items_count, filter, comm->resources.scratch, out,
                         &error);
    } else if (out->buffer == NULL && inputs->items_count == 1) {
        *out = span_ref(inputs->items[0].span);
    } else if (out->buffer != NULL ||
               (ok = pool_take(comm->resources.scratch,
                               chunk_of(allreduce, allreduce->data, index).size, out, &error))) {
        struct reduce_task reduce_task = {.table = &allreduce->table,
                                          .offset = index * allreduce->chunk_size,
                                          .out = *out,
                                          .inputs = inputs->items,
                                          .inputs_count = inputs->items_count,
                                          .stream = comm->participants_count == 1 &&
                                                    allreduce->size >= STREAM_FROM};
        comm->resources.reducer->run(comm->resources.reducer, &reduce_task);
        pass->reduced += out->size;
    }
    free(inputs->items);
    if (!ok)
        comm_fail(comm, error.text);
    return ok;
}

static void send_chunk(const struct comm *comm, const struct allreduce *allreduce,
                       struct link *link, struct message message)
{
    message.part.comm = comm->id;
    message.part.of_group = comm->of_group;
    message.part.sequence = allreduce->sequence;
    message.part.low_watermark = comm->low_watermark;
    message.part.shape = allreduce->shape;
    message.part.attempt = allreduce->attempt;
    links_send(comm->resources.links, link, &message);
}

/* One part covers all our slots, except in exact mode, where each whole subtree is a part. */
static bool send_parts_of(struct pass *pass, const struct allreduce *allreduce, uint32_t index,
                          struct link *link)
{
    struct comm *comm = pass->comm;
    for (struct range left = comm->self->member.slots; range_length(left) > 0;) {
        struct range slots = comm->exact ? range_first_subtree(left, comm->slots) : left;
        struct reduce_inputs inputs = local_inputs(allreduce, index, slots);
        struct span sum = {0};
        if (!reduce_chunk(pass, allreduce, index, &inputs, &sum))
            return false;
        if (rounding_type(comm, allreduce, index) != WIRE_FLOAT32) {
            struct span precise = sum;
            bool ok = rounding_encode(comm, allreduce, index, precise, &sum);
            span_drop(&precise);
            if (!ok)
                return false;
        }
        send_chunk(comm, allreduce, link,
                   (struct message){MSG_PART,
                                    .part = {.index = index,
                                             .slots = slots,
                                             .wire = rounding_type(comm, allreduce, index)},
                                    .data = sum});
        span_drop(&sum);
        left.begin = slots.end;
    }
    return true;
}

static bool may_reduce(const struct pass *pass)
{
    return pass->reduced < BYTES_PER_TURN && pass->comm->failure == NULL;
}

static struct link *link_with_room(const struct comm *comm, const struct participant *participant)
{
    struct link *link = links_find(comm->resources.links, participant->member.peer);
    return link != NULL && link_has_room(link) ? link : NULL;
}

/* The reduce-scatter. It sends one chunk to each owner in turn, so that all can start at once. */
static void send_parts(struct pass *pass, struct allreduce *allreduce)
{
    const struct comm *comm = pass->comm;
    for (bool sent = true; sent && may_reduce(pass);) {
        sent = false;
        EACH (participant, comm, participants) {
            uint32_t *next = &allreduce->cursors[participant - comm->participants].part;
            const struct chunk_list *ready = &allreduce->ready;
            while (*next < ready->count &&
                   (ready->indices[*next] % comm->owners != participant->first_chunk ||
                    allreduce->chunks[ready->indices[*next]].summed))
                ++*next;
            struct link *link = *next < ready->count ? link_with_room(comm, participant) : NULL;
            if (link != NULL && send_parts_of(pass, allreduce, ready->indices[*next], link)) {
                ++*next;
                sent = true;
            }
        }
    }
}

static void reduce_own_chunks(struct pass *pass, struct allreduce *allreduce)
{
    struct comm *comm = pass->comm;
    while (allreduce->reduced < allreduce->complete.count && may_reduce(pass)) {
        uint32_t index = allreduce->complete.indices[allreduce->reduced];
        struct chunk_state *chunk = &allreduce->chunks[index];
        struct reduce_inputs inputs = local_inputs(allreduce, index, comm->self->member.slots);
        EACH (part, chunk, parts)
            *APPEND(&inputs, items) = *part;
        struct span *out = &chunk->sum;
        struct span dense;
        if (is_dense(allreduce, index)) {
            dense = chunk_of(allreduce, allreduce->data, index);
            out = &dense;
        }
        if (!reduce_chunk(pass, allreduce, index, &inputs, out))
            return;
        /* The owner rounds its own copy too, since every node must get the same bits. */
        if (rounding_type(comm, allreduce, index) != WIRE_FLOAT32) {
            if (!rounding_encode(comm, allreduce, index, *out, &chunk->sum))
                return;
            rounding_decode(allreduce, index, comm->resources.wire, chunk->sum, *out);
        }
        chunk_drop_parts(chunk);
        chunk->summed = true;
        allreduce->missing--;
        allreduce->reduced++;
    }
}

/* The last sums wait for our parts. If a part were last on a slow link, the link would be idle
 * while its sum came back. */
static bool sum_waits_for_parts(const struct comm *comm, const struct allreduce *allreduce,
                                const struct cursor *cursor)
{
    uint64_t later = comm->self->first_chunk + ((uint64_t)cursor->sum + LAST_SUMS) * comm->owners;
    return later >= allreduce->chunks_count && !allreduce->finished &&
           cursor->part < allreduce->ready.count;
}

/* The all-gather. */
static void send_sums(const struct comm *comm, struct allreduce *allreduce)
{
    EACH (participant, comm, participants) {
        struct cursor *cursor = &allreduce->cursors[participant - comm->participants];
        struct link *link;
        while (cursor->sum < allreduce->reduced &&
               participant->low_watermark <= allreduce->sequence &&
               !sum_waits_for_parts(comm, allreduce, cursor) &&
               (link = link_with_room(comm, participant)) != NULL) {
            uint32_t index = allreduce->complete.indices[cursor->sum++];
            struct span sum = allreduce->chunks[index].sum;
            if (is_dense(allreduce, index) && sum.buffer == NULL)
                sum = chunk_of(allreduce, allreduce->data, index);
            send_chunk(comm, allreduce, link,
                       (struct message){
                           MSG_SUM,
                           .sum = {.index = index, .wire = rounding_type(comm, allreduce, index)},
                           .data = sum});
        }
    }
}

/* The owners' lists have no row in common, so this only merges them. */
static bool gather_rows(struct comm *comm, struct allreduce *allreduce)
{
    struct reduce_inputs lists = {0};
    struct error error;
    for (uint32_t i = allreduce->dense_chunks; i < allreduce->chunks_count; i++)
        *APPEND(&lists, items) = (struct reduce_input){.span = allreduce->chunks[i].sum,
                                                       .combines = i > allreduce->dense_chunks};
    bool ok = rows_reduce(lists.items, lists.items_count, ALL_ROWS, comm->resources.results,
                          &allreduce->rows, &error);
    free(lists.items);
    if (!ok)
        comm_fail(comm, error.text);
    return ok;
}

static void finish_if_complete(struct comm *comm, struct allreduce *allreduce)
{
    bool receiver = comm->self->member.receiver;
    uint64_t next_own = comm->self->first_chunk + (uint64_t)allreduce->reduced * comm->owners;
    if (receiver ? allreduce->missing > 0 : next_own < allreduce->chunks_count)
        return;
    if (receiver && allreduce->table.has_rows && !gather_rows(comm, allreduce))
        return;
    /* Every sum has our part in it, so no part will be sent again. */
    inputs_drop(allreduce);
    allreduce->finished = true;
    allreduce->taken = !receiver;
}

/* An owner keeps its sums until every member with slots has them, in case one is lost. */
static bool is_still_needed(const struct comm *comm, const struct allreduce *allreduce)
{
    if (allreduce->sequence >= comm->low_watermark || (allreduce->finished && !allreduce->taken))
        return true;
    if (!allreduce->finished || comm->self->first_chunk >= allreduce->chunks_count)
        return false;
    EACH (participant, comm, participants) {
        if (participant == comm->self)
            continue;
        if (!participant_is_receive_only(participant)
                ? participant->low_watermark <= allreduce->sequence
                : allreduce->cursors[participant - comm->participants].sum < allreduce->reduced &&
                      allreduce->sequence + RECEIVE_ONLY_LAG >= comm->low_watermark)
            return true;
    }
    return false;
}

bool comm_advance(struct comm *comm)
{
    struct pass pass = {.comm = comm};
    struct allreduce *allreduce;
    struct allreduce *following;
    DL_FOREACH_SAFE (comm->allreduces, allreduce, following) {
        if (!is_still_needed(comm, allreduce)) {
            comm_drop(comm, allreduce);
            continue;
        }
        if (allreduce->chunks == NULL)
            continue;
        /* Sums go first: they are still in the cache, and free their receiver's memory. */
        bool working = !allreduce->finished && allreduce->ready.count > 0;
        if (working)
            reduce_own_chunks(&pass, allreduce);
        send_sums(comm, allreduce);
        if (working) {
            send_parts(&pass, allreduce);
            finish_if_complete(comm, allreduce);
            send_sums(comm, allreduce); /* These sums waited for the parts. */
        }
        if (allreduce->finished && allreduce->sequence == comm->low_watermark)
            comm->low_watermark++;
    }
    return comm->failure == NULL && !may_reduce(&pass);
}
