#include "sum.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WARM_UP = 4, FEWEST_ROUNDS = 15, MOST_ROUNDS = 1000, SPOT_CHECKS = 16 };

static float tolerance;

static double now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Small integers, whose sum is exact in any order. Every `stride`th changes with each round, so
 * that an old result cannot pass for a new one. */
static float value_of(int rank, size_t index, size_t stride, size_t round)
{
    return (float)((size_t)rank + index % 1021 + (index % stride == 0 ? round : 0));
}

static bool is_right(const struct contender *contender, const float *result, size_t index,
                     size_t stride, size_t round)
{
    float expected = 0;
    for (int rank = 0; rank < contender->size; rank++)
        expected += value_of(rank, index, stride, round);
    return fabsf(result[index] - expected) <= tolerance * expected;
}

/* Checks a few elements of every result, and all of the last. Negative if one is wrong. */
static double median_ms(struct contender *contender, size_t count)
{
    static double times[WARM_UP + MOST_ROUNDS];
    size_t rounds = 8 * LARGEST_SUM / (count * sizeof(float));
    rounds = rounds < FEWEST_ROUNDS ? FEWEST_ROUNDS : rounds;
    rounds = rounds > MOST_ROUNDS ? MOST_ROUNDS : rounds;
    size_t stride = count / SPOT_CHECKS + 1;
    for (size_t i = 0; i < count; i++)
        contender->input[i] = value_of(contender->rank, i, stride, 0);
    double before = now_ms();
    for (size_t round = 0; round < WARM_UP + rounds; round++) {
        for (size_t i = 0; i < count; i += stride)
            contender->input[i] = value_of(contender->rank, i, stride, round);
        const float *result = contender->sum(contender, count);
        double after = now_ms();
        times[round] = after - before;
        before = after;
        for (size_t i = 0; i < count; i += round + 1 == WARM_UP + rounds ? 1 : stride)
            if (!is_right(contender, result, i, stride, round))
                return -1;
    }
    qsort(times + WARM_UP, rounds, sizeof *times, by_value);
    return times[WARM_UP + rounds / 2];
}

int time_sums(struct contender *contender, char **sizes)
{
    const char *given = getenv("SUM_TOLERANCE");
    tolerance = given == NULL ? 0 : strtof(given, NULL);
    for (; *sizes != NULL; sizes++) {
        size_t bytes = strtoull(*sizes, NULL, 10);
        if (bytes < sizeof(float) || bytes > LARGEST_SUM) {
            fprintf(stderr, "'%s' is not a size in bytes from 4 to %zu\n", *sizes, LARGEST_SUM);
            return 2;
        }
        double median = median_ms(contender, bytes / sizeof(float));
        if (median < 0) {
            fprintf(stderr, "rank %d got a wrong sum of %zu bytes\n", contender->rank, bytes);
            return 1;
        }
        if (contender->rank == 0)
            printf("sum %zu %.6f\n", bytes, median);
    }
    return 0;
}
