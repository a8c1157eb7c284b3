/* supervisor.h: the supervision of workers' processes: when each is started, restarted, given up
 * and ended. broker/io/children.h carries that out. */
#ifndef PACE_BROKER_WORKERS_SUPERVISOR_H
#define PACE_BROKER_WORKERS_SUPERVISOR_H

#include "broker/context.h"

void supervisor_init(struct broker *broker);
void supervisor_clear(struct broker *broker);
enum worker_state supervisor_state(const struct broker *broker, const struct worker *worker);
void supervisor_on_start(struct broker *broker, struct worker *worker, uint32_t pid);
void supervisor_on_must_finish(struct broker *broker, struct worker *worker);

/* Decides whether the worker is restarted. Returns what the modes need to know of its exit. */
struct worker_exit supervisor_on_exit(struct broker *broker, struct worker *worker,
                                      const struct broker_event *event);

void supervisor_begin_generation(struct worker *worker);

/* Kills the worker, to be restarted. That uses up none of its allowed restarts. */
void supervisor_restart(struct broker *broker, struct worker *worker);

/* These do the same, each for a reason of its own. The first is for a worker that must have its
 * initial weights again. */
void supervisor_start_over(struct broker *broker, struct worker *worker);

/* Restarts a worker with a session whose own stream is not the one that the job needs now. */
void supervisor_check_stream(struct broker *broker, struct worker *worker);

/* What a spare has read says nothing about the ranks that it may get. */
void supervisor_on_new_ranks(struct broker *broker);
void supervisor_kill_in_abort(struct broker *broker, struct worker *worker);
void supervisor_kill_as_hung(struct broker *broker, struct worker *worker);

/* Once every worker has gone, starts one to save the servers' state at that step, unless that has
 * been tried. */
void supervisor_start_saver(struct broker *broker, uint64_t step);

void supervisor_advance(struct broker *broker);

#endif
