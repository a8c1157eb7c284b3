/* limits.h: how many cores and how much memory this process may use. The limits of its cgroup and
 * of each one above it count, in either version of cgroups. */
#ifndef PACE_COMMON_OS_LIMITS_H
#define PACE_COMMON_OS_LIMITS_H

#include "common/util/util.h"

/* The cores that it may run on, or its CPU quota, rounded up, if that is less. */
unsigned usable_cores(void);

/* In bytes, with the swap that it may use. 0 if it is unknown. */
uint64_t usable_memory(void);

/* The bytes that it can still take before the kernel kills for memory. Page cache and free swap
 * count. UINT64_MAX if it is unknown. Each call reads a few small files of the kernel's. */
uint64_t machine_memory_available(void);

#endif
