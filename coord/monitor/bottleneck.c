#include "coord/monitor/bottleneck.h"

#include <math.h>
#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/job/kind.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/monitor/advice.h"
#include "coord/policy/stragglers.h"

/* A slow worker takes this many times as long as the middle one, and a slow link as the best
 * one. */
#define SLOW_WORKER 1.5
#define SLOW_BATCH 2.0
#define SLOW_LINK 4.0

/* The part of the time that a worker or link, and a general cause, must cost to be named. */
#define CULPRITS_SHARE 0.2
#define GENERAL_SHARE 0.5

/* A link's delay below this may as well come from a busy processor. */
enum { LEAST_DELAY_US = 4000 };

struct worker_load {
    const struct node *node;
    uint32_t index, slots;
    double busy, effort;
};

struct worker_loads {
    struct worker_load *items; /* Sorted by effort. */
    uint32_t items_count;
};

double bottleneck_busy_share(struct time_spent time_spent)
{
    double total = (double)time_spent.computing_us + (double)time_spent.waiting_us;
    return total > 0 ? (double)time_spent.computing_us / total : NAN;
}

static int by_effort(const void *a, const void *b)
{
    double difference =
        ((const struct worker_load *)a)->effort - ((const struct worker_load *)b)->effort;
    return (difference > 0) - (difference < 0);
}

static bool is_current(const struct coord *coord, const struct node *node)
{
    return node_is_connected(node) && node->heartbeat->plan == coord->change.current.plan.number;
}

static struct worker_loads measure_workers(const struct coord *coord)
{
    struct worker_loads loads = {0};
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; is_current(coord, node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            const struct plan_worker *planned = planned_current_worker(coord, node, i);
            double busy = bottleneck_busy_share(worker->workload.recent);
            double effort = kind_of_job(coord)->lockstep ? busy : (double)worker->liveness.pace_ms;
            if (worker->state == WORKER_TRAINING && !isnan(busy) && effort > 0)
                *APPEND(&loads, items) = (struct worker_load){
                    node, i, planned == NULL ? 0 : range_length(planned->slots), busy, effort};
        }
    }
    if (loads.items_count > 1)
        qsort(loads.items, loads.items_count, sizeof *loads.items, by_effort);
    return loads;
}

static struct bottleneck_verdict judge_workers(const struct coord *coord,
                                               const struct worker_loads *loads)
{
    struct bottleneck_verdict verdict = {0};
    if (loads->items_count < 2)
        return verdict;
    const struct worker_load *last = &loads->items[loads->items_count - 1];
    const struct worker_load *middle = &loads->items[(loads->items_count - 2) / 2];
    double times = last->effort / middle->effort;
    double more_slots = middle->slots == 0 ? 1 : (double)last->slots / middle->slots;
    bool own_pace = !kind_of_job(coord)->lockstep;
    verdict.share = own_pace ? CULPRITS_SHARE : last->busy - middle->busy;
    if (times < (own_pace ? SLOW_BATCH : SLOW_WORKER) || verdict.share < CULPRITS_SHARE ||
        (own_pace && last->effort * 1000 < LEAST_DELAY_US))
        return (struct bottleneck_verdict){0};
    verdict.kind =
        own_pace || times >= SLOW_WORKER * more_slots ? BOTTLENECK_WORKER : BOTTLENECK_SLOTS;
    strbuf_set(&verdict.name, "%s.%u", last->node->name, last->index);
    if (own_pace)
        strbuf_set(&verdict.text,
                   "%s takes %.1f times as long as the others for a step; nobody waits for it",
                   verdict.name.text, times);
    else if (verdict.kind == BOTTLENECK_WORKER)
        strbuf_set(
            &verdict.text,
            "%s computes %.1f times as long as the others, who wait for it %.0f%% of the time",
            verdict.name.text, times, 100 * verdict.share);
    else
        strbuf_set(&verdict.text,
                   "%s has %u slots to the others' %u, so they wait for it %.0f%% of the time; a "
                   "smaller micro_batch divides more evenly",
                   verdict.name.text, last->slots, middle->slots, 100 * verdict.share);
    return verdict;
}

