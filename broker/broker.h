/* broker.h: the broker, which is the daemon of one node. It supervises the workers, runs the node's
 * side of each allreduce, and saves and serves state.
 *
 * It is a state machine: events go in, and actions come out. It has no socket, clock, thread or
 * file, so equal histories give equal actions. broker/io/main.c drives it. */
#ifndef PACE_BROKER_BROKER_H
#define PACE_BROKER_BROKER_H

#include "broker/event.h"

struct broker;

/* Every action goes to `outbox`. */
struct broker *broker_new(const struct broker_config *config, struct outbox *outbox);

void broker_free(struct broker *broker);

/* Applies one event. If no other comes by the time that it returns, give it an ON_TIME. */
uint64_t broker_step(struct broker *broker, const struct broker_event *event);

/* What a worker is started with. */
struct launch {
    uint32_t threads; /* The number of compute threads that it must use, or 0 for any. */
    struct ranking ranking;
    const struct rank_table *rank_table; /* Valid until the next event. */
    uint32_t restarts, max_restarts;
    uint64_t job_id;
    bool async, may_merge;
    uint32_t local_steps;
    bool leader; /* Until its first step. */
};

/* What the coordinator has last said of the job's first start. */
struct job_beginning broker_job_beginning(const struct broker *broker);

/* Returns the token that a peer's listener requires of callers, or 0. */
uint64_t broker_peer_token(const struct broker *broker, uint64_t incarnation);

struct launch broker_launch(const struct broker *broker, uint32_t worker);

/* Fills in a trace request, except for its clocks. The caller frees the intervals. */
void broker_trace(const struct broker *broker, struct trace *trace);

/* Whether rank 0, which serves a script's store at MASTER_PORT, was on this node and has gone for
 * good. Never true for a job that uses Paceline's step loop. */
bool broker_has_lost_master(const struct broker *broker);

struct coord_contact broker_coord_contact(const struct broker *broker);

#endif
