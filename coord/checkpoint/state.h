/* state.h: where the copies of checkpoints are, and what is being done about them. */
#ifndef PACE_COORD_CHECKPOINT_STATE_H
#define PACE_COORD_CHECKPOINT_STATE_H

#include "common/proto/message.h"

enum { MAX_COPY_TASKS = 16 };

/* A node that has died is usually back this soon, with its copies. */
enum { ABSENCE_GRACE_MS = 10000 };

/* What a node is told to do about copies of shares. */
struct tasks {
    struct copy_task copy_tasks[MAX_COPY_TASKS];
    uint32_t copy_tasks_count;

    struct {
        struct save_id id;
        uint64_t at_ms;
        bool due; /* It has been ordered in the pass that is under way. */
    } manifests[STORAGE_KINDS];
};

struct node_storage {
    uint64_t indexed; /* A digest of the node's inventories as the copy index has them. */
    struct tasks tasks;
    bool handed_on; /* The node is draining, and no share would go with it. */
    bool warned_of_foreign;
};

/* An entry of the copy index: one copy of a share, without the text of its flaw, and where it
 * is. */
struct copy {
    struct stored_copy stored_copy;
    uint64_t incarnation;
    enum storage_kind storage;
};

struct copies {
    struct copy *items;
    uint32_t items_count;
};

/* What the last pass over all checkpoints found. */
struct replication {
    uint64_t due_ms; /* When the next pass is due. */
    uint64_t saving; /* The highest step whose shares are all on their way to disks, or NEVER. */
    uint64_t stuck;  /* The highest step whose shares no disk takes, or NEVER. */
    bool repairing;  /* A committed checkpoint still lacks copies, or has yet to be checked. */
    bool closed;     /* The job is over, and no further pass is made. */
    bool searched;   /* Every folder in reach has been searched. */
    bool lacks_shared_dir; /* The newest checkpoint is not complete in the shared dir. */
};

struct schedule {
    bool timer_runs; /* The next save for --checkpoint-interval is due at `due_ms`. */
    uint64_t due_ms;
    uint64_t owed;    /* A checkpoint of at least this step is wanted, or NEVER. */
    uint64_t every;   /* --checkpoint-every, or a multiple while the disks cannot keep up. */
    uint32_t in_time; /* Checkpoints since `every` last changed. */
};

struct shared_dir {
    uint64_t writer; /* An incarnation, or 0. */
    uint64_t healthy_at_ms;
    uint64_t choice; /* Changes whenever a writer is chosen. */
};

/* The check that the nodes really share the --checkpoint-dir. */
struct sharing_check {
    bool settled;
    bool in_doubt; /* They have seemed not to since `doubted_ms`. */
    uint64_t doubted_ms;
};

/* What clients have asked for, and until when. */
struct leases {
    struct save_id pin;
    uint64_t pinned_until_ms;
    uint64_t verification, verifying_until_ms;
};

struct import {
    struct save_id asked, matched; /* The checkpoint whose manifest is compared with the workers. */
    uint64_t ask_at_ms;
    bool has_begun; /* Unknown checkpoints were first found at `began_ms`. */
    uint64_t began_ms;
    char *waiting_for;
};

#endif
