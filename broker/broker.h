/* broker.h: a node's decisions, as a state machine: events in, actions out.
 *
 * It has no socket, clock, thread or file, so equal histories give equal actions. */
#ifndef PACE_BROKER_BROKER_H
#define PACE_BROKER_BROKER_H

#include "common/proto/outbox.h"

struct broker_config {
    const char *name, *address; /* Borrowed. The address is the one that peers dial. */
    uint64_t incarnation;
    uint32_t pid;
    uint32_t workers;
    bool shared_memory; /* False where no other process maps its buffers. */
    struct reducer *reducer;
    uint64_t memory;                    /* That the node may use, or 0 if that is unknown. */
    uint64_t (*memory_available)(void); /* As in struct pool. */
    uint16_t master_port;
    uint64_t token;         /* That its listener asks for, or 0. */
    uint64_t largest_chunk; /* 0 for the usual. */
    uint64_t log_bytes;     /* The same. */
    uint64_t window;        /* The same. */
    bool archive; /* It only keeps the coordinator's copy of the checkpoints, and is in no plan. */
};

enum broker_event_kind {
    ON_TIME,
    ON_COORD_MESSAGE,
    ON_PEER_MESSAGE,
    ON_WORKER_MESSAGE, /* The first on each link is its HELLO. */
    ON_CHANNEL_CLOSED,
    ON_WORKER_STARTED,
    ON_WORKER_EXITED, /* After its links have closed. */
    ON_SERVICE_MESSAGE,
    ON_SERVICE_STARTED,
    ON_SERVICE_EXITED,
    ON_MASTER_USED, /* See master_port.h. */
    ON_DRAIN,
    ON_PEER_BYTES, /* A part of a message has come from `peer`. */
};

enum exit_kind {
    EXIT_CLEAN,
    EXIT_KILLED, /* From outside. */
    EXIT_OWN_ERROR,
    EXIT_CANNOT_START,
};

struct broker_event {
    enum broker_event_kind kind;
    uint64_t now_ms;
    uint32_t and_us;         /* Beyond that. Only measures use it. */
    struct message *message; /* Borrowed. The broker may take a reference. */
    uint64_t peer;
    uint32_t worker;
    enum channel_role role;
    enum storage_kind storage;
    uint32_t pid;
    enum exit_kind exit;
    const char *how;        /* As in "exited with status 3". */
    const char *last_words; /* The end of its standard error. */
};

struct broker;

/* Every action goes to `outbox`. */
struct broker *broker_new(const struct broker_config *config, struct outbox *outbox);
void broker_free(struct broker *broker);

/* Returns the time by which it wants the next event. */
uint64_t broker_step(struct broker *broker, const struct broker_event *event);

/* What a worker is started with. */
struct launch {
    uint32_t threads; /* That it must have, or 0 for any. */
    struct ranking ranking;
    const struct rank_table *rank_table; /* Valid until the next event. */
    uint32_t restarts, max_restarts;
    uint64_t job_id;
    bool async;
};

/* What a peer of the plan asks of callers, or 0. */
uint64_t broker_peer_token(const struct broker *broker, uint64_t incarnation);

struct launch broker_launch(const struct broker *broker, uint32_t worker);

/* Answers a request, but for the clocks. The caller frees the intervals. */
void broker_trace(const struct broker *broker, struct trace *trace);

/* Whether rank 0 is this node's, and has gone for good before any worker came to a step loop. */
bool broker_has_lost_master(const struct broker *broker);

#endif
