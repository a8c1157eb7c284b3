#include "coord/membership/generation.h"

#include <stdlib.h>

#include "common/util/assert.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/job/events.h"
#include "coord/job/kind.h"
#include "coord/job/lifecycle.h"
#include "coord/membership/nodes.h"
#include "coord/membership/ranks.h"

void generation_free_texts(struct generation_state *generation)
{
    free(generation->broken);
    free(generation->node_failure);
}

static void begin(struct coord *coord, uint32_t number, uint32_t failures)
{
    struct generation_state *generation = &coord->membership.generation;
    generation_free_texts(generation);
    *generation = (struct generation_state){
        .number = number, .failures = failures, .fixed = generation->fixed};
}

void generation_on_heartbeat(struct coord *coord, const struct node *node)
{
    const struct generation_facts *told = &node->heartbeat->generation;
    struct generation_state *generation = &coord->membership.generation;
    /* A coordinator that has restarted learns the generation from the brokers. */
    if (told->number > generation->number) {
        begin(coord, told->number, told->failures);
        EACH (other, &coord->membership, nodes)
            other->ranked = false;
    }
    generation->fixed |= told->fixed;
    if (told->number != generation->number)
        return;
    EACH (worker, node->heartbeat, workers)
        generation->has_loop |= worker->admitted;
    if (generation->broken == NULL && text_is_set(told->broken))
        generation->broken = xformat("%s", told->broken);
    if (told->over && !generation->over) {
        generation->over = true;
        generation->over_at_ms = coord->now_ms;
    }
}

static bool is_in_generation(const struct coord *coord, const struct node *node)
{
    return node->ranked &&
           node->heartbeat->generation.number == coord->membership.generation.number;
}

bool generation_is_changing(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) && node->ranked && !is_in_generation(coord, node))
            return true;
    return coord->membership.generation.over;
}

static bool has_finished(const struct coord *coord, const struct node *node)
{
    EACH (worker, node->heartbeat, workers)
        if (!worker->gone || worker->state != WORKER_LEFT)
            return false;
    return is_in_generation(coord, node) && !text_is_set(node->heartbeat->first_failure.text) &&
           !coord->membership.generation.over;
}

/* Returns the first rank that no node has, or the world size. */
static uint32_t first_vacancy(const struct coord *coord)
{
    uint32_t rank = 0;
    for (bool found = true; found;) {
        found = false;
        EACH (node, &coord->membership, nodes) {
            if (node->ranked && (node->state == NODE_UP || has_finished(coord, node)) &&
                range_contains(node->ranks, (struct range){rank, rank + 1})) {
                rank = node->ranks.end;
                found = true;
            }
        }
    }
    return (uint32_t)min_u64(rank, coord->membership.world_size);
}

/* Returns NULL if no known node has had the rank. */
static const struct node *last_node_of(const struct coord *coord, uint32_t rank)
{
    const struct node *found = NULL;
    EACH (node, &coord->membership, nodes)
        if (range_contains(node->ranks, (struct range){rank, rank + 1}) &&
            (found == NULL || node->ranked))
            found = node;
    return found;
}

static struct strbuf describe_vacancy(const struct coord *coord, uint32_t rank)
{
    const struct node *node = last_node_of(coord, rank);
    struct strbuf text;
    if (node == NULL)
        strbuf_set(&text, "the node of rank %u has gone", rank);
    else
        strbuf_set(&text, "the node of rank %u (%s.%u) has gone", rank, node->name,
                   rank - node->ranks.begin);
    return text;
}

/* Age only settles a tie, since a heartbeat may have been delayed. */
static bool is_likelier_cause(struct first_failure one, struct first_failure other)
{
    if (one.final != other.final)
        return one.final;
    return one.follows != other.follows ? other.follows : one.age_ms > other.age_ms;
}

/* Merges the nodes' first failures into the likeliest cause. The other errors mostly follow from
 * it. */
static struct first_failure merge_first_failures(const struct coord *coord)
{
    struct first_failure all = {0};
    EACH (node, &coord->membership, nodes) {
        struct first_failure one = node->heartbeat->first_failure;
        if (!is_in_generation(coord, node) || !text_is_set(one.text))
            continue;
        one.age_ms += coord->now_ms - node->sent_at_ms;
        one.external = all.external |= one.external;
        if (all.text == NULL || is_likelier_cause(one, all))
            all = one;
    }
    return all;
}

