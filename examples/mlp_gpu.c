/* The perceptron on a GPU, with cuBLAS. On one stream, that gives the same bits in every run. */
#include <cublas_v2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mlp_backend.h"
#include "mlp_kernels.h"

/* A batch is its images and then its labels, so that one copy uploads it. */
enum { BATCH_BYTES = MAX_BATCH * (PIXELS + 1) };

const bool mlp_needs_gpu = true;

static cublasHandle_t cublas;
static uint8_t *gpu_batch;
static double *gpu_losses;

#define CUDA(call) check_cuda(call, #call)
#define CUBLAS(call) check_cublas(call, #call)

static void fail(const char *call, const char *cause)
{
    fprintf(stderr, "%.*s failed: %s; check the GPU and its driver with `nvidia-smi`\n",
            (int)strcspn(call, "("), call, cause);
    exit(1);
}

static void check_cuda(cudaError_t status, const char *call)
{
    if (status != cudaSuccess)
        fail(call, cudaGetErrorString(status));
}

static void check_cublas(cublasStatus_t status, const char *call)
{
    if (status != CUBLAS_STATUS_SUCCESS)
        fail(call, cublasGetStatusString(status));
}

static void *allocate(size_t bytes)
{
    void *memory;
    CUDA(cudaMalloc(&memory, bytes));
    return memory;
}

void backend_open(int gpu)
{
    CUDA(cudaSetDevice(gpu));
    CUBLAS(cublasCreate(&cublas));
    gpu_batch = allocate(BATCH_BYTES);
    gpu_losses = allocate(MAX_BATCH * sizeof *gpu_losses);
}

void backend_close(void)
{
    CUDA(cudaFree(gpu_batch));
    CUDA(cudaFree(gpu_losses));
    CUBLAS(cublasDestroy(cublas));
}

float *backend_take(float *values, size_t count)
{
    float *moved = allocate(count * sizeof *values);
    CUDA(cudaMemcpy(moved, values, count * sizeof *values, cudaMemcpyHostToDevice));
    free(values);
    return moved;
}

void backend_free(float *values)
{
    CUDA(cudaFree(values));
}

/* c = a b, which has m rows of n sums of k products. cuBLAS reads our row-major matrices as their
 * transposes, so it is asked for c' = b' a'. */
static void multiply(cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
                     const float *a, const float *b, float *c)
{
    const float one = 1;
    const float zero = 0;
    CUBLAS(cublasSgemm(cublas, on_b, on_a, n, m, k, &one, b, on_b == CUBLAS_OP_N ? n : k, a,
                       on_a == CUBLAS_OP_N ? k : m, &zero, c, n));
}

static void upload(const struct dataset *data, const uint64_t *indices, size_t count)
{
    static uint8_t batch[BATCH_BYTES];
    for (size_t n = 0; n < count; n++) {
        memcpy(batch + n * PIXELS, data->images + indices[n] * PIXELS, PIXELS);
        batch[count * PIXELS + n] = data->labels[indices[n]];
    }
    CUDA(cudaMemcpy(gpu_batch, batch, count * (PIXELS + 1), cudaMemcpyHostToDevice));
}

static void forward(struct mlp *mlp, int count)
{
    CUDA(launch_scale_pixels(count, gpu_batch, mlp->activations[0]));
    for (size_t layer = 0; layer < LAYERS; layer++) {
        int in = widths[layer];
        int out = widths[layer + 1];
        const struct tensor *weight = &mlp->tensors[2 * layer];
        float *y = mlp->activations[layer + 1];
        multiply(CUBLAS_OP_N, CUBLAS_OP_T, count, out, in, mlp->activations[layer], weight->value,
                 y);
        CUDA(launch_add_bias(count, out, weight[1].value, layer + 1 < LAYERS, y));
    }
}

const float *backend_logits(struct mlp *mlp, const struct dataset *data, const uint64_t *indices,
                            int count)
{
    static float logits[MAX_BATCH * CLASSES];
    upload(data, indices, count);
    forward(mlp, count);
    CUDA(cudaMemcpy(logits, mlp->activations[LAYERS], sizeof *logits * count * CLASSES,
                    cudaMemcpyDeviceToHost));
    return logits;
}

static void backward(struct mlp *mlp, size_t layer, int count)
{
    int in = widths[layer];
    int out = widths[layer + 1];
    struct tensor *weight = &mlp->tensors[2 * layer];
    const float *x = mlp->activations[layer];
    const float *dy = mlp->deltas[layer + 1];
    float *dx = mlp->deltas[layer];
    multiply(CUBLAS_OP_T, CUBLAS_OP_N, out, in, count, dy, x, weight->gradient);
    CUDA(launch_sum_rows(count, out, dy, weight[1].gradient));
    if (layer == 0)
        return;
    multiply(CUBLAS_OP_N, CUBLAS_OP_N, count, in, out, dy, weight->value, dx);
    CUDA(launch_relu_backward(count, in, x, dx));
}

double mlp_gradient(struct mlp *mlp, const struct dataset *data, const uint64_t *indices, int count)
{
    upload(data, indices, count);
    forward(mlp, count);
    CUDA(launch_cross_entropy(count, mlp->activations[LAYERS], gpu_batch + count * PIXELS,
                              mlp->deltas[LAYERS], gpu_losses));
    for (size_t layer = LAYERS; layer > 0; layer--)
        backward(mlp, layer - 1, count);

    /* This waits for the GPU, so it comes when all the work has been started. */
    double losses[MAX_BATCH];
    CUDA(cudaMemcpy(losses, gpu_losses, count * sizeof *losses, cudaMemcpyDeviceToHost));
    double loss = 0;
    for (int n = 0; n < count; n++)
        loss += losses[n];
    return loss / count;
}

void mlp_adam(struct mlp *mlp, float rate, uint64_t step)
{
    struct adam adam = adam_at(rate, step);
    for (int i = 0; i < TENSORS; i++)
        CUDA(launch_adam(adam, mlp->tensors[i]));
}
