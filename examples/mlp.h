/* mlp.h: a 784-256-128-10 perceptron with ReLU, and Adam. Nothing here knows of Paceline. */
#ifndef MLP_H
#define MLP_H

#include <stddef.h>

#include "idx.h"

enum { LAYERS = 3, TENSORS = 2 * LAYERS, MAX_BATCH = 1024 };

struct tensor {
    char name[16];
    uint32_t dimensions;
    uint64_t shape[2];
    size_t size;
    float *value, *gradient;
    float *mean, *variance; /* Adam's moments. */
};

struct mlp {
    struct tensor tensors[TENSORS]; /* Each layer's weight, then its bias. */
    float *activations[LAYERS + 1], *deltas[LAYERS + 1];
};

/* Whether the program is linked with mlp_gpu.c or with mlp_cpu.c. With the first, every array above
 * is in the GPU's memory, and is used in the order of the default stream. */
extern const bool mlp_needs_gpu;

/* A process has one model at a time. If memory runs out or the GPU fails, it says so and exits. */
void mlp_init(struct mlp *mlp, uint64_t seed, int gpu);
void mlp_free(struct mlp *mlp);

/* Returns the samples' mean loss, and sets each tensor's gradient to that of the loss. */
double mlp_gradient(struct mlp *mlp, const struct dataset *data, const uint64_t *indices,
                    int count);

/* `step` counts from 0. */
void mlp_adam(struct mlp *mlp, float rate, uint64_t step);

double mlp_accuracy(struct mlp *mlp, const struct dataset *data);

#endif
