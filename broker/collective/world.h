/* world.h: the world, which is all ranks of one rank table. It dispatches workers' group calls and
 * peers' packets, and handles the exit or death of a rank. */
#ifndef PACE_BROKER_COLLECTIVE_WORLD_H
#define PACE_BROKER_COLLECTIVE_WORLD_H

#include "broker/collective/group_state.h"

uint32_t world_peer_index_of(const struct world *world, uint32_t rank);
uint32_t world_rank_of(const struct broker *broker, const struct worker *worker);

/* Returns the name of a rank's worker, as in "n0.1". */
struct strbuf world_name(const struct world *world, uint32_t rank);

/* Returns NULL if there is no such group. `world` may be NULL. */
struct group *world_group(const struct world *world, uint64_t id);

/* These answer a worker's call. They do nothing if it has been answered. */
void task_finish(struct broker *broker, struct task *task, struct span result, struct done done);
void task_fail(struct broker *broker, struct task *task, const char *error);

/* Fails every group on every node, for the rest of the generation. */
void world_break(struct broker *broker, const char *reason);

void world_clear(struct broker *broker);

void world_on_new_rank_table(struct broker *broker);

/* Takes a PACKET, or a chunk of a group's allreduce. */
void world_on_peer_message(struct broker *broker, struct message *message);

/* Repeats the packets and chunks that `peer` may have lost. */
void world_rewind(struct broker *broker, uint64_t peer);

void world_on_worker_message(struct broker *broker, struct worker *worker,
                             const struct message *message);

/* The worker's group channel has closed. */
void world_detach(struct broker *broker, struct worker *worker);

void world_on_departure(struct broker *broker, struct worker *worker);
void world_on_death(struct broker *broker, const struct worker *worker, const char *how);
void world_advance(struct broker *broker);
void world_trim(struct broker *broker);

#endif
