/* group_state.h: the state that the files of collective/ share.
 *
 * The world is the ranks of one rank table, and a group is a broker's side of one process group.
 * Each broker with a member in a group hears of every member's calls. So all reach the same verdict
 * on an operation without a vote: whether the calls agree, and whether it can do without a member
 * that has left. */
#ifndef PACE_BROKER_COLLECTIVE_GROUP_STATE_H
#define PACE_BROKER_COLLECTIVE_GROUP_STATE_H

#include "broker/context.h"
#include "broker/transport/messenger.h"
#include "broker/transport/reassembly.h"

#define NO_MEMBER UINT32_MAX

/* A worker's call, until it has been answered. */
struct task {
    struct worker *worker; /* NULL once it has been answered. */
    uint32_t channel;
    uint64_t id, since_ms;
};

struct group_member {
    uint32_t rank, peer_index, slot;
    struct worker *worker; /* NULL unless it is on this node. */
    uint64_t handle;       /* 0 unless that worker has the group open. */
    uint64_t calls;        /* How many collective calls it has made. */
    bool left;             /* It makes no more calls. */
};

/* One member's part in an operation. */
struct member_part {
    bool called, told, contributed;
    struct call call; /* Owns its lists. */
    struct task task;
    struct span input; /* Holds a reference. */
    struct reassembly reassembly;
    uint32_t payloads; /* How many of its payloads are not yet acknowledged. */
};

struct operation {
    uint64_t sequence;
    uint64_t allreduce; /* The sequence of its allreduce, or NEVER if it has none. */
    uint32_t first;     /* The first member to have called. */
    bool settled;       /* Each member has called, or never will. */
    uint32_t callers;   /* How many members have called. */
    char *error;
    struct reassembly reassembly; /* The sum, or a result that all share. */
    struct member_part *parts;    /* By member. */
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
    bool greeted; /* A packet of this group has come from it. */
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
    struct message *heartbeat_reply; /* The reply that holds the rank table. */
    const struct rank_table *rank_table;
    uint32_t own_peer_index; /* A peer index is a node's index in the rank table. */
    bool *departed;          /* By rank: it has exited with status 0. */
    struct messenger messenger;
    struct group *groups;
    struct pool results;
    uint64_t tickets;
};

#endif
