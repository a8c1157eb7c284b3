/* outbox.h: the actions that a state machine asks its driver to carry out, in order. They are how
 * it does I/O. A zeroed outbox is empty. */
#ifndef PACE_COMMON_PROTO_OUTBOX_H
#define PACE_COMMON_PROTO_OUTBOX_H

#include "common/proto/message.h"

enum action_kind {
    /* For these, `bytes` is an encoded message. */
    TO_COORD,
    TO_NODE,   /* From the coordinator. The target is an incarnation. */
    TO_CLIENT, /* The target is the client's id. */
    TO_DATABASE,
    TO_PEER,    /* Between brokers. The target is an incarnation. */
    TO_RELAY,   /* The same, through the coordinator; see common/proto/relay.h. */
    TO_WORKER,  /* The target is worker_channel(). */
    TO_SERVICE, /* The target is the kind of its storage. */
    TO_BROKER,
    /* For these, `bytes` is text. */
    DO_CONNECT,    /* To the target peer, at this address, in place of the older connection. */
    DO_DISCONNECT, /* From the target peer, dropping what is queued. */
    DO_HANG_UP,    /* The same, for one of its connections. */
    DO_REDIAL,     /* Make a new connection to the coordinator. */
    DO_START_WORKER,
    DO_TERMINATE_WORKER,
    DO_KILL_WORKER,
    DO_START_SERVICE, /* For the shared dir, the text is its path. */
    DO_KILL_SERVICE,
    DO_LOG,  /* A line for the operator. The target is its level. */
    DO_EXIT, /* The target is the exit status. The text, if any, is why the job failed. */
};

struct action {
    enum action_kind kind;
    uint64_t target;
    uint32_t connection; /* Which of those to a peer. */
    struct bytes bytes;
    struct span data, rows; /* These hold references. */
    struct action *prev, *next;
};

struct outbox {
    struct action *actions;
    bool out_of_memory; /* An action was lost. */
};

static inline uint64_t worker_channel(uint32_t worker, enum channel_role role)
{
    return (uint64_t)worker * CHANNEL_ROLES + role;
}

void outbox_send(struct outbox *outbox, enum action_kind kind, uint64_t target,
                 const struct message *message);

/* `text` may be NULL. */
void outbox_do(struct outbox *outbox, enum action_kind kind, uint64_t target, const char *text);

void outbox_connect(struct outbox *outbox, uint64_t peer, uint32_t connection, const char *address);
void outbox_hang_up(struct outbox *outbox, uint64_t peer, uint32_t connection);

/* The oldest action, which the caller frees, or NULL. */
struct action *outbox_take(struct outbox *outbox);
void action_free(struct action *action);
void outbox_clear(struct outbox *outbox);

/* The message as its receiver would get it. NULL on failure. */
struct message *action_message(const struct action *action, struct error *error);

static inline const char *action_text(const struct action *action)
{
    return (const char *)action->bytes.data;
}

#endif
