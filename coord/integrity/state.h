/* state.h: the comparison of replicas, and the job's attempts to recover from corrupt ones. */
#ifndef PACE_COORD_INTEGRITY_STATE_H
#define PACE_COORD_INTEGRITY_STATE_H

#include "common/proto/message.h"

/* What the comparisons have shown about each worker of a node. */
struct node_drift {
    uint8_t outvoted[MAX_NODE_WORKERS]; /* How often its state has differed from the majority's. */
    uint32_t outvoted_under[MAX_NODE_WORKERS]; /* The plan under which that was last found. */
    bool reloads[MAX_NODE_WORKERS]; /* It is to take a copy of the state with the next plan. */
    uint8_t agreements[MAX_NODE_WORKERS]; /* At how many steps all had exactly its bits. */
};

/* One worker's fingerprint in a comparison. */
struct vote {
    uint64_t node; /* An incarnation. */
    uint32_t worker, holder;
    uint32_t variant;
};

/* A state that one or more workers have, to the bit. */
struct variant {
    struct message *heartbeat; /* Holds the fingerprint. */
    const struct fingerprint *fingerprint;
};

/* The fingerprints of one version of the state. */
struct comparison {
    struct check_order order;
    struct vote *votes;
    uint32_t votes_count;
    struct variant *variants;
    uint32_t variants_count;
    bool awaits_verdict; /* Its variants are judged when all have voted, or at `judge_at_ms`. */
    uint64_t judge_at_ms;
    bool strict;  /* Its voters are known to round alike. */
    bool corrupt; /* They differ by more than rounding, or are not finite. */
    struct comparison *prev, *next;
};

struct drift {
    struct comparison *comparisons; /* Oldest first. */
    uint64_t together_at; /* A step since which the replicas may have rounded differently. */
    uint64_t copied_at, copied_at_ms; /* When a copy last made the replicas equal. */
    bool mixed;                       /* The workers are known to round differently. */
    uint64_t agreed_at; /* The last step that counts among the workers' `agreements`. */
    bool told_of_modes;
};

/* What the job looks for after it has gone back to a checkpoint, and how often it has done so. */
struct rollback {
    struct recheck recheck;
    uint64_t began_ms;
    uint32_t count;             /* Rollbacks under this coordinator. */
    uint32_t fruitless;         /* Rollbacks since the last checkpoint. */
    uint32_t not_finite;        /* Rollbacks in this run for weights that were not finite. */
    bool has_bad_gradient;      /* A gradient since the last checkpoint was not finite. */
    uint64_t bad_gradient_step; /* The step of the first. */
};

#endif
