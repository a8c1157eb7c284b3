/* host_device.h: a GPU in the host's memory, which does everything at once and has no NCCL. */
#ifndef TEST_HOST_DEVICE_H
#define TEST_HOST_DEVICE_H

#include "gpu/device.h"

/* The program's tensors count as being either all on it, or all on the host. */
struct device host_device(bool holds_everything);

#endif
