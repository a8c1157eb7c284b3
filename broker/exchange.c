#include <stdlib.h>
#include <utlist.h>
#include <xxhash.h>

#include "broker/exchange_state.h"
#include "common/must.h"
#include "common/rows.h"

/* Small enough to pipeline and to stay in the cache, large enough that a message's cost fades. */
#define LARGEST_CHUNK (1 * MIB)
#define SMALLEST_CHUNK (64 * KIB)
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

void exchange_drop_inputs(struct exchange *exchange)
{
    EACH (held, exchange, inputs) {
        span_drop(&held->input.data);
        span_drop(&held->input.rows);
        for (uint32_t i = 0; held->chunks != NULL && i < exchange->dense_chunks; i++)
            span_drop(&held->chunks[i]);
        free(held->chunks);
    }
    free(exchange->inputs);
    exchange->inputs = NULL;
    exchange->inputs_count = 0;
}

void group_drop(struct group *group, struct exchange *exchange)
{
    DL_DELETE(group->exchanges, exchange);
    messages_clear(&exchange->early);
    exchange_drop_inputs(exchange);
    EACH (chunk, exchange, chunks) {
        chunk_drop_parts(chunk);
        span_drop(&chunk->rows);
    }
    span_drop(&exchange->data);
    span_drop(&exchange->rows);
    free(exchange->chunks);
    free(exchange->cursors);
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

static uint64_t shape_of(const struct table *table)
{
    uint64_t shape = table->has_rows;
    EACH (lane, table, lanes) {
        const uint64_t facts[] = {lane->size, lane->dtype, lane->op};
        shape = XXH3_64bits_withSeed(facts, sizeof facts, shape);
    }
    return shape;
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
        .part = other && !seat_is_passive(group->self) ? seat->first_chunk : UINT32_MAX,
        .sum = other && seat->member.receiver ? group->self->first_chunk : UINT32_MAX};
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
    uint64_t shard = divide_up(size, group->owners);
    uint64_t even = divide_up(shard, max_u64(1, divide_up(shard, LARGEST_CHUNK)));
    return max_u64(SMALLEST_CHUNK, round_up(even, LANE_ALIGNMENT));
}

static bool give_shape(struct group *group, struct exchange *exchange, const struct table *table)
{
    struct error error;
    if (!pool_take(group->seams.results, table_size(table), &exchange->data, &error)) {
        group_fail(group, error.text);
        return false;
    }
    exchange->table = copy_table(table);
    exchange->shape = shape_of(table);
    exchange->size = table_size(table);
    exchange->chunk_size = group_chunk_size(group, exchange->size);
    exchange->dense_chunks = (uint32_t)max_u64(1, divide_up(exchange->size, exchange->chunk_size));
    exchange->chunks_count = exchange->dense_chunks + (table->has_rows ? group->owners : 0);
    exchange->chunks = must_alloc(exchange->chunks_count, sizeof *exchange->chunks);
    exchange->cursors = must_alloc(group->seats_count, sizeof *exchange->cursors);
    exchange->missing = exchange->chunks_count;
    exchange->next_fold = group->self->first_chunk;
    EACH (seat, group, seats)
        rewind_cursor(group, exchange, seat);
    return true;
}

static int by_sequence(const struct exchange *a, const struct exchange *b)
{
    return a->sequence < b->sequence ? -1 : 1;
}

/* NULL if it is over, or too far ahead. */
static struct exchange *open_exchange(struct group *group, uint64_t sequence)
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
    return exchange->finished ? NULL : exchange;
}

static void take_part(const struct group *group, struct chunk_state *chunk, const struct seat *from,
                      const struct message *message)
{
    struct cover slots = message->part.slots;
    if (!cover_contains(from->member.slots, slots) ||
        (group->exact && !cover_is_subtree(slots, group->slots)))
        return;
    EACH (part, chunk, parts)
        if (covers_overlap(part->cover, slots))
            return;
    *APPEND(chunk, parts) = (struct fold_input){.cover = slots, .span = span_ref(message->data)};
    chunk->covered += cover_length(slots);
}

static void take_sum(struct exchange *exchange, uint32_t index, struct span data)
{
    if (index >= exchange->dense_chunks) {
        exchange->chunks[index].rows = span_ref(data);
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
    if (message->part.shape != exchange->shape || index >= exchange->chunks_count ||
        exchange->chunks[index].summed ||
        index % group->owners != (message->type == MSG_PART ? group->self : from)->first_chunk)
        return;
    if (index < exchange->dense_chunks
            ? message->data.size != chunk_of(exchange, exchange->data, index).size
            : !rows_are_valid(message->data))
        return;
    if (message->type == MSG_PART)
        take_part(group, &exchange->chunks[index], from, message);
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
    struct exchange *exchange = open_exchange(group, chunk->sequence);
    if (exchange == NULL)
        return;
    if (exchange->chunks == NULL && group->table.lanes == NULL) {
        keep_early(exchange, message);
    } else if (exchange->chunks != NULL || give_shape(group, exchange, &group->table)) {
        take_chunk(group, exchange, message);
    }
}

static bool input_is_possible(const struct group *group, const struct table *table,
                              const struct input *input)
{
    return cover_contains(group->self->member.slots, input->slots) &&
           (!group->exact || cover_is_subtree(input->slots, group->slots)) &&
           input->data.buffer != NULL && input->data.size == table_size(table) &&
           rows_are_valid(input->rows);
}

static struct held_input *hold(struct exchange *exchange, const struct input *input)
{
    struct held_input *held = APPEND(exchange, inputs);
    held->input = (struct input){input->slots, span_ref(input->data), span_ref(input->rows)};
    exchange->covered += cover_length(input->slots);
    return held;
}

bool group_contribute(struct group *group, uint64_t sequence, const struct table *table,
                      const struct input *input)
{
    if (!input_is_possible(group, table, input))
        return false;
    struct exchange *exchange = open_exchange(group, sequence);
    if (exchange == NULL || (exchange->chunks == NULL && !give_shape(group, exchange, table)))
        return group->failure != NULL;
    EACH (other, exchange, inputs)
        if (covers_overlap(other->input.slots, input->slots))
            return false;
    if (shape_of(table) != exchange->shape)
        return false;
    hold(exchange, input);
    struct message *message;
    DL_FOREACH (exchange->early, message)
        take_chunk(group, exchange, message);
    messages_clear(&exchange->early);
    return true;
}

void group_promise(struct group *group, uint64_t sequence, const struct input *input)
{
    struct exchange *exchange = open_exchange(group, sequence);
    if (exchange != NULL &&
        (exchange->chunks != NULL || give_shape(group, exchange, &group->table)))
        hold(exchange, input)->chunks = must_alloc(exchange->dense_chunks, sizeof(struct span));
}

bool group_supply(struct group *group, uint64_t sequence, struct cover slots, uint32_t index,
                  struct span data)
{
    struct exchange *exchange;
    DL_SEARCH_SCALAR(group->exchanges, exchange, sequence, sequence);
    if (exchange == NULL || index >= exchange->dense_chunks || data.buffer == NULL ||
        data.size != chunk_of(exchange, exchange->data, index).size)
        return group->failure != NULL;
    EACH (held, exchange, inputs) {
        if (held->chunks == NULL || !covers_equal(held->input.slots, slots) ||
            held->chunks[index].buffer != NULL)
            continue;
        held->chunks[index] = span_ref(data);
        return true;
    }
    return false;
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
