/* kernels_scan.h: the scan_fn of kernels_isa.c. Compilers do not vectorise this loop by themselves.
 *
 * The lanes are those of a cache line, whatever the vectors' width, so all sets give the same
 * bits. */
#ifndef PACE_COMMON_TENSOR_KERNELS_SCAN_H
#define PACE_COMMON_TENSOR_KERNELS_SCAN_H

#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/tensor/kernels.h"

#if defined(__AVX512F__)
#define VECTOR 64
#define MULTIPLY_LOW_HALVES(a, b) (u64s) _mm512_mul_epu32((__m512i)(a), (__m512i)(b))
#define LARGER(a, b) (i32s) _mm512_max_epi32((__m512i)(a), (__m512i)(b))
#define STORE_PAST_CACHE(to, value) _mm512_stream_si512((void *)(to), (__m512i)(value))
#elif defined(__AVX2__)
#define VECTOR 32
#define MULTIPLY_LOW_HALVES(a, b) (u64s) _mm256_mul_epu32((__m256i)(a), (__m256i)(b))
#define LARGER(a, b) (i32s) _mm256_max_epi32((__m256i)(a), (__m256i)(b))
#define STORE_PAST_CACHE(to, value) _mm256_stream_si256((void *)(to), (__m256i)(value))
#else
#define VECTOR 16
#define MULTIPLY_LOW_HALVES(a, b) (((a)&UINT32_MAX) * ((b)&UINT32_MAX))
#define LARGER(a, b) (((a) & ((a) > (b))) | ((b) & ((a) <= (b))))
#define STORE_PAST_CACHE(to, value) (*(u64s *)(to) = (value))
#endif

enum { LINE = 64, LINE_VECTORS = LINE / VECTOR };

#define VECTOR_OF(type) type __attribute__((vector_size(VECTOR), aligned(1), may_alias))
typedef VECTOR_OF(uint64_t) u64s;
typedef VECTOR_OF(uint32_t) u32s;
typedef VECTOR_OF(int32_t) i32s;
typedef VECTOR_OF(float) f32s;

struct lanes {
    u64s words[LINE_VECTORS], products[LINE_VECTORS];
    f32s signed_sums[LINE_VECTORS], absolute_sums[LINE_VECTORS];
    i32s peaks[LINE_VECTORS];
};

/* So that each loop is compiled without the parts that it leaves out. */
#define INLINED __attribute__((always_inline)) static inline

typedef float four_floats __attribute__((vector_size(16)));

INLINED float add_lanes(const f32s *lanes)
{
    four_floats quarters[4];
    memcpy(quarters, lanes, LINE);
    four_floats sums = (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

INLINED uint32_t largest_lane(const i32s *lanes)
{
    uint32_t values[LINE / sizeof(uint32_t)];
    uint32_t largest = 0;
    memcpy(values, lanes, LINE);
    for (size_t i = 0; i < COUNT_OF(values); i++)
        largest = values[i] > largest ? values[i] : largest;
    return largest;
}

/* The scan's pointers are those of the line's page. */
INLINED void scan_line(struct scan scan, size_t at, struct lanes *lanes, bool gauges, bool copies)
{
    for (size_t i = 0; i < LINE_VECTORS; i++, at += VECTOR) {
        u64s value = *(const u64s *)(scan.in + at);
        u64s keyed = value ^ *(const u64s *)((const uint8_t *)scan.keys + at);
        lanes->words[i] += value;
        lanes->products[i] += MULTIPLY_LOW_HALVES(keyed, keyed >> 32);
        if (copies)
            STORE_PAST_CACHE(scan.copy_to + at, *(const u64s *)(scan.copy_from + at));
        if (!gauges)
            continue;
        i32s magnitude = (i32s)value & INT32_MAX;
        u32s factor = *(const u32s *)((const uint8_t *)scan.factors + at);
        lanes->signed_sums[i] += (f32s)((u32s)value + factor);
        lanes->absolute_sums[i] += (f32s)magnitude;
        lanes->peaks[i] = LARGER(magnitude, lanes->peaks[i]);
    }
}

INLINED void scan_page(struct scan scan, size_t page, struct page_hash *hash, struct gauge *gauge,
                       bool copies)
{
    struct lanes lanes = {0};
    /* It fetches from all the next pages in turn, which memory serves faster than one by one. */
    size_t stride = scan.more_follows ? SCAN_PAGE : 0;
    const uint8_t *ahead = scan.in + SCAN_PAGES * stride + page * (SCAN_PAGE / SCAN_PAGES);
    scan.in += page * SCAN_PAGE;
    if (copies) {
        scan.copy_to += page * SCAN_PAGE;
        scan.copy_from += page * SCAN_PAGE;
    }
    for (size_t at = 0; at < SCAN_PAGE; at += (size_t)SCAN_PAGES * LINE, ahead += LINE) {
        const uint8_t *next = ahead;
#pragma GCC unroll 4
        for (size_t line = 0; line < SCAN_PAGES; line++, next += stride) {
            __builtin_prefetch(next, 0, 2);
            scan_line(scan, at + line * LINE, &lanes, gauge != NULL, copies);
        }
    }
    memcpy(hash->words, lanes.words, LINE);
    memcpy(hash->products, lanes.products, LINE);
    if (gauge != NULL)
        *gauge = (struct gauge){add_lanes(lanes.signed_sums), add_lanes(lanes.absolute_sums),
                                largest_lane(lanes.peaks)};
}

__attribute__((nonnull)) static inline void
scan_pages(const struct scan *scan, struct page_hash *hashes, struct gauge *gauges)
{
    for (size_t page = 0; page < scan->pages; page++) {
        bool copies = page < scan->copied_pages;
        if (scan->factors != NULL && copies)
            scan_page(*scan, page, &hashes[page], &gauges[page], true);
        else if (scan->factors != NULL)
            scan_page(*scan, page, &hashes[page], &gauges[page], false);
        else if (copies)
            scan_page(*scan, page, &hashes[page], NULL, true);
        else
            scan_page(*scan, page, &hashes[page], NULL, false);
    }
#ifdef __AVX2__
    if (scan->copied_pages > 0)
        _mm_sfence();
#endif
}

#endif
