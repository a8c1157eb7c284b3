#include <stdlib.h>
#include <utlist.h>

#include "broker/exchange_state.h"
#include "common/must.h"
#include "common/rows.h"

/* Bytes to add up before the driver gets to send what is ready and to read what has come. */
#define BYTES_PER_TURN (1 * MIB)
enum { LAST_SUMS = 2 };

struct pump {
    struct group *group;
    uint64_t folded;
};

struct fold_inputs {
    struct fold_input *items;
    uint32_t items_count;
};

static bool is_dense(const struct exchange *exchange, uint32_t index)
{
    return index < exchange->dense_chunks;
}

static struct span chunk_in(const struct exchange *exchange, const struct held_input *held,
                            uint32_t index)
{
    if (!is_dense(exchange, index))
        return held->input.rows;
    return held->chunks != NULL ? held->chunks[index] : chunk_of(exchange, held->input.data, index);
}

static struct fold_inputs local_inputs(const struct exchange *exchange, uint32_t index,
                                       struct cover within)
{
    struct fold_inputs inputs = {0};
    EACH (held, exchange, inputs)
        if (cover_contains(within, held->input.slots))
            *APPEND(&inputs, items) =
                (struct fold_input){held->input.slots, chunk_in(exchange, held, index)};
    return inputs;
}

/* Adds up chunk `index` of the inputs, which it frees. `out` is given for a dense chunk of the
 * result. Otherwise it is made here, and holds a reference. */
static bool fold_chunk(struct pump *pump, const struct exchange *exchange, uint32_t index,
                       struct fold_inputs *inputs, struct span *out)
{
    struct group *group = pump->group;
    struct error error;
    bool ok = true;
    fold_arrange(inputs->items, inputs->items_count, group->slots, group->exact);
    if (!is_dense(exchange, index)) {
        struct row_filter filter = {group->owners, index - exchange->dense_chunks};
        ok = rows_fold(inputs->items, inputs->items_count, filter, group->seams.scratch, out,
                       &error);
    } else if (out->buffer == NULL && inputs->items_count == 1) {
        *out = span_ref(inputs->items[0].span);
    } else if (out->buffer != NULL ||
               (ok = pool_take(group->seams.scratch, chunk_of(exchange, exchange->data, index).size,
                               out, &error))) {
        struct fold fold = {.table = &exchange->table,
                            .offset = index * exchange->chunk_size,
                            .out = *out,
                            .inputs = inputs->items,
                            .inputs_count = inputs->items_count,
                            .stream = group->seats_count == 1 && exchange->size >= STREAM_FROM};
        group->seams.summer->run(group->seams.summer, &fold);
        pump->folded += out->size;
    }
    free(inputs->items);
    if (!ok)
        group_fail(group, error.text);
    return ok;
}

static void send_chunk(const struct group *group, const struct exchange *exchange,
                       struct link *link, struct message message)
{
    message.part.group = group->id;
    message.part.sequence = exchange->sequence;
    message.part.floor = group->floor;
    message.part.shape = exchange->shape;
    message.part.attempt = exchange->attempt;
    links_send(group->seams.links, link, &message);
}

/* One part covers all our slots, except in exact mode, where each whole subtree is a part. */
static bool send_parts_of(struct pump *pump, const struct exchange *exchange, uint32_t index,
                          struct link *link)
{
    struct group *group = pump->group;
    for (struct cover left = group->self->member.slots; cover_length(left) > 0;) {
        struct cover slots = group->exact ? cover_first_subtree(left, group->slots) : left;
        struct fold_inputs inputs = local_inputs(exchange, index, slots);
        struct span sum = {0};
        if (!fold_chunk(pump, exchange, index, &inputs, &sum))
            return false;
        if (wire_rounds(group, exchange, index)) {
            struct span precise = sum;
            bool ok = wire_round(group, exchange, index, precise, &sum);
            span_drop(&precise);
            if (!ok)
                return false;
        }
        send_chunk(
            group, exchange, link,
            (struct message){MSG_PART, .part = {.index = index, .slots = slots}, .data = sum});
        span_drop(&sum);
        left.begin = slots.end;
    }
    return true;
}

static bool may_fold(const struct pump *pump)
{
    return pump->folded < BYTES_PER_TURN && pump->group->failure == NULL;
}

static struct link *link_with_room(const struct group *group, const struct seat *seat)
{
    struct link *link = links_find(group->seams.links, seat->member.peer);
    return link != NULL && link_has_room(link) ? link : NULL;
}

/* One chunk to each owner in turn, so that all of them can start at once. */
static void send_parts(struct pump *pump, struct exchange *exchange)
{
    const struct group *group = pump->group;
    for (bool sent = true; sent && may_fold(pump);) {
        sent = false;
        EACH (seat, group, seats) {
            uint32_t *next = &exchange->cursors[seat - group->seats].part;
            const struct chunk_list *ready = &exchange->ready;
            while (*next < ready->count &&
                   (ready->indices[*next] % group->owners != seat->first_chunk ||
                    exchange->chunks[ready->indices[*next]].summed))
                ++*next;
            struct link *link = *next < ready->count ? link_with_room(group, seat) : NULL;
            if (link != NULL && send_parts_of(pump, exchange, ready->indices[*next], link)) {
                ++*next;
                sent = true;
            }
        }
    }
}

