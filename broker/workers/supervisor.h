/* supervisor.h: when workers' processes are started, started again and ended. */
#ifndef PACE_WORKERS_SUPERVISOR_H
#define PACE_WORKERS_SUPERVISOR_H

#include "broker/context.h"

void supervisor_init(struct broker *broker);
void supervisor_clear(struct broker *broker);
enum worker_state supervisor_state(const struct broker *broker, const struct worker *worker);
void supervisor_on_start(struct broker *broker, struct worker *worker, uint32_t pid);
struct worker_exit supervisor_on_exit(struct broker *broker, struct worker *worker,
                                      const struct broker_event *event);
void supervisor_begin_generation(struct worker *worker);

/* Kills the worker, which uses up none of its restarts. */
void supervisor_restart(struct broker *broker, struct worker *worker);

/* The same, so that it has initial weights again. */
void supervisor_start_over(struct broker *broker, struct worker *worker);

void supervisor_kill_in_abort(struct broker *broker, struct worker *worker);
void supervisor_kill_as_hung(struct broker *broker, struct worker *worker);

/* Once every worker has gone, starts one to save that step, unless that has been tried. */
void supervisor_start_saver(struct broker *broker, uint64_t step);

void supervisor_advance(struct broker *broker);

#endif
