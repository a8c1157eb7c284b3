/* groups.h: the messages of process groups, from workers to their broker and between brokers.
 *
 * A *rank* is a worker's number in the job, and a *member* is its number in one group. A *task* is
 * one operation in flight. */
#ifndef PACE_COMMON_PROTO_GROUPS_H
#define PACE_COMMON_PROTO_GROUPS_H

#include "common/proto/call.h"
#include "common/proto/ps.h"

enum {
    /* For one worker: operations in flight, and open groups. */
    MAX_TASKS = 256,
    MAX_GROUPS = 1024,
};

/* The worker chooses group handles and task numbers, from 1 up. */
struct open {
    uint64_t handle;
    uint32_t world_size; /* The world size that the worker was started with. */
    uint64_t *ranks;     /* The members' ranks. */
    uint32_t ranks_count;
};

struct close {
    uint64_t handle;
    const char *reason; /* If there is a reason, the group fails for every member. */
};

/* Starts an operation. The message's data is its input. */
struct submit {
    uint64_t handle, task;
    struct call call;
};

/* Ends an operation. The message's data is its result. */
struct done {
    uint64_t task;
    const char *error;
    uint32_t source; /* For a receive, who sent it. */
    uint32_t ranks;  /* For a collective, how many took part. */
};

/* For deadlock detection: the worker can make no call until this task is done. 0 withdraws that. */
struct stuck {
    uint64_t task;
};

/* The task of a worker that is stuck because it has MAX_TASKS in flight. */
#define ANY_TASK UINT64_MAX

enum packet_kind {
    PACKET_ACK,   /* Only `acked`. It has no number. */
    PACKET_OPEN,  /* `ranks` */
    PACKET_CALLS, /* `sequence`, `calls`, `low_watermark` */
    /* Member `from` has left the group. With no group, rank `from` has left the job. */
    PACKET_LEFT,
    PACKET_FAILED, /* `text`. With no group, every group has failed. */
    /* Bytes of a data-movement collective for member `to`: `sequence`, `from`, `offset` */
    PACKET_DATA,
    /* Point-to-point, between members `from` and `to`. The `sequence` is the sender's ticket. */
    PACKET_OFFER, /* One of `calls` */
    PACKET_ACCEPT,
    PACKET_SENT, /* The bytes, at `offset`. */
    /* Deadlock detection. The first says that rank `from` is stuck in task `sequence`. The second
     * answers that rank `to` is stuck too, in the operation `text`, waiting for it. */
    PACKET_STUCK,
    PACKET_STUCK_TOO,
    PACKET_RPC, /* For async mode, not for a group: one of `rpcs`, and its `offset`. */
};

struct member_call {
    uint32_t member;
    struct call call;
};

/* Which of a broker's messengers a packet is for. */
struct packet_address {
    bool of_group;  /* True for the process groups' messenger, and false for async mode's. */
    uint64_t world; /* For process groups, the digest of their rank table. */
};

/* A message of the reliable, ordered stream between brokers; see broker/transport/messenger.h. */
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
