/* thread.h: the library's own threads, inside a program that is not ours. */
#ifndef PACE_COMMON_OS_THREAD_H
#define PACE_COMMON_OS_THREAD_H

#include <pthread.h>

#include "common/util/util.h"

/* The thread gets none of the program's signals. */
bool thread_start(pthread_t *thread, void *(*run)(void *argument), void *argument);

/* False if it is still running after that long, which may be NEVER. */
bool thread_join(pthread_t thread, uint64_t wait_ms);

#endif
