#include "common/tensor/optimizer.h"

#include <math.h>
#include <string.h>

static const char *const method_names[] = {"SGD", "Adam", "AdamW", "Adagrad", "SparseAdam", NULL};

#define SELF struct optimizer
SCHEMA(optimizer, ENUM(method, method_names), PLAIN(nesterov), PLAIN(maximize), PLAIN(lr),
       PLAIN(weight_decay), PLAIN(momentum), PLAIN(dampening), PLAIN(beta1), PLAIN(beta2),
       PLAIN(epsilon), PLAIN(lr_decay));
#undef SELF
#define SELF struct update
SCHEMA(update, LIST(groups, optimizer), LIST(actions, u64));
#undef SELF

static bool is_below(const char *name, double value, double limit, struct error *error)
{
    return (value >= 0 && value < limit) ||
           FAIL(error, "the optimizer's %s is %g; it must be %s", name, value,
                limit == 1 ? "at least 0, and below 1" : "finite, and at least 0");
}

bool optimizer_check(const struct optimizer *optimizer, struct error *error)
{
    if (optimizer->method > METHOD_SPARSE_ADAM)
        return FAIL(error, "the optimizer's method is unknown; give one of pace_method");
    /* A schedule may end a rounding error below 0. */
    return is_below("lr", fabs(optimizer->lr), INFINITY, error) &&
           is_below("weight_decay", optimizer->weight_decay, INFINITY, error) &&
           is_below("momentum", optimizer->momentum, INFINITY, error) &&
           is_below("dampening", optimizer->dampening, INFINITY, error) &&
           is_below("beta1", optimizer->beta1, 1, error) &&
           is_below("beta2", optimizer->beta2, 1, error) &&
           is_below("epsilon", optimizer->epsilon, INFINITY, error) &&
           is_below("lr_decay", optimizer->lr_decay, INFINITY, error);
}

uint32_t optimizer_moments(const struct optimizer *optimizer)
{
    if (optimizer->method == METHOD_SGD)
        return optimizer->momentum != 0;
    return optimizer->method == METHOD_ADAGRAD ? 1 : 2;
}

static bool action_fits(const struct update *update, uint64_t action, const struct segment *segment,
                        struct error *error)
{
    if (action == ACTION_NONE)
        return true;
    if (!segment->bound || segment->role == ROLE_CONSTANT ||
        segment_is_gradient(segment) != (action >= ACTION_GROUP) ||
        action >= (uint64_t)ACTION_GROUP + update->groups_count)
        return FAIL(error, "the group of %s has no optimizer; call pace_optimizer_set() first",
                    segment->name);
    if (action == ACTION_BUFFER)
        return true;
    const struct optimizer *optimizer = &update->groups[action - ACTION_GROUP];
    return optimizer_moments(optimizer) <= segment->moments ||
           FAIL(error,
                "%s with these settings needs %u moments for %s, which has %u; give them from the "
                "start, as with a momentum above 0",
                method_names[optimizer->method], optimizer_moments(optimizer), segment->name,
                segment->moments);
}

bool update_fits(const struct update *update, const struct spec *spec, struct error *error)
{
    if (update->actions_count != 0 && update->actions_count != spec->segments_count)
        return FAIL(error, "an update is of another model");
    EACH (optimizer, update, groups)
        if (!optimizer_check(optimizer, error))
            return false;
    for (uint32_t i = 0; i < update->actions_count; i++)
        if (!action_fits(update, update->actions[i], &spec->segments[i], error))
            return false;
    return true;
}

static enum update_kernel sgd_factors(const struct optimizer *sgd, int64_t updates,
                                      struct update_factors *factors)
{
    factors->keep = sgd->momentum;
    factors->take = updates == 1 ? 1 : 1 - sgd->dampening;
    factors->ahead = sgd->nesterov;
    factors->scale = sgd->nesterov ? sgd->momentum : 1;
    return sgd->momentum == 0 ? UPDATE_SGD : UPDATE_MOMENTUM;
}

static enum update_kernel adam_factors(const struct optimizer *adam, int64_t updates,
                                       struct update_factors *factors)
{
    factors->rate /= 1 - pow(adam->beta1, (double)updates);
    factors->take = 1 - adam->beta1;
    factors->keep = adam->beta2;
    factors->ahead = 1 - adam->beta2;
    factors->scale = 1 / sqrt(1 - pow(adam->beta2, (double)updates));
    if (adam->method == METHOD_SPARSE_ADAM)
        factors->epsilon *= factors->scale;
    if (adam->method == METHOD_ADAMW) {
        factors->shrink = 1 - adam->lr * adam->weight_decay;
        factors->l2 = 0;
    }
    return UPDATE_ADAM;
}

struct rule update_rule(const struct update *update, const struct spec *spec, uint32_t segment,
                        int64_t updates)
{
    enum dtype wide = dtype_wide(spec->segments[segment].dtype);
    struct rule rule = {.width = dtype_size(wide)};
    if (spec->segments[segment].role == ROLE_TOTAL) {
        /* A step of SGD at this rate adds its input to the values. */
        rule.factors = (struct update_factors){.sign = 1, .rate = -1, .shrink = 1};
        rule.kernel = kernels_best()->update[UPDATE_SGD][wide];
    }
    if (update->actions[segment] < ACTION_GROUP)
        return rule;
    const struct optimizer *optimizer = &update->groups[update->actions[segment] - ACTION_GROUP];
    enum update_kernel kernel = UPDATE_ADAGRAD;
    rule.factors = (struct update_factors){.sign = optimizer->maximize ? -1 : 1,
                                           .l2 = optimizer->weight_decay,
                                           .rate = optimizer->lr,
                                           .shrink = 1,
                                           .epsilon = optimizer->epsilon};
    if (optimizer->method == METHOD_SGD)
        kernel = sgd_factors(optimizer, updates, &rule.factors);
    else if (optimizer->method != METHOD_ADAGRAD)
        kernel = adam_factors(optimizer, updates, &rule.factors);
    else
        rule.factors.rate /= 1 + ((double)updates - 1) * optimizer->lr_decay;
    rule.kernel = kernels_best()->update[kernel][wide];
    return rule;
}

void rule_run(const struct rule *rule, struct update_arrays arrays, size_t count)
{
    if (rule->kernel != NULL)
        rule->kernel(arrays, &rule->factors, count);
    else if (count > 0)
        memcpy(arrays.values, arrays.gradient, count * rule->width);
}
