/* replica.h: which state each worker has, and giving it the states and results that bring it up to
 * date. */
#ifndef PACE_REPLICA_REPLICA_H
#define PACE_REPLICA_REPLICA_H

#include "broker/workers/session.h"

/* Results that a worker may have on loan without having applied them. */
enum { RESULT_WINDOW = 4 };

static inline bool session_needs_state(const struct session *session)
{
    return session_is_active(session) && !session_uses_servers(session) &&
           (session->replica.holds.plan == 0 || session->replica.needs_snapshot);
}

/* A copy is a whole state of memory, so none is made for a worker that is not taking what it has.
 */
static inline bool session_awaits_state(const struct session *session)
{
    return session_needs_state(session) && !session->away &&
           versions_equal(session->progress.state, session->replica.given);
}

/* Whether the worker has yet to obey an order to end, to copy its state, or to take one on. */
static inline bool replica_has_orders(const struct session *session)
{
    return session->ended || session->saves.snapshots > 0 ||
           !versions_equal(session->progress.state, session->replica.given);
}

/* The worker's own initial weights become the plan's base. */
void replica_initialize(struct broker *broker, struct worker *worker);

/* Sends the worker the node's copy of a state, if that is of use to it. */
void replica_give_state(struct broker *broker, struct worker *worker);

void replica_give_result(struct broker *broker, struct worker *worker,
                         const struct logged_result *entry);

/* Sends the worker states, results and the end. Returns whether it can be given slots. */
bool replica_bring_up_to_date(struct broker *broker, struct worker *worker);

void replica_discard(struct worker *worker);

/* The worker will not train on the state that it has just had. */
void replica_keep_initial_weights(struct worker *worker);

/* The worker has been given weights from the servers. */
void replica_on_weights(struct worker *worker);

void replica_on_admission(const struct broker *broker, struct worker *worker);
void replica_on_progress(struct worker *worker);

/* The worker will apply none of the results that it has been sent, nor save the states they lead
 * to. */
void replica_on_departure(const struct broker *broker, struct worker *worker);

void replicas_add_result(struct broker *broker, struct result result, struct span data,
                         struct span rows);
void replicas_on_plan(struct broker *broker);
void replicas_init(struct broker *broker);
void replicas_clear(struct broker *broker);

#endif
