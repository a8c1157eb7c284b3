/* world.h: the state of the workers' groups, and what the files that run them offer each other.
 *
 * The *world* is the ranks of one rank table, and a *group* is a broker's side of one group. Each
 * broker with a member in a group hears of every member's calls, and so judges each operation alone
 * and alike: whether the calls agree, and whether it can do without a member that has left. */
#ifndef PACE_BROKER_COLLECTIVE_WORLD_H
#define PACE_BROKER_COLLECTIVE_WORLD_H

#include "broker/core.h"
#include "broker/transport/messenger.h"

#define NO_MEMBER UINT32_MAX

/* A worker's call, until it has been answered. */
struct task {
    struct worker *worker; /* NULL from then on. */
    uint32_t channel;
    uint64_t id, since_ms;
};

struct group_member {
    uint32_t rank, peer_index, slot;
    struct worker *worker; /* If it is on this node. */
    uint64_t handle;       /* While that worker has the group open. */
    uint64_t calls;        /* For the whole group, so far. */
    bool left;             /* It makes no more. */
};

/* One member's part in an operation. */
struct part {
    bool called, told, contributed;
    struct call call; /* Owns its lists. */
    struct task task;
    struct span input; /* Holds a reference. */
    struct reassembly reassembly;
    uint32_t payloads; /* Still on their way. */
};

struct operation {
    uint64_t sequence;
    uint64_t allreduce; /* The number of its sum, or NEVER if it has none. */
    uint32_t first;     /* The first member to have called. */
    bool settled;       /* Each member has called, or never will. */
    char *error;
    struct reassembly reassembly; /* The sum, or a result that all share. */
    struct part *parts;           /* By member. */
    struct operation *prev, *next;
};

/* A send or a receive, or the offer of a send at the receiver's broker. */
struct p2p_request {
    uint32_t member;
    struct call call; /* A receive's peer becomes the sender once it is matched. */
    uint64_t ticket;
    bool matched;
    struct task task;
    struct reassembly reassembly; /* For a send, its data. */
    struct p2p_request *prev, *next;
};

/* A node with members. */
struct group_node {
    uint32_t peer_index;
    bool greeted; /* Its OPEN has come. */
};

struct group {
    uint64_t id;
    struct group_member *members;
    uint32_t members_count;
    uint32_t *locals; /* The members on this node. */
    uint32_t locals_count;
    struct group_node *nodes;
    uint32_t nodes_count;
    char *failure;

    struct comm *comm;
    struct operation *operations; /* In order. No member is more than MAX_TASKS ahead. */
    uint64_t operations_made, allreduces_made;
    uint64_t tell_at_ms;
    struct p2p_request *sends, *offers, *receives;
    struct group *prev, *next;
};

struct world {
    struct message *heartbeat_reply; /* That has the rank table. */
    const struct rank_table *rank_table;
    uint32_t own_peer_index; /* Boxes are numbered as the rank table's nodes. */
    bool *departed;          /* By rank: it has exited with status 0. */
    struct messenger messenger;
    struct group *groups;
    struct pool results;
    uint64_t tickets;
};

/* world.c */
uint32_t world_peer_index_of(const struct world *world, uint32_t rank);
uint32_t world_rank_of(const struct broker *broker, const struct worker *worker);
struct strbuf world_name(const struct world *world, uint32_t rank); /* As in "n0.1". */
struct group *world_group(const struct world *world, uint64_t id);  /* Or NULL. */

/* These do nothing if it has been answered. */
void task_finish(struct broker *broker, struct task *task, struct span result, uint32_t source);
void task_fail(struct broker *broker, struct task *task, const char *error);

/* group.c. NULL unless the ranks are a group with a member here. */
struct group *group_new(struct broker *broker, uint64_t id, const uint64_t *ranks, uint32_t count);
void group_free(struct broker *broker, struct group *group,
                const char *reason); /* For its tasks. */
void group_on_packet(struct broker *broker, struct group *group, uint32_t peer_index,
                     const struct packet *packet, struct span data);
void group_leave(struct broker *broker, struct group *group, uint32_t member);
void group_advance(struct broker *broker, struct group *group); /* May free it. */

/* For every member, and for good. */
void group_fail(struct broker *broker, struct group *group, const char *reason);
void group_fail_on_disagreement(struct broker *broker, struct group *group, const char *what,
                                const struct member_call *one, const struct member_call *other);
struct strbuf group_explain_absence(const struct broker *broker, const struct group *group,
                                    const struct call *call, uint32_t member);

/* To each node of the group, and to this one only if `own_too`. */
void group_tell(struct broker *broker, const struct group *group, struct packet packet,
                bool own_too);
uint32_t group_member_of(const struct group *group, uint32_t rank); /* Or NO_MEMBER. */

/* Copies a fragment of a result of `size` bytes. Without memory, the group fails. */
void group_fill(struct broker *broker, struct group *group, struct reassembly *reassembly,
                uint64_t size, uint64_t offset, struct span fragment);

/* operations.c: operations of the whole group. */
void collective_submit(struct broker *broker, struct group *group, uint32_t member,
                       const struct message *message, struct task task);
void collective_on_calls(struct broker *broker, struct group *group, uint32_t peer_index,
                         const struct packet *packet);
void collective_on_data(struct broker *broker, struct group *group, const struct packet *packet,
                        struct span data);
void collective_on_confirmed(struct group *group, const struct packet *header);
void collective_tell_calls(struct broker *broker, struct group *group); /* Any held back. */
void collective_advance(struct broker *broker, struct group *group);
void collective_clear(struct broker *broker, struct group *group, const char *reason);

/* p2p.c: sends and receives. */
void p2p_submit(struct broker *broker, struct group *group, uint32_t member,
                const struct message *message, struct task task);
void p2p_on_packet(struct broker *broker, struct group *group, const struct packet *packet,
                   struct span data);
void p2p_on_confirmed(struct broker *broker, struct group *group, const struct packet *header);
void p2p_advance(struct broker *broker, struct group *group);
void p2p_clear(struct broker *broker, struct group *group, const char *reason);

/* deadlock.c: who waits for whom. */
void deadlock_on_packet(struct broker *broker, uint32_t peer_index, const struct packet *packet);
void deadlock_advance(struct broker *broker, struct worker *worker);

#endif
