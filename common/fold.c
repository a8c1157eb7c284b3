#include "common/fold.h"

#include <stdlib.h>
#include <xxhash.h>

/* Partial sums of this size stay in the first-level cache. */
enum { BLOCK = 4096 };

bool table_is_valid(const struct table *table)
{
    uint64_t size = 0;
    EACH (lane, table, lanes) {
        if (size % LANE_ALIGNMENT != 0 || lane->size > MAX_BYTES - size ||
            lane->size % dtype_size(lane->dtype) != 0 ||
            kernels_best()->combine[lane->op][lane->dtype] == NULL)
            return false;
        size += lane->size;
    }
    return table->coarse == 0 ||
           (table->lanes_count > 0 && table->lanes->dtype == DTYPE_F32 &&
            table->coarse <= table->lanes->size && table->coarse % sizeof(float) == 0);
}

uint64_t table_size(const struct table *table)
{
    uint64_t size = 0;
    EACH (lane, table, lanes)
        size += lane->size;
    return size;
}

uint64_t table_digest(const struct table *table)
{
    uint64_t digest = 2 * table->coarse + table->has_rows;
    EACH (lane, table, lanes) {
        const uint64_t facts[] = {lane->size, lane->dtype, lane->op};
        digest = XXH3_64bits_withSeed(facts, sizeof facts, digest);
    }
    return digest;
}

static int by_first_slot(const void *a, const void *b)
{
    uint32_t left = ((const struct fold_input *)a)->cover.begin;
    uint32_t right = ((const struct fold_input *)b)->cover.begin;
    return (left > right) - (left < right);
}

void fold_arrange(struct fold_input *inputs, size_t count, uint32_t slots, bool exact)
{
    struct cover stack[FOLD_DEPTH];
    size_t depth = 0;
    qsort(inputs, count, sizeof *inputs, by_first_slot);
    for (size_t i = 0; i < count; i++) {
        struct cover top = inputs[i].cover;
        inputs[i].combines = 0;
        while (depth > 0 && (!exact || covers_are_siblings(stack[depth - 1], top, slots))) {
            top.begin = stack[--depth].begin;
            inputs[i].combines++;
        }
        stack[depth++] = top;
    }
}

static void fold_block(const struct fold *fold, combine_fn *combine, combine_fn *finish, size_t at,
                       size_t elements)
{
    _Alignas(LANE_ALIGNMENT) uint8_t partial[FOLD_DEPTH][BLOCK];
    const uint8_t *stack[FOLD_DEPTH] = {0};
    size_t depth = 0;
    size_t remaining = fold->inputs_count - 1;
    EACH (input, fold, inputs) {
        const uint8_t *top = span_bytes(input->span) + at;
        for (uint32_t i = 0; i < input->combines && depth > 0; i++) {
            depth--;
            if (--remaining == 0)
                finish(span_bytes(fold->out) + at, stack[depth], top, elements);
            else
                combine(partial[depth], stack[depth], top, elements);
            top = partial[depth];
        }
        stack[depth++] = top;
    }
}

static bool may_stream(const struct fold *fold, size_t at)
{
    return fold->stream && (uintptr_t)(span_bytes(fold->out) + at) % STREAM_ALIGNMENT == 0;
}

static void fold_lane(const struct fold *fold, const struct lane *lane, size_t begin, size_t end)
{
    const struct kernels *kernels = kernels_best();
    combine_fn *combine = kernels->combine[lane->op][lane->dtype];
    combine_fn *finish = kernels->stream[lane->op][lane->dtype];
    if (finish == NULL || !may_stream(fold, begin))
        finish = combine;
    /* Two inputs have no partial sum. */
    size_t block = fold->inputs_count == 2 ? end - begin : BLOCK;
    for (size_t at = begin; at < end; at += block)
        fold_block(fold, combine, finish, at, min_u64(block, end - at) / dtype_size(lane->dtype));
}

void fold_range(const struct fold *fold, size_t begin, size_t end)
{
    if (begin >= end)
        return;
    if (fold->inputs_count == 1) {
        copy_part(span_bytes(fold->out) + begin, span_bytes(fold->inputs[0].span) + begin,
                  end - begin, fold->stream);
        return;
    }
    uint64_t lane_begin = 0;
    EACH (lane, fold->table, lanes) {
        uint64_t from = max_u64(lane_begin, fold->offset + begin);
        uint64_t to = min_u64(lane_begin + lane->size, fold->offset + end);
        if (from < to)
            fold_lane(fold, lane, from - fold->offset, to - fold->offset);
        lane_begin += lane->size;
    }
}

static void run_inline(struct summer *summer, const struct fold *fold)
{
    (void)summer;
    fold_range(fold, 0, fold->out.size);
}

struct summer summer_inline(void)
{
    return (struct summer){run_inline};
}
