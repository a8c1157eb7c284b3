#include "common/tensor/reduce.h"

#include <stdlib.h>
#include <xxhash.h>

/* Partial sums of this size stay in the first-level cache. */
enum { BLOCK = 4096 };

bool table_is_valid(const struct table *table)
{
    uint64_t size = 0;
    EACH (region, table, regions) {
        if (size % REGION_ALIGNMENT != 0 || region->size > MAX_BYTES - size ||
            region->size % dtype_size(region->dtype) != 0 ||
            kernels_best()->combine[region->op][region->dtype] == NULL)
            return false;
        size += region->size;
    }
    return table->roundable_bytes == 0 ||
           (table->regions_count > 0 && table->regions->dtype == DTYPE_F32 &&
            table->roundable_bytes <= table->regions->size &&
            table->roundable_bytes % sizeof(float) == 0);
}

uint64_t table_size(const struct table *table)
{
    uint64_t size = 0;
    EACH (region, table, regions)
        size += region->size;
    return size;
}

uint64_t table_digest(const struct table *table)
{
    uint64_t digest = 2 * table->roundable_bytes + table->has_rows;
    EACH (region, table, regions) {
        const uint64_t facts[] = {region->size, region->dtype, region->op};
        digest = XXH3_64bits_withSeed(facts, sizeof facts, digest);
    }
    return digest;
}

static int by_first_slot(const void *a, const void *b)
{
    uint32_t left = ((const struct reduce_input *)a)->range.begin;
    uint32_t right = ((const struct reduce_input *)b)->range.begin;
    return (left > right) - (left < right);
}

void reduce_arrange(struct reduce_input *inputs, size_t count, uint32_t slots, bool exact)
{
    struct range stack[REDUCE_DEPTH];
    size_t depth = 0;
    qsort(inputs, count, sizeof *inputs, by_first_slot);
    for (size_t i = 0; i < count; i++) {
        struct range top = inputs[i].range;
        inputs[i].combines = 0;
        while (depth > 0 && (!exact || ranges_are_siblings(stack[depth - 1], top, slots))) {
            top.begin = stack[--depth].begin;
            inputs[i].combines++;
        }
        stack[depth++] = top;
    }
}

static void reduce_block(const struct reduce_task *task, combine_fn *combine, combine_fn *finish,
                         size_t at, size_t elements)
{
    _Alignas(REGION_ALIGNMENT) uint8_t partial[REDUCE_DEPTH][BLOCK];
    const uint8_t *stack[REDUCE_DEPTH] = {0};
    size_t depth = 0;
    size_t remaining = task->inputs_count - 1;
    EACH (input, task, inputs) {
        const uint8_t *top = span_bytes(input->span) + at;
        for (uint32_t i = 0; i < input->combines && depth > 0; i++) {
            depth--;
            if (--remaining == 0)
                finish(span_bytes(task->out) + at, stack[depth], top, elements);
            else
                combine(partial[depth], stack[depth], top, elements);
            top = partial[depth];
        }
        stack[depth++] = top;
    }
}

static bool may_stream(const struct reduce_task *task, size_t at)
{
    return task->stream && (uintptr_t)(span_bytes(task->out) + at) % STREAM_ALIGNMENT == 0;
}

static void reduce_region(const struct reduce_task *task, const struct region *region, size_t begin,
                          size_t end)
{
    const struct kernels *kernels = kernels_best();
    combine_fn *combine = kernels->combine[region->op][region->dtype];
    combine_fn *finish = kernels->stream[region->op][region->dtype];
    if (finish == NULL || !may_stream(task, begin))
        finish = combine;
    /* Two inputs have no partial sum. */
    size_t block = task->inputs_count == 2 ? end - begin : BLOCK;
    for (size_t at = begin; at < end; at += block)
        reduce_block(task, combine, finish, at,
                     min_u64(block, end - at) / dtype_size(region->dtype));
}

void reduce_bytes(const struct reduce_task *task, size_t begin, size_t end)
{
    if (begin >= end)
        return;
    if (task->inputs_count == 1) {
        copy_part(span_bytes(task->out) + begin, span_bytes(task->inputs[0].span) + begin,
                  end - begin, task->stream);
        return;
    }
    uint64_t region_begin = 0;
    EACH (region, task->table, regions) {
        uint64_t from = max_u64(region_begin, task->offset + begin);
        uint64_t to = min_u64(region_begin + region->size, task->offset + end);
        if (from < to)
            reduce_region(task, region, from - task->offset, to - task->offset);
        region_begin += region->size;
    }
}

static void run_inline(struct reducer *reducer, const struct reduce_task *task)
{
    (void)reducer;
    reduce_bytes(task, 0, task->out.size);
}

struct reducer reducer_inline(void)
{
    return (struct reducer){run_inline};
}
