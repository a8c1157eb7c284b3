#include <math.h>

#include "common/tensor/kernels.h"
#include "tests/unit/suites.h"

enum { MOST = 1300, ROOM = 8 * MOST + 64 };

static const struct kernels *sets[KERNEL_SETS_MAX];
static size_t sets_count;

static const struct kernels *portable(void)
{
    sets_count = kernels_supported(sets);
    return sets[sets_count - 1];
}

/* Any bits, but no NaN: which of two NaNs an addition passes on is up to the compiler. */
static void fill(struct chance *chance, uint8_t *bytes, size_t width)
{
    for (size_t i = 0; i < MOST * width; i++)
        bytes[i] = (uint8_t)(chance_next(chance) & (i % width == width - 1 ? 0xbf : 0xff));
}

#define COMPARE_SCALE(ours, theirs, in, start, count)                                              \
    do {                                                                                           \
        memcpy(expected + 3, start, ROOM - 8);                                                     \
        memcpy(actual + 3, start, ROOM - 8);                                                       \
        (theirs)(expected + 3, in, 3.7, count);                                                    \
        (ours)(actual + 3, in, 3.7, count);                                                        \
        ck_assert_mem_eq(actual + 3, expected + 3, ROOM - 8);                                      \
    } while (0)

START_TEST(one_value_that_is_not_finite_is_noticed_anywhere)
{
    /* For each type: the largest finite value, minus infinity, and a NaN. */
    static const uint64_t bits[][3] = {
        [DTYPE_F32] = {0x7f7fffff, 0xff800000, 0x7f800001},
        [DTYPE_F64] = {0x7fefffffffffffff, 0xfff0000000000000, 0x7ff0000000000001},
        [DTYPE_F16] = {0x7bff, 0xfc00, 0x7c01},
        [DTYPE_BF16] = {0x7f7f, 0xff80, 0x7f81}};
    struct chance chance = {(uint64_t)_i};
    enum dtype dtype = _i % 4;
    size_t count = chance_in(&chance, 1, MOST);
    size_t width = dtype_size(dtype);
    uint8_t in[ROOM] = {0};
    uint8_t out[ROOM] = {0};
    memcpy(in + width * (chance_next(&chance) % count), &bits[dtype][_i % 3], width);
    for (size_t i = 0; i < sets_count; i++) {
        ck_assert(sets[i]->widen[dtype](out, in, 1, count) == (_i % 3 == 0));
        ck_assert(sets[i]->accumulate[dtype](out, in, 1, count) == (_i % 3 == 0));
    }
}
END_TEST

START_TEST(every_set_gives_the_portable_bits_at_any_address)
{
    struct chance chance = {(uint64_t)_i};
    const struct kernels *plain = portable();
    enum dtype dtype = _i % 4;
    size_t count = chance_in(&chance, 0, MOST);
    uint8_t a[ROOM] = {0};
    uint8_t b[ROOM] = {0};
    uint8_t wide[ROOM] = {0};
    fill(&chance, a + 1, dtype_size(dtype));
    fill(&chance, b + 7, dtype_size(dtype));
    fill(&chance, wide + 5, dtype_size(dtype_wide(dtype)));
    for (size_t i = 0; i < sets_count; i++) {
        _Alignas(STREAM_ALIGNMENT) uint8_t expected[ROOM] = {0};
        _Alignas(STREAM_ALIGNMENT) uint8_t actual[ROOM] = {0};
        plain->combine[REDUCE_SUM][dtype](expected, a + 1, b + 7, count);
        sets[i]->combine[REDUCE_SUM][dtype](actual, a + 1, b + 7, count);
        ck_assert_mem_eq(actual, expected, ROOM);
        if (sets[i]->stream[REDUCE_SUM][dtype] != NULL) {
            memset(actual, 0, ROOM);
            sets[i]->stream[REDUCE_SUM][dtype](actual, a + 1, b + 7, count);
            ck_assert_mem_eq(actual, expected, ROOM);
        }
        sets[i]->stream_copy(actual, a + 1, count);
        ck_assert_mem_eq(actual, a + 1, count);
        COMPARE_SCALE(sets[i]->widen[dtype], plain->widen[dtype], a + 1, wide + 5, count);
        COMPARE_SCALE(sets[i]->accumulate[dtype], plain->accumulate[dtype], a + 1, wide + 5, count);
        COMPARE_SCALE(sets[i]->narrow[dtype], plain->narrow[dtype], wide + 5, b + 7, count);
    }
}
END_TEST

