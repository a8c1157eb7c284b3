/* One thread writes each result, and no threads share a sum, so every run gives the same bits. */
#include "mlp_kernels.h"

enum { BLOCK = 256 };

/* But for this, the file is plain C, so that the tests can run it on the CPU too. */
#ifdef __CUDACC__
#define LAUNCH(kernel, blocks, ...) (kernel<<<blocks, BLOCK>>>(__VA_ARGS__), cudaGetLastError())
#endif

static int blocks_for(int threads)
{
    return (threads + BLOCK - 1) / BLOCK;
}

static __device__ int thread_number(void)
{
    return blockIdx.x * blockDim.x + threadIdx.x;
}

static __global__ void scale_pixels(int size, const uint8_t *images, float *x)
{
    int k = thread_number();
    if (k < size)
        x[k] = (float)images[k] / 255;
}

cudaError_t launch_scale_pixels(int count, const uint8_t *images, float *x)
{
    return LAUNCH(scale_pixels, blocks_for(count * PIXELS), count * PIXELS, images, x);
}

static __global__ void add_bias(int size, int width, const float *bias, bool relu, float *y)
{
    int k = thread_number();
    if (k < size) {
        float sum = y[k] + bias[k % width];
        y[k] = !relu || sum > 0 ? sum : 0;
    }
}

cudaError_t launch_add_bias(int count, int width, const float *bias, bool relu, float *y)
{
    return LAUNCH(add_bias, blocks_for(count * width), count * width, width, bias, relu, y);
}

static __global__ void cross_entropies(int count, const float *logits, const uint8_t *labels,
                                       float *deltas, double *losses)
{
    int n = thread_number();
    if (n < count)
        losses[n] =
            cross_entropy(logits + n * CLASSES, labels[n], 1 / (float)count, deltas + n * CLASSES);
}

cudaError_t launch_cross_entropy(int count, const float *logits, const uint8_t *labels,
                                 float *deltas, double *losses)
{
    return LAUNCH(cross_entropies, blocks_for(count), count, logits, labels, deltas, losses);
}

static __global__ void sum_rows(int count, int width, const float *rows, float *sum)
{
    int k = thread_number();
    if (k < width) {
        float total = 0;
        for (int n = 0; n < count; n++)
            total += rows[n * width + k];
        sum[k] = total;
    }
}

cudaError_t launch_sum_rows(int count, int width, const float *rows, float *sum)
{
    return LAUNCH(sum_rows, blocks_for(width), count, width, rows, sum);
}

static __global__ void relu_backward(int size, const float *x, float *dx)
{
    int k = thread_number();
    if (k < size)
        dx[k] = x[k] > 0 ? dx[k] : 0;
}

cudaError_t launch_relu_backward(int count, int width, const float *x, float *dx)
{
    return LAUNCH(relu_backward, blocks_for(count * width), count * width, x, dx);
}

static __global__ void adam_step(struct adam adam, struct tensor tensor)
{
    size_t k = thread_number();
    if (k < tensor.size)
        adam_update(adam, &tensor, k);
}

cudaError_t launch_adam(struct adam adam, struct tensor tensor)
{
    return LAUNCH(adam_step, blocks_for((int)tensor.size), adam, tensor);
}
