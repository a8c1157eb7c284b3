/* state.h: which state each worker has, and the states and results that are on their way. */
#ifndef PACE_BROKER_REPLICA_STATE_H
#define PACE_BROKER_REPLICA_STATE_H

#include "broker/transport/transfer.h"

struct logged_result {
    struct result result;
    struct span data, rows; /* These hold references. */
    struct logged_result *prev, *next;
};

struct result_log {
    struct logged_result *entries; /* Oldest first. There may be gaps. */
    uint32_t count;
    uint64_t bytes;
    uint64_t usual_bytes; /* Its budget, or 0 for the default. */
};

/* A follower's progress in catching up. */
struct lag_tracker {
    uint64_t since_ms, lag; /* When the lag was last measured, and what it was. */
    bool copied;            /* It has had a copy of the state. */
};

/* One worker's copy of the job's state. */
struct replica {
    bool has_had_state;
    struct state_version given; /* The worker's state once it has obeyed what it has been sent. */
    struct state_version holds; /* The same while that is valid. Otherwise its plan is 0. */
    struct state_version uploaded; /* The next result, if that is on its GPU already. */
    bool loading;
    /* While it needs a state, the step from which the log keeps results for it. */
    uint64_t needs_from;
    bool needs_snapshot; /* It has a state, but no result log reaches back to it. */
    bool ready;          /* As in the heartbeat. */
    struct lag_tracker lag_tracker;
    uint64_t donated_to; /* Its `trained_to` when it was last asked for a snapshot. */
    bool donating;       /* It has been asked for a snapshot for a joiner. */
    uint64_t warm_by_ms; /* The deadline for it to prefault the buffer for such a snapshot. */
    /* With local steps: how far it has gone from `holds`, and a merge that it has not awaited. */
    struct local_progress local;
    struct state_version went_on_from;
    /* The last of this node's local steps that its optimizer has had, by a count that only rises.
     */
    uint64_t trained_to;
    uint64_t reloaded_for; /* One more than the step at which it last got another's optimizer. */
};

/* A whole state, as one snapshot or as the shares of a checkpoint. */
struct state_copy {
    struct state_version version;
    struct span shares[MAX_SHARES]; /* These hold references. */
    uint32_t shares_count;
    uint64_t used_at_ms;
    uint64_t trained_to; /* As in the replica that it is a copy of, if that is on this node. */
};

/* A search that asks the peers in turn for one object. */
struct peer_scan {
    struct transfer transfer;
    uint32_t turn, refusals;
    uint64_t resume_at_ms;
};

struct catch_up {
    struct peer_scan result, state;
    struct save_id loading; /* The checkpoint whose shares `partial` has so far. */
    struct state_copy partial;

    uint64_t unanswered_since_ms; /* When a share was first asked for in vain, or 0. */
    uint64_t moved_at_ms;         /* When a worker last got closer to a state. 0 if none waits. */
    struct error problem;         /* What has held the worker up since then. May be empty. */
    /* The job's head at one moment. How long results take to reach it shows whether they come too
     * slowly. */
    uint64_t goal, goal_since_ms;
    uint64_t outrun_until_ms;
    uint64_t refused_step; /* The last step whose result no peer had, under this plan. */
};

struct copy_tasks {
    struct transfer transfer;
    uint32_t turn;
    uint64_t resume_at_ms, failing_since_ms;
};

struct donor {
    struct state_copy copy;
    uint64_t ordered_at_ms;
    char *problem; /* Why the last snapshot could not be made. */
    uint64_t failed_at_ms;
    uint64_t awaits_merge_until_ms; /* A copy is wanted, and every worker is unmerged. */
};

struct kept_object {
    uint64_t number, series;
    uint64_t head;    /* The node's head when the object was put. */
    struct span data; /* It holds a reference. */
    struct kept_object *prev, *next;
};

struct objects {
    struct kept_object *kept; /* Oldest first. */
    uint32_t kept_count;
    uint64_t last_number;
    uint64_t series, last_series;
    struct transfer transfer;
};

/* A worker's GET_OBJECT, until it is answered. */
struct object_wait {
    bool waits;
    struct object_request request;
};

struct transfers {
    struct upload *uploads;
    uint64_t tickets;
};

#endif
