/* positions.h: where each rank is in a stream of its own.
 *
 * A rank has a row: the number of its batches that have counted, and then its mark. A batch adds
 * the change of that row to the spec's last segment, so the two commit together. The rows are one
 * more entry of the state, which programs never see. The functions do nothing for other data. */
#ifndef PACE_WORKER_LOOP_POSITIONS_H
#define PACE_WORKER_LOOP_POSITIONS_H

#include "worker/loop/loop.h"

/* The segment that a spec with ranks must end in. It borrows `shape`. */
struct segment positions_segment(const struct spec *spec, uint64_t shape[2]);
size_t positions_mark_size(const struct spec *spec);

/* Call it after parameters_start(). False without memory. */
bool positions_init(struct loop *loop);
void positions_clear(struct positions *positions);

/* These two include the result that the worker holds. */
uint64_t positions_own(const struct loop *loop);
void positions_read_mark(const struct loop *loop, uint32_t rank, uint8_t *mark);

void positions_set_mark(struct loop *loop, const uint8_t *mark);

/* Whether the program, which does not seek, is at another batch than its rank. */
bool positions_are_missed(const struct loop *loop);

/* Counts this worker's batch in the open contribution. */
void positions_contribute(struct loop *loop);

/* A push that counts the batch and updates nothing. NULL without memory. */
struct contribution *positions_close_alone(struct loop *loop);

/* The first follows a result or a verdict, once `counted` is set. The second follows its update. */
void positions_take_result(struct loop *loop);
void positions_apply_result(struct loop *loop);

/* The first takes the entry out of the incoming state. The second adds it as the state's last. */
bool positions_take_out(struct loop *loop);
bool positions_put_in(struct loop *loop, struct state *state);

#endif
