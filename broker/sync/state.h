/* state.h: the steps of sync mode, and the node's NCCL communicator. */
#ifndef PACE_SYNC_STATE_H
#define PACE_SYNC_STATE_H

#include "broker/allreduce/allreduce.h"

enum { SLOT_TIMES = 7 };

/* How long a worker takes for its slots. */
struct pace {
    uint64_t assigned_at_ms, done_at_ms, pace_ms;
    struct assign done;           /* What it had last delivered in full, at `done_at_ms`. */
    uint64_t slot_us[SLOT_TIMES]; /* A ring of its last steps with slots. */
    uint64_t timed_steps;
};

/* A worker's place in the node's NCCL communicator. */
struct nccl_rank {
    uint32_t nccl_comm, rank;
    bool joined, reducing, aborting;
    bool fatal;
    uint32_t offered; /* Of the slots that it has delivered, those that the NCCL communicator may
                         yet lose. */
    uint32_t host_chunks; /* That it has yet to give. */
    uint32_t
        communicator; /* The NCCL communicator whose communicator it has, which may be disbanded. */
    uint32_t unfinished; /* What its peers had yet to do of the abort at `aborting_since_ms`. */
    uint64_t aborting_since_ms;
};

struct sync_session {
    struct assign assigned;
    uint32_t delivered; /* Slots of that assignment. */
    struct pace pace;
    struct nccl_rank nccl_rank;
};

/* Keeps a worker that has lost its slots from getting others too soon. */
struct backoff {
    bool has_lost_slots;
    uint64_t step;  /* In which it last lost them. */
    uint32_t times; /* That it was late, without a long good spell between. */
    uint64_t until_ms, wait_ms;
};

struct ready_part {
    struct nccl_part part;
    struct span rows; /* Holds a reference. */
};

struct nccl_comm {
    uint32_t number, last_number; /* The first is 0 while there is none. */
    uint32_t size, joined;
    bool named, formed;
    uint64_t since_ms; /* When it began its round. Before it has formed, the step `seen_head`. */
    uint64_t seen_head, join_ms, waited_ms; /* The time that it has to form, and has had. */
    uint64_t form_at_ms, pause_ms;

    struct state_version chosen_for; /* The step and plan that `chosen` is to add up. */
    uint32_t chosen;
    struct ready_part *offers; /* Under the current plan. */
    uint32_t offers_count, offered;
    bool in_reduce;
    uint32_t reduce_plan, reduces, timeouts;
    uint64_t reduce_ms; /* That the last one took. */
};

struct sync_state {
    struct comm *comm; /* NULL while the broker is fenced. Its allreduce n is step n. */
};

#endif
