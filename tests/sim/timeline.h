/* timeline.h: the words in which scenarios are written.
 *
 * A scenario is a situation that random faults seldom bring about. It sets up a cluster and strikes
 * at chosen moments. Then the job runs to its end under the simulator's usual checks. The seed only
 * varies the timing. */
#ifndef TEST_TIMELINE_H
#define TEST_TIMELINE_H

#include "tests/sim/sim.h"

/* Runs the cluster until the scenario's next moment. If that never comes, the scenario is at fault,
 * and the mutation check does not count it as a finding. */
#define REACH(condition) RUN_UNTIL(condition, "the scenario never reached")

/* The same, for what the cluster owes. */
#define EXPECT(condition) RUN_UNTIL(condition, "the job ended before")

#define RUN_UNTIL(condition, complaint)                                                            \
    while (!(condition))                                                                           \
    step_or_fail(sim, complaint ": " #condition)

void step_or_fail(struct sim *sim, const char *complaint);

/* The job must not end meanwhile. */
void pass(struct sim *sim, uint64_t ms);

/* `layout` has a digit for each node: its number of workers. */
void start(struct sim *sim, const char *layout);

/* The same, but the last node joins at that step. Until then its broker waits for the coordinator,
 * so nothing has gone wrong. */
void join_late(struct sim *sim, const char *layout, uint64_t step);

/* Since the last strike. */
bool said(const struct sim *sim, const char *text);
uint64_t saved_step(const struct sim *sim);
uint64_t step_of(const struct sim_node *node);
bool has_slots(const struct sim_node *node);

/* The time in which the job must end begins again. */
void strike(struct sim *sim, const char *what, const char *whom);

/* One of faults.c. */
void inflict(struct sim *sim, const char *fault, struct sim_node *node);
void silence(struct sim *sim, struct sim_node *node);
void reconnect(struct sim *sim, struct sim_node *node);
void restart_coord(struct sim *sim);
void stop(struct sim *sim);

/* At the next moment at which it computes beside another. */
void damage(struct sim *sim, struct sim_node *node);

/* For good, as a program does that has nothing more to do. */
void end_worker(struct sim *sim, struct sim_node *node);

/* So that the job outlasts the time-outs that a scenario is about. */
void slow_down(struct sim *sim);

#endif
