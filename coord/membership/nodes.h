/* nodes.h: the list of nodes, and what their latest heartbeats say. presence.h decides when a node
 * arrives and when it is lost. */
#ifndef PACE_COORD_MEMBERSHIP_NODES_H
#define PACE_COORD_MEMBERSHIP_NODES_H

#include "coord/context.h"

static inline bool node_is_up(const struct node *node)
{
    return node->state <= NODE_DRAINING;
}

/* The node is up, and has not been told to exit. */
static inline bool node_is_member(const struct node *node)
{
    return node_is_up(node) && !node->dismissed;
}

/* The node is a member that takes part in steps. */
static inline bool node_is_connected(const struct node *node)
{
    return node_is_member(node) && !node->excluded;
}

/* The node is draining, and no share of a checkpoint would go with it. */
static inline bool node_is_leaving(const struct node *node)
{
    return node->state == NODE_DRAINING && node->storage.handed_on;
}

/* Which nodes and workers count, from the widest filter to the narrowest. */
enum filter {
    MEMBERS,
    CONNECTED,
    STAYING,    /* Those that are not draining or retiring. */
    DEPENDABLE, /* Those that also answer. */
};

static inline bool node_is_in(const struct node *node, enum filter filter)
{
    return node_is_member(node) && (filter < CONNECTED || !node->excluded) &&
           (filter < STAYING || !node_is_leaving(node));
}

static inline enum worker_state node_worker_state(const struct node *node, uint32_t index)
{
    return node->state == NODE_DOWN ? WORKER_DEAD : node->heartbeat->workers[index].state;
}

/* The worker has left the loop, or has left commands unanswered for longer than the patience. */
static inline bool worker_is_absent(const struct worker_heartbeat *worker, uint64_t patience_ms)
{
    return worker->liveness.away || worker->liveness.quiet_ms > patience_ms;
}

/* A worker whose loop is over cannot replay, so it is of use only if it holds the state already. */
static inline bool worker_can_reach(const struct worker_heartbeat *worker,
                                    struct state_version base)
{
    return !worker->liveness.departing || versions_equal(worker->holds, base);
}

static inline struct node *nodes_next_with_disk(const struct coord *coord, const struct node *node)
{
    if (node == &coord->membership.archive)
        return NULL;
    uint32_t index = node == NULL ? 0 : (uint32_t)(node - coord->membership.nodes) + 1;
    return index < coord->membership.nodes_count ? &coord->membership.nodes[index]
                                                 : (struct node *)&coord->membership.archive;
}

/* Loops over the nodes, and then the archive. */
#define EACH_WITH_DISK(node, coord)                                                                \
    for (struct node *node = nodes_next_with_disk(coord, NULL); node != NULL;                      \
         node = nodes_next_with_disk(coord, node))

/* Finds a node or the archive. Returns NULL if there is none. */
struct node *nodes_find(const struct coord *coord, uint64_t incarnation);

/* Returns NULL if there is none. */
struct node *nodes_find_by_name(const struct coord *coord, const char *name);

uint32_t nodes_count_up(const struct coord *coord);

/* Counts the workers that are in the step loop on connected nodes. */
uint32_t nodes_count_workers(const struct coord *coord);

/* Until when a change of plan waits for a silent node that may have the newest state. */
uint64_t nodes_awaited_until(const struct coord *coord, const struct node *node);

/* Whether a node has been asked for its account of the job, and may still answer. */
bool nodes_await_job_answer(const struct coord *coord);

/* Holds up decisions until a node has given that account, or until `due_ms`. */
void nodes_expect_job_answer(struct coord *coord, uint64_t due_ms);

/* Whether this coordinator has heard from every node that counts as up. After a restart, most
 * decisions wait for that. */
bool nodes_have_all_reported(const struct coord *coord);

/* Whether any member's worker has applied this state. */
bool nodes_have_applied(const struct coord *coord, struct state_version version);

/* The most steps that the last plan is known to have built on or completed. */
uint64_t nodes_known_head(const struct coord *coord);

/* Forgets nodes that have gone, beyond those that the status shows. Until the long deadline a node
 * may still be waited for, and is kept. */
void nodes_forget_departed(struct coord *coord);

/* Forgets every node but the archive. */
void nodes_clear(struct coord *coord);

/* Makes the entry that of a new incarnation, which is up and has sent nothing yet. The caller has
 * released any heartbeat that it held. */
void nodes_reset(const struct coord *coord, struct node *node, const char *name,
                 uint64_t incarnation);

/* Adds a node, which moves others in memory. Returns NULL if the job is full. */
struct node *nodes_add(struct coord *coord, const char *name, uint64_t incarnation);

/* Counts a node of an earlier coordinator as up until it has been silent, so that the first plan
 * leaves nobody out. */
void nodes_expect(struct coord *coord, struct member member);

/* Expects the nodes of a plan that an earlier coordinator made, and only those to have had
 * slots. */
void nodes_expect_plan(struct coord *coord, const struct plan *plan);

/* Expects the members of the stored record, after a restart in the middle of a run. */
void nodes_restore(struct coord *coord, const struct record *record);

/* Marks a node to be drained, and returns it. Returns NULL if no such node is up. */
struct node *nodes_drain(struct coord *coord, const char *name);

/* Lets a node exit. It learns so from its next heartbeat reply. */
void nodes_dismiss(struct node *node);

void nodes_free(struct coord *coord);

#endif
