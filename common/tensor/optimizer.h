/* optimizer.h: the optimizers that parameter servers run, as does pace_update() in sync mode. */
#ifndef PACE_COMMON_TENSOR_OPTIMIZER_H
#define PACE_COMMON_TENSOR_OPTIMIZER_H

#include "common/tensor/spec.h"

enum method { METHOD_SGD, METHOD_ADAM, METHOD_ADAMW, METHOD_ADAGRAD, METHOD_SPARSE_ADAM };

/* One parameter group's settings for one update; see pace_optimizer. */
struct optimizer {
    enum method method;
    bool nesterov, maximize;
    double lr, weight_decay, momentum, dampening, beta1, beta2, epsilon, lr_decay;
};

/* What an update does to a segment. ACTION_BUFFER replaces its values, or adds a total to them.
 * ACTION_GROUP + i is a step of parameter group i's optimizer. */
enum { ACTION_NONE, ACTION_BUFFER, ACTION_GROUP };

/* All of a step's update but its gradients. Without actions it changes nothing. */
struct update {
    struct optimizer *groups;
    uint32_t groups_count;
    uint64_t *actions; /* For each segment. */
    uint32_t actions_count;
};

extern const struct schema update_schema;

bool optimizer_check(const struct optimizer *optimizer, struct error *error);
uint32_t optimizer_moments(const struct optimizer *optimizer);

/* Whether an untrusted update asks only for what the spec's segments allow. */
bool update_fits(const struct update *update, const struct spec *spec, struct error *error);

/* An action on one segment, ready to be run on any of its elements. */
struct rule {
    update_fn *kernel; /* NULL to replace the values. */
    struct update_factors factors;
    size_t width; /* Of an element, in the segment's wide type. */
};

/* `updates` counts the segment's updates, this one included. */
struct rule update_rule(const struct update *update, const struct spec *spec, uint32_t segment,
                        int64_t updates);
void rule_run(const struct rule *rule, struct update_arrays arrays, size_t count);

#endif
