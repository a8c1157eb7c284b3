/* sharded.h: a sharded stream in the step loop.
 *
 * The lengths of its shards travel in the spec's last segment, and as one more entry of the state,
 * which programs never see. The functions do nothing for other data. */
#ifndef PACE_WORKER_LOOP_SHARDED_H
#define PACE_WORKER_LOOP_SHARDED_H

#include "worker/loop/loop.h"

/* The segment that a spec with shards must end in. It borrows `shape`. */
struct segment sharded_segment(const struct spec *spec, uint64_t *shape);

/* Call it after parameters_start(). False without memory. */
bool sharded_init(struct loop *loop);
void sharded_clear(struct sharded *sharded);

/* Before a step begins. LOOP_STEP if it may, LOOP_WAIT if it would follow the last epoch, and else
 * LOOP_READ or LOOP_BROKEN. */
enum loop_action sharded_admit_step(struct loop *loop, uint64_t step);

/* For any data. False if the step is not known to exist. */
bool sharded_place_step(struct loop *loop, uint64_t step, struct epoch_step *place);

/* For any data, and a step that has been admitted. */
bool sharded_is_last_step(struct loop *loop, uint64_t step);

/* Whether the slots may have samples in the step of the open pass. */
bool sharded_may_have_samples(struct loop *loop, struct range pass);

/* The first adds what this worker knows to its open contribution, and the second to its push. */
void sharded_contribute(struct loop *loop);
bool sharded_write(struct loop *loop);

/* These learn from a result, a merge or the servers' weights. False, with the loop's error, if the
 * lengths contradict this worker's. */
bool sharded_take_result(struct loop *loop);
bool sharded_take_merge(struct loop *loop, struct span merge);
bool sharded_take_pulled(struct loop *loop);

/* The result has been applied, so its lengths are now the state's. */
void sharded_apply_result(struct loop *loop);

/* The first takes the entry out of the incoming state. The second adds it as the state's last. */
bool sharded_take_out(struct loop *loop);
bool sharded_put_in(struct loop *loop, struct state *state);

#endif
