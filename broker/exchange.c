#include <stdlib.h>
#include <utlist.h>

#include "broker/exchange_state.h"
#include "common/must.h"
#include "common/rows.h"

/* Small enough to pipeline and to stay in the cache, large enough that a message's cost fades. */
#define LARGEST_CHUNK (1 * MIB)
enum { SMALLEST_PART_OF_CHUNK = 16 };
/* Without a network, chunks only keep the broker responsive during a huge sum. */
#define LOCAL_CHUNK (64 * MIB)

/* No member can be further ahead than this. */
enum { SEQUENCE_WINDOW = 2 * EXCHANGES_IN_FLIGHT };

static struct table copy_table(const struct table *table)
{
    struct table copy = *table;
    copy.lanes = must_copy(table->lanes, table->lanes_count, sizeof *table->lanes);
    return copy;
}

struct group *group_new(const struct group_config *config)
{
    struct group *group = must_alloc(1, sizeof *group);
    *group = (struct group){.id = config->id,
                            .seats = must_alloc(config->members_count, sizeof *group->seats),
                            .slots = config->slots,
                            .exact = config->exact,
                            .seams = config->seams,
                            .floor = config->first_sequence};
    if (config->table != NULL)
        group->table = copy_table(config->table);
    EACH (member, config, members) {
        struct seat *seat = &group->seats[group->seats_count++];
        seat->member = *member;
        seat->first_chunk = member->owner ? group->owners++ : UINT32_MAX;
        if (member->peer == config->seams.links->self.sender)
            group->self = seat;
    }
    return group;
}

void chunk_drop_parts(struct chunk_state *chunk)
{
    EACH (part, chunk, parts)
        span_drop(&part->span);
    free(chunk->parts);
    chunk->parts = NULL;
    chunk->parts_count = 0;
}

void group_drop(struct group *group, struct exchange *exchange)
{
    DL_DELETE(group->exchanges, exchange);
    messages_clear(&exchange->early);
    inputs_drop(exchange);
    EACH (chunk, exchange, chunks) {
        chunk_drop_parts(chunk);
        span_drop(&chunk->sum);
    }
    span_drop(&exchange->data);
    span_drop(&exchange->rows);
    free(exchange->chunks);
    free(exchange->cursors);
    free(exchange->ready.indices);
    free(exchange->complete.indices);
    free(exchange->table.lanes);
    free(exchange);
}

void group_free(struct group *group)
{
    if (group == NULL)
        return;
    while (group->exchanges != NULL)
        group_drop(group, group->exchanges);
    free(group->table.lanes);
    free(group->seats);
    free(group->failure);
    free(group);
}

void group_fail(struct group *group, const char *reason)
{
    if (group->failure == NULL)
        group->failure = must_format("%s", reason);
}

const char *group_failure(const struct group *group)
{
    return group->failure;
}

static struct seat *find_seat(const struct group *group, uint64_t peer)
{
    EACH (seat, group, seats)
        if (seat->member.peer == peer && seat != group->self)
            return seat;
    return NULL;
}

bool group_take_scratch(struct group *group, uint64_t size, struct span *span)
{
    struct error error;
    bool ok = pool_take(group->seams.scratch, size, span, &error);
    if (!ok)
        group_fail(group, error.text);
    return ok;
}

uint64_t group_floor(const struct group *group)
{
    return group->floor;
}

void group_hear_floor(struct group *group, uint64_t peer, uint64_t floor)
{
    struct seat *seat = find_seat(group, peer);
    if (seat != NULL)
        seat->floor = max_u64(seat->floor, floor);
}

static void rewind_cursor(const struct group *group, struct exchange *exchange,
                          const struct seat *seat)
{
    bool other = seat != group->self;
    exchange->cursors[seat - group->seats] = (struct cursor){
        .part = other && !seat_is_passive(group->self) && seat->member.owner ? 0 : UINT32_MAX,
        .sum = other && seat->member.receiver ? 0 : UINT32_MAX};
}

void group_rewind(struct group *group, uint64_t peer)
{
    struct seat *seat = find_seat(group, peer);
    struct exchange *exchange;
    if (seat == NULL)
        return;
    DL_FOREACH (group->exchanges, exchange)
        if (exchange->chunks != NULL)
            rewind_cursor(group, exchange, seat);
}

