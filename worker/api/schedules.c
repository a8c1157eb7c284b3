/* Learning rates as functions of the step's number. */
#include <math.h>

#include "worker/paceline.h"

static double fraction_done(uint64_t step, uint64_t steps)
{
    return step >= steps ? 1 : (double)step / (double)steps;
}

double pace_lr_polynomial(uint64_t step, uint64_t steps, double first, double last, double power)
{
    return last + (first - last) * pow(1 - fraction_done(step, steps), power);
}

double pace_lr_cosine(uint64_t step, uint64_t steps, double first, double last)
{
    return last + (first - last) * (1 + cos(M_PI * fraction_done(step, steps))) / 2;
}

double pace_lr_piecewise(uint64_t step, size_t count, const uint64_t *boundaries,
                         const double *rates)
{
    size_t piece = 0;
    if (rates == NULL || (count > 0 && boundaries == NULL))
        return NAN;
    while (piece < count && step >= boundaries[piece])
        piece++;
    return rates[piece];
}

double pace_lr_warmup(uint64_t step, uint64_t steps, double first)
{
    return pace_lr_polynomial(step, steps, first, 1, 1);
}
