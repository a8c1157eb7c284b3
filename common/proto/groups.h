/* groups.h: what workers and brokers say of groups and their operations.
 *
 * A *rank* is a worker's number in the job, and a *member* its number in one group. */
#ifndef PACE_COMMON_PROTO_GROUPS_H
#define PACE_COMMON_PROTO_GROUPS_H

#include "common/proto/call.h"
#include "common/proto/ps.h"

enum {
    /* For one worker: operations in flight, and open groups. */
    MAX_TASKS = 256,
    MAX_GROUPS = 1024,
};

/* The worker chooses handles and tasks' numbers, from 1 up. */
struct open {
    uint64_t handle;
    uint32_t world_size; /* That the worker was started with. */
    uint64_t *ranks;     /* Of the members. */
    uint32_t ranks_count;
};

struct close {
    uint64_t handle;
    const char *reason; /* With one, the group fails for every member. */
};

/* Comes with the input. */
struct submit {
    uint64_t handle, task;
    struct call call;
};

/* Comes with the result. */
struct done {
    uint64_t task;
    const char *error;
    uint32_t source; /* Of what was received. */
};

/* The worker can make no call until this task is done. With 0, it can again. */
struct stuck {
    uint64_t task;
};

/* As that task: it has MAX_TASKS in flight, and waits to start another. */
#define ANY_TASK UINT64_MAX

enum packet_kind {
    PACKET_ACK,    /* Only `taken`. It has no number. */
    PACKET_OPEN,   /* `ranks` */
    PACKET_CALLS,  /* `sequence`, `calls`, `low_watermark` */
    PACKET_LEFT,   /* Member `from` has left the group, or with no group rank `from` the job. */
    PACKET_FAILED, /* `text`. With no group, every one has. */
    PACKET_DATA,   /* A move's bytes for member `to`: `sequence`, `from`, `offset` */
    /* Between members `from` and `to`. The `sequence` is the sender's ticket. */
    PACKET_OFFER, /* One of `calls` */
    PACKET_ACCEPT,
    PACKET_SENT, /* The bytes, at `offset`. */
    /* Rank `from` is stuck in task `sequence`. The answer: so is rank `to`, in `text`, for it. */
    PACKET_STUCK,
    PACKET_STUCK_TOO,
    PACKET_RPC, /* Of async mode, and no group's: one of `rpcs`, and its `offset`. */
};

struct member_call {
    uint32_t member;
    struct call call;
};

/* Which of a broker's messengers a packet is for. */
struct packet_address {
    bool of_group;  /* That of the process groups, and not that of async mode. */
    uint64_t world; /* For those, the digest of their rank table. */
};

/* Between brokers; see broker/transport/messenger.h. */
struct packet {
    struct packet_address address;
    uint64_t number, acked;
    enum packet_kind kind;
    uint64_t group, sequence;
    uint32_t from, to;
    uint64_t offset, low_watermark;
    uint64_t *ranks;
    uint32_t ranks_count;
    struct member_call *calls;
    uint32_t calls_count;
    const char *text;
    struct rpc *rpcs;
    uint32_t rpcs_count;
};

extern const struct schema open_schema, close_schema, submit_schema, done_schema, stuck_schema,
    packet_schema;

#endif
