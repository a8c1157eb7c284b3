/* Jobs of fixed ranks: those whose workers use a group or MASTER_PORT, and no step loop. They
 * cannot heal, so when a rank is lost the round is over: every worker is ended, and once none runs
 * and each rank has a node again, all are started together. */
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

bool ranks_are_fixed(const struct coord *coord)
{
    return coord->generation.fixed && coord->spec_digest == 0;
}

static void begin(struct coord *coord, uint32_t number, uint32_t failures)
{
    struct generation_state *generation = &coord->generation;
    generations_clear(generation);
    *generation = (struct generation_state){
        .number = number, .failures = failures, .fixed = generation->fixed};
}

void generations_clear(struct generation_state *generation)
{
    free(generation->broken);
    free(generation->node_failure);
}

void generation_on_heartbeat(struct coord *coord, const struct node *node)
{
    const struct generation_facts *told = &node->heartbeat->generation;
    struct generation_state *generation = &coord->generation;
    /* A coordinator that has restarted learns where the last one was. */
    if (told->number > generation->number) {
        begin(coord, told->number, told->failures);
        EACH (other, coord, nodes)
            other->ranked = false;
    }
    generation->fixed |= told->fixed;
    if (told->number != generation->number)
        return;
    if (generation->broken == NULL && text_is_set(told->broken))
        generation->broken = xformat("%s", told->broken);
    if (told->over && !generation->over) {
        generation->over = true;
        generation->over_at_ms = coord->now_ms;
    }
}

void generation_on_latecomer(struct coord *coord, const struct node *node)
{
    if (coord->generation.node_failure == NULL && node->heartbeat->workers_count > 0)
        coord->generation.node_failure =
            xformat("%s has joined after the others had started", node->name);
}

static bool is_in_generation(const struct coord *coord, const struct node *node)
{
    return node->ranked && node->heartbeat->generation.number == coord->generation.number;
}

bool generation_is_changing(const struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_member(node) && node->ranked && !is_in_generation(coord, node))
            return true;
    return coord->generation.over;
}

static bool has_finished(const struct coord *coord, const struct node *node)
{
    EACH (worker, node->heartbeat, workers)
        if (!worker->gone || worker->state != WORKER_LEFT)
            return false;
    return is_in_generation(coord, node) && !text_is_set(node->heartbeat->first_failure.text) &&
           !coord->generation.over;
}

/* The first rank that no node has, or the world's size. */
static uint32_t first_vacancy(const struct coord *coord)
{
    uint32_t rank = 0;
    for (bool found = true; found;) {
        found = false;
        EACH (node, coord, nodes) {
            if (node->ranked && (node->state == NODE_UP || has_finished(coord, node)) &&
                range_contains(node->ranks, (struct range){rank, rank + 1})) {
                rank = node->ranks.end;
                found = true;
            }
        }
    }
    return (uint32_t)min_u64(rank, coord->world_size);
}

/* NULL if it is not known. */
static const struct node *last_holder_of(const struct coord *coord, uint32_t rank)
{
    const struct node *found = NULL;
    EACH (node, coord, nodes)
        if (range_contains(node->ranks, (struct range){rank, rank + 1}) &&
            (found == NULL || node->ranked))
            found = node;
    return found;
}

static struct strbuf tell_vacancy(const struct coord *coord, uint32_t rank)
{
    const struct node *node = last_holder_of(coord, rank);
    struct strbuf text;
    if (node == NULL)
        strbuf_set(&text, "the node of rank %u has gone", rank);
    else
        strbuf_set(&text, "the node of rank %u (%s.%u) has gone", rank, node->name,
                   rank - node->ranks.begin);
    return text;
}

/* Ages only settle a tie, since a report may have been slow to come. */
static bool is_likelier_cause(struct first_failure one, struct first_failure other)
{
    if (one.final != other.final)
        return one.final;
    return one.follows != other.follows ? other.follows : one.age_ms > other.age_ms;
}