/* Chunks of equal size, so that the owners have equal work. */
uint64_t group_chunk_size(const struct group *group, uint64_t size)
{
    if (group->seats_count == 1)
        return LOCAL_CHUNK;
    uint64_t largest = group->seams.largest_chunk == 0 ? LARGEST_CHUNK : group->seams.largest_chunk;
    uint64_t shard = divide_up(size, group->owners);
    uint64_t even = divide_up(shard, max_u64(1, divide_up(shard, largest)));
    return round_up(max_u64(largest / SMALLEST_PART_OF_CHUNK, even), LANE_ALIGNMENT);
}

void exchange_review(const struct group *group, struct exchange *exchange, uint32_t index)
{
    struct chunk_state *chunk = &exchange->chunks[index];
    if (!chunk->ready && (chunk->ready = inputs_have(group, exchange, index)))
        exchange->ready.indices[exchange->ready.count++] = index;
    if (!chunk->ready || chunk->complete || index % group->owners != group->self->first_chunk)
        return;
    if ((chunk->complete = chunk->covered + exchange->covered == group->slots))
        exchange->complete.indices[exchange->complete.count++] = index;
}

void exchange_review_all(const struct group *group, struct exchange *exchange)
{
    for (uint32_t index = 0; index < exchange->chunks_count; index++)
        exchange_review(group, exchange, index);
}

void exchange_restart(const struct group *group, struct exchange *exchange, uint32_t attempt)
{
    EACH (chunk, exchange, chunks) {
        chunk_drop_parts(chunk);
        span_drop(&chunk->sum);
        *chunk = (struct chunk_state){0};
    }
    exchange->attempt = attempt;
    exchange->missing = exchange->chunks_count;
    exchange->ready.count = exchange->complete.count = exchange->folded = 0;
    EACH (seat, group, seats)
        rewind_cursor(group, exchange, seat);
    exchange_review_all(group, exchange);
}

static bool give_shape(struct group *group, struct exchange *exchange, const struct table *table)
{
    struct error error;
    if (!pool_take(group->seams.results, table_size(table), &exchange->data, &error)) {
        group_fail(group, error.text);
        return false;
    }
    exchange->table = copy_table(table);
    exchange->shape = table_digest(table);
    exchange->size = table_size(table);
    exchange->chunk_size = group_chunk_size(group, exchange->size);
    exchange->dense_chunks = (uint32_t)max_u64(1, divide_up(exchange->size, exchange->chunk_size));
    exchange->chunks_count = exchange->dense_chunks + (table->has_rows ? group->owners : 0);
    exchange->chunks = must_alloc(exchange->chunks_count, sizeof *exchange->chunks);
    exchange->cursors = must_alloc(group->seats_count, sizeof *exchange->cursors);
    exchange->ready.indices = must_alloc(exchange->chunks_count, sizeof(uint32_t));
    exchange->complete.indices = must_alloc(exchange->chunks_count, sizeof(uint32_t));
    exchange_restart(group, exchange, 0);
    return true;
}

static int by_sequence(const struct exchange *a, const struct exchange *b)
{
    return a->sequence < b->sequence ? -1 : 1;
}

struct exchange *exchange_open(struct group *group, uint64_t sequence, const struct table *table)
{
    struct exchange *exchange;
    if (group->failure != NULL || sequence < group->floor ||
        sequence - group->floor >= SEQUENCE_WINDOW)
        return NULL;
    DL_SEARCH_SCALAR(group->exchanges, exchange, sequence, sequence);
    if (exchange == NULL) {
        exchange = must_alloc(1, sizeof *exchange);
        exchange->sequence = sequence;
        DL_INSERT_INORDER(group->exchanges, exchange, by_sequence);
    }
    bool lacks_shape = exchange->chunks == NULL && table->lanes != NULL;
    return exchange->finished || (lacks_shape && !give_shape(group, exchange, table)) ? NULL
                                                                                      : exchange;
}

