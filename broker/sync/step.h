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

/* The step that is open or next, the plan's number as its messages have it, and the node's slots in
 * it. With local steps these are the round's. */
static inline uint64_t step_current(const struct broker *broker)
{
    return plan_has_local_steps(broker->plan) ? broker->sync.round.step : broker->head;
}

static inline uint32_t step_plan(const struct broker *broker)
{
    return plan_has_local_steps(broker->plan) ? broker->sync.round.number : broker->plan->number;
}

static inline struct range step_slots(const struct broker *broker)
{
    return plan_has_local_steps(broker->plan) ? broker->sync.round.slots
                                              : broker_planned_slots(broker);
}

void step_assign(struct broker *broker, struct worker *worker);

/* Fills in the rest of an assignment from the plan, and sends it. */
void step_tell_assignment(struct broker *broker, struct worker *worker, struct assign assign);

/* These return false for a message that violates the protocol. */
bool step_on_contribution(struct broker *broker, struct worker *worker,
                          const struct message *message);
bool step_on_early_send(struct broker *broker, const struct worker *worker,
                        const struct message *message);

/* Makes a comm of the plan's nodes. NULL if this node is excluded or nobody has slots. */
struct comm *step_new_comm(const struct broker *broker, struct comm_config config);
void step_advance_comm(struct broker *broker, struct comm *comm);

void step_open_comm(struct broker *broker);
void step_open_local_comm(struct broker *broker, uint32_t id);

/* Gives up the sum of the open step. */
void step_close_comm(struct broker *broker);

/* Advances the allreduce, and logs the results that are complete. */
void step_take_results(struct broker *broker);

/* That of the steps, or with local steps that of the merges. NULL while there is none. */
struct comm *step_comm_with_peers(const struct broker *broker);

void step_on_chunk(struct broker *broker, struct message *message);
void step_on_watermark(struct broker *broker, const struct message *message);

#endif
