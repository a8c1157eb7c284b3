/* mlp_kernels.h: each call starts a kernel on the default stream, and returns whether it could.
 * All pointers are to the GPU's memory, and a matrix has a row for each of `count` samples. */
#ifndef MLP_KERNELS_H
#define MLP_KERNELS_H

#include <cuda_runtime_api.h>

#include "mlp_math.h"

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t launch_scale_pixels(int count, const uint8_t *images, float *x);
cudaError_t launch_add_bias(int count, int width, const float *bias, bool relu, float *y);
cudaError_t launch_cross_entropy(int count, const float *logits, const uint8_t *labels,
                                 float *deltas, double *losses);
cudaError_t launch_sum_rows(int count, int width, const float *rows, float *sum);
cudaError_t launch_relu_backward(int count, int width, const float *x, float *dx);
cudaError_t launch_adam(struct adam adam, struct tensor tensor);

#ifdef __cplusplus
}
#endif

#endif