static double value_of(unsigned bits, int fraction_bits, int bias)
{
    unsigned exponent = bits >> fraction_bits;
    unsigned fraction = bits & ((1U << fraction_bits) - 1);
    return exponent == 0
               ? ldexp(fraction, 1 - bias - fraction_bits)
               : ldexp(fraction + (1U << fraction_bits), (int)exponent - bias - fraction_bits);
}

static bool narrows_to(const struct kernels *set, enum dtype dtype, float value, unsigned bits)
{
    /* Enough of them for the vector loop. */
    float in[16];
    uint16_t out[16];
    for (size_t i = 0; i < 16; i++)
        in[i] = i % 2 == 0 ? value : -value;
    set->narrow[dtype](out, in, 1, 16);
    return out[0] == bits && out[1] == (bits | 0x8000);
}

START_TEST(every_half_converts_exactly_and_rounds_to_even)
{
    enum dtype dtype = _i == 0 ? DTYPE_F16 : DTYPE_BF16;
    int fraction_bits = _i == 0 ? 10 : 7;
    int bias = _i == 0 ? 15 : 127;
    unsigned infinity = (unsigned)(2 * bias + 1) << fraction_bits;
    portable();
    for (size_t i = 0; i < sets_count; i++) {
        for (unsigned bits = 0; bits < infinity; bits++) {
            double exact = value_of(bits, fraction_bits, bias);
            float middle = (float)((exact + value_of(bits + 1, fraction_bits, bias)) / 2);
            float wide;
            sets[i]->widen[dtype](&wide, &(uint16_t){(uint16_t)bits}, 1, 1);
            if (wide != exact || !narrows_to(sets[i], dtype, wide, bits) ||
                !narrows_to(sets[i], dtype, middle, bits + bits % 2) ||
                !narrows_to(sets[i], dtype, nextafterf(middle, 0), bits) ||
                !narrows_to(sets[i], dtype, nextafterf(middle, INFINITY), bits + 1))
                ck_abort_msg("%s converts %#x wrongly", sets[i]->name, bits);
        }
        uint16_t half;
        sets[i]->narrow[dtype](&half, &(float){NAN}, 1, 1);
        ck_assert_uint_gt(half & 0x7fff, infinity);
        ck_assert(narrows_to(sets[i], dtype, INFINITY, infinity));
    }
}
END_TEST

START_TEST(integers_take_the_maximum)
{
    const struct kernels *kernels = kernels_best();
    int64_t wide[3];
    int8_t narrow[3];
    kernels->widen[DTYPE_I8](wide, (int8_t[]){-5, 7, -128}, 32, 3);
    kernels->accumulate[DTYPE_I8](wide, (int8_t[]){-9, 9, -127}, 32, 3);
    kernels->combine[REDUCE_MAX][DTYPE_I64](wide, wide, (int64_t[]){INT64_MIN, 8, 0}, 3);
    kernels->narrow[DTYPE_I8](narrow, wide, 64, 3);
    ck_assert_mem_eq(narrow, ((int8_t[]){-5, 9, 0}), 3);
}
END_TEST

/* Of the type's bits, as its sign reads them. */
static __int128 integer_at(enum dtype dtype, const uint8_t *bytes, size_t index)
{
    size_t width = dtype_size(dtype);
    uint64_t bits = 0;
    memcpy(&bits, bytes + index * width, width);
    bool negative = dtype <= DTYPE_I8 && bits >> (8 * width - 1) != 0;
    return (__int128)bits - (negative ? (__int128)1 << 8 * width : 0);
}

static unsigned __int128 combine_integers(enum reduce_op op, __int128 a, __int128 b)
{
    unsigned __int128 x = a;
    unsigned __int128 y = b;
    const unsigned __int128 results[] = {x + y, a > b ? x : y, a < b ? x : y, x * y,
                                         x & y, x | y,         x ^ y};
    return results[op];
}

