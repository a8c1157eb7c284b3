/* A node's own inputs to an allreduce: whole, announced and then added chunk by chunk, or sent
 * early. */
#include <stdlib.h>
#include <utlist.h>

#include "broker/allreduce/allreduce.h"
#include "broker/allreduce/internal.h"
#include "common/tensor/sparse_rows.h"
#include "common/util/xalloc.h"

static bool input_has(const struct comm *comm, const struct allreduce *allreduce,
                      const struct held_input *held, uint32_t index)
{
    bool dense = index < allreduce->dense_chunks;
    if (held->chunks != NULL)
        return !dense || held->chunks[index].buffer != NULL;
    /* Each owner's first chunk waits for the complete input, so that no member can finish while an
     * early send may still be withdrawn. */
    return held->sent_early == NULL ||
           (dense && index >= comm->owners &&
            held->sent_early[index] == chunk_of(allreduce, allreduce->data, index).size);
}

bool inputs_have(const struct comm *comm, const struct allreduce *allreduce, uint32_t index)
{
    if (allreduce->covered != range_length(comm->self->member.slots))
        return false;
    EACH (held, allreduce, inputs)
        if (!input_has(comm, allreduce, held, index))
            return false;
    return true;
}

static void release_input(struct allreduce *allreduce, struct held_input *held)
{
    span_drop(&held->input.data);
    span_drop(&held->input.rows);
    for (uint32_t i = 0; held->chunks != NULL && i < allreduce->dense_chunks; i++)
        span_drop(&held->chunks[i]);
    free(held->chunks);
    free(held->sent_early);
}

void inputs_drop(struct allreduce *allreduce)
{
    EACH (held, allreduce, inputs)
        release_input(allreduce, held);
    free(allreduce->inputs);
    allreduce->inputs = NULL;
    allreduce->inputs_count = 0;
}

static bool input_is_possible(const struct comm *comm, const struct table *table,
                              const struct input *input)
{
    return range_contains(comm->self->member.slots, input->slots) &&
           (!comm->exact || range_is_subtree(input->slots, comm->slots)) &&
           input->data.buffer != NULL && input->data.size == table_size(table) &&
           rows_are_valid(input->rows);
}

static struct held_input *hold_input(struct allreduce *allreduce, const struct input *input)
{
    struct held_input *held = APPEND(allreduce, inputs);
    held->input = *input;
    span_ref(input->data);
    span_ref(input->rows);
    allreduce->covered += range_length(input->slots);
    return held;
}

static bool continues_early_send(const struct input *input, const struct held_input *held)
{
    return held->sent_early != NULL && input->early_send == held->input.early_send &&
           ranges_equal(input->slots, held->input.slots) &&
           input->data.buffer == held->input.data.buffer;
}

static bool overlaps_final(const struct allreduce *allreduce, struct range slots)
{
    EACH (held, allreduce, inputs)
        if (held->sent_early == NULL && ranges_overlap(held->input.slots, slots))
            return true;
    return false;
}

/* Drops the early sends that overlap the input's slots. Unless the input continues them, the chunks
 * that they have produced are invalid, and a new attempt begins. */
static void replace_early_sends(struct comm *comm, struct allreduce *allreduce,
                                const struct input *input)
{
    bool withdrawn = false;
    for (uint32_t i = allreduce->inputs_count; i-- > 0;) {
        struct held_input *held = &allreduce->inputs[i];
        if (!ranges_overlap(held->input.slots, input->slots))
            continue;
        withdrawn |= !continues_early_send(input, held);
        allreduce->covered -= range_length(held->input.slots);
        release_input(allreduce, held);
        *held = allreduce->inputs[--allreduce->inputs_count];
    }
    if (withdrawn && allreduce->ready.count > 0)
        allreduce_restart(comm, allreduce, allreduce->attempt + 1);
}

bool comm_contribute(struct comm *comm, uint64_t sequence, const struct table *table,
                     const struct input *input)
{
    if (!input_is_possible(comm, table, input))
        return false;
    struct allreduce *allreduce = allreduce_open(comm, sequence, table);
    if (allreduce == NULL)
        return comm->failure != NULL;
    if (overlaps_final(allreduce, input->slots) || table_digest(table) != allreduce->shape)
        return false;
    replace_early_sends(comm, allreduce, input);
    hold_input(allreduce, input);
    allreduce_take_deferred(comm, allreduce);
    allreduce_review_all(comm, allreduce);
    return true;
}

static void take_range(const struct comm *comm, struct allreduce *allreduce,
                       struct held_input *held, struct byte_range range)
{
    while (range.size > 0) {
        uint32_t index = (uint32_t)(range.offset / allreduce->chunk_size);
        uint64_t size = min_u64(range.size, (index + 1) * allreduce->chunk_size - range.offset);
        held->sent_early[index] += size;
        allreduce_review(comm, allreduce, index);
        range = (struct byte_range){range.offset + size, range.size - size};
    }
}

bool comm_send_early(struct comm *comm, uint64_t sequence, const struct input *input,
                     const struct byte_range *ranges, uint32_t count)
{
    if (input->early_send == 0 || !input_is_possible(comm, &comm->table, input))
        return false;
    for (uint32_t i = 0; i < count; i++)
        if (ranges[i].offset > input->data.size ||
            ranges[i].size > input->data.size - ranges[i].offset)
            return false;
    struct allreduce *allreduce = allreduce_open(comm, sequence, &comm->table);
    if (allreduce == NULL)
        return comm->failure != NULL;
    if (overlaps_final(allreduce, input->slots))
        return false;
    struct held_input *early_send = NULL;
    EACH (held, allreduce, inputs)
        if (continues_early_send(input, held))
            early_send = held;
    if (early_send == NULL) {
        replace_early_sends(comm, allreduce, input);
        early_send = hold_input(allreduce, input);
        early_send->sent_early = xcalloc(allreduce->dense_chunks, sizeof *early_send->sent_early);
    }
    for (uint32_t i = 0; i < count; i++)
        take_range(comm, allreduce, early_send, ranges[i]);
    return true;
}

uint64_t comm_early_size(const struct comm *comm)
{
    uint64_t size = table_size(&comm->table);
    uint64_t chunk_size = comm_chunk_size(comm, size);
    return comm->participants_count > 1 && size > (comm->owners + 1) * chunk_size ? chunk_size : 0;
}

void comm_announce_input(struct comm *comm, uint64_t sequence, const struct input *input)
{
    struct allreduce *allreduce = allreduce_open(comm, sequence, &comm->table);
    if (allreduce == NULL)
        return;
    hold_input(allreduce, input)->chunks = xcalloc(allreduce->dense_chunks, sizeof(struct span));
    allreduce_review_all(comm, allreduce);
}

bool comm_add_input_chunk(struct comm *comm, uint64_t sequence, struct range slots, uint32_t index,
                          struct span data)
{
    struct allreduce *allreduce;
    DL_SEARCH_SCALAR(comm->allreduces, allreduce, sequence, sequence);
    if (allreduce == NULL || index >= allreduce->dense_chunks || data.buffer == NULL ||
        data.size != chunk_of(allreduce, allreduce->data, index).size)
        return comm->failure != NULL;
    EACH (held, allreduce, inputs) {
        if (held->chunks == NULL || !ranges_equal(held->input.slots, slots) ||
            held->chunks[index].buffer != NULL)
            continue;
        held->chunks[index] = span_ref(data);
        allreduce_review(comm, allreduce, index);
        return true;
    }
    return false;
}
