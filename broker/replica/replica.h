/* replica.h: tracks the version of each worker's replica, and brings it up to date.
 *
 * A joiner gets its state in replica_bring_up_to_date(): first a whole state, and then the results
 * since, which it replays. catch_up.h fetches both, donor.h serves them, and readiness.h says when
 * the joiner may have slots. */
#ifndef PACE_BROKER_REPLICA_REPLICA_H
#define PACE_BROKER_REPLICA_REPLICA_H

#include "broker/workers/session.h"

/* How many results a worker may have been sent and not yet applied. */
enum { RESULT_WINDOW = 4 };

static inline bool session_needs_state(const struct session *session)
{
    return session_is_active(session) && !session_uses_servers(session) &&
           (session->replica.holds.plan == 0 || session->replica.needs_snapshot);
}

/* Whether the worker needs a state, and is ready for one. A copy is costly, so none is made for a
 * worker that has yet to apply what it was sent. */
static inline bool session_awaits_state(const struct session *session)
{
    return session_needs_state(session) && !session->away &&
           versions_equal(session->progress.state, session->replica.given);
}

/* Whether the worker has yet to obey an order to end, to snapshot its state, or to load or apply
 * one. */
static inline bool replica_has_orders(const struct session *session)
{
    return session->ended || session->saves.snapshots > 0 ||
           !versions_equal(session->progress.state, session->replica.given);
}

/* Makes the worker's own initial weights the plan's base. A worker that has had a state is
 * restarted. */
void replica_initialize(struct broker *broker, struct worker *worker);

/* Sends the worker the node's copy of a state, if that is of use to it. */
void replica_give_state(struct broker *broker, struct worker *worker);

void replica_give_result(struct broker *broker, struct worker *worker,
                         const struct logged_result *entry);

/* Sends the worker the states, results and ending that it is due. Returns whether it may be
 * assigned slots. */
bool replica_bring_up_to_date(struct broker *broker, struct worker *worker);

/* Marks the worker's state as invalid, so that it needs a new one. */
void replica_discard(struct worker *worker);

/* Records that the worker will not train on its initial weights, so that it can supply them
 * again. */
void replica_keep_initial_weights(struct worker *worker);

/* Records that the worker has been given weights from the servers. */
void replica_on_weights(struct worker *worker);

void replica_on_admission(const struct broker *broker, struct worker *worker);
void replica_on_progress(struct worker *worker);
void replica_on_upload(struct worker *worker, struct state_version result);

/* Records that the worker will neither apply the results that it has been sent, nor save their
 * states. */
void replica_on_departure(const struct broker *broker, struct worker *worker);

void replicas_add_result(struct broker *broker, struct result result, struct span data,
                         struct span rows);
void replicas_on_plan(struct broker *broker);
void replicas_init(struct broker *broker);
void replicas_clear(struct broker *broker);

/* The digest of the frozen tensors that a state for this worker may leave out, or 0. */
uint64_t replica_has_frozen(const struct session *session);

/* Every node has had the results up to this step. Drops those that no worker here needs any more,
 * so that the next sum can have their memory. */
void replicas_drop_applied(struct broker *broker, uint64_t step);

#endif
