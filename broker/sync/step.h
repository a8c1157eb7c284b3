/* step.h: one step of sync mode on this node. Slots are assigned to the workers, their
 * contributions go into the plan's allreduce, and its result goes into the result log. */
#ifndef PACE_BROKER_SYNC_STEP_H
#define PACE_BROKER_SYNC_STEP_H

#include "broker/context.h"

/* Whether the worker accepts its latest assignment, and so may be inside the step after `state`. */
static inline bool session_enters_step_after(const struct session *session,
                                             struct state_version state)
{
    return versions_equal(session->sync.assigned.state, state) && !session->dry &&
           (session->length == 0 || state.step < session->length) &&
           !stop_forbids(session->stop, &session->sync.assigned);
}

static inline bool session_was_assigned(const struct session *session,
                                        const struct contribute *what)
{
    return what->plan == session->sync.assigned.plan &&
           versions_equal(what->state, session->sync.assigned.state) &&
           range_contains(session->sync.assigned.slots, what->slots);
}

void step_assign(struct broker *broker, struct worker *worker);

/* These return false for a message that violates the protocol. */
bool step_on_contribution(struct broker *broker, struct worker *worker,
                          const struct message *message);
bool step_on_early_send(struct broker *broker, const struct worker *worker,
                        const struct message *message);

/* Opens the new plan's comm, unless this node is excluded or nobody has slots. */
void step_open_comm(struct broker *broker);

/* Advances the allreduce, and logs the results that are complete. */
void step_take_results(struct broker *broker);

void step_on_chunk(struct broker *broker, struct message *message);
void step_on_watermark(struct broker *broker, const struct message *message);

#endif
