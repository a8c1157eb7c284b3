#include "coord/policy/balance.h"

#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/job/events.h"
#include "coord/job/kind.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"

enum {
    LOOK_MS = 500,
    FIRST_HOLD_MS = 3000,
    HOLD_STEPS = 5,
    MOST_DOUBLINGS = 8,
    /* After this many holds without a change, the hold is as short as at first. */
    CALM_HOLDS = 20,
    /* In percent: how much of a step a change must save, and up to what slowness a worker counts as
     * usual. */
    LEAST_GAIN = 15,
    ALIKE = 125,
};

uint16_t balance_slowness(const struct node *node, uint32_t index)
{
    return node->balance.now.measured[index] ? node->balance.now.percent[index] : USUAL_SLOWNESS;
}

static uint64_t slots_within(uint64_t time, uint16_t slowness, uint32_t least)
{
    return max_u64(least, time / slowness);
}

static void divide(struct allotment *allotments, uint32_t count, uint32_t slots, uint32_t least)
{
    /* This searches for the longest time in which the workers cannot do all the slots. */
    uint64_t time = 0;
    for (uint64_t bit = (uint64_t)1 << 32; bit > 0; bit /= 2) {
        uint64_t done = 0;
        for (uint32_t i = 0; i < count; i++)
            done += slots_within(time + bit, allotments[i].slowness, least);
        time += done < slots ? bit : 0;
    }
    for (uint32_t i = 0; i < count; i++)
        slots -= allotments[i].slots = (uint32_t)slots_within(time, allotments[i].slowness, least);
    for (uint32_t i = 0; i < count && slots > 0; i++) {
        bool fits = slots_within(time + 1, allotments[i].slowness, least) > allotments[i].slots;
        allotments[i].slots += fits;
        slots -= fits;
    }
}

void balance_assign(struct allotment *allotments, uint32_t count, uint32_t slots,
                    struct passes passes)
{
    uint32_t grain = passes_grain(passes);
    bool has_pairs = passes_avoid_single(passes) && slots / 2 >= count;
    divide(allotments, count, (uint32_t)divide_up(slots, grain), has_pairs ? 2 : 1);
    for (uint32_t i = 0; i < count; i++)
        slots -= allotments[i].slots =
            (uint32_t)min_u64((uint64_t)allotments[i].slots * grain, slots);
}

struct holder {
    struct node *node;
    uint32_t index, slots;
    uint64_t slot_ns;
};

struct measurement {
    struct holder *holders;
    struct allotment *allotments; /* What each holder would get by the measured times. */
    uint32_t holders_count;
    uint64_t step_us, middle_ns;
};

