/* world.h: the ranks of a rank table: what their workers ask for, how they go, and the packets
 * about them. */
#ifndef PACE_COLLECTIVE_WORLD_H
#define PACE_COLLECTIVE_WORLD_H

#include "broker/collective/group_state.h"

uint32_t world_peer_index_of(const struct world *world, uint32_t rank);
uint32_t world_rank_of(const struct broker *broker, const struct worker *worker);
struct strbuf world_name(const struct world *world, uint32_t rank); /* As in "n0.1". */
struct group *world_group(const struct world *world, uint64_t id);  /* Or NULL. */

/* These do nothing if it has been answered. */
void task_finish(struct broker *broker, struct task *task, struct span result, uint32_t source);
void task_fail(struct broker *broker, struct task *task, const char *error);
void world_break(struct broker *broker, const char *reason); /* For the rest of the round. */
void world_clear(struct broker *broker);

void world_on_new_rank_table(struct broker *broker);
void world_on_peer_message(struct broker *broker, struct message *message); /* Or a chunk. */
void world_rewind(struct broker *broker, uint64_t peer);

void world_on_worker_message(struct broker *broker, struct worker *worker,
                             const struct message *message);
void world_detach(struct broker *broker, struct worker *worker);
void world_on_departure(struct broker *broker, struct worker *worker);
void world_on_death(struct broker *broker, const struct worker *worker, const char *how);
void world_advance(struct broker *broker);
void world_trim(struct broker *broker);

#endif
