/* local.h: what the files of a worker's local steps share. loop_local.c obeys the broker,
 * local_values.c reads and writes the program's values, and local_state.c has the entries that
 * they add to a state. */
#ifndef PACE_WORKER_LOOP_LOCAL_H
#define PACE_WORKER_LOOP_LOCAL_H

#include "worker/loop/loop.h"

/* The round that follows the worker's state. */
struct owing_round loop_round(struct loop *loop);

/* Applies a RESULT of a merge to the shared values, and to what is owed. False on failure. */
bool local_apply_merge(struct loop *loop, const struct message *result);

/* Whether an untrusted RESULT is a merge that follows the worker's state. */
bool local_merge_fits(const struct loop *loop, const struct message *result);

double local_loss_of(const struct loop *loop, const struct message *result);

/* Forgets the round, once a state has been loaded. */
void local_restart(struct loop *loop, uint64_t step);

/* The first adds the entries as the state's last, and the second takes them out of the incoming
 * state, in any mode. The third is for a worker that begins with its own state. */
bool local_put_in(struct loop *loop, struct state *state);
bool local_take_out(struct loop *loop);
void local_begin_anew(struct loop *loop);

/* Describes what must be the same on every node. */
bool local_describe_shared(struct loop *loop, struct state *state);

#endif
