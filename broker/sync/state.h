/* state.h: the steps of sync mode, and the node's NCCL communicator. */
#ifndef PACE_BROKER_SYNC_STATE_H
#define PACE_BROKER_SYNC_STATE_H

#include "broker/allreduce/allreduce.h"

enum { SLOT_TIMES = 7 };

/* How long a worker takes for its slots. */
struct pace {
    uint64_t assigned_at_ms, done_at_ms, pace_ms;
    struct assign done; /* The assignment that it last delivered in full, at `done_at_ms`. */
    uint64_t slot_ns[SLOT_TIMES]; /* A ring of the time per slot in its latest steps. */
    uint64_t timed_steps;
};

/* A worker's place in the node's NCCL communicator. */
struct nccl_rank {
    uint32_t nccl_comm, rank;
    bool joined, computing, reducing, aborting;
    bool fatal;
    bool has_part; /* Of the result that is being uploaded. */
    /* Delivered slots that are only on its GPU, and are owed again after an abort. */
    uint32_t ready_slots;
    uint32_t host_chunks; /* Chunks that it has yet to copy to the host. */
    /* The number of the communicator that the worker still has, which the broker may have
     * aborted. */
    uint32_t communicator;
    /* How much of the abort its peers had left to do at `aborting_since_ms`. */
    uint32_t unfinished;
    uint64_t aborting_since_ms;
};

/* A worker's part in its node's local steps. */
struct round_part {
    bool owes_delta;
    struct range slots;           /* Empty unless it is a member. */
    struct range node_slots;      /* In its last round. */
    uint32_t asks, asks_at_order; /* See struct ask_merge. */
};

struct sync_session {
    struct assign assigned;
    uint32_t delivered; /* How many slots of that assignment it has delivered. */
    struct pace pace;
    struct nccl_rank nccl_rank;
    struct round_part round;
};

/* Keeps a worker that has lost its slots from getting others too soon. */
struct backoff {
    bool has_lost_slots;
    uint64_t step;  /* The step in which it last lost them. */
    uint32_t times; /* How often it has been benched since its record was last clean. */
    uint64_t until_ms, wait_ms;
};

struct ready_part {
    struct nccl_part part;
    struct span rows; /* Holds a reference. */
};

/* What the deadline of one kind of NCCL call follows from. */
struct nccl_history {
    uint32_t finished; /* On this communicator. */
    uint32_t timeouts; /* In a row. */
    uint64_t last_ms;
};

struct nccl_comm {
    uint32_t number, last_number; /* `number` is 0 while there is no communicator. */
    uint32_t size, joined;
    bool named, formed;
    /* When the reduction or the upload began. While it forms, when the head reached `seen_head`. */
    uint64_t since_ms;
    /* It may take `join_ms` to form, and has had `waited_ms`. */
    uint64_t seen_head, join_ms, waited_ms;
    uint64_t form_at_ms, pause_ms;

    struct state_version chosen_for; /* The step and plan for which `chosen` was decided. */
    uint32_t chosen;
    struct ready_part
        *ready_parts; /* The contributions that are ready on the GPUs, under this plan. */
    uint32_t ready_parts_count, ready_slots;
    bool in_reduction;
    uint32_t reduce_plan;
    struct nccl_history sums, gathers;
    /* The last result whose sum these ranks copied to the host, and the one that they are
     * uploading. The plan is 0 for none. */
    struct state_version copied, uploading;
};

struct round {
    struct range slots;
    uint64_t step;       /* The steps whose results the members have been given. */
    uint64_t node_steps; /* All that this node has ever done. */
    bool has_open_step;
    /* Stands for the plan in the steps' messages. It rises when the members change. */
    uint32_t number, members;
    uint64_t began_ms, assigned_at_ms;
    uint64_t step_us; /* How long a step has lately taken. */
    bool is_leaving;
    uint64_t hold_until_ms; /* See round_holds_leavers(). 0 if it does not. */
};

struct merge {
    struct comm *comm; /* NULL while the broker is fenced. */
    uint64_t sequence; /* Counts the plan's merges. */
    enum { MERGE_IDLE, MERGE_ORDERED, MERGE_SUMMING } stage;
    uint32_t number, sender; /* Of the last order. */
    /* The step that this node's part reaches, and the furthest of another's. 0 for none. */
    uint64_t step, heard_step;
    bool overlaps;
    uint64_t tell_at_ms;
    /* As in comm_note_rounding(), for this merge and the last. They hold references. */
    struct span excess, last_excess;
    double last_weight;
};

struct sync_state {
    /* NULL while the broker is fenced. Its allreduce n is step n. With local steps it has only this
     * node. */
    struct comm *comm;
    struct round round;
    struct merge merge;
};

#endif
