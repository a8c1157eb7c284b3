#include "worker/loop/positions.h"

#include <stdlib.h>
#include <string.h>

#include "worker/loop/mode.h"

/* Of the segment, and of the state's entry. */
#define NAME "(positions of the ranks)"

enum {
    /* Servers can only add floats. A double holds this many bytes, and their differences, exactly.
     */
    WORD_BYTES = 6,
    /* Every step carries all rows, so the marks shrink as the ranks grow. */
    LEAST_WORDS = 24,
    MOST_WORDS = 512,
    WORDS_TOGETHER = 32768,
};

static uint64_t row_length(const struct spec *spec)
{
    return 1 + max_u64(LEAST_WORDS, min_u64(MOST_WORDS, WORDS_TOGETHER / max_u64(spec->ranks, 1)));
}

struct segment positions_segment(const struct spec *spec, uint64_t shape[2])
{
    shape[0] = spec->ranks;
    shape[1] = row_length(spec);
    return (struct segment){NAME, ROLE_TOTAL, DTYPE_F64, shape, 2, .bound = spec->async};
}

size_t positions_mark_size(const struct spec *spec)
{
    return (row_length(spec) - 1) * WORD_BYTES;
}

static uint64_t table_length(const struct loop *loop)
{
    return loop->layout.spec->ranks * row_length(loop->layout.spec);
}

static uint32_t segment_of(const struct loop *loop)
{
    return loop->layout.spec->segments_count - 1;
}

bool positions_init(struct loop *loop)
{
    struct positions *positions = &loop->positions;
    if (table_length(loop) == 0)
        return true;
    positions->of_state = calloc(table_length(loop), sizeof(double));
    positions->of_result = calloc(table_length(loop), sizeof(double));
    positions->change = calloc(table_length(loop), sizeof(double));
    positions->mark = calloc(row_length(loop->layout.spec), sizeof(double));
    if (loop->mode->has_servers)
        loop->parameters.items[segment_of(loop)].values = (uint8_t *)positions->of_state;
    return positions->of_state != NULL && positions->of_result != NULL &&
           positions->change != NULL && positions->mark != NULL;
}

void positions_clear(struct positions *positions)
{
    free(positions->of_state);
    free(positions->of_result);
    free(positions->change);
    free(positions->mark);
    *positions = (struct positions){0};
}

static uint64_t word_at(const struct loop *loop, uint32_t rank, uint64_t index)
{
    const struct positions *positions = &loop->positions;
    uint64_t at = rank * row_length(loop->layout.spec) + index;
    bool has_result = !loop->mode->has_servers && loop->totals.data.buffer != NULL;
    double word = positions->of_state[at] + (has_result ? positions->of_result[at] : 0);
    return word > 0 && word < 0x1p53 ? (uint64_t)word : 0;
}

uint64_t positions_own(const struct loop *loop)
{
    return loop->positions.of_state == NULL ? 0 : word_at(loop, loop->positions.rank, 0);
}

void positions_read_mark(const struct loop *loop, uint32_t rank, uint8_t *mark)
{
    for (uint64_t index = 1; index < row_length(loop->layout.spec); index++) {
        uint64_t word = word_at(loop, rank, index);
        for (size_t byte = 0; byte < WORD_BYTES; byte++)
            *mark++ = (uint8_t)(word >> 8 * byte);
    }
}

void positions_set_mark(struct loop *loop, const uint8_t *mark)
{
    for (uint64_t index = 1; index < row_length(loop->layout.spec); index++) {
        uint64_t word = 0;
        for (size_t byte = 0; byte < WORD_BYTES; byte++)
            word |= (uint64_t)*mark++ << 8 * byte;
        loop->positions.mark[index] = (double)word;
    }
}

bool positions_are_missed(const struct loop *loop)
{
    return !loop->progress.seeks && positions_own(loop) != loop->positions.passed;
}

static void add_change(struct loop *loop, struct accumulator *to)
{
    struct positions *positions = &loop->positions;
    uint64_t length = row_length(loop->layout.spec);
    uint64_t first = positions->rank * length;
    positions->change[first] = 1;
    for (uint64_t index = 1; index < length; index++)
        positions->change[first + index] =
            positions->mark[index] - positions->of_state[first + index];
    accumulator_add(to, segment_of(loop), positions->change);
}

void positions_contribute(struct loop *loop)
{
    if (table_length(loop) > 0)
        add_change(loop, &loop->accumulator);
}

struct contribution *positions_close_alone(struct loop *loop)
{
    parameters_forget_written(&loop->parameters);
    if (!parameters_begin_writing(&loop->parameters, segment_of(loop), &loop->pool, &loop->error))
        return NULL;
    add_change(loop, &loop->parameters.written);
    return parameters_close(&loop->parameters, &loop->layout, (struct totals){0}, &loop->pool,
                            &loop->error);
}

void positions_take_result(struct loop *loop)
{
    struct positions *positions = &loop->positions;
    if (table_length(loop) == 0)
        return;
    /* Such a program takes a new batch for each step, whether or not the last one has counted. */
    positions->passed += loop->counted || loop->layout.spec->every_rank;
    if (!loop->mode->has_servers &&
        !totals_read(&loop->layout, loop->totals, segment_of(loop), positions->of_result))
        memset(positions->of_result, 0, table_length(loop) * sizeof(double));
}

void positions_apply_result(struct loop *loop)
{
    for (uint64_t at = 0, length = table_length(loop); at < length; at++)
        loop->positions.of_state[at] += loop->positions.of_result[at];
}

bool positions_take_out(struct loop *loop)
{
    struct tree *tree = incoming_tree(&loop->incoming);
    const struct entry *last = &tree->entries[tree->entries_count - 1];
    size_t size = table_length(loop) * sizeof(double);
    if (size == 0)
        return true;
    /* Format 1 has checkpoints without positions. */
    memset(loop->positions.of_state, 0, size);
    if (last->kind != ENTRY_TENSOR || last->parent != 0 || strcmp(last->key, NAME) != 0)
        return true;
    if (last->dtype != DTYPE_F64 || entry_size(last) != size)
        return FAIL(&loop->error, "the state has the positions of another number of ranks; start "
                                  "as many workers as the job had");
    incoming_read(&loop->incoming, tree->entries_count - 1, loop->positions.of_state, NULL);
    tree->entries_count--;
    return true;
}

bool positions_put_in(struct loop *loop, struct state *state)
{
    uint64_t shape[2];
    positions_segment(loop->layout.spec, shape);
    struct entry entry = {ENTRY_TENSOR,       .key = NAME,    .text = "",
                          .dtype = DTYPE_F64, .shape = shape, .shape_count = 2};
    return shape[0] == 0 || state_add(state, &entry, loop->positions.of_state, &loop->error) != 0;
}
