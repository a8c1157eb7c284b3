/* Fewer slots for workers that are steadily slower.
 *
 * Plans deal by each worker's `slowness`, which changes only here: when the measured times have
 * promised a much shorter step for a while. That while doubles each time, so noise cannot keep the
 * slots moving. A change that does not shorten the step is taken back. */
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

enum {
    LOOK_MS = 500,
    FIRST_HOLD_MS = 3000,
    HOLD_STEPS = 5,
    MOST_DOUBLINGS = 8,
    /* After so many holds without a change, the next is the first again. */
    CALM_HOLDS = 20,
    /* In percent: how much of a step a change must save, and who counts as the middle worker. */
    LEAST_GAIN = 15,
    ALIKE = 125,
};

static uint64_t slots_within(uint64_t time, uint16_t slowness)
{
    return max_u64(1, time / slowness);
}

void balance_assign(struct allotment *allotments, uint32_t count, uint32_t slots)
{
    /* The longest time in which they cannot do all the slots. */
    uint64_t time = 0;
    for (uint64_t bit = (uint64_t)1 << 32; bit > 0; bit /= 2) {
        uint64_t done = 0;
        for (uint32_t i = 0; i < count; i++)
            done += slots_within(time + bit, allotments[i].slowness);
        time += done < slots ? bit : 0;
    }
    for (uint32_t i = 0; i < count; i++)
        slots -= allotments[i].slots = (uint32_t)slots_within(time, allotments[i].slowness);
    for (uint32_t i = 0; i < count && slots > 0; i++) {
        bool fits = slots_within(time + 1, allotments[i].slowness) > allotments[i].slots;
        allotments[i].slots += fits;
        slots -= fits;
    }
}

struct holder {
    struct node *node;
    uint32_t index, slots;
    uint64_t slot_us;
};

struct catalog_client {
    struct holder *holders;
    struct allotment *allotments; /* What the measured times would deal to each. */
    uint32_t holders_count;
    uint64_t step_us, middle_us;
};

