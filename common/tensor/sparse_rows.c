#include "common/tensor/sparse_rows.h"

#include <string.h>

struct row_reader rows_read(struct span list)
{
    return (struct row_reader){.at = span_bytes(list), .left = list.size};
}

bool rows_next(struct row_reader *reader)
{
    if (reader->at == NULL || reader->left < sizeof reader->row)
        return false;
    memcpy(&reader->row, reader->at, sizeof reader->row);
    if (reader->row.size > reader->left - sizeof reader->row)
        return false;
    reader->values = reader->at + sizeof reader->row;
    reader->at = reader->values + reader->row.size;
    reader->left -= sizeof reader->row + reader->row.size;
    return true;
}

struct row_reader rows_read_ahead(struct span list)
{
    struct row_reader reader = rows_read(list);
    for (int i = 0; i < ROWS_AHEAD; i++)
        rows_next(&reader);
    return reader;
}

int rows_compare(const struct row *a, const struct row *b)
{
    if (a->segment != b->segment)
        return a->segment < b->segment ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

bool rows_are_valid(struct span list)
{
    struct row_reader reader = rows_read(list);
    struct row previous = {0};
    for (bool first = true; rows_next(&reader); first = false) {
        if ((reader.row.dtype > DTYPE_F64 && reader.row.dtype != DTYPE_U8) ||
            reader.row.size % dtype_size(reader.row.dtype) != 0 ||
            (!first && rows_compare(&previous, &reader.row) >= 0))
            return false;
        previous = reader.row;
    }
    return reader.left == 0;
}

static bool next_chosen(struct row_reader *reader, struct row_filter filter)
{
    while (rows_next(reader))
        if (reader->row.index % filter.modulus == filter.remainder)
            return true;
    return false;
}

static bool merge(struct span left, struct span right, struct row_filter filter, struct pool *pool,
                  struct span *out, struct error *error)
{
    if (!pool_take(pool, left.size + right.size, out, error))
        return false;
    uint8_t *at = span_bytes(*out);
    struct row_reader a = rows_read(left);
    struct row_reader b = rows_read(right);
    bool has_a = next_chosen(&a, filter);
    bool has_b = next_chosen(&b, filter);
    while (has_a || has_b) {
        int order = has_a && has_b ? rows_compare(&a.row, &b.row) : has_b - has_a;
        const struct row_reader *first = order <= 0 ? &a : &b;
        if (order == 0 &&
            (a.row.size != b.row.size || a.row.dtype != b.row.dtype || a.row.dtype == DTYPE_U8)) {
            span_drop(out);
            return FAIL(error, "two contributions have a row that cannot be added up");
        }
        memcpy(at, &first->row, sizeof first->row);
        at += sizeof first->row;
        if (order == 0)
            kernels_best()->combine[REDUCE_SUM][a.row.dtype](at, a.values, b.values,
                                                             a.row.size / dtype_size(a.row.dtype));
        else
            memcpy(at, first->values, first->row.size);
        at += first->row.size;
        if (order <= 0)
            has_a = next_chosen(&a, filter);
        if (order >= 0)
            has_b = next_chosen(&b, filter);
    }
    out->size = (size_t)(at - span_bytes(*out));
    return true;
}

bool rows_reduce(const struct reduce_input *inputs, size_t count, struct row_filter filter,
                 struct pool *pool, struct span *out, struct error *error)
{
    if (count == 1)
        return merge(inputs[0].span, (struct span){0}, filter, pool, out, error);
    struct span stack[REDUCE_DEPTH] = {0};
    size_t depth = 0;
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        struct span top = span_ref(inputs[i].span);
        for (uint32_t k = 0; ok && k < inputs[i].combines && depth > 0; k++) {
            struct span sum = {0};
            ok = merge(stack[--depth], top, filter, pool, &sum, error);
            span_drop(&stack[depth]);
            span_drop(&top);
            top = sum;
        }
        stack[depth++] = top;
    }
    if (ok)
        *out = span_ref(stack[0]);
    while (depth > 0)
        span_drop(&stack[--depth]);
    return ok;
}
