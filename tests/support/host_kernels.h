/* host_kernels.h: gpu/kernels.cu, compiled for the processor. */
#ifndef TEST_HOST_KERNELS_H
#define TEST_HOST_KERNELS_H

#include "gpu/kernels.h"

/* Runs each thread of the grid in turn. The call's pointers are to the host's memory. */
void host_kernels_run(enum kernel kernel, struct kernel_call call, unsigned blocks,
                      unsigned threads);

#endif
