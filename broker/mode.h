/* mode.h: the interface between the broker and each kind of training.
 *
 * There are three modes: sync steps (sync/), parameter servers (ps/) and process groups
 * (collective/). All three get the node's events. A worker's session belongs to one of the first
 * two, and its process groups run beside that session. */
#ifndef PACE_BROKER_MODE_H
#define PACE_BROKER_MODE_H

#include "broker/event.h"

struct broker;
struct worker;

/* How a worker's process has ended. */
struct worker_exit {
    bool has_left;   /* It exited with status 0, of its own accord. */
    const char *how; /* Otherwise as in "was killed", or NULL if no other rank need know. */
};

/* Any operation may be NULL, except those that a session needs. */
struct mode_ops {
    void (*on_fence)(struct broker *broker);
    void (*on_plan)(struct broker *broker);
    /* `peer` has lost something that we sent, so the mode must repeat what it may still need. */
    void (*on_loss)(struct broker *broker, uint64_t peer);
    void (*on_worker_exit)(struct broker *broker, struct worker *worker, struct worker_exit exit);
    /* This process was frozen for that long, which must not count against any deadline. */
    void (*discount_absence)(struct broker *broker, uint64_t absence_ms);
    void (*trim)(struct broker *broker); /* Frees idle memory. */
    void (*clear)(struct broker *broker);

    /* A mode with sessions needs the operations from here on. This one gets every message of the
     * worker, and returns false for one that violates the protocol. */
    bool (*on_session_message)(struct broker *broker, struct worker *worker,
                               struct message *message);
    void (*on_session_close)(struct broker *broker, struct worker *worker);
    void (*send_commands)(struct broker *broker, struct worker *worker);
    /* Whether the broker is waiting for the worker, rather than the worker for the broker. */
    bool (*is_busy)(const struct broker *broker, const struct worker *worker);
    /* A worker has left the loop, and waits to hear whether it must save. */
    void (*answer_leaver)(struct broker *broker, struct worker *worker);
    /* Orders an exit save, since the node or the worker must leave. Returns true if the order is to
     * be repeated after a pause. */
    bool (*order_exit_save)(struct broker *broker, struct worker *worker);

    /* The reason with which a worker is refused for a protocol violation. */
    const char *refusal_reason;
    /* Servers keep the job's state, so a worker's own is not a replica of it. */
    bool has_servers;
};

#endif
