/* machine.h: how much of this machine a node may use. */
#ifndef PACE_MACHINE_H
#define PACE_MACHINE_H

#include "common/base.h"

unsigned usable_cores(void);

/* In bytes, with swap, or a container's limit if that is lower. 0 if it is unknown. */
uint64_t usable_memory(void);

#endif
