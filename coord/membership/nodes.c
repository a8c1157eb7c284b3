#include "coord/membership/nodes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/assert.h"
#include "common/util/xalloc.h"
#include "coord/job/kind.h"
#include "coord/job/record.h"

static const struct heartbeat no_heartbeat;

struct node *nodes_find(const struct coord *coord, uint64_t incarnation)
{
    EACH_WITH_DISK (node, coord)
        if (node->incarnation == incarnation && incarnation != 0)
            return node;
    return NULL;
}

static int by_name(const void *name, const void *node)
{
    return strverscmp(name, ((const struct node *)node)->name);
}

struct node *nodes_find_by_name(const struct coord *coord, const char *name)
{
    return coord->membership.nodes_count == 0
               ? NULL
               : bsearch(name, coord->membership.nodes, coord->membership.nodes_count,
                         sizeof *coord->membership.nodes, by_name);
}

uint32_t nodes_count_up(const struct coord *coord)
{
    uint32_t count = 0;
    EACH (node, &coord->membership, nodes)
        count += node_is_up(node);
    return count;
}

uint32_t nodes_count_workers(const struct coord *coord)
{
    uint32_t count = 0;
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            count += node_is_connected(node) && worker->admitted;
    return count;
}

uint64_t nodes_awaited_until(const struct coord *coord, const struct node *node)
{
    return max_u64(node->heard_at_ms, node->was_long_silent ? 0 : coord->change.began_ms) +
           LONG_DEADLINE_MS;
}

bool nodes_await_job_answer(const struct coord *coord)
{
    return coord->now_ms < coord->membership.job_answer_due_ms;
}

void nodes_expect_job_answer(struct coord *coord, uint64_t due_ms)
{
    coord->membership.job_answer_due_ms = due_ms;
}

bool nodes_have_all_reported(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        if (node_is_up(node) && node->message == NULL)
            return false;
    return !nodes_await_job_answer(coord);
}

bool nodes_have_applied(const struct coord *coord, struct state_version version)
{
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (node_is_member(node) && versions_equal(worker->applied, version))
                return true;
    return false;
}

uint64_t nodes_known_head(const struct coord *coord)
{
    uint64_t head = record_last_base_step(coord);
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) && node->heartbeat->plan == record_last_plan_with_base(coord))
            head = max_u64(head, node->heartbeat->head);
    return head;
}

static bool has_departed(const struct node *node)
{
    return !node_is_up(node) && !node->had_slots;
}

static bool forget_oldest(struct coord *coord, uint64_t heard_before_ms)
{
    struct node *oldest = NULL;
    EACH (node, &coord->membership, nodes)
        if (has_departed(node) && (oldest == NULL || node->heard_at_ms < oldest->heard_at_ms))
            oldest = node;
    if (oldest == NULL || oldest->heard_at_ms >= heard_before_ms)
        return false;
    message_unref(oldest->message);
    size_t after = (size_t)(coord->membership.nodes + --coord->membership.nodes_count - oldest);
    memmove(oldest, oldest + 1, after * sizeof *oldest);
    coord->membership.departed_nodes++;
    return true;
}

void nodes_forget_departed(struct coord *coord)
{
    uint32_t count = 0;
    EACH (node, &coord->membership, nodes)
        count += has_departed(node);
    while (count-- > DEPARTED_SHOWN && coord->now_ms > LONG_DEADLINE_MS &&
           !kind_has_fixed_ranks(coord) && forget_oldest(coord, coord->now_ms - LONG_DEADLINE_MS))
        continue;
}

void nodes_clear(struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        message_unref(node->message);
    coord->membership.nodes_count = coord->membership.world_size = 0;
}

void nodes_reset(const struct coord *coord, struct node *node, const char *name,
                 uint64_t incarnation)
{
    memset(node, 0, sizeof *node);
    snprintf(node->name, sizeof node->name, "%s", name);
    node->incarnation = incarnation;
    node->heartbeat = &no_heartbeat;
    node->heard_at_ms = coord->now_ms;
}

struct node *nodes_add(struct coord *coord, const char *name, uint64_t incarnation)
{
    if (coord->membership.nodes_count == MAX_NODES && !forget_oldest(coord, NEVER))
        return NULL;
    ASSERT(coord->membership.nodes_count < MAX_NODES);
    struct node *node = APPEND(&coord->membership, nodes);
    for (; node > coord->membership.nodes && strverscmp(node[-1].name, name) > 0; node--)
        memcpy(node, node - 1, sizeof *node);
    nodes_reset(coord, node, name, incarnation);
    return node;
}

void nodes_expect(struct coord *coord, struct member member)
{
    struct node *node = nodes_find_by_name(coord, member.name);
    if (node == NULL)
        node = nodes_add(coord, member.name, member.incarnation);
    else if (node->message == NULL)
        node->incarnation = member.incarnation;
    if (node == NULL || node->incarnation != member.incarnation)
        return;
    node->had_slots = member.had_slots;
    node->is_inherited = true;
}

void nodes_expect_plan(struct coord *coord, const struct plan *plan)
{
    EACH (node, &coord->membership, nodes)
        node->had_slots = false;
    EACH (node, plan, nodes)
        if (node_name_is_valid(node->name))
            nodes_expect(coord, (struct member){node->name, node->incarnation, node->has_state});
}

void nodes_restore(struct coord *coord, const struct record *record)
{
    EACH (member, record, members)
        nodes_expect(coord, *member);
    /* The last coordinator may have died with the brokers fenced. */
    context_request_change(coord);
}

struct node *nodes_drain(struct coord *coord, const char *name)
{
    struct node *node = nodes_find_by_name(coord, name);
    if (node == NULL || !node_is_up(node))
        return NULL;
    node->drain = true;
    return node;
}

void nodes_dismiss(struct node *node)
{
    node->dismissed = true;
}

void nodes_free(struct coord *coord)
{
    nodes_clear(coord);
    message_unref(coord->membership.archive.message);
    free(coord->membership.nodes);
}
