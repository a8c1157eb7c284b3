/* bench.h: how the doubles of the driver and of NCCL meet a test.
 *
 * Settings, as in tests/programs/script.h:
 *   TEST_GPUS, TEST_GPU_MEMORY, TEST_GPU_NO_PINNING, TEST_GPU_CAPABILITY
 *   TEST_DRIVER_VERSION, TEST_NCCL_VERSION
 *   TEST_NCCL_ABORT_WAITS, for each peer to abort too or to die
 * Cues, whose number counts from 1 in each process:
 *   kernel launches  TEST_GPU_FAULT
 *   a gradient's size TEST_GPU_HOLD, from when there is a file "trip" until there is one "release"
 *   groups           TEST_NCCL_KILL, TEST_NCCL_STOP, TEST_NCCL_STALL, TEST_NCCL_ERROR
 *   inits            TEST_NCCL_KILL_IN_INIT, TEST_NCCL_FAIL_INIT
 *   aborts           TEST_NCCL_HANG_IN_ABORT */
#ifndef DOUBLE_BENCH_H
#define DOUBLE_BENCH_H

#include "common/util/util.h"
#include "tests/programs/script.h"

/* The words of the file gpu-counters-WORKER. */
enum counter {
    COUNTER_BYTES_UP,
    COUNTER_BYTES_DOWN,
    COUNTER_LAUNCHES,
    COUNTER_GROUPS,
    COUNTER_ALLREDUCES,
    COUNTER_SENDS,
    COUNTER_INITS,
    COUNTER_ABORTS,
    COUNTER_DEVICE_WAITS,
    COUNTER_LAST_ORDINAL,
    COUNTER_COPIES,
    COUNTER_WAITS,     /* For an event that the host could not know to be over. */
    COUNTER_ALLOCATED, /* Bytes, in all. */
    COUNTER_COUNT
};

void counter_add(enum counter counter, uint64_t amount);
void counter_set(enum counter counter, uint64_t value);

/* Prints the line, appends it to the file gpu-violations, and aborts. */
_Noreturn void violation(const char *format, ...) PRINTF_LIKE(1, 2);

/* Whether the cue is for `number`, and this worker has never had it. Makes fired-NAME-WORKER. */
bool fires(const char *name, uint64_t number);

/* Opens a file of TEST_DIR. */
int bench_open(const char *name, int flags);
void bench_remove(const char *name);

/* Sizes the file, maps it for all processes, and closes it. */
void *bench_map(int fd, size_t size);

/* Zeroed, and never NULL. */
void *bench_allocate(size_t size);

uint32_t random_below(uint32_t limit);

/* Finite in every type, so that a check for NaNs does not give it away. */
void fill_with_garbage(void *bytes, size_t size);

#endif
