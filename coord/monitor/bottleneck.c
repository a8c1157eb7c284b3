/* Who or what holds up a job that is moving, from the last few seconds of each node's measures.
 *
 * Workers that keep in step all have the same time, so whoever computes for most of it sets the
 * pace. What even that one spends waiting goes to the network, or to the sums. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

/* A straggler takes this many times as long as the middle worker, and a slow link as the best. */
#define SLOW_WORKER 1.5
#define SLOW_BATCH 2.0
#define SLOW_LINK 4.0

/* The shares of the time from which a culprit, and a cause that is nobody's, are worth a word. */
#define CULPRITS_SHARE 0.2
#define GENERAL_SHARE 0.5

/* Below this a link's delay is as likely that of a busy processor. */
enum { LEAST_DELAY_US = 4000 };

struct runner {
    const struct node *node;
    uint32_t index, slots;
    double busy, effort;
};

struct field_of_runners {
    struct runner *items; /* By their effort. */
    uint32_t items_count;
};

struct verdict {
    enum bottleneck_kind kind;
    struct error name, text;
    const char *peer;
    double share; /* Of the time that it costs. */
};

double busy_share(struct time_spent time_spent)
{
    double total = (double)time_spent.computing_us + (double)time_spent.waiting_us;
    return total > 0 ? (double)time_spent.computing_us / total : NAN;
}

static int by_effort(const void *a, const void *b)
{
    double difference = ((const struct runner *)a)->effort - ((const struct runner *)b)->effort;
    return (difference > 0) - (difference < 0);
}

static bool is_current(const struct coord *coord, const struct node *node)
{
    return node_is_connected(node) && node->heartbeat->plan == coord->current.plan.number;
}

static struct field_of_runners line_up(const struct coord *coord)
{
    struct field_of_runners field = {0};
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; is_current(coord, node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            const struct plan_worker *planned = change_planned(coord, node, i);
            double busy = busy_share(worker->workload.recent);
            double effort = coord_is_async(coord) ? (double)worker->liveness.pace_ms : busy;
            if (worker->state == WORKER_TRAINING && !isnan(busy) && effort > 0)
                *APPEND(&field, items) = (struct runner){
                    node, i, planned == NULL ? 0 : range_length(planned->slots), busy, effort};
        }
    }
    if (field.items_count > 1)
        qsort(field.items, field.items_count, sizeof *field.items, by_effort);
    return field;
}

static struct verdict judge_workers(const struct coord *coord, const struct field_of_runners *field)
{
    struct verdict verdict = {0};
    if (field->items_count < 2)
        return verdict;
    const struct runner *last = &field->items[field->items_count - 1];
    const struct runner *middle = &field->items[(field->items_count - 2) / 2];
    double times = last->effort / middle->effort;
    double more_slots = middle->slots == 0 ? 1 : (double)last->slots / middle->slots;
    bool async = coord_is_async(coord);
    verdict.share = async ? CULPRITS_SHARE : last->busy - middle->busy;
    if (times < (async ? SLOW_BATCH : SLOW_WORKER) || verdict.share < CULPRITS_SHARE ||
        (async && last->effort * 1000 < LEAST_DELAY_US))
        return (struct verdict){0};
    verdict.kind =
        async || times >= SLOW_WORKER * more_slots ? BOTTLENECK_WORKER : BOTTLENECK_SLOTS;
    error_set(&verdict.name, "%s.%u", last->node->name, last->index);
    if (async)
        error_set(&verdict.text,
                  "%s takes %.1f times as long as the others for a step; nobody waits for it",
                  verdict.name.text, times);
    else if (verdict.kind == BOTTLENECK_WORKER)
        error_set(
            &verdict.text,
            "%s computes %.1f times as long as the others, who wait for it %.0f%% of the time",
            verdict.name.text, times, 100 * verdict.share);
    else
        error_set(&verdict.text,
                  "%s has %u slots to the others' %u, so they wait for it %.0f%% of the time; a "
                  "smaller micro_batch divides more evenly",
                  verdict.name.text, last->slots, middle->slots, 100 * verdict.share);
    return verdict;
}

