/* Jobs of fixed ranks: those whose workers use a group or MASTER_PORT, and no step loop. They
 * cannot heal, so when a rank is lost the round is over: every worker is ended, and once none runs
 * and each rank has a node again, all are started together. */
#include <stdlib.h>
#include <string.h>

#include "common/must.h"
#include "coord/core.h"

bool rounds_are_fixed(const struct coord *coord)
{
    return coord->round.fixed && coord->spec_digest == 0;
}

static void begin(struct coord *coord, uint32_t number, uint32_t failures)
{
    struct round_state *round = &coord->round;
    rounds_clear(round);
    *round = (struct round_state){.number = number, .failures = failures, .fixed = round->fixed};
}

void rounds_clear(struct round_state *round)
{
    free(round->broken);
    free(round->upset);
}

void rounds_on_report(struct coord *coord, const struct node *node)
{
    const struct round_facts *told = &node->report->round;
    struct round_state *round = &coord->round;
    /* A coordinator that has restarted learns where the last one was. */
    if (told->number > round->number) {
        begin(coord, told->number, told->failures);
        EACH (other, coord, nodes)
            other->ranked = false;
    }
    round->fixed |= told->fixed;
    if (told->number != round->number)
        return;
    if (round->broken == NULL && text_is_set(told->broken))
        round->broken = must_format("%s", told->broken);
    if (told->over && !round->over) {
        round->over = true;
        round->over_at_ms = coord->now_ms;
    }
}

void rounds_on_latecomer(struct coord *coord, const struct node *node)
{
    if (coord->round.upset == NULL && node->report->workers_count > 0)
        coord->round.upset = must_format("%s has joined after the others had started", node->name);
}

static bool is_in_round(const struct coord *coord, const struct node *node)
{
    return node->ranked && node->report->round.number == coord->round.number;
}

bool rounds_are_changing(const struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_member(node) && node->ranked && !is_in_round(coord, node))
            return true;
    return coord->round.over;
}

static bool has_finished(const struct coord *coord, const struct node *node)
{
    EACH (worker, node->report, workers)
        if (!worker->gone || worker->state != WORKER_LEFT)
            return false;
    return is_in_round(coord, node) && !text_is_set(node->report->casualty.text) &&
           !coord->round.over;
}