static int by_value(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static uint16_t slowness_of(uint64_t slot_us, uint64_t middle_us)
{
    uint64_t percent = USUAL_SLOWNESS * slot_us / middle_us;
    bool alike = percent <= ALIKE && percent * ALIKE >= (uint64_t)USUAL_SLOWNESS * USUAL_SLOWNESS;
    return (uint16_t)(alike ? USUAL_SLOWNESS : min_u64(max_u64(percent, 1), UINT16_MAX));
}

/* False unless every holder has been measured under this plan. */
static bool measure(struct coord *coord, struct catalog_client *catalog_client)
{
    const struct plan *plan = &coord->current.plan;
    EACH (node, coord, nodes) {
        const struct heartbeat *heartbeat = node->heartbeat;
        for (uint32_t i = 0; node_is_connected(node) && i < heartbeat->workers_count; i++) {
            const struct plan_worker *planned = change_planned(coord, node, i);
            uint64_t slot_us = min_u64(heartbeat->workers[i].liveness.slot_us, UINT32_MAX);
            if (planned == NULL || range_length(planned->slots) == 0)
                continue;
            if (heartbeat->plan != plan->number || heartbeat->traffic.step_us == 0 || slot_us == 0)
                return false;
            catalog_client->step_us = max_u64(catalog_client->step_us, heartbeat->traffic.step_us);
            *APPEND(catalog_client, holders) =
                (struct holder){node, i, range_length(planned->slots), slot_us};
        }
    }
    uint32_t count = catalog_client->holders_count;
    if (count < 2 || count != plan_holders(plan))
        return false;
    uint64_t *times = xcalloc(count, sizeof *times);
    for (uint32_t i = 0; i < count; i++)
        times[i] = catalog_client->holders[i].slot_us;
    qsort(times, count, sizeof *times, by_value);
    catalog_client->middle_us = times[(count - 1) / 2];
    free(times);
    catalog_client->allotments = xcalloc(count, sizeof *catalog_client->allotments);
    for (uint32_t i = 0; i < count; i++)
        catalog_client->allotments[i].slowness =
            slowness_of(catalog_client->holders[i].slot_us, catalog_client->middle_us);
    balance_assign(catalog_client->allotments, count, plan->slots);
    return true;
}

/* Who sets the pace now, if another deal would save enough. Otherwise NULL. */
static const struct holder *find_overloaded(const struct catalog_client *catalog_client)
{
    const struct holder *last = NULL;
    uint64_t now = 0;
    uint64_t then = 0;
    EACH (holder, catalog_client, holders) {
        const struct allotment *allotment =
            &catalog_client->allotments[holder - catalog_client->holders];
        then = max_u64(then, (uint64_t)allotment->slots * allotment->slowness);
        if ((uint64_t)holder->slots * allotment->slowness <= now)
            continue;
        now = (uint64_t)holder->slots * allotment->slowness;
        last = holder;
    }
    double gain_us =
        ((double)now - (double)then) / USUAL_SLOWNESS * (double)catalog_client->middle_us;
    return 100 * gain_us >= LEAST_GAIN * (double)catalog_client->step_us ? last : NULL;
}

static uint64_t hold_ms(const struct balance *balance)
{
    return (uint64_t)FIRST_HOLD_MS << min_u64(balance->changes, MOST_DOUBLINGS);
}

static void order_change(struct coord *coord, uint64_t step_to_beat_us)
{
    coord->must_change = true;
    coord->balance = (struct balance){.changes = coord->balance.changes + 1,
                                      .changed_at_ms = coord->now_ms,
                                      .trial_holders = plan_holders(&coord->current.plan),
                                      .step_to_beat_us = step_to_beat_us};
}

static void adopt(struct coord *coord, const struct catalog_client *catalog_client,
                  const struct holder *last)
{
    const struct allotment *allotment = &catalog_client->allotments[last - catalog_client->holders];
    struct strbuf name;
    struct strbuf reason = {"is no faster than the others"};
    EACH (node, coord, nodes)
        memcpy(node->slowness_before, node->slowness, sizeof node->slowness);
    uint16_t least = UINT16_MAX;
    EACH (holder, catalog_client, holders) {
        holder->node->slowness[holder->index] =
            catalog_client->allotments[holder - catalog_client->holders].slowness;
        least = (uint16_t)min_u64(least, holder->node->slowness[holder->index]);
    }
    strbuf_set(&name, "%s.%u", last->node->name, last->index);
    if (allotment->slowness > least)
        strbuf_set(&reason, "takes %.1f times as long for a slot as the fastest",
                   (double)allotment->slowness / least);
    coord_event(coord, EVENT_SLOTS_BALANCED, last->node->name, name.text,
                "%s %s, so its %u slots become %u", name.text, reason.text, last->slots,
                allotment->slots);
    order_change(coord, catalog_client->step_us);
}

static void take_back(struct coord *coord)
{
    EACH (node, coord, nodes)
        memcpy(node->slowness, node->slowness_before, sizeof node->slowness);
    coord_event(coord, EVENT_SLOTS_BALANCED, NULL, NULL,
                "the steps have become no shorter, so the slots go back to where they were");
    order_change(coord, 0);
}

static void judge(struct coord *coord, const struct catalog_client *catalog_client)
{
    struct balance *balance = &coord->balance;
    uint64_t calm_ms = coord->now_ms - balance->changed_at_ms;
    if (balance->step_to_beat_us != 0 && balance->trial_holders == catalog_client->holders_count) {
        if (calm_ms < FIRST_HOLD_MS)
            return;
        if (catalog_client->step_us >= balance->step_to_beat_us) {
            take_back(coord);
            return;
        }
        balance->step_to_beat_us = 0;
    }
    if (calm_ms > CALM_HOLDS * hold_ms(balance))
        balance->changes = 0;
    const struct holder *last = find_overloaded(catalog_client);
    if (last == NULL || balance->uneven_since_ms == 0) {
        balance->uneven_since_ms = last == NULL ? 0 : coord->now_ms;
        balance->uneven_since_step = coord->head;
    } else if (coord->now_ms >= balance->uneven_since_ms + hold_ms(balance) &&
               coord->head >= balance->uneven_since_step + HOLD_STEPS) {
        adopt(coord, catalog_client, last);
    }
}

void balance_advance(struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    if (coord->now_ms < coord->balance.look_at_ms || coord->phase != PHASE_STEADY ||
        coord->must_change || coord->stopping || coord->head >= plan->stop_at ||
        job_has_ended(coord->outcome) || coord->record.spec.stream || coord_is_async(coord))
        return;
    coord->balance.look_at_ms = coord->now_ms + LOOK_MS;
    struct catalog_client catalog_client = {0};
    if (measure(coord, &catalog_client))
        judge(coord, &catalog_client);
    free(catalog_client.holders);
    free(catalog_client.allotments);
}
