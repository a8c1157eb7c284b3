/* state.h: saves that are under way, and the node's checkpoint services. */
#ifndef PACE_BROKER_CHECKPOINT_STATE_H
#define PACE_BROKER_CHECKPOINT_STATE_H

#include "common/proto/message.h"

/* A share in memory: one that a worker here has copied, or that is being read from storage. */
struct open_share {
    struct share_id id;
    struct span data; /* Empty until it has been read. */
    uint64_t used_at_ms;
    bool was_offered; /* It has been uploaded or left to the shared dir's writer. */
    enum upload_state upload;
    struct share_file uploaded;
    struct open_share *prev, *next;
};

/* A request that a checkpoint service has yet to answer. */
struct storage_request {
    enum message_type type;
    struct share_id id;
    uint64_t bytes;
    struct storage_request *prev, *next;
};

/* One storage, which is the node's folder or the shared dir, and its checkpoint service. */
struct storage {
    enum storage_kind kind;
    char *path; /* The shared dir's path, while this node is its writer or it is in a bucket. */
    bool only_moves; /* Another node is the writer, so this one only uploads and downloads. */
    uint64_t writer_choice; /* As in a heartbeat reply. */
    uint32_t pid;
    bool started, dying; /* Both stay set until the service's exit is known. */
    uint64_t start_at_ms, stat_check_at_ms, busy_since_ms;
    uint32_t hangs, deaths;
    struct message *inventory;
    struct storage_request *requests;
    uint64_t pruned_for, verification;
    char *problem, *last_told;
    enum message_type problem_with;
    /* The back-off after a failure, in which nothing is written. */
    uint64_t backoff_ms, backoff_until_ms;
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
    uint64_t first_heartbeat; /* The number of the first heartbeat that carried it, or 0. */
    struct kept_fingerprint *prev, *next;
};

struct saves {
    struct open_share *pending; /* The workers' shares, which stay until they are committed. */
    struct open_share *read;
    struct save_id failed;  /* The last save for which there was no memory. */
    struct save_id decided; /* The last save that was due. `skipping` is the decision. */
    bool skipping;
    uint32_t skipped, lagged; /* As `skipped_save` and `lagged_save` in struct heartbeat. */
    char *problem;            /* As `save_problem` there. */
    uint64_t keep_digest;     /* Of the list of checkpoints to keep. */
    struct kept_fingerprint *fingerprints;
};

struct exit_save {
    /* The last state that was accepted for saving, and the last that was copied at all. */
    struct state_version state, tried;
    bool unannounced; /* The operator has yet to be told of the save. */
    uint64_t ask_at_ms;
};

/* What one worker has been asked to copy or to check. */
struct save_orders {
    struct save_id saved;             /* The last save that it was asked for. */
    uint32_t snapshots;               /* How many snapshots it owes. */
    struct check_order check_ordered; /* The last fingerprint that it was asked for. */
    uint64_t suspect_step;            /* The step after a gradient that was not finite, or 0. */
    struct state_version not_finite;  /* The last state whose weights were not finite. */
    /* The rest is for its exit save. */
    /* The serial of its unanswered SECURE or 0, and when that came. */
    uint64_t securing, securing_since_ms;
    bool withholds;                     /* As in struct secure. */
    bool has_verdict, must_save, leads; /* The coordinator's answer to that request. */
    uint64_t fingerprint_until_ms;      /* Its fingerprint is awaited until then. */
    uint64_t exit_save_until_ms;        /* Its snapshot holds up other workers' until then. */
};

/* A snapshot that outlasts the worker's session, because the process's exit status decides whether
 * it is saved. */
struct withheld_copy {
    struct message *snapshot;
};

#endif
