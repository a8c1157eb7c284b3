/* The perceptron on the CPU, with OpenBLAS. */
#include <cblas.h>
#include <stdlib.h>
#include <string.h>

#include "mlp_backend.h"
#include "mlp_math.h"

const bool mlp_needs_gpu = false;

void backend_open(int gpu)
{
    (void)gpu;
}

void backend_close(void)
{
}

float *backend_take(float *values, size_t count)
{
    (void)count;
    return values;
}

void backend_free(float *values)
{
    free(values);
}

const float *backend_logits(struct mlp *mlp, const struct dataset *data, const uint64_t *indices,
                            int count)
{
    for (int n = 0; n < count; n++)
        for (int k = 0; k < PIXELS; k++)
            mlp->activations[0][n * PIXELS + k] =
                (float)data->images[indices[n] * PIXELS + k] / 255;
    for (size_t layer = 0; layer < LAYERS; layer++) {
        int in = widths[layer];
        int out = widths[layer + 1];
        float *y = mlp->activations[layer + 1];
        for (size_t n = 0; n < (size_t)count; n++)
            memcpy(y + n * out, mlp->tensors[2 * layer + 1].value, out * sizeof *y);
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, count, out, in, 1,
                    mlp->activations[layer], in, mlp->tensors[2 * layer].value, in, 1, y, out);
        for (int k = 0; layer + 1 < LAYERS && k < count * out; k++)
            y[k] = y[k] > 0 ? y[k] : 0;
    }
    return mlp->activations[LAYERS];
}

static void backward(struct mlp *mlp, size_t layer, int count)
{
    int in = widths[layer];
    int out = widths[layer + 1];
    struct tensor *weight = &mlp->tensors[2 * layer];
    float *bias_gradient = weight[1].gradient;
    const float *x = mlp->activations[layer];
    const float *dy = mlp->deltas[layer + 1];
    float *dx = mlp->deltas[layer];
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, out, in, count, 1, dy, out, x, in, 0,
                weight->gradient, in);
    memset(bias_gradient, 0, out * sizeof *bias_gradient);
    for (int n = 0; n < count; n++)
        for (int k = 0; k < out; k++)
            bias_gradient[k] += dy[n * out + k];
    if (layer == 0)
        return;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, count, in, out, 1, dy, out,
                weight->value, in, 0, dx, in);
    for (int k = 0; k < count * in; k++)
        dx[k] = x[k] > 0 ? dx[k] : 0;
}

double mlp_gradient(struct mlp *mlp, const struct dataset *data, const uint64_t *indices, int count)
{
    const float *logits = backend_logits(mlp, data, indices, count);
    double loss = 0;
    for (size_t n = 0; n < (size_t)count; n++)
        loss += cross_entropy(logits + n * CLASSES, data->labels[indices[n]], 1 / (float)count,
                              mlp->deltas[LAYERS] + n * CLASSES);
    for (size_t layer = LAYERS; layer > 0; layer--)
        backward(mlp, layer - 1, count);
    return loss / count;
}

void mlp_adam(struct mlp *mlp, float rate, uint64_t step)
{
    struct adam adam = adam_at(rate, step);
    for (struct tensor *t = mlp->tensors; t < mlp->tensors + TENSORS; t++)
        for (size_t k = 0; k < t->size; k++)
            adam_update(adam, t, k);
}
