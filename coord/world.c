/* The group of all workers. It forms when each has asked for it, and does not heal. */
#include <string.h>

#include "common/must.h"
#include "common/text.h"
#include "coord/core.h"

static bool asks(const struct worker_report *worker)
{
    return worker->wants_group && (worker->generation == 0 || worker->left_group);
}

static bool everyone_asks(const struct coord *coord)
{
    uint64_t count = 0;
    EACH (node, coord, nodes) {
        if (!node_is_member(node))
            continue;
        EACH (worker, node->report, workers) {
            if (!asks(worker))
                return false;
            count++;
        }
    }
    return count > 0 && count <= MAX_SLOTS && members_up(coord) >= coord->options.min_nodes;
}

/* False if a worker asks for a group that can never form. */
static bool may_form(const struct coord *coord, struct error *refusal)
{
    bool asked = false;
    refusal->text[0] = '\0';
    EACH (node, coord, nodes) {
        EACH (worker, node->report, workers) {
            asked |= node_is_member(node) && asks(worker);
            if (node_is_member(node) && worker->gone)
                error_set(refusal, "the group cannot form without %s.%td, which has exited",
                          node->name, worker - node->report->workers);
        }
    }
    return !asked || refusal->text[0] == '\0';
}

/* The first operation that some rank will never start. */
static uint64_t first_impossible(const struct coord *coord, const struct world *world,
                                 struct error *reason)
{
    uint64_t limit = world->limit;
    error_set(reason, "%s", text_is_set(world->reason) ? world->reason : "");
    EACH (member, world, members) {
        const struct node *node = members_find(coord, member->incarnation);
        if (limit > 0 && (node == NULL || !node_is_member(node))) {
            error_set(reason, "the node of rank %u was lost", member->ranks.begin);
            return 0;
        }
        if (node == NULL)
            continue;
        EACH (worker, node->report, workers) {
            if (worker->generation != world->generation || !worker->left_group ||
                worker->submitted >= limit)
                continue;
            ptrdiff_t index = worker - node->report->workers;
            limit = worker->submitted;
            error_set(reason, "rank %td (%s.%td) left the group before operation %" PRIu64,
                      member->ranks.begin + index, node->name, index, limit);
        }
    }
    return limit;
}

/* Until every node has taken up the plan, their reports speak of an older group. */
static bool is_settled(const struct coord *coord)
{
    EACH (node, coord, nodes)
        EACH (worker, node->report, workers)
            if (node_is_member(node) && worker->generation < coord->current.plan.world.generation &&
                node->report->plan < coord->current.plan.number &&
                plan_find_node(&coord->current.plan, node->incarnation) != NULL)
                return false;
    return true;
}

bool world_needs_change(const struct coord *coord)
{
    const struct world *world = &coord->current.plan.world;
    struct error text;
    return first_impossible(coord, world, &text) < world->limit ||
           (is_settled(coord) && everyone_asks(coord)) ||
           may_form(coord, &text) == text_is_set(world->refusal);
}

static const char *keep_text(struct arena *arena, const struct error *text)
{
    return must(arena_text(arena, text->text, strlen(text->text)));
}

void world_fill(const struct coord *coord, struct plan *plan, struct arena *arena)
{
    struct world *world = &plan->world;
    struct error text;
    if (!is_settled(coord) || !everyone_asks(coord)) {
        *world = coord->current.plan.world;
        world->limit = first_impossible(coord, world, &text);
        world->reason = keep_text(arena, &text);
        world->refusal = may_form(coord, &text) ? NULL : keep_text(arena, &text);
        return;
    }
    *world = (struct world){.generation = plan->number, .limit = NEVER};
    world->members = must(arena_alloc(arena, plan->nodes_count, sizeof *world->members));
    EACH (node, plan, nodes) {
        if (node->workers_count == 0)
            continue;
        struct cover ranks = {world->size, world->size + node->workers_count};
        world->members[world->members_count++] = (struct world_member){node->incarnation, ranks};
        world->size = ranks.end;
    }
}
