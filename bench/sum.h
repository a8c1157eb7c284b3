/* sum.h: one method for timing a float32 sum, shared by Paceline's benchmark and its peer's. */
#ifndef BENCH_SUM_H
#define BENCH_SUM_H

#include <stddef.h>

#define LARGEST_SUM ((size_t)128 << 20)

struct contender {
    int rank, size;
    float *input; /* LARGEST_SUM bytes. */
    /* Sums the first `count` inputs over all ranks. The result is valid until the next call. */
    const float *(*sum)(struct contender *contender, size_t count);
};

/* `sizes` are in bytes, and end in NULL. Rank 0 prints "sum BYTES MILLISECONDS" for each: the
 * median time from one completed sum to the next. Returns an exit status, which is 1 for a result
 * that is wrong by more than the share SUM_TOLERANCE, if that is set. */
int time_sums(struct contender *contender, char **sizes);

#endif
