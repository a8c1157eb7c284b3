/* What is the same on the CPU and on a GPU. */
#include "mlp.h"

#include <stdio.h>
#include <stdlib.h>

#include "mlp_backend.h"
#include "mlp_math.h"

static float *host_zeros(size_t count)
{
    float *values = calloc(count, sizeof *values);
    if (values == NULL) {
        fputs("out of memory\n", stderr);
        exit(1);
    }
    return values;
}

static float *zeros(size_t count)
{
    return backend_take(host_zeros(count), count);
}

void mlp_init(struct mlp *mlp, uint64_t seed, int gpu)
{
    unsigned short random[3] = {0x330e, (unsigned short)seed, (unsigned short)(seed >> 16)};
    backend_open(gpu);
    for (int i = 0; i < TENSORS; i++) {
        struct tensor *tensor = &mlp->tensors[i];
        bool bias = i % 2 == 1;
        size_t inputs = widths[i / 2];
        size_t outputs = widths[i / 2 + 1];
        size_t size = bias ? outputs : outputs * inputs;
        float *value = host_zeros(size);
        for (size_t k = 0; k < size; k++)
            value[k] = (float)((2 * erand48(random) - 1) / sqrt((double)inputs));
        *tensor = (struct tensor){.dimensions = bias ? 1 : 2,
                                  .shape = {outputs, inputs},
                                  .size = size,
                                  .value = backend_take(value, size),
                                  .gradient = zeros(size),
                                  .mean = zeros(size),
                                  .variance = zeros(size)};
        snprintf(tensor->name, sizeof tensor->name, "fc%d.%s", i / 2 + 1, bias ? "bias" : "weight");
    }
    for (int i = 0; i <= LAYERS; i++) {
        mlp->activations[i] = zeros((size_t)MAX_BATCH * widths[i]);
        mlp->deltas[i] = zeros((size_t)MAX_BATCH * widths[i]);
    }
}

void mlp_free(struct mlp *mlp)
{
    for (int i = 0; i < TENSORS; i++) {
        backend_free(mlp->tensors[i].value);
        backend_free(mlp->tensors[i].gradient);
        backend_free(mlp->tensors[i].mean);
        backend_free(mlp->tensors[i].variance);
    }
    for (int i = 0; i <= LAYERS; i++) {
        backend_free(mlp->activations[i]);
        backend_free(mlp->deltas[i]);
    }
    backend_close();
}

double mlp_accuracy(struct mlp *mlp, const struct dataset *data)
{
    uint64_t indices[MAX_BATCH];
    uint32_t right = 0;
    for (uint64_t next = 0; next < data->count;) {
        size_t count = 0;
        while (count < MAX_BATCH && next < data->count)
            indices[count++] = next++;
        const float *logits = backend_logits(mlp, data, indices, (int)count);
        for (size_t n = 0; n < count; n++)
            right += best_class(logits + n * CLASSES) == data->labels[indices[n]];
    }
    return (double)right / data->count;
}