static int by_value(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static uint16_t slowness_of(uint64_t slot_ns, uint64_t middle_ns)
{
    uint64_t percent = USUAL_SLOWNESS * slot_ns / middle_ns;
    bool alike = percent <= ALIKE && percent * ALIKE >= (uint64_t)USUAL_SLOWNESS * USUAL_SLOWNESS;
    return (uint16_t)(alike ? USUAL_SLOWNESS : min_u64(max_u64(percent, 1), UINT16_MAX));
}

/* Returns false unless every holder has been measured under the current plan. */
static bool measure(struct coord *coord, struct measurement *measured)
{
    const struct plan *plan = &coord->change.current.plan;
    EACH (node, &coord->membership, nodes) {
        const struct heartbeat *heartbeat = node->heartbeat;
        for (uint32_t i = 0; node_is_connected(node) && i < heartbeat->workers_count; i++) {
            const struct plan_worker *planned = planned_current_worker(coord, node, i);
            uint64_t slot_ns = min_u64(heartbeat->workers[i].liveness.slot_ns, MAX_BYTES);
            if (planned == NULL || range_length(planned->slots) == 0)
                continue;
            if (heartbeat->plan != plan->number || heartbeat->traffic.step_us == 0 || slot_ns == 0)
                return false;
            measured->step_us = max_u64(measured->step_us, heartbeat->traffic.step_us);
            *APPEND(measured, holders) =
                (struct holder){node, i, range_length(planned->slots), slot_ns};
        }
    }
    uint32_t count = measured->holders_count;
    if (count < 2 || count != planned_holders(plan))
        return false;
    uint64_t *times = xcalloc(count, sizeof *times);
    for (uint32_t i = 0; i < count; i++)
        times[i] = measured->holders[i].slot_ns;
    qsort(times, count, sizeof *times, by_value);
    measured->middle_ns = times[(count - 1) / 2];
    free(times);
    measured->allotments = xcalloc(count, sizeof *measured->allotments);
    for (uint32_t i = 0; i < count; i++)
        measured->allotments[i].slowness =
            slowness_of(measured->holders[i].slot_ns, measured->middle_ns);
    balance_assign(measured->allotments, count, plan->slots, plan->passes);
    return true;
}

/* Returns the holder that sets the pace now, if another assignment would save enough. Otherwise
 * NULL. */
static const struct holder *find_overloaded(const struct measurement *measured)
{
    const struct holder *last = NULL;
    uint64_t now = 0;
    uint64_t then = 0;
    EACH (holder, measured, holders) {
        const struct allotment *allotment = &measured->allotments[holder - measured->holders];
        then = max_u64(then, (uint64_t)allotment->slots * allotment->slowness);
        if ((uint64_t)holder->slots * allotment->slowness <= now)
            continue;
        now = (uint64_t)holder->slots * allotment->slowness;
        last = holder;
    }
    double gain_us =
        ((double)now - (double)then) / USUAL_SLOWNESS * (double)measured->middle_ns / 1000;
    return 100 * gain_us >= LEAST_GAIN * (double)measured->step_us ? last : NULL;
}

static uint64_t hold_ms(const struct balance *balance)
{
    return (uint64_t)FIRST_HOLD_MS << min_u64(balance->changes, MOST_DOUBLINGS);
}

static void order_change(struct coord *coord, bool on_trial, uint64_t step_to_beat_us)
{
    context_request_change(coord);
    coord->balance = (struct balance){.changes = coord->balance.changes + 1,
                                      .changed_at_ms = coord->now_ms,
                                      .on_trial = on_trial,
                                      .trial_holders = planned_holders(&coord->change.current.plan),
                                      .step_to_beat_us = step_to_beat_us};
}

static void adopt(struct coord *coord, const struct measurement *measured,
                  const struct holder *last)
{
    const struct allotment *allotment = &measured->allotments[last - measured->holders];
    struct strbuf name;
    struct strbuf reason = {"is no faster than the others"};
    EACH (node, &coord->membership, nodes)
        node->balance.before = node->balance.now;
    uint16_t least = UINT16_MAX;
    EACH (holder, measured, holders) {
        struct slowness *slowness = &holder->node->balance.now;
        slowness->measured[holder->index] = true;
        slowness->percent[holder->index] =
            measured->allotments[holder - measured->holders].slowness;
        least = (uint16_t)min_u64(least, slowness->percent[holder->index]);
    }
    strbuf_set(&name, "%s.%u", last->node->name, last->index);
    if (allotment->slowness > least)
        strbuf_set(&reason, "takes %.1f times as long for a slot as the fastest",
                   (double)allotment->slowness / least);
    events_emit(coord, EVENT_SLOTS_BALANCED, last->node->name, name.text,
                "%s %s, so its %u slots become %u", name.text, reason.text, last->slots,
                allotment->slots);
    order_change(coord, true, measured->step_us);
}

static void take_back(struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        node->balance.now = node->balance.before;
    events_emit(coord, EVENT_SLOTS_BALANCED, NULL, NULL,
                "the steps have become no shorter, so the slots go back to where they were");
    order_change(coord, false, 0);
}

static void judge(struct coord *coord, const struct measurement *measured)
{
    struct balance *balance = &coord->balance;
    uint64_t calm_ms = coord->now_ms - balance->changed_at_ms;
    if (balance->on_trial && balance->trial_holders == measured->holders_count) {
        if (calm_ms < FIRST_HOLD_MS)
            return;
        if (measured->step_us >= balance->step_to_beat_us) {
            take_back(coord);
            return;
        }
        balance->on_trial = false;
    }
    if (calm_ms > CALM_HOLDS * hold_ms(balance))
        balance->changes = 0;
    const struct holder *last = find_overloaded(measured);
    if (last == NULL || !balance->uneven) {
        balance->uneven = last != NULL;
        balance->uneven_since_ms = coord->now_ms;
        balance->uneven_since_step = coord->job.head;
    } else if (coord->now_ms >= balance->uneven_since_ms + hold_ms(balance) &&
               coord->job.head >= balance->uneven_since_step + HOLD_STEPS) {
        adopt(coord, measured, last);
    }
}

void balance_advance(struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    if (coord->now_ms < coord->balance.look_at_ms || coord->change.phase != PHASE_STEADY ||
        coord->change_requested || coord->job.stopping || coord->job.head >= plan->stop_at ||
        job_has_ended(coord->job.outcome) || coord->job.record.spec.stream ||
        !kind_of_job(coord)->lockstep)
        return;
    coord->balance.look_at_ms = coord->now_ms + LOOK_MS;
    struct measurement measured = {0};
    if (measure(coord, &measured))
        judge(coord, &measured);
    free(measured.holders);
    free(measured.allotments);
}
