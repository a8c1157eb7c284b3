#include "coord/monitor/advice.h"

#include <math.h>

#include "coord/job/kind.h"

/* A merge overlaps half of a round, so it should take no longer than that. */
#define ROUND_IN_MERGES 2.5

enum { FEWEST_STEPS = 10, MOST_STEPS = 1000 };

/* One of 10, 20, 50, 100 and so on. */
static uint32_t round_steps(double wanted)
{
    uint32_t steps = FEWEST_STEPS;
    for (int i = 0; steps < wanted && steps < MOST_STEPS; i++)
        steps = i % 3 == 1 ? steps * 5 / 2 : steps * 2;
    return steps;
}

/* Whether fewer bytes would shorten the wait, which is otherwise mostly the distance. */
static bool lacks_bandwidth(const struct traffic *traffic, double share)
{
    return traffic->step_us == 0 || share * (double)traffic->step_us * traffic->steps_per_sum >
                                        3.0 * (double)traffic->round_trip_us;
}

static struct strbuf advise_local_steps(const struct coord *coord, const struct traffic *traffic,
                                        double share)
{
    uint32_t steps = kind_local_steps(coord);
    enum wire_type wire = coord->options.wire;
    struct strbuf advice;
    if (2 * traffic->steps_per_sum < steps)
        strbuf_set(
            &advice,
            "the nodes merge every %.0f steps and not every %u, since each epoch's end, map, "
            "evaluation and save needs a merge; have fewer of those",
            traffic->steps_per_sum, steps);
    else if (lacks_bandwidth(traffic, share) && wire != WIRE_INT4)
        strbuf_set(&advice, "try --wire %s, or --local-steps %u",
                   wire == WIRE_INT8 ? "int4" : "int8", 2 * steps);
    else
        strbuf_set(&advice, "try --local-steps %u", 2 * steps);
    return advice;
}

struct strbuf advice_for_network(const struct coord *coord, const struct traffic *traffic,
                                 double share)
{
    struct strbuf advice = {"larger batches make up for that"};
    bool is_narrow = lacks_bandwidth(traffic, share);
    if (kind_local_steps(coord) > 0)
        return advise_local_steps(coord, traffic, share);
    if (kind_of_job(coord)->state_on_servers || kind_is_exact(coord))
        return advice;
    if (is_narrow && coord->options.wire == WIRE_FLOAT32)
        strbuf_set(&advice, "--wire bfloat16 halves the bytes");
    if (coord->job.spec_digest != 0 && !coord->job.record.spec.stream)
        strbuf_set(
            &advice,
            "%s, and --local-steps %u%s should end most of the waiting, at some cost in loss",
            advice.text, round_steps(ROUND_IN_MERGES * share / fmax(1 - share, 1e-3)),
            is_narrow ? " --wire int8" : "");
    return advice;
}
