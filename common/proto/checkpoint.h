/* checkpoint.h: the checkpoint protocol among brokers, checkpoint services and the coordinator.
 *
 * A checkpoint is cut into shares (shards), and each share has copies in several storages. */
#ifndef PACE_COMMON_PROTO_CHECKPOINT_H
#define PACE_COMMON_PROTO_CHECKPOINT_H

#include "common/proto/description.h"
#include "common/proto/lineage.h"
#include "common/tensor/passes.h"
#include "common/tensor/spec.h"

/* Each start of a cluster draws a run id, whose upper half stays the same for the job's life. So
 * two copies of a job's folder never give one save id to different states. */
enum { RUN_ID_BITS = 32 };

static inline bool same_job(uint64_t run_id, uint64_t other)
{
    return run_id >> RUN_ID_BITS == other >> RUN_ID_BITS;
}

/* One attempt to save one state. */
struct save_id {
    uint64_t run_id;
    uint32_t plan; /* The plan under which the shares were cut. */
    struct state_version state;
};

/* A worker or node that leaves may save the whole state and write the manifest without the
 * coordinator. Such an exit save has a run id of its own, derived from the run's, so that it never
 * shares a folder with an ordinary save. */
#define EXIT_SAVE_MARK 0xffU

static inline uint64_t exit_save_run_id(uint64_t run_id)
{
    return run_id | EXIT_SAVE_MARK;
}

static inline bool is_exit_save(struct save_id id)
{
    return (id.run_id & EXIT_SAVE_MARK) == EXIT_SAVE_MARK;
}

static inline struct save_id exit_save_id(uint64_t run_id, struct state_version state)
{
    return (struct save_id){exit_save_run_id(run_id), state.plan, state};
}

static inline bool saves_equal(struct save_id a, struct save_id b)
{
    return a.run_id == b.run_id && a.plan == b.plan && a.state.step == b.state.step;
}

/* See `corrupt` in struct keep. This compares the save's plan, because a folder's name does not
 * hold the state's. */
static inline bool save_is_corrupt(struct save_id id, struct state_version corrupt)
{
    return is_exit_save(id) && id.state.step >= corrupt.step && id.plan <= corrupt.plan;
}

static inline bool save_is_older(struct save_id a, struct save_id b)
{
    return a.plan != b.plan ? a.plan < b.plan : a.state.step < b.state.step;
}

struct share_id {
    struct save_id save;
    uint32_t share, shares;
};

static inline bool shares_equal(struct share_id a, struct share_id b)
{
    return saves_equal(a.save, b.save) && a.share == b.share && a.shares == b.shares;
}

static inline bool share_id_is_valid(struct share_id id)
{
    return id.share < id.shares && id.shares <= MAX_SHARES;
}

/* Oldest first, and the shares of a save in order. */
int shares_compare(struct share_id a, struct share_id b);

struct share_file {
    uint64_t size, hash;
    /* For the share of frozen tensors, their digest. Checkpoints with the same one share a file. */
    uint64_t frozen;
};

static inline bool files_equal(struct share_file a, struct share_file b)
{
    return a.size == b.size && a.hash == b.hash && a.frozen == b.frozen;
}

/* In a placement, this name stands for the shared dir. Any other is a node's. */
#define SHARED_DIR_NAME "--checkpoint-dir"

/* The name of the node, without workers and in no plan, that keeps a whole copy on the
 * coordinator's machine. See coord/membership/archive.c. */
#define ARCHIVE_NAME "coordinator-copy"

struct placement {
    const char *name;
    uint64_t shares; /* A bit for each share that was last seen there. */
};

struct checkpoint {
    struct save_id id;
    struct share_file *files;
    uint32_t files_count;
    struct placement *placements;
    uint32_t placements_count;
    /* These are not encoded. */
    bool repairing;         /* The loss of its copies has been announced. */
    uint64_t gone_since_ms; /* Since when a share has had no copy while the job ran, or 0. */
    bool told_gone;
};

/* By its placements, the shared dir has every share. */
bool checkpoint_is_on_shared_dir(const struct checkpoint *checkpoint);

/* Each storage has its own checkpoint service, so that a hung one does not hold up the other. */
enum storage_kind {
    STORAGE_NODE,   /* The node's folder, and those of nodes that no longer run. */
    STORAGE_SHARED, /* The shared dir, --checkpoint-dir, which one node writes. */
    STORAGE_KINDS,
};

enum condition {
    COPY_IN_MEMORY,
    COPY_WRITTEN,
    COPY_DURABLE, /* The manifest is beside it, and both are durable. */
    COPY_UNREADABLE,
    COPY_MISSING,
    COPY_DAMAGED,
};

