/* A node's own contributions to an exchange: whole, promised chunk by chunk, or as drafts. */
#include <stdlib.h>
#include <utlist.h>

#include "broker/exchange_state.h"
#include "common/must.h"
#include "common/rows.h"

static bool input_has(const struct group *group, const struct exchange *exchange,
                      const struct held_input *held, uint32_t index)
{
    bool dense = index < exchange->dense_chunks;
    if (held->chunks != NULL)
        return !dense || held->chunks[index].buffer != NULL;
    /* Each owner's first chunk waits, so nobody finishes while a draft can still be withdrawn. */
    return held->drafted == NULL ||
           (dense && index >= group->owners &&
            held->drafted[index] == chunk_of(exchange, exchange->data, index).size);
}

bool inputs_have(const struct group *group, const struct exchange *exchange, uint32_t index)
{
    if (exchange->covered != cover_length(group->self->member.slots))
        return false;
    EACH (held, exchange, inputs)
        if (!input_has(group, exchange, held, index))
            return false;
    return true;
}

static void let_go(struct exchange *exchange, struct held_input *held)
{
    span_drop(&held->input.data);
    span_drop(&held->input.rows);
    for (uint32_t i = 0; held->chunks != NULL && i < exchange->dense_chunks; i++)
        span_drop(&held->chunks[i]);
    free(held->chunks);
    free(held->drafted);
}

void inputs_drop(struct exchange *exchange)
{
    EACH (held, exchange, inputs)
        let_go(exchange, held);
    free(exchange->inputs);
    exchange->inputs = NULL;
    exchange->inputs_count = 0;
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
    held->input = *input;
    span_ref(input->data);
    span_ref(input->rows);
    exchange->covered += cover_length(input->slots);
    return held;
}

static bool continues(const struct input *input, const struct held_input *held)
{
    return held->drafted != NULL && input->draft == held->input.draft &&
           covers_equal(input->slots, held->input.slots) &&
           input->data.buffer == held->input.data.buffer;
}

static bool overlaps_final(const struct exchange *exchange, struct cover slots)
{
    EACH (held, exchange, inputs)
        if (held->drafted == NULL && covers_overlap(held->input.slots, slots))
            return true;
    return false;
}

/* Drops the drafts of the input's slots. Unless it continues them, what came of them is void. */
static void replace_drafts(struct group *group, struct exchange *exchange,
                           const struct input *input)
{
    bool withdrawn = false;
    for (uint32_t i = exchange->inputs_count; i-- > 0;) {
        struct held_input *held = &exchange->inputs[i];
        if (!covers_overlap(held->input.slots, input->slots))
            continue;
        withdrawn |= !continues(input, held);
        exchange->covered -= cover_length(held->input.slots);
        let_go(exchange, held);
        *held = exchange->inputs[--exchange->inputs_count];
    }
    if (withdrawn && exchange->ready.count > 0)
        exchange_restart(group, exchange, exchange->attempt + 1);
}

bool group_contribute(struct group *group, uint64_t sequence, const struct table *table,
                      const struct input *input)
{
    if (!input_is_possible(group, table, input))
        return false;
    struct exchange *exchange = exchange_open(group, sequence, table);
    if (exchange == NULL)
        return group->failure != NULL;
    if (overlaps_final(exchange, input->slots) || table_digest(table) != exchange->shape)
        return false;
    replace_drafts(group, exchange, input);
    hold(exchange, input);
    exchange_take_early(group, exchange);
    exchange_review_all(group, exchange);
    return true;
}

static void take_range(const struct group *group, struct exchange *exchange,
                       struct held_input *held, struct byte_range range)
{
    while (range.size > 0) {
        uint32_t index = (uint32_t)(range.offset / exchange->chunk_size);
        uint64_t size = min_u64(range.size, (index + 1) * exchange->chunk_size - range.offset);
        held->drafted[index] += size;
        exchange_review(group, exchange, index);
        range = (struct byte_range){range.offset + size, range.size - size};
    }
}

bool group_draft(struct group *group, uint64_t sequence, const struct input *input,
                 const struct byte_range *ranges, uint32_t count)
{
    if (input->draft == 0 || !input_is_possible(group, &group->table, input))
        return false;
    for (uint32_t i = 0; i < count; i++)
        if (ranges[i].offset > input->data.size ||
            ranges[i].size > input->data.size - ranges[i].offset)
            return false;
    struct exchange *exchange = exchange_open(group, sequence, &group->table);
    if (exchange == NULL)
        return group->failure != NULL;
    if (overlaps_final(exchange, input->slots))
        return false;
    struct held_input *draft = NULL;
    EACH (held, exchange, inputs)
        if (continues(input, held))
            draft = held;
    if (draft == NULL) {
        replace_drafts(group, exchange, input);
        draft = hold(exchange, input);
        draft->drafted = must_alloc(exchange->dense_chunks, sizeof *draft->drafted);
    }
    for (uint32_t i = 0; i < count; i++)
        take_range(group, exchange, draft, ranges[i]);
    return true;
}

uint64_t group_draft_size(const struct group *group)
{
    uint64_t size = table_size(&group->table);
    uint64_t chunk_size = group_chunk_size(group, size);
    return group->seats_count > 1 && size > (group->owners + 1) * chunk_size ? chunk_size : 0;
}

void group_promise(struct group *group, uint64_t sequence, const struct input *input)
{
    struct exchange *exchange = exchange_open(group, sequence, &group->table);
    if (exchange == NULL)
        return;
    hold(exchange, input)->chunks = must_alloc(exchange->dense_chunks, sizeof(struct span));
    exchange_review_all(group, exchange);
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
        exchange_review(group, exchange, index);
        return true;
    }
    return false;
}