START_TEST(integers_wrap_around_in_every_reduction)
{
    enum { COUNT = 203 };
    enum dtype dtype = _i;
    struct chance chance = {(uint64_t)_i};
    uint8_t a[8 * COUNT + 1];
    uint8_t b[sizeof a];
    uint8_t out[sizeof a];
    for (size_t i = 0; i < sizeof a; i++) {
        a[i] = (uint8_t)chance_in(&chance, 0, dtype == DTYPE_BOOL ? 1 : 255);
        b[i] = (uint8_t)chance_in(&chance, 0, dtype == DTYPE_BOOL ? 1 : 255);
    }
    portable();
    for (size_t turn = 0; turn < sets_count * REDUCE_OP_COUNT; turn++) {
        enum reduce_op op = turn % REDUCE_OP_COUNT;
        sets[turn / REDUCE_OP_COUNT]->combine[op][dtype](out + 1, a + 1, b, COUNT);
        for (size_t i = 0; i < COUNT; i++) {
            uint64_t wanted = (uint64_t)combine_integers(op, integer_at(dtype, a + 1, i),
                                                         integer_at(dtype, b, i));
            wanted = dtype == DTYPE_BOOL ? wanted != 0 : wanted;
            if (memcmp(&wanted, out + 1 + i * dtype_size(dtype), dtype_size(dtype)) != 0)
                ck_abort_msg("the %s of %s is wrong", reduce_op_names[op], dtype_names[dtype]);
        }
    }
}
END_TEST

static void narrow_all(enum dtype dtype, void *out, const double *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        portable()->narrow[dtype](
            (uint8_t *)out + i * dtype_size(dtype),
            dtype == DTYPE_F64 ? (const void *)&values[i] : &(float){(float)values[i]}, 1, 1);
}

START_TEST(a_nan_beats_any_number_on_either_side)
{
    enum { COUNT = 4 };
    static const double values[][COUNT] = {[REDUCE_SUM] = {-1, NAN, NAN, INFINITY},
                                           [REDUCE_MAX] = {2, NAN, NAN, INFINITY},
                                           [REDUCE_MIN] = {-3, NAN, NAN, 0.5},
                                           [REDUCE_PRODUCT] = {-6, NAN, NAN, INFINITY}};
    enum dtype dtype = _i;
    double a[COUNT];
    double b[COUNT];
    double out[COUNT];
    double wanted[COUNT];
    narrow_all(dtype, a, (double[]){2, NAN, 1, INFINITY}, COUNT);
    narrow_all(dtype, b, (double[]){-3, 1, NAN, 0.5}, COUNT);
    for (size_t turn = 0; turn < sets_count * COUNT_OF(values); turn++) {
        enum reduce_op op = turn % COUNT_OF(values);
        sets[turn / COUNT_OF(values)]->combine[op][dtype](out, a, b, COUNT);
        narrow_all(dtype, wanted, values[op], COUNT);
        ck_assert_mem_eq(out, wanted, COUNT * dtype_size(dtype));
    }
}
END_TEST

START_TEST(a_part_of_a_large_whole_is_copied_to_any_address_and_no_further)
{
    _Alignas(STREAM_ALIGNMENT) uint8_t actual[5 * KIB] = {0};
    uint8_t expected[sizeof actual] = {0};
    uint8_t in[sizeof actual];
    size_t size = 4 * KIB - 8 + 3 * (size_t)_i;
    for (size_t i = 0; i < sizeof in; i++)
        in[i] = (uint8_t)(1 + i % 251);
    memcpy(expected + _i, in + 5, size);
    copy_part(actual + _i, in + 5, size, true);
    ck_assert_mem_eq(actual, expected, sizeof actual);
}
END_TEST

START_TEST(every_set_scans_pages_alike)
{
    enum { PAGES = 2, WORDS = SCAN_PAGE / sizeof(uint64_t), FLOATS = SCAN_PAGE / sizeof(float) };
    struct chance chance = {(uint64_t)_i};
    uint8_t in[ROOM];
    uint64_t keys[WORDS];
    uint32_t factors[FLOATS];
    fill(&chance, in, sizeof(float));
    fill(&chance, in + MOST * sizeof(float), sizeof(float));
    for (size_t i = 0; i < FLOATS; i++) {
        keys[i / 2] = chance_next(&chance);
        factors[i] = (uint32_t)chance_next(&chance) & 0x81800000U;
    }
    struct page_hash expected[PAGES], actual[PAGES];
    struct gauge expected_gauges[PAGES], gauges[PAGES];
    struct scan scan = {in + sizeof(float) * _i, PAGES, false, keys, factors};
    portable()->scan(&scan, expected, expected_gauges);
    for (size_t i = 0; i < sets_count; i++) {
        _Alignas(STREAM_ALIGNMENT) uint8_t copy[SCAN_PAGE + 1] = {0};
        scan.copy_to = copy;
        scan.copy_from = scan.in + _i;
        scan.copied_pages = 1;
        sets[i]->scan(&scan, actual, gauges);
        ck_assert_mem_eq(actual, expected, sizeof actual);
        ck_assert_mem_eq(gauges, expected_gauges, sizeof gauges);
        ck_assert_mem_eq(copy, scan.copy_from, SCAN_PAGE);
        ck_assert_uint_eq(copy[SCAN_PAGE], 0);
    }
    struct gauge plain = portable()->gauge(scan.in + SCAN_PAGE, factors, FLOATS);
    ck_assert_uint_eq(gauges[1].peak, plain.peak);
    ck_assert_float_eq_tol(gauges[1].absolute_sum, plain.absolute_sum, 1e-3F);
    ck_assert_float_eq_tol(gauges[1].signed_sum, plain.signed_sum, 1e-2F);
}
END_TEST

