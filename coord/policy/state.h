/* state.h: what the policies remember between events. */
#ifndef PACE_COORD_POLICY_STATE_H
#define PACE_COORD_POLICY_STATE_H

#include "common/proto/message.h"
#include "common/util/strbuf.h"

struct admission {
    bool any_admitted; /* A worker has been in the step loop since `first_admitted_ms`. */
    uint64_t first_admitted_ms;
    uint32_t rollbacks;       /* Their count at that time. Each rollback starts the wait again. */
    uint64_t search_until_ms; /* How long the first worker waits for the folders to be searched. */
};

struct stragglers {
    uint64_t swap_step; /* The step in which a follower last took over from a sole holder. */
    uint32_t swaps;     /* How often that happened in that step. */
};

/* How long each worker of a node takes for a slot, in percent of the middle worker's time. */
struct slowness {
    bool measured[MAX_NODE_WORKERS];
    uint16_t percent[MAX_NODE_WORKERS];
};

struct node_balance {
    struct slowness now, before; /* The second is restored if a change does not help. */
};

struct balance {
    uint64_t look_at_ms, changed_at_ms;
    bool uneven; /* Another assignment has promised to be much better since this time and step. */
    uint64_t uneven_since_ms, uneven_since_step;
    uint32_t changes;
    bool on_trial; /* The last change has yet to beat `step_to_beat_us` with as many holders. */
    uint32_t trial_holders;
    uint64_t step_to_beat_us;
};

/* The workers' own errors in one slot. */
struct failure_count {
    uint64_t step;
    struct range slots;
    uint32_t count;
    uint64_t node;    /* The incarnation on which the first was. */
    bool on_one_node; /* All were on that node. */
    char *first_error;
};

struct poison {
    struct failure_count *slots;
    uint32_t slots_count;
    uint64_t presave_step; /* The step to be saved before it is run again, or NEVER. */
    uint64_t lost_at;      /* The step at which every copy of the state was last lost. */
};

/* The last SECURE of each of a node's workers, and whether its verdict made that worker the leader.
 */
struct node_leavers {
    struct lead_verdict {
        uint64_t serial;
        uint32_t start;
        bool leads;
    } verdicts[MAX_NODE_WORKERS];
};

struct leavers {
    uint64_t left_at; /* The step whose state a worker last had as it left the loop. */
    /* The last worker that was told to lead outside the loop, and the state that it had. */
    uint64_t leader_node;
    uint32_t leader_index;
    struct state_version led_at;
};

/* The workers of a start that may be too few for the job's streams. */
struct admission_ranks {
    uint32_t workers;
    uint64_t since_ms;
};

struct streams {
    bool idle; /* Every worker in the loop has run dry. */
    uint64_t idle_since_ms;
    struct strbuf awaited; /* A rank that may still bring batches, and is not in the loop. */
    bool exhausted;        /* The streams are idle, and no worker is waited for. */
    bool has_heard_state;  /* A worker has reported one, and with it whether it can seek. */
    bool seek;             /* The workers have said that they can go on from a position. */
    bool lack_rank;        /* The next step needs a rank that is not there. */
};

struct open_map;

struct maps {
    struct open_map *open;
    struct message *kept; /* MAPPED messages, oldest first. */
    uint32_t kept_count;
    uint64_t kept_bytes;
};

#endif