static bool end_if_broken(struct coord *coord)
{
    struct generation_state *generation = &coord->membership.generation;
    uint32_t vacancy = first_vacancy(coord);
    const char *first_failure = merge_first_failures(coord).text;
    if (vacancy < coord->membership.world_size)
        xreplace(&generation->node_failure, "%s", describe_vacancy(coord, vacancy).text);
    if (generation->node_failure == NULL && first_failure == NULL)
        return false;
    if (generation->broken == NULL)
        generation->broken = xformat(
            "%s", generation->node_failure != NULL ? generation->node_failure : first_failure);
    generation->over = true;
    generation->over_at_ms = coord->now_ms;
    return true;
}

/* Returns a node that still has workers to end, or NULL. */
static const struct node *find_busy(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) && node->ranked &&
            !(is_in_generation(coord, node) && node->heartbeat->generation.over &&
              node->heartbeat->idle))
            return node;
    return NULL;
}

static void await_node(struct coord *coord, uint32_t vacancy)
{
    const struct node *node = last_node_of(coord, vacancy);
    uint64_t timeout_ms = coord->options.hang_timeout_ms;
    /* `paceline run` starts no node in place of one that has left. */
    bool fatal = coord->options.one_machine && node != NULL && node->state == NODE_LEFT;
    xreplace(&coord->membership.generation.node_failure, "%s",
             describe_vacancy(coord, vacancy).text);
    if (!fatal && (timeout_ms == 0 ||
                   !context_is_due(coord, coord->membership.generation.over_at_ms + timeout_ms)))
        return;
    struct strbuf reason;
    strbuf_set(&reason,
               "%s, and no other has taken its place; a job of fixed ranks needs all %u of them",
               coord->membership.generation.node_failure, coord->membership.world_size);
    lifecycle_conclude(coord, JOB_FAILED, false, reason.text);
}

static void restart(struct coord *coord, uint32_t failures)
{
    const struct generation_state *generation = &coord->membership.generation;
    ASSERT(generation->over);
    struct strbuf why = {""};
    if (failures > generation->failures)
        strbuf_set(&why, " (%u of %u)", failures, coord->options.max_restarts);
    else if (generation->node_failure != NULL)
        strbuf_set(&why, ", since %s", generation->node_failure);
    events_emit(coord, EVENT_WORKERS_RESTARTED, NULL, NULL,
                "the ranks are fixed: restarting %u worker%s together%s",
                coord->membership.world_size, plural(coord->membership.world_size), why.text);
    EACH (node, &coord->membership, nodes)
        node->ranked &= node_is_member(node);
    begin(coord, generation->number + 1, failures);
}

static bool restart_when_ready(struct coord *coord)
{
    if (find_busy(coord) != NULL)
        return false;
    struct first_failure first_failure = merge_first_failures(coord);
    bool counts = first_failure.text != NULL && !first_failure.external &&
                  coord->membership.generation.node_failure == NULL;
    uint32_t failures = coord->membership.generation.failures + counts;
    if (first_failure.final || failures > coord->options.max_restarts) {
        lifecycle_conclude(coord, JOB_FAILED, false, first_failure.text);
        return false;
    }
    ranks_fill_vacancies(coord);
    uint32_t vacancy = first_vacancy(coord);
    if (vacancy < coord->membership.world_size) {
        await_node(coord, vacancy);
        return false;
    }
    if (find_busy(coord) != NULL)
        return false;
    restart(coord, failures);
    return true;
}

bool generation_advance(struct coord *coord)
{
    if (!nodes_have_all_reported(coord) || coord->job.stopping || job_has_ended(coord->job.outcome))
        return false;
    if (coord->membership.generation.over)
        return restart_when_ready(coord);
    return kind_has_fixed_ranks(coord) && end_if_broken(coord);
}

bool generation_explain_wait(const struct coord *coord, struct strbuf *reason)
{
    const struct node *busy = find_busy(coord);
    uint32_t vacancy = first_vacancy(coord);
    if (!coord->membership.generation.over)
        return false;
    if (busy != NULL)
        strbuf_set(reason, "waiting for the workers of %s to end, so that all can restart together",
                   busy->name);
    else
        strbuf_set(reason, "%s; waiting for it, or for another with as many workers",
                   describe_vacancy(coord, vacancy).text);
    return true;
}