struct link_survey {
    const struct node *worst, *peer; /* The ends of the slowest link. */
    uint64_t best_us;
    double summing;
    bool partial; /* Some node has yet to measure its links. */
};

static struct link_survey measure_links(const struct coord *coord)
{
    struct link_survey links = {.best_us = NEVER};
    EACH (node, &coord->membership, nodes) {
        const struct traffic *traffic = &node->heartbeat->traffic;
        links.partial |= node_is_connected(node) && coord->change.current.plan.nodes_count > 1 &&
                         (!is_current(coord, node) || traffic->links == 0);
        if (!is_current(coord, node))
            continue;
        links.summing = fmax(links.summing, traffic->summing);
        if (traffic->links == 0)
            continue;
        links.best_us = min_u64(links.best_us, traffic->fastest_us);
        if (links.worst == NULL || traffic->slowest_us > links.worst->heartbeat->traffic.slowest_us)
            links.worst = node;
    }
    if (links.worst != NULL)
        links.peer = nodes_find(coord, links.worst->heartbeat->traffic.slowest_peer);
    return links;
}

static bool has_only_slow_links(const struct node *node, const struct link_survey *links)
{
    const struct traffic *traffic = &node->heartbeat->traffic;
    return traffic->links > 1 &&
           (double)traffic->fastest_us >= SLOW_LINK * (double)links->best_us &&
           SLOW_LINK * (double)traffic->fastest_us >= (double)traffic->slowest_us;
}

static void name_link(struct bottleneck_verdict *verdict, const struct link_survey *links)
{
    const struct traffic *traffic = &links->worst->heartbeat->traffic;
    const struct node *first = links->worst < links->peer ? links->worst : links->peer;
    const struct node *second = first == links->worst ? links->peer : links->worst;
    const struct node *alone = has_only_slow_links(first, links)    ? first
                               : has_only_slow_links(second, links) ? second
                                                                    : NULL;
    struct strbuf others = {""};
    verdict->kind = alone == NULL ? BOTTLENECK_LINK : BOTTLENECK_NODE;
    verdict->peer = alone == NULL ? second->name : NULL;
    strbuf_set(&verdict->name, "%s", (alone == NULL ? first : alone)->name);
    if (alone == NULL)
        strbuf_set(&verdict->text, "the link between %s and %s", first->name, second->name);
    else
        strbuf_set(&verdict->text, "the network of %s", alone->name);
    if (traffic->links > 1)
        strbuf_set(&others, ", against %.1f ms on the best link", (double)links->best_us / 1000);
    strbuf_set(&verdict->text,
               "%s keeps workers waiting %.0f%% of the time: data takes %.0f ms there and back%s, "
               "at %.3g MB/s",
               verdict->text.text, 100 * verdict->share, (double)traffic->slowest_us / 1000,
               others.text, traffic->bytes_per_second / 1e6);
}

/* Workers also wait when they take turns at being late, while the links are idle. So a link is
 * blamed only if its delay is a good part of the wait, or if it keeps much data in flight, in which
 * case a step takes many times its delay. */
static bool can_explain(const struct traffic *traffic, double share)
{
    double delay_us = (double)traffic->slowest_us;
    return traffic->slowest_us >= LEAST_DELAY_US &&
           (delay_us >= share * (double)traffic->step_us / 3 ||
            delay_us / 1e6 * traffic->bytes_per_second >= (double)MIB);
}