/* With a bucket as the shared dir, each node uploads its workers' shares itself. The writer of the
 * shared dir then adopts them, and writes the manifest. */
enum upload_state { UPLOAD_NONE, UPLOAD_UNDER_WAY, UPLOAD_DONE };

/* One copy of a share. */
struct stored_copy {
    struct share_id id;
    struct share_file file; /* Of a copy in memory, only that of its upload is set. */
    uint64_t layout;        /* tree_layout_digest() of its state. */
    enum condition condition;
    bool checked;        /* It has been written or read whole since the last request to verify. */
    uint32_t folder;     /* An index into its inventory's folders. */
    const char *flaw;    /* Names the file, if the copy is not usable. */
    enum end_cause ends; /* How its manifest says that the job ended with this state. */
    struct first_start first_start; /* As in its manifest's spec. */
    enum upload_state upload;       /* Of a copy in memory. */
};

static inline bool stored_copy_is_usable(const struct stored_copy *stored_copy)
{
    return stored_copy->condition <= COPY_DURABLE;
}

struct storage_folder {
    const char *path;
};

/* All that a storage holds. */
struct inventory {
    struct storage_folder *folders; /* New copies go to the first. */
    uint32_t folders_count;
    struct stored_copy *stored_copies;
    uint32_t stored_copies_count;
    struct save_id partial; /* The newest folder that has files of a save, but no copy. */
    bool scanned;           /* Every folder has been scanned. */
    uint64_t verification;  /* The last request to verify that it has taken up. */
    /* Why the storage takes no copies, as its broker sees it. Nobody waits for it then. */
    const char *problem;
};

/* The name under which a folder's copies are recorded. It points into the arguments. */
const char *placement_name(const char *node, enum storage_kind kind,
                           const struct inventory *inventory, uint32_t folder);

/* The coordinator's order to a node to fetch a share and write it. */
struct copy_task {
    struct share_id id;
    uint64_t source; /* The incarnation to fetch from, which may be the node's own. */
    enum storage_kind storage;
    struct share_file uploaded; /* If it has a size, the source has put this file there already. */
};

/* The retention rule: what a storage must not prune. */
struct keep {
    struct save_id *saves; /* Oldest first. */
    uint32_t saves_count;
    uint64_t run_id;
    /* The saves of these runs are pruned once the job has passed their step. */
    uint64_t *previous_runs;
    uint32_t previous_runs_count;
    /* Exit saves from this step on, of plans up to this one, are pruned at once, because a later
     * coordinator would not know that they are corrupt. */
    struct state_version corrupt;
};

bool keep_knows(const struct keep *keep, uint64_t run_id);

/* The contents of a manifest, except for the state's tree. */
struct manifest_info {
    enum storage_kind storage;
    struct checkpoint checkpoint;
    struct spec spec;
    uint32_t threads;
    uint64_t resumed_from; /* The --resume-from that the job has obeyed, or 0. */
    struct description description;
    struct origin origin;
    struct early_end early_end;
    struct passes passes;
};

/* To test that the shared dir is really shared, each node leaves a mark file there and looks for
 * those of the others. */
struct shared_dir_mark {
    const char *path;
    uint64_t token; /* The same for all marks of one run. */
    uint64_t node;  /* An incarnation. The broker fills in this and `remove`. */
    bool remove;
};

enum { MARK_LOOK_MS = 1000 };

enum shared_dir_visibility {
    VISIBILITY_UNKNOWN,
    VISIBILITY_HUNG,
    VISIBILITY_FAILED,
    VISIBILITY_ALONE,
    VISIBILITY_SHARED
};

/* A storage of a node, as a client sees it. */
struct location {
    const char *node;
    uint64_t incarnation; /* 0 if the client has read the folders itself. */
    enum storage_kind kind;
    struct inventory inventory;
};

/* The committed checkpoints, and where their copies are. */
struct catalog {
    struct checkpoint *checkpoints;
    uint32_t checkpoints_count;
    struct location *locations;
    uint32_t locations_count;
    struct save_id *gone; /* The checkpoints with a share that is lost or damaged in every copy. */
    uint32_t gone_count;
};

extern const char *const storage_kind_names[], *const shared_dir_visibility_names[];
extern const struct schema id_schema, stored_copy_schema, save_id_schema, share_id_schema,
    share_file_schema, checkpoint_schema, inventory_schema, copy_task_schema, keep_schema,
    manifest_info_schema, catalog_schema, shared_dir_mark_schema;

#endif