static void take_part(struct group *group, struct exchange *exchange, const struct seat *from,
                      const struct message *message)
{
    uint32_t index = message->part.index;
    struct chunk_state *chunk = &exchange->chunks[index];
    struct cover slots = message->part.slots;
    struct span data = message->data;
    if (!cover_contains(from->member.slots, slots) ||
        (group->exact && !cover_is_subtree(slots, group->slots)))
        return;
    EACH (part, chunk, parts)
        if (covers_overlap(part->cover, slots))
            return;
    if (!wire_is_rounded(exchange, index, data))
        span_ref(data);
    else if (group_take_scratch(group, chunk_of(exchange, exchange->data, index).size, &data))
        wire_restore(exchange, index, message->data, data);
    else
        return;
    *APPEND(chunk, parts) = (struct fold_input){.cover = slots, .span = data};
    chunk->covered += cover_length(slots);
    exchange_review(group, exchange, index);
}

static void take_sum(struct exchange *exchange, uint32_t index, struct span data)
{
    if (index >= exchange->dense_chunks) {
        exchange->chunks[index].sum = span_ref(data);
    } else if (wire_is_rounded(exchange, index, data)) {
        wire_restore(exchange, index, data, chunk_of(exchange, exchange->data, index));
    } else {
        struct fold copy = {.out = chunk_of(exchange, exchange->data, index),
                            .inputs = &(struct fold_input){.span = data},
                            .inputs_count = 1,
                            .stream = exchange->size >= STREAM_FROM};
        fold_range(&copy, 0, data.size);
    }
    exchange->chunks[index].summed = true;
    exchange->missing--;
}

static void take_chunk(struct group *group, struct exchange *exchange,
                       const struct message *message)
{
    const struct seat *from = find_seat(group, message->envelope.sender);
    uint32_t index = message->part.index;
    if (message->part.attempt > exchange->attempt)
        exchange_restart(group, exchange, message->part.attempt);
    if (message->part.attempt < exchange->attempt)
        return;
    if (message->part.shape != exchange->shape || index >= exchange->chunks_count ||
        exchange->chunks[index].summed ||
        index % group->owners != (message->type == MSG_PART ? group->self : from)->first_chunk)
        return;
    if (index < exchange->dense_chunks
            ? message->data.size != chunk_of(exchange, exchange->data, index).size &&
                  !wire_is_rounded(exchange, index, message->data)
            : !rows_are_valid(message->data))
        return;
    if (message->type == MSG_PART)
        take_part(group, exchange, from, message);
    else
        take_sum(exchange, index, message->data);
}

static void keep_early(struct exchange *exchange, struct message *message)
{
    const struct message *kept;
    DL_FOREACH (exchange->early, kept)
        if (kept->type == message->type && kept->envelope.sender == message->envelope.sender &&
            kept->part.index == message->part.index &&
            kept->part.slots.begin == message->part.slots.begin)
            return;
    message_ref(message);
    DL_APPEND(exchange->early, message);
}

void group_receive(struct group *group, struct message *message)
{
    struct seat *from = find_seat(group, message->envelope.sender);
    if (from == NULL)
        return;
    const struct chunk *chunk = &message->part;
    from->floor = max_u64(from->floor, chunk->floor);
    if (seat_is_passive(group->self) && chunk->sequence > PASSIVE_LAG)
        group->floor = max_u64(group->floor, chunk->sequence - PASSIVE_LAG);
    struct exchange *exchange = exchange_open(group, chunk->sequence, &group->table);
    if (exchange != NULL && exchange->chunks == NULL)
        keep_early(exchange, message);
    else if (exchange != NULL)
        take_chunk(group, exchange, message);
}

void exchange_take_early(struct group *group, struct exchange *exchange)
{
    struct message *message;
    DL_FOREACH (exchange->early, message)
        take_chunk(group, exchange, message);
    messages_clear(&exchange->early);
}

void group_skip(struct group *group, uint64_t sequence)
{
    group->floor = sequence + 1;
}

bool group_take(struct group *group, struct outcome *outcome)
{
    struct exchange *exchange;
    DL_FOREACH (group->exchanges, exchange) {
        if (!exchange->finished || exchange->taken)
            continue;
        exchange->taken = true;
        *outcome = (struct outcome){exchange->sequence, span_ref(exchange->data),
                                    span_ref(exchange->rows)};
        return true;
    }
    return false;
}