START_TEST(a_quantised_value_is_within_half_a_level_in_every_set)
{
    struct chance chance = {(uint64_t)_i};
    enum wire_type type = _i % 2 == 0 ? WIRE_INT8 : WIRE_INT4;
    size_t count = chance_in(&chance, 1, MOST);
    size_t whole = count / WIRE_BLOCK;
    sets_count = kernels_supported(sets);
    float in[MOST];
    float out[MOST + 1] = {0};
    float peaks[MOST / WIRE_BLOCK + 1] = {0};
    uint8_t sent[ROOM] = {0};
    for (size_t i = 0; i < count; i++) {
        in[i] = ldexpf((float)chance_in(&chance, 0, 2000) - 1000, 7 * (int)(i / WIRE_BLOCK) - 70);
        peaks[i / WIRE_BLOCK] = fmaxf(peaks[i / WIRE_BLOCK], fabsf(in[i]));
    }
    wire_encode(type, sent + 1, in, count);
    wire_decode(type, out, sent + 1, count);
    ck_assert_uint_eq(sent[1 + wire_size(type, count)], 0);
    ck_assert_float_eq(out[count], 0);
    for (size_t i = 0; i < count; i++)
        ck_assert_float_le(fabsf(out[i] - in[i]),
                           0.505F * peaks[i / WIRE_BLOCK] / (type == WIRE_INT8 ? 127 : 7));
    for (size_t i = 0; i < sets_count; i++) {
        uint8_t other[ROOM] = {0};
        float back[MOST];
        sets[i]->quantise[type](other, (uint8_t *)in, whole);
        sets[i]->dequantise[type]((uint8_t *)back, other, whole);
        ck_assert_mem_eq(other, sent + 1, wire_size(type, whole * WIRE_BLOCK));
        ck_assert_mem_eq(back, out, whole * WIRE_BLOCK * sizeof *back);
    }
}
END_TEST

START_TEST(quantising_keeps_zeros_and_does_not_hide_what_is_not_finite)
{
    enum wire_type type = _i % 2 == 0 ? WIRE_INT8 : WIRE_INT4;
    float values[2 * WIRE_BLOCK] = {[3] = _i < 2 ? NAN : -INFINITY};
    uint8_t sent[sizeof values];
    wire_encode(type, sent, values, COUNT_OF(values));
    wire_decode(type, values, sent, COUNT_OF(values));
    ck_assert_float_nan(values[3]);
    for (size_t i = WIRE_BLOCK; i < COUNT_OF(values); i++)
        ck_assert_float_eq(values[i], 0);
}
END_TEST

void add_kernels_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_quantised_value_is_within_half_a_level_in_every_set, 0, 40);
    tcase_add_loop_test(tests, quantising_keeps_zeros_and_does_not_hide_what_is_not_finite, 0, 4);
    tcase_add_loop_test(tests, every_set_scans_pages_alike, 0, 20);
    tcase_add_loop_test(tests, a_part_of_a_large_whole_is_copied_to_any_address_and_no_further, 0,
                        STREAM_ALIGNMENT + 1);
    tcase_add_loop_test(tests, every_set_gives_the_portable_bits_at_any_address, 0, 24);
    tcase_add_loop_test(tests, every_half_converts_exactly_and_rounds_to_even, 0, 2);
    tcase_add_test(tests, integers_take_the_maximum);
    tcase_add_loop_test(tests, integers_wrap_around_in_every_reduction, DTYPE_I64, DTYPE_BOOL + 1);
    tcase_add_loop_test(tests, a_nan_beats_any_number_on_either_side, 0, DTYPE_BF16 + 1);
    tcase_add_loop_test(tests, one_value_that_is_not_finite_is_noticed_anywhere, 0, 24);
}
