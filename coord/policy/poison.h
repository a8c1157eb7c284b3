/* poison.h: steps that crash whoever runs them. Such a step is saved before it can take the last
 * copy of the state with it, and a slot that keeps crashing its worker ends the job. */
#ifndef PACE_COORD_POLICY_POISON_H
#define PACE_COORD_POLICY_POISON_H

#include "coord/context.h"

/* Forgets all failures. It also sets up a zeroed struct. */
void poison_clear(struct poison *poison);

/* Counts a worker's death against the slot that it was in. */
void poison_on_worker_death(struct coord *coord, const struct node *node,
                            const struct node_event *node_event);

/* Notes that every live copy of the state is lost. A kill is blamed on no slot, but a step that
 * needs too much memory ends in kills. So if that happens at the same step again, the step is saved
 * first. Once the job resumes right before it, the brokers give up on workers that die without
 * doing a step. */
void poison_on_setback(struct coord *coord, uint64_t base_step);

/* The step at which a plan with this recovery point must pause to save, or NEVER. */
uint64_t poison_presave_step(const struct coord *coord, uint64_t base_step);

/* Names the slot that has failed most, or returns NULL. The caller frees the text. */
char *poison_describe(const struct coord *coord);

/* Whether the job is to fail once the servers' state has been saved. */
bool poison_is_fatal(const struct coord *coord);

void poison_fail_job(struct coord *coord);

/* Fails the job, or asks for a plan that saves first, once a slot has failed too often. */
void poison_advance(struct coord *coord);

#endif
