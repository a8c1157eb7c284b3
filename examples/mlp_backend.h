/* mlp_backend.h: what mlp_cpu.c and mlp_gpu.c each define, besides mlp_gradient() and mlp_adam().
 */
#ifndef MLP_BACKEND_H
#define MLP_BACKEND_H

#include "mlp.h"

static const int widths[LAYERS + 1] = {PIXELS, 256, 128, CLASSES};

void backend_open(int gpu);
void backend_close(void);

/* Moves an array from the heap to where the model is computed. */
float *backend_take(float *values, size_t count);
void backend_free(float *values);

/* Returns a row for each sample, in the host's memory. */
const float *backend_logits(struct mlp *mlp, const struct dataset *data, const uint64_t *indices,
                            int count);

#endif
