#include "mlp.h"

#include <cblas.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int widths[LAYERS + 1] = {PIXELS, 256, 128, CLASSES};

static float *zeros(size_t count)
{
    float *values = calloc(count, sizeof *values);
    if (values == NULL) {
        fputs("out of memory\n", stderr);
        exit(1);
    }
    return values;
}

void mlp_init(struct mlp *mlp, uint64_t seed)
{
    unsigned short random[3] = {0x330e, (unsigned short)seed, (unsigned short)(seed >> 16)};
    for (int i = 0; i < TENSORS; i++) {
        struct tensor *tensor = &mlp->tensors[i];
        bool bias = i % 2 == 1;
        size_t inputs = widths[i / 2];
        size_t outputs = widths[i / 2 + 1];
        size_t size = bias ? outputs : outputs * inputs;
        *tensor = (struct tensor){"",          bias ? 1 : 2, {outputs, inputs}, size,
                                  zeros(size), zeros(size),  zeros(size),       zeros(size)};
        snprintf(tensor->name, sizeof tensor->name, "fc%d.%s", i / 2 + 1, bias ? "bias" : "weight");
        for (size_t k = 0; k < size; k++)
            tensor->value[k] = (float)((2 * erand48(random) - 1) / sqrt((double)inputs));
    }
    for (int i = 0; i <= LAYERS; i++) {
        mlp->activations[i] = zeros((size_t)MAX_BATCH * widths[i]);
        mlp->deltas[i] = zeros((size_t)MAX_BATCH * widths[i]);
    }
}

void mlp_free(struct mlp *mlp)
{
    for (int i = 0; i < TENSORS; i++) {
        free(mlp->tensors[i].value);
        free(mlp->tensors[i].gradient);
        free(mlp->tensors[i].mean);
        free(mlp->tensors[i].variance);
    }
    for (int i = 0; i <= LAYERS; i++) {
        free(mlp->activations[i]);
        free(mlp->deltas[i]);
    }
}

/* Returns the logits, a row for each sample. */
static const float *forward(struct mlp *mlp, const struct dataset *data, const uint64_t *indices,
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

static int best_class(const float *logits)
{
    int best = 0;
    for (int k = 1; k < CLASSES; k++)
        best = logits[k] > logits[best] ? k : best;
    return best;
}

/* Returns one sample's loss, and writes its gradient times `scale`. */
static double cross_entropy(const float *logits, int label, float scale, float *delta)
{
    float top = logits[best_class(logits)];
    float total = 0;
    for (int k = 0; k < CLASSES; k++)
        total += delta[k] = expf(logits[k] - top);
    for (int k = 0; k < CLASSES; k++)
        delta[k] = (delta[k] / total - (float)(k == label)) * scale;
    return logf(total) + top - logits[label];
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
    const float *logits = forward(mlp, data, indices, count);
    double loss = 0;
    for (size_t n = 0; n < (size_t)count; n++)
        loss += cross_entropy(logits + n * CLASSES, data->labels[indices[n]], 1 / (float)count,
                              mlp->deltas[LAYERS] + n * CLASSES);
    for (size_t layer = LAYERS; layer > 0; layer--)
        backward(mlp, layer - 1, count);
    return loss / count;
}

/* The moments of a dead unit decay into subnormal numbers, which many processors are slow at. */
static float flush_tiny(float value)
{
    return fabsf(value) < 1e-30F ? 0 : value;
}

void mlp_adam(struct mlp *mlp, float rate, uint64_t step)
{
    const float beta1 = 0.9F;
    const float beta2 = 0.999F;
    float step_size = rate / (1 - powf(beta1, (float)(step + 1)));
    float unbias = 1 / (1 - powf(beta2, (float)(step + 1)));
    for (struct tensor *t = mlp->tensors; t < mlp->tensors + TENSORS; t++) {
        for (size_t k = 0; k < t->size; k++) {
            float g = t->gradient[k];
            t->mean[k] = flush_tiny(beta1 * t->mean[k] + (1 - beta1) * g);
            t->variance[k] = flush_tiny(beta2 * t->variance[k] + (1 - beta2) * g * g);
            t->value[k] -= step_size * t->mean[k] / (sqrtf(t->variance[k] * unbias) + 1e-8F);
        }
    }
}

double mlp_accuracy(struct mlp *mlp, const struct dataset *data)
{
    uint64_t indices[MAX_BATCH];
    uint32_t right = 0;
    for (uint64_t next = 0; next < data->count;) {
        size_t count = 0;
        while (count < MAX_BATCH && next < data->count)
            indices[count++] = next++;
        const float *logits = forward(mlp, data, indices, (int)count);
        for (size_t n = 0; n < count; n++)
            right += best_class(logits + n * CLASSES) == data->labels[indices[n]];
    }
    return (double)right / data->count;
}