/* The first rank that no node has, or the world's size. */
static uint32_t first_vacancy(const struct coord *coord)
{
    uint32_t rank = 0;
    for (bool found = true; found;) {
        found = false;
        EACH (node, coord, nodes) {
            if (node->ranked && (node->state == NODE_UP || has_finished(coord, node)) &&
                cover_contains(node->ranks, (struct cover){rank, rank + 1})) {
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
        if (cover_contains(node->ranks, (struct cover){rank, rank + 1}) &&
            (found == NULL || node->ranked))
            found = node;
    return found;
}

static struct error tell_vacancy(const struct coord *coord, uint32_t rank)
{
    const struct node *node = last_holder_of(coord, rank);
    struct error text;
    if (node == NULL)
        error_set(&text, "the node of rank %u has gone", rank);
    else
        error_set(&text, "the node of rank %u (%s.%u) has gone", rank, node->name,
                  rank - node->ranks.begin);
    return text;
}

/* Ages only settle a tie, since a report may have been slow to come. */
static bool is_likelier_cause(struct casualty one, struct casualty other)
{
    if (one.final != other.final)
        return one.final;
    return one.follows != other.follows ? other.follows : one.age_ms > other.age_ms;
}

/* The deaths of a round as one. The others' errors mostly follow from the earliest. */
static struct casualty count_casualties(const struct coord *coord)
{
    struct casualty all = {0};
    EACH (node, coord, nodes) {
        struct casualty one = node->report->casualty;
        if (!is_in_round(coord, node) || !text_is_set(one.text))
            continue;
        one.age_ms += coord->now_ms - node->sent_at_ms;
        one.excused = all.excused |= one.excused;
        if (all.text == NULL || is_likelier_cause(one, all))
            all = one;
    }
    return all;
}

static void guide_everyone(struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_up(node))
            members_guide(coord, node);
}

static void end_if_broken(struct coord *coord)
{
    struct round_state *round = &coord->round;
    uint32_t vacancy = first_vacancy(coord);
    const char *casualty = count_casualties(coord).text;
    if (vacancy < coord->world_size)
        must_replace(&round->upset, "%s", tell_vacancy(coord, vacancy).text);
    if (round->upset == NULL && casualty == NULL)
        return;
    if (round->broken == NULL)
        round->broken = must_format("%s", round->upset != NULL ? round->upset : casualty);
    round->over = true;
    round->over_at_ms = coord->now_ms;
    guide_everyone(coord);
}

/* NULL once no worker runs that could be ended. */
static const struct node *find_busy(const struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_member(node) && node->ranked &&
            !(is_in_round(coord, node) && node->report->round.over && node->report->idle))
            return node;
    return NULL;
}

static void await_node(struct coord *coord, uint32_t vacancy)
{
    const struct node *node = last_holder_of(coord, vacancy);
    uint64_t timeout_ms = coord->options.hang_timeout_ms;
    /* `paceline run` starts no node in place of one that has left. */
    bool hopeless = coord->options.one_machine && node != NULL && node->state == NODE_LEFT;
    must_replace(&coord->round.upset, "%s", tell_vacancy(coord, vacancy).text);
    if (!hopeless &&
        (timeout_ms == 0 || !coord_is_due(coord, coord->round.over_at_ms + timeout_ms)))
        return;
    struct error reason;
    error_set(&reason,
              "%s, and no other has taken its place; a job of fixed ranks needs all %u of them",
              coord->round.upset, coord->world_size);
    coord_conclude(coord, JOB_FAILED, false, reason.text);
}

static void restart(struct coord *coord, uint32_t failures)
{
    const struct round_state *round = &coord->round;
    struct error why = {""};
    if (failures > round->failures)
        error_set(&why, " (%u of %u)", failures, coord->options.max_restarts);
    else if (round->upset != NULL)
        error_set(&why, ", since %s", round->upset);
    coord_event(coord, EVENT_WORKERS_RESTARTED, NULL, NULL,
                "the ranks are fixed: restarting %u worker%s together%s", coord->world_size,
                plural(coord->world_size), why.text);
    EACH (node, coord, nodes)
        node->ranked &= node_is_member(node);
    begin(coord, round->number + 1, failures);
    guide_everyone(coord);
}

static void restart_when_ready(struct coord *coord)
{
    if (find_busy(coord) != NULL)
        return;
    struct casualty casualty = count_casualties(coord);
    bool counts = casualty.text != NULL && !casualty.excused && coord->round.upset == NULL;
    uint32_t failures = coord->round.failures + counts;
    if (casualty.final || failures > coord->options.max_restarts) {
        coord_conclude(coord, JOB_FAILED, false, casualty.text);
        return;
    }
    ranks_fill_vacancies(coord);
    uint32_t vacancy = first_vacancy(coord);
    if (vacancy < coord->world_size)
        await_node(coord, vacancy);
    else if (find_busy(coord) == NULL)
        restart(coord, failures);
}

void rounds_advance(struct coord *coord)
{
    if (!members_have_all_reported(coord) || coord->stopping || job_has_ended(coord->outcome))
        return;
    if (coord->round.over)
        restart_when_ready(coord);
    else if (rounds_are_fixed(coord))
        end_if_broken(coord);
}

bool rounds_explain_wait(const struct coord *coord, struct error *reason)
{
    const struct node *busy = find_busy(coord);
    uint32_t vacancy = first_vacancy(coord);
    if (!coord->round.over)
        return false;
    if (busy != NULL)
        error_set(reason, "waiting for the workers of %s to end, so that all can restart together",
                  busy->name);
    else
        error_set(reason, "%s; waiting for it, or for another with as many workers",
                  tell_vacancy(coord, vacancy).text);
    return true;
}
