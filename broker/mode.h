/* mode.h: what the broker asks of each way of training.
 *
 * There are three: sync steps (sync/), parameter servers (ps/) and process groups (collective/).
 * All three hear of what concerns the node. A worker's session has one of the first two, and its
 * process groups run beside that. */
#ifndef PACE_MODE_H
#define PACE_MODE_H

#include "broker/event.h"

struct broker;
struct worker;

/* How a worker's process has ended. */
struct worker_exit {
    bool has_left;   /* With status 0, and of its own accord. */
    const char *how; /* Otherwise, as in "was killed". NULL if that concerns nobody else. */
};

/* Any of these may be NULL, but for those that a session needs. */
struct mode_ops {
    void (*on_fence)(struct broker *broker);
    void (*on_plan)(struct broker *broker);
    /* The link has found that `peer` lost something that we sent. */
    void (*on_loss)(struct broker *broker, uint64_t peer);
    void (*on_worker_exit)(struct broker *broker, struct worker *worker, struct worker_exit exit);
    /* This process was not running for that long, which is nobody else's lateness. */
    void (*discount_absence)(struct broker *broker, uint64_t absence_ms);
    void (*trim)(struct broker *broker); /* Gives back memory that is idle. */
    void (*clear)(struct broker *broker);

    /* A session needs the rest. It hears every message, and is false for one that cannot be. */
    bool (*on_session_message)(struct broker *broker, struct worker *worker,
                               struct message *message);
    void (*on_session_close)(struct broker *broker, struct worker *worker);
    void (*send_commands)(struct broker *broker, struct worker *worker);
    /* Whether the next move is the worker's. */
    bool (*is_busy)(const struct broker *broker, const struct worker *worker);
    /* A worker has left the loop, and waits to hear whether it must save. */
    void (*answer_leaver)(struct broker *broker, struct worker *worker);
    /* Has the worker save for a node that leaves. True if that is to be repeated after a pause. */
    bool (*order_exit_save)(struct broker *broker, struct worker *worker);

    const char *impossible; /* Why a worker is refused for a message that cannot be. */
    /* Servers keep the job's state, so a worker's own is not a replica of it. */
    bool has_servers;
};

#endif
