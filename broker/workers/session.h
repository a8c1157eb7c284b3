/* session.h: a worker's session in the step loop, from its HELLO until its channel closes. The
 * worker is admitted once the coordinator accepts its spec, and then gets commands from its
 * mode. */
#ifndef PACE_BROKER_WORKERS_SESSION_H
#define PACE_BROKER_WORKERS_SESSION_H

#include "broker/context.h"

static inline bool session_is_active(const struct session *session)
{
    return session->admitted && !session->ended;
}

/* Whether the worker gets its weights from the servers, rather than keeping a replica. */
static inline bool session_uses_servers(const struct session *session)
{
    return session->mode != NULL && session->mode->has_servers && !session->ps_client.loads_state;
}

/* Tells the worker that its loop is over. */
void session_end(struct broker *broker, struct worker *worker, enum ending ending,
                 const char *reason);

/* Ends the session with an error, and keeps the worker from being restarted. */
void session_refuse(struct broker *broker, struct worker *worker, const char *reason);

void sessions_on_refusal(struct broker *broker, const struct refusal *refusal);
void sessions_on_acceptance(struct broker *broker, struct acceptance acceptance);

/* It borrows from the HELLO. */
struct stream_end session_stream_end(const struct worker *worker);
struct applicant session_applicant(const struct session *session);
void session_open(struct broker *broker, struct worker *worker, const struct mode_ops *mode,
                  struct message *message);
void session_close(struct broker *broker, struct worker *worker);
void session_on_stop(struct broker *broker, struct worker *worker, struct stop stop);

void session_on_thaw(struct broker *broker, struct worker *worker);
void session_on_length(struct broker *broker, struct worker *worker, struct length length);

/* The worker's stream of batches is exhausted. */
void session_on_dry(struct broker *broker, struct worker *worker, struct state_version at);

/* The worker asks to hand its work on. Returns true if it has only now said that it departs for
 * good. */
bool session_on_retire(struct broker *broker, struct worker *worker, struct retire retire);

void session_on_leave(struct broker *broker, struct worker *worker, struct leave leave);
void session_on_progress(struct broker *broker, struct worker *worker, struct progress progress);

/* In async mode: the servers have committed the worker's push of that batch. */
void session_on_commit(struct broker *broker, struct worker *worker, uint64_t batch,
                       struct progress progress);

void sessions_on_plan(struct broker *broker);

/* Admits the worker if the coordinator has accepted its spec. Returns true if it did so now. */
bool session_admit(struct broker *broker, struct worker *worker);

/* Restarts the admitted workers, because the node joins another job. */
void sessions_forget_job(struct broker *broker);

/* Sends the worker the commands that are due. */
void session_advance(struct broker *broker, struct worker *worker);

#endif
