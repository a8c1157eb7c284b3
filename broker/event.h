/* event.h: a broker's configuration, and the events that its driver gives it. */
#ifndef PACE_BROKER_EVENT_H
#define PACE_BROKER_EVENT_H

#include "common/proto/outbox.h"

struct broker_config {
    const char *name, *address; /* Borrowed. The address is the one that peers dial. */
    uint64_t incarnation;
    uint32_t pid;
    uint32_t workers;
    bool shared_memory; /* False if no other process maps the broker's buffers. */
    struct reducer *reducer;
    uint64_t memory; /* The bytes that the node may use, or 0 if that is unknown. */
    uint64_t (*memory_available)(void); /* As in struct pool. */
    uint16_t master_port;
    uint64_t token;         /* What the node's listener requires of callers, or 0. */
    uint64_t largest_chunk; /* Of an allreduce, or 0 for the default. */
    uint64_t log_bytes;     /* The result log's budget, or 0 for the default. */
    uint64_t least_upload;  /* That GPUs share among them, or 0 for the default. */
    uint64_t window;        /* The bytes in flight on all links, or 0 for the default. */
    /* This broker only keeps the coordinator's copy of the checkpoints, and is in no plan. */
    bool archive;
    uint64_t grace_ms; /* How long it may take to leave, or 0 for the default. */
};

enum broker_event_kind {
    ON_TIME,
    ON_COORD_MESSAGE,
    ON_PEER_MESSAGE,
    ON_WORKER_MESSAGE, /* The first on each channel is a HELLO. */
    ON_CHANNEL_CLOSED,
    ON_WORKER_STARTED,
    ON_WORKER_EXITED,    /* It comes after the worker's channels have closed. */
    ON_WORKER_FAILS_JOB, /* The message is a HELLO with a `failure`. */
    ON_WORKER_MUST_FINISH,
    ON_SERVICE_MESSAGE,
    ON_SERVICE_STARTED,
    ON_SERVICE_EXITED,
    ON_MASTER_USED, /* See broker/io/master_port.h. */
    ON_DRAIN,
    ON_TERM,       /* The job's place names the coordinator of `term`, which is now dialled. */
    ON_PEER_BYTES, /* Some bytes of an unfinished message have come from `peer`. */
};

enum exit_kind {
    EXIT_CLEAN,
    EXIT_KILLED, /* By a signal from outside. */
    EXIT_OWN_ERROR,
    EXIT_CANNOT_START,
};

struct broker_event {
    enum broker_event_kind kind;
    uint64_t now_ms;
    uint32_t extra_us;       /* Microseconds beyond `now_ms`. Only measures use them. */
    struct message *message; /* Borrowed. The broker may take a reference. */
    uint64_t peer;
    uint32_t connection; /* Which of the peer's. */
    const struct term *term;
    uint32_t worker;
    enum channel_role role;
    enum storage_kind storage;
    uint32_t pid;
    enum exit_kind exit;
    const char *how;         /* As in "exited with status 3". */
    const char *stderr_tail; /* The last line of the worker's standard error. */
};

#endif
