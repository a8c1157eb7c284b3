/* state.h: saves that are under way, and the node's checkpoint services. */
#ifndef PACE_CHECKPOINT_STATE_H
#define PACE_CHECKPOINT_STATE_H

#include "common/proto/message.h"

/* A share in memory: one that a worker here has copied, or that has been asked of a storage. */
struct open_share {
    struct share_id id;
    struct span data; /* None until it has been read. */
    uint64_t used_at_ms;
    struct open_share *prev, *next;
};

/* What a checkpoint service has been asked, and has not answered. */
struct storage_request {
    enum message_type type;
    struct share_id id;
    uint64_t bytes;
    struct storage_request *prev, *next;
};

/* A checkpoint service, over all its starts. */
struct storage {
    enum storage_kind kind;
    char *path; /* Of the shared dir, while this node keeps it. */
    uint64_t term;
    uint32_t pid;
    bool started, dying; /* Until the news of its exit. */
    uint64_t start_at_ms, stat_check_at_ms, busy_since_ms;
    uint32_t hangs, deaths;
    struct message *inventory;
    struct storage_request *requests;
    uint64_t pruned_for, verification;
    char *problem, *last_told;
    enum message_type problem_with;
    uint64_t rest_ms, rest_until_ms; /* After a failure, it is given nothing to write. */
};

/* The node's mark in the --checkpoint-dir; see struct shared_dir_mark. */
struct own_mark {
    char *path; /* While the file may be there. */
    uint64_t token;
    enum shared_dir_visibility visibility;
    uint64_t look_at_ms, seen_at_ms;
};

/* A FINGERPRINT for the coordinator. */
struct kept_fingerprint {
    struct message *message;
    uint64_t first_heartbeat; /* That had it, or 0. */
    struct kept_fingerprint *prev, *next;
};

struct saves {
    struct open_share *pending; /* From the workers. They stay until they are committed. */
    struct open_share *read;
    struct save_id failed;  /* The last for which there was no memory. */
    struct save_id decided; /* The last save that was due, and whether it was skipped. */
    bool skipping;
    uint32_t skipped, lagged; /* As in the report. */
    char *problem;            /* The same. */
    uint64_t keep_digest;     /* Of the list of checkpoints to keep. */
    struct kept_fingerprint *fingerprints;
};

struct exit_save {
    struct state_version state,
        tried;   /* Of the last that was copied, and that was answered at all. */
    bool untold; /* The operator has yet to hear of it. */
    uint64_t ask_at_ms;
};

/* What one worker has been asked to copy or to check. */
struct save_orders {
    struct save_id saved;             /* The last save that it was asked for. */
    uint32_t snapshots;               /* How many it has been asked for, and has not given. */
    struct check_order check_ordered; /* The last. */
    uint64_t suspect_step;            /* The step after a gradient that was not finite, or 0. */
    struct state_version not_finite;  /* The last state whose weights were not finite. */
    /* The rest is for its exit save. */
    uint64_t securing, securing_since_ms; /* As in the heartbeat. */
    bool withholds;                       /* As in struct secure. */
    bool has_verdict, must_save;          /* The coordinator's answer to that request. */
    uint64_t fingerprint_until_ms;        /* Its fingerprint is awaited until then. */
    uint64_t exit_save_until_ms;          /* Its snapshot holds up other workers' until then. */
};

/* It outlasts the worker's session, since the process's exit status decides on it. */
struct withheld_copy {
    struct message *snapshot;
};

#endif