static struct bottleneck_verdict judge_network(const struct coord *coord,
                                               const struct worker_loads *loads)
{
    struct link_survey links = measure_links(coord);
    struct bottleneck_verdict verdict = {0};
    if (links.partial)
        return verdict;
    double most = 0;
    double least = 1;
    EACH (load, loads, items) {
        most = fmax(most, load->busy);
        least = fmin(least, load->busy);
    }
    double idle = loads->items_count == 0 ? 0 : 1 - (kind_of_job(coord)->lockstep ? most : least);
    verdict.share = idle - links.summing;
    const struct traffic *worst = links.peer == NULL ? NULL : &links.worst->heartbeat->traffic;
    /* On one machine a link is only as slow as the processors are busy. */
    bool slow = worst != NULL && !coord->options.one_machine && can_explain(worst, verdict.share);
    if (slow &&
        (worst->links == 1 ? verdict.share >= GENERAL_SHARE
                           : verdict.share >= CULPRITS_SHARE &&
                                 (double)worst->slowest_us >= SLOW_LINK * (double)links.best_us)) {
        name_link(&verdict, &links);
        strbuf_set(&verdict.text, "%s; %s", verdict.text.text,
                   advice_for_network(coord, worst, verdict.share).text);
    } else if (slow && verdict.share >= GENERAL_SHARE) {
        verdict.kind = BOTTLENECK_NETWORK;
        strbuf_set(&verdict.text,
                   "the network keeps workers waiting %.0f%% of the time, alike on all links; %s",
                   100 * verdict.share, advice_for_network(coord, worst, verdict.share).text);
    } else if (idle >= GENERAL_SHARE && links.summing >= idle / 2) {
        verdict.kind = BOTTLENECK_SUM;
        strbuf_set(&verdict.text,
                   "adding up gradients takes %.0f%% of the time; larger batches make up for that",
                   100 * links.summing);
    } else if (idle >= GENERAL_SHARE) {
        verdict.kind = BOTTLENECK_SPREAD;
        strbuf_set(
            &verdict.text,
            "workers wait %.0f%% of the time, but for no one worker or link; %ssee `paceline "
            "trace`",
            100 * idle,
            coord->options.one_machine ? "check that the machine has enough cores, and " : "");
    }
    return verdict;
}

/* Finds a worker that the job does without, because it was late. */
static struct bottleneck_verdict judge_absent(const struct coord *coord)
{
    struct bottleneck_verdict verdict = {0};
    uint64_t longest_ms = max_u64(stragglers_patience_ms(coord), STALL_MS);
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; is_current(coord, node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            const struct plan_worker *planned = planned_current_worker(coord, node, i);
            bool stuck = worker->liveness.quiet_ms > longest_ms;
            bool spared = worker->state == WORKER_FOLLOWING ||
                          (worker->state == WORKER_TRAINING && !kind_of_job(coord)->lockstep);
            if (!spared || !(stuck || (verdict.kind == BOTTLENECK_NONE && planned != NULL &&
                                       planned->benched)))
                continue;
            verdict.kind = BOTTLENECK_WORKER;
            strbuf_set(&verdict.name, "%s.%u", node->name, i);
            strbuf_set(&verdict.text, "%s kept the others waiting, and they go on without it",
                       verdict.name.text);
            if (!stuck)
                continue;
            longest_ms = worker->liveness.quiet_ms;
            strbuf_set(&verdict.text,
                       "%s has been stuck for %.0f s, and the others go on without it; see "
                       "`paceline stack %s`",
                       verdict.name.text, (double)longest_ms / 1000, verdict.name.text);
        }
    }
    return verdict;
}

struct bottleneck_verdict bottleneck_find(const struct coord *coord)
{
    struct worker_loads loads = measure_workers(coord);
    struct bottleneck_verdict verdict = judge_workers(coord, &loads);
    struct bottleneck_verdict network = judge_network(coord, &loads);
    struct bottleneck_verdict absent = judge_absent(coord);
    free(loads.items);
    bool named = network.kind == BOTTLENECK_LINK || network.kind == BOTTLENECK_NODE;
    if (absent.kind != BOTTLENECK_NONE && verdict.kind != BOTTLENECK_WORKER)
        verdict = absent;
    if (verdict.kind == BOTTLENECK_NONE || (named && network.share > verdict.share))
        verdict = network;
    return verdict;
}