struct catalog_client {
    const struct node *worst, *peer; /* The ends of the slowest link. */
    uint64_t best_us;
    double summing;
    bool partial; /* Some node has yet to measure its links. */
};

static struct catalog_client measure_links(const struct coord *coord)
{
    struct catalog_client catalog_client = {.best_us = NEVER};
    EACH (node, coord, nodes) {
        const struct traffic *traffic = &node->heartbeat->traffic;
        catalog_client.partial |= node_is_connected(node) && coord->current.plan.nodes_count > 1 &&
                                  (!is_current(coord, node) || traffic->links == 0);
        if (!is_current(coord, node))
            continue;
        catalog_client.summing = fmax(catalog_client.summing, traffic->summing);
        if (traffic->links == 0)
            continue;
        catalog_client.best_us = min_u64(catalog_client.best_us, traffic->fastest_us);
        if (catalog_client.worst == NULL ||
            traffic->slowest_us > catalog_client.worst->heartbeat->traffic.slowest_us)
            catalog_client.worst = node;
    }
    if (catalog_client.worst != NULL)
        catalog_client.peer =
            find_node(coord, catalog_client.worst->heartbeat->traffic.slowest_peer);
    return catalog_client;
}

static bool has_only_slow_links(const struct node *node,
                                const struct catalog_client *catalog_client)
{
    const struct traffic *traffic = &node->heartbeat->traffic;
    return traffic->links > 1 &&
           (double)traffic->fastest_us >= SLOW_LINK * (double)catalog_client->best_us &&
           SLOW_LINK * (double)traffic->fastest_us >= (double)traffic->slowest_us;
}

static void name_link(struct verdict *verdict, const struct catalog_client *catalog_client)
{
    const struct traffic *traffic = &catalog_client->worst->heartbeat->traffic;
    const struct node *first =
        catalog_client->worst < catalog_client->peer ? catalog_client->worst : catalog_client->peer;
    const struct node *second =
        first == catalog_client->worst ? catalog_client->peer : catalog_client->worst;
    const struct node *alone = has_only_slow_links(first, catalog_client)    ? first
                               : has_only_slow_links(second, catalog_client) ? second
                                                                             : NULL;
    struct strbuf others = {""};
    verdict->kind = alone == NULL ? BOTTLENECK_LINK : BOTTLENECK_NODE;
    verdict->peer = alone == NULL ? second->name : NULL;
    error_set(&verdict->name, "%s", (alone == NULL ? first : alone)->name);
    if (alone == NULL)
        error_set(&verdict->text, "the link between %s and %s", first->name, second->name);
    else
        error_set(&verdict->text, "the network of %s", alone->name);
    if (traffic->links > 1)
        strbuf_set(&others, ", against %.1f ms on the best link",
                   (double)catalog_client->best_us / 1000);
    error_set(&verdict->text,
              "%s keeps workers waiting %.0f%% of the time: data takes %.0f ms there and back%s, "
              "at %.3g MB/s",
              verdict->text.text, 100 * verdict->share, (double)traffic->slowest_us / 1000,
              others.text, traffic->bytes_per_second / 1e6);
}

/* Workers also wait when they take turns at being late, while the links are idle. A step with more
 * data than a link's window takes many times the link's delay, and shows in what is under way. */
static bool can_explain(const struct traffic *traffic, double share)
{
    double delay_us = (double)traffic->slowest_us;
    return traffic->slowest_us >= LEAST_DELAY_US &&
           (delay_us >= share * (double)traffic->step_us / 3 ||
            delay_us / 1e6 * traffic->bytes_per_second >= (double)MIB);
}