static void fold_own_chunks(struct pump *pump, struct exchange *exchange)
{
    struct group *group = pump->group;
    while (exchange->folded < exchange->complete.count && may_fold(pump)) {
        uint32_t index = exchange->complete.indices[exchange->folded];
        struct chunk_state *chunk = &exchange->chunks[index];
        struct fold_inputs inputs = local_inputs(exchange, index, group->self->member.slots);
        EACH (part, chunk, parts)
            *APPEND(&inputs, items) = *part;
        struct span *out = &chunk->sum;
        struct span dense;
        if (is_dense(exchange, index)) {
            dense = chunk_of(exchange, exchange->data, index);
            out = &dense;
        }
        if (!fold_chunk(pump, exchange, index, &inputs, out))
            return;
        /* Every node must end up with the same bits. */
        if (wire_rounds(group, exchange, index)) {
            if (!wire_round(group, exchange, index, *out, &chunk->sum))
                return;
            wire_restore(exchange, index, chunk->sum, *out);
        }
        chunk_drop_parts(chunk);
        chunk->summed = true;
        exchange->missing--;
        exchange->folded++;
    }
}

/* Were a part the last thing on a slow link, the link would stand idle while its sum came back. */
static bool sum_waits_for_parts(const struct group *group, const struct exchange *exchange,
                                const struct cursor *cursor)
{
    uint64_t later = group->self->first_chunk + ((uint64_t)cursor->sum + LAST_SUMS) * group->owners;
    return later >= exchange->chunks_count && !exchange->finished &&
           cursor->part < exchange->ready.count;
}

static void send_sums(const struct group *group, struct exchange *exchange)
{
    EACH (seat, group, seats) {
        struct cursor *cursor = &exchange->cursors[seat - group->seats];
        struct link *link;
        while (cursor->sum < exchange->folded && seat->floor <= exchange->sequence &&
               !sum_waits_for_parts(group, exchange, cursor) &&
               (link = link_with_room(group, seat)) != NULL) {
            uint32_t index = exchange->complete.indices[cursor->sum++];
            struct span sum = exchange->chunks[index].sum;
            if (is_dense(exchange, index) && sum.buffer == NULL)
                sum = chunk_of(exchange, exchange->data, index);
            send_chunk(group, exchange, link,
                       (struct message){MSG_SUM, .sum = {.index = index}, .data = sum});
        }
    }
}

/* The owners' lists have no row in common, so this only sorts them into one. */
static bool gather_rows(struct group *group, struct exchange *exchange)
{
    struct fold_inputs lists = {0};
    struct error error;
    for (uint32_t i = exchange->dense_chunks; i < exchange->chunks_count; i++)
        *APPEND(&lists, items) = (struct fold_input){.span = exchange->chunks[i].sum,
                                                     .combines = i > exchange->dense_chunks};
    bool ok = rows_fold(lists.items, lists.items_count, ALL_ROWS, group->seams.results,
                        &exchange->rows, &error);
    free(lists.items);
    if (!ok)
        group_fail(group, error.text);
    return ok;
}

static void finish_if_complete(struct group *group, struct exchange *exchange)
{
    bool receiver = group->self->member.receiver;
    uint64_t next_own = group->self->first_chunk + (uint64_t)exchange->folded * group->owners;
    if (receiver ? exchange->missing > 0 : next_own < exchange->chunks_count)
        return;
    if (receiver && exchange->table.has_rows && !gather_rows(group, exchange))
        return;
    /* Every sum has our part in it, so no part will be sent again. */
    inputs_drop(exchange);
    exchange->finished = true;
    exchange->taken = !receiver;
}

/* An owner keeps its sums until everyone who is waited for has them. */
static bool is_still_needed(const struct group *group, const struct exchange *exchange)
{
    if (exchange->sequence >= group->floor || (exchange->finished && !exchange->taken))
        return true;
    if (!exchange->finished || group->self->first_chunk >= exchange->chunks_count)
        return false;
    EACH (seat, group, seats) {
        if (seat == group->self)
            continue;
        if (!seat_is_passive(seat)
                ? seat->floor <= exchange->sequence
                : exchange->cursors[seat - group->seats].sum < exchange->folded &&
                      exchange->sequence + PASSIVE_LAG >= group->floor)
            return true;
    }
    return false;
}

bool group_advance(struct group *group)
{
    struct pump pump = {.group = group};
    struct exchange *exchange;
    struct exchange *following;
    DL_FOREACH_SAFE (group->exchanges, exchange, following) {
        if (!is_still_needed(group, exchange)) {
            group_drop(group, exchange);
            continue;
        }
        if (exchange->chunks == NULL)
            continue;
        /* Sums go first: they are still in the cache, and free their receiver's memory. */
        bool working = !exchange->finished && exchange->ready.count > 0;
        if (working)
            fold_own_chunks(&pump, exchange);
        send_sums(group, exchange);
        if (working) {
            send_parts(&pump, exchange);
            finish_if_complete(group, exchange);
            send_sums(group, exchange); /* Those that waited for the parts. */
        }
        if (exchange->finished && exchange->sequence == group->floor)
            group->floor++;
    }
    return group->failure == NULL && !may_fold(&pump);
}