/* The deaths of a round as one. The others' errors mostly follow from the earliest. */
static struct first_failure count_first_failures(const struct coord *coord)
{
    struct first_failure all = {0};
    EACH (node, coord, nodes) {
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

static void reply_to_all(struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_up(node))
            send_heartbeat_reply(coord, node);
}

static void end_if_broken(struct coord *coord)
{
    struct generation_state *generation = &coord->generation;
    uint32_t vacancy = first_vacancy(coord);
    const char *first_failure = count_first_failures(coord).text;
    if (vacancy < coord->world_size)
        xreplace(&generation->node_failure, "%s", tell_vacancy(coord, vacancy).text);
    if (generation->node_failure == NULL && first_failure == NULL)
        return;
    if (generation->broken == NULL)
        generation->broken = xformat(
            "%s", generation->node_failure != NULL ? generation->node_failure : first_failure);
    generation->over = true;
    generation->over_at_ms = coord->now_ms;
    reply_to_all(coord);
}

/* NULL once no worker runs that could be ended. */
static const struct node *find_busy(const struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_member(node) && node->ranked &&
            !(is_in_generation(coord, node) && node->heartbeat->generation.over &&
              node->heartbeat->idle))
            return node;
    return NULL;
}

static void await_node(struct coord *coord, uint32_t vacancy)
{
    const struct node *node = last_holder_of(coord, vacancy);
    uint64_t timeout_ms = coord->options.hang_timeout_ms;
    /* `paceline run` starts no node in place of one that has left. */
    bool fatal = coord->options.one_machine && node != NULL && node->state == NODE_LEFT;
    xreplace(&coord->generation.node_failure, "%s", tell_vacancy(coord, vacancy).text);
    if (!fatal &&
        (timeout_ms == 0 || !coord_is_due(coord, coord->generation.over_at_ms + timeout_ms)))
        return;
    struct strbuf reason;
    strbuf_set(&reason,
               "%s, and no other has taken its place; a job of fixed ranks needs all %u of them",
               coord->generation.node_failure, coord->world_size);
    coord_conclude(coord, JOB_FAILED, false, reason.text);
}

static void restart(struct coord *coord, uint32_t failures)
{
    const struct generation_state *generation = &coord->generation;
    struct strbuf why = {""};
    if (failures > generation->failures)
        strbuf_set(&why, " (%u of %u)", failures, coord->options.max_restarts);
    else if (generation->node_failure != NULL)
        strbuf_set(&why, ", since %s", generation->node_failure);
    coord_event(coord, EVENT_WORKERS_RESTARTED, NULL, NULL,
                "the ranks are fixed: restarting %u worker%s together%s", coord->world_size,
                plural(coord->world_size), why.text);
    EACH (node, coord, nodes)
        node->ranked &= node_is_member(node);
    begin(coord, generation->number + 1, failures);
    reply_to_all(coord);
}

static void restart_when_ready(struct coord *coord)
{
    if (find_busy(coord) != NULL)
        return;
    struct first_failure first_failure = count_first_failures(coord);
    bool counts = first_failure.text != NULL && !first_failure.external &&
                  coord->generation.node_failure == NULL;
    uint32_t failures = coord->generation.failures + counts;
    if (first_failure.final || failures > coord->options.max_restarts) {
        coord_conclude(coord, JOB_FAILED, false, first_failure.text);
        return;
    }
    ranks_fill_vacancies(coord);
    uint32_t vacancy = first_vacancy(coord);
    if (vacancy < coord->world_size)
        await_node(coord, vacancy);
    else if (find_busy(coord) == NULL)
        restart(coord, failures);
}

void generation_advance(struct coord *coord)
{
    if (!membership_has_heard_all(coord) || coord->stopping || job_has_ended(coord->outcome))
        return;
    if (coord->generation.over)
        restart_when_ready(coord);
    else if (ranks_are_fixed(coord))
        end_if_broken(coord);
}

bool generation_explain_wait(const struct coord *coord, struct error *reason)
{
    const struct node *busy = find_busy(coord);
    uint32_t vacancy = first_vacancy(coord);
    if (!coord->generation.over)
        return false;
    if (busy != NULL)
        error_set(reason, "waiting for the workers of %s to end, so that all can restart together",
                  busy->name);
    else
        error_set(reason, "%s; waiting for it, or for another with as many workers",
                  tell_vacancy(coord, vacancy).text);
    return true;
}
