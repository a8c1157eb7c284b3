/* mode.h: the operations in which the worker's loop differs between sync mode, local steps and
 * async mode, and the helpers that they use. */
#ifndef PACE_WORKER_LOOP_MODE_H
#define PACE_WORKER_LOOP_MODE_H

#include "worker/loop/loop.h"

struct loop_mode {
    /* As the functions of these names in loop.h. */
    enum loop_action (*next_step)(struct loop *loop);
    enum loop_action (*next_slot)(struct loop *loop);
    enum loop_action (*next_securing)(struct loop *loop);
    enum loop_action (*next_departing)(struct loop *loop);
    /* All of the worker's slots in this step have been computed. */
    enum loop_action (*on_slots_done)(struct loop *loop);
    void (*on_step_end)(struct loop *loop);
    void (*on_leave)(struct loop *loop); /* May be NULL. */
    bool has_servers;
};

extern const struct loop_mode loop_sync_mode, loop_local_mode, loop_ps_mode;

/* Local steps share these with sync mode. */
enum loop_action loop_sync_next_securing(struct loop *loop);
enum loop_action loop_sync_next_departing(struct loop *loop);
enum loop_action loop_sync_on_slots_done(struct loop *loop);
const struct message *loop_next_command(struct loop *loop); /* NULL if there is none. */
enum loop_action loop_obey_common(struct loop *loop, const struct message *message);

/* Takes from a queued assignment what the program is told when its step begins. */
void loop_preview_assignment(struct loop *loop, const struct assign *assign);

/* Takes the ASSIGN at the head of the inbox, and returns LOOP_WAIT unless that fails. */
enum loop_action loop_obey_assignment(struct loop *loop, bool is_for_open_step);

/* Ends the last step, and says that the worker is back if it was away. */
void loop_come_back(struct loop *loop);

/* Begins the next slot that no contribution covers, or calls `on_slots_done`. */
enum loop_action loop_work(struct loop *loop);

/* Closes the contribution that is being made. False without memory. */
bool loop_close_open(struct loop *loop);
void loop_drop_part(struct loop *loop, struct contribution *part);

/* Waits for the GPU, and tells of any gradient that is not finite. */
void loop_await_gradients(struct loop *loop);

/* In sync mode: hands the closed contributions to the broker or to NCCL. False on failure. */
bool loop_deliver(struct loop *loop);

static inline bool loop_is_thawed(const struct loop *loop)
{
    return loop->layout.spec != loop->spec;
}

void loop_note_loss(struct loop *loop);   /* Takes the loss from the totals. */
void loop_forget_step(struct loop *loop); /* Drops its contributions. */
void loop_finish_step(struct loop *loop);
void loop_arrive(struct loop *loop,
                 struct state_version state); /* The worker has that state now. */

#endif
