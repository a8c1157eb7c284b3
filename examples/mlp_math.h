/* mlp_math.h: the formulas that the CPU's loops and the GPU's kernels share. */
#ifndef MLP_MATH_H
#define MLP_MATH_H

#include <math.h>

#include "mlp.h"

#ifdef __CUDACC__
#define FORMULA static inline __host__ __device__
#else
#define FORMULA static inline
#endif

FORMULA int best_class(const float *logits)
{
    int best = 0;
    for (int k = 1; k < CLASSES; k++)
        best = logits[k] > logits[best] ? k : best;
    return best;
}

/* Returns one sample's loss, and writes its gradient times `scale`. */
FORMULA double cross_entropy(const float *logits, int label, float scale, float *delta)
{
    float top = logits[best_class(logits)];
    float total = 0;
    for (int k = 0; k < CLASSES; k++)
        total += delta[k] = expf(logits[k] - top);
    for (int k = 0; k < CLASSES; k++)
        delta[k] = (delta[k] / total - (float)(k == label)) * scale;
    return logf(total) + top - logits[label];
}

/* The moments of a dead unit decay into subnormal numbers, which many processors are slow at. */
FORMULA float flush_tiny(float value)
{
    return fabsf(value) < 1e-30F ? 0 : value;
}

#define BETA1 0.9F
#define BETA2 0.999F

/* What all elements have in common in one step. */
struct adam {
    float step_size, unbias;
};

static inline struct adam adam_at(float rate, uint64_t step)
{
    struct adam adam = {rate / (1 - powf(BETA1, (float)(step + 1))),
                        1 / (1 - powf(BETA2, (float)(step + 1)))};
    return adam;
}

FORMULA void adam_update(struct adam adam, const struct tensor *t, size_t k)
{
    float g = t->gradient[k];
    t->mean[k] = flush_tiny(BETA1 * t->mean[k] + (1 - BETA1) * g);
    t->variance[k] = flush_tiny(BETA2 * t->variance[k] + (1 - BETA2) * g * g);
    t->value[k] -= adam.step_size * t->mean[k] / (sqrtf(t->variance[k] * adam.unbias) + 1e-8F);
}

#endif