static struct verdict judge_network(const struct coord *coord, const struct field_of_runners *field)
{
    struct catalog_client catalog_client = measure_links(coord);
    struct verdict verdict = {0};
    if (catalog_client.partial)
        return verdict;
    double most = 0;
    double least = 1;
    EACH (runner, field, items) {
        most = fmax(most, runner->busy);
        least = fmin(least, runner->busy);
    }
    double idle = field->items_count == 0 ? 0 : 1 - (coord_is_async(coord) ? least : most);
    verdict.share = idle - catalog_client.summing;
    const struct traffic *worst =
        catalog_client.peer == NULL ? NULL : &catalog_client.worst->heartbeat->traffic;
    /* On one machine a link is only as slow as the processors are busy. */
    bool slow = worst != NULL && !coord->options.one_machine && can_explain(worst, verdict.share);
    if (slow && (worst->links == 1 ? verdict.share >= GENERAL_SHARE
                                   : verdict.share >= CULPRITS_SHARE &&
                                         (double)worst->slowest_us >=
                                             SLOW_LINK * (double)catalog_client.best_us)) {
        name_link(&verdict, &catalog_client);
    } else if (slow && verdict.share >= GENERAL_SHARE) {
        verdict.kind = BOTTLENECK_NETWORK;
        error_set(&verdict.text,
                  "the network keeps workers waiting %.0f%% of the time, alike on all links; "
                  "larger batches make up for that",
                  100 * verdict.share);
    } else if (idle >= GENERAL_SHARE && catalog_client.summing >= idle / 2) {
        verdict.kind = BOTTLENECK_SUM;
        error_set(&verdict.text,
                  "adding up gradients takes %.0f%% of the time; larger batches make up for that",
                  100 * catalog_client.summing);
    } else if (idle >= GENERAL_SHARE) {
        verdict.kind = BOTTLENECK_SPREAD;
        error_set(&verdict.text,
                  "workers wait %.0f%% of the time, but for no one worker or link; %ssee `paceline "
                  "trace`",
                  100 * idle,
                  coord->options.one_machine ? "check that the machine has enough cores, and "
                                             : "");
    }
    return verdict;
}

/* A worker that the job does without, for being late. */
static struct verdict judge_absent(const struct coord *coord)
{
    struct verdict verdict = {0};
    uint64_t longest_ms = max_u64(patience_ms(coord), STALL_MS);
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; is_current(coord, node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            const struct plan_worker *planned = change_planned(coord, node, i);
            bool stuck = worker->liveness.quiet_ms > longest_ms;
            bool spared = worker->state == WORKER_FOLLOWING ||
                          (worker->state == WORKER_TRAINING && coord_is_async(coord));
            if (!spared || !(stuck || (verdict.kind == BOTTLENECK_NONE && planned != NULL &&
                                       planned->benched)))
                continue;
            verdict.kind = BOTTLENECK_WORKER;
            error_set(&verdict.name, "%s.%u", node->name, i);
            error_set(&verdict.text, "%s kept the others waiting, and they go on without it",
                      verdict.name.text);
            if (!stuck)
                continue;
            longest_ms = worker->liveness.quiet_ms;
            error_set(&verdict.text,
                      "%s has been stuck for %.0f s, and the others go on without it; see "
                      "`paceline stack %s`",
                      verdict.name.text, (double)longest_ms / 1000, verdict.name.text);
        }
    }
    return verdict;
}

struct bottleneck bottleneck_find(const struct coord *coord, struct arena *arena)
{
    struct field_of_runners field = line_up(coord);
    struct verdict verdict = judge_workers(coord, &field);
    struct verdict network = judge_network(coord, &field);
    struct verdict absent = judge_absent(coord);
    free(field.items);
    bool named = network.kind == BOTTLENECK_LINK || network.kind == BOTTLENECK_NODE;
    if (absent.kind != BOTTLENECK_NONE && verdict.kind != BOTTLENECK_WORKER)
        verdict = absent;
    if (verdict.kind == BOTTLENECK_NONE || (named && network.share > verdict.share))
        verdict = network;
    return (struct bottleneck){verdict.kind, arena_copy_text(arena, verdict.name.text),
                               verdict.peer, arena_copy_text(arena, verdict.text.text)};
}
