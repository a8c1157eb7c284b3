/* saves.h: what brokers, checkpoint services and the coordinator say about checkpoints. */
#ifndef PACE_SAVES_H
#define PACE_SAVES_H

#include "common/lineage.h"
#include "common/spec.h"

/* Each start of a cluster begins a series of saves, with a random id whose upper half stays for the
 * job's life. So copies of a job's folder never give one name to two states. */
enum { SERIES_BITS = 32 };

static inline bool same_job(uint64_t series, uint64_t other)
{
    return series >> SERIES_BITS == other >> SERIES_BITS;
}

/* One attempt to save one state. */
struct save_id {
    uint64_t series;
    uint32_t attempt; /* The plan under which the shares were cut. */
    struct state_name state;
};

/* A worker or node that leaves may save the whole state by itself, and seal that without the
 * coordinator. Such a parting save has a series of its own beside the run's, so that it never
 * shares a folder with an ordinary save. */
#define PARTING_MARK 0xffU

static inline uint64_t parting_series(uint64_t series)
{
    return series | PARTING_MARK;
}

static inline bool save_is_parting(struct save_id id)
{
    return (id.series & PARTING_MARK) == PARTING_MARK;
}

static inline struct save_id parting_save_id(uint64_t series, struct state_name state)
{
    return (struct save_id){parting_series(series), state.plan, state};
}

static inline bool saves_equal(struct save_id a, struct save_id b)
{
    return a.series == b.series && a.attempt == b.attempt && a.state.step == b.state.step;
}

/* See `spoilt` in struct keep. A folder's name has the attempt, but not the state's plan. */
static inline bool save_is_spoilt(struct save_id id, struct state_name spoilt)
{
    return save_is_parting(id) && id.state.step >= spoilt.step && id.attempt <= spoilt.plan;
}

static inline bool save_is_older(struct save_id a, struct save_id b)
{
    return a.attempt != b.attempt ? a.attempt < b.attempt : a.state.step < b.state.step;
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
};

static inline bool files_equal(struct share_file a, struct share_file b)
{
    return a.size == b.size && a.hash == b.hash;
}

/* Where some shares of a checkpoint were last seen: with a node, or on the volume. */
#define VOLUME_NAME "--checkpoint-dir"

/* The name of the node, without workers and in no plan, that keeps a whole copy on the
 * coordinator's machine. See coord/archive.c. */
#define ARCHIVE_NAME "coordinator-copy"

struct placement {
    const char *name;
    uint64_t shares; /* A bit for each. */
};

struct checkpoint {
    struct save_id id;
    struct share_file *files;
    uint32_t files_count;
    struct placement *placements;
    uint32_t placements_count;
    /* These are not encoded. */
    bool mending;           /* Its lost copies have been told of. */
    uint64_t gone_since_ms; /* Since a share has had no copy while the job went on, or 0. */
    bool told_gone;
};

/* Each has a checkpoint service of its own, so that one that hangs does not hold up the other. */
enum depot_kind {
    DEPOT_NODE,   /* The node's folder, and those of nodes that no longer run. */
    DEPOT_VOLUME, /* --checkpoint-dir, which one node keeps. */
    DEPOT_KINDS,
};

enum condition {
    COPY_IN_MEMORY,
    COPY_WRITTEN,
    COPY_SEALED, /* The manifest is beside it, and both are durable. */
    COPY_UNREADABLE,
    COPY_MISSING,
    COPY_DAMAGED,
};

/* One copy of a share. */
struct holding {
    struct share_id id;
    struct share_file file; /* Unless it is in memory. */
    uint64_t layout;        /* tree_layout_digest() of its state. */
    enum condition condition;
    bool checked;     /* It has been written or read whole since the last request to verify. */
    uint32_t folder;  /* Of its depot. */
    const char *flaw; /* Names the file, if the copy is not usable. */
};

static inline bool holding_is_usable(const struct holding *holding)
{
    return holding->condition <= COPY_SEALED;
}

struct depot_folder {
    const char *path;
};

/* All that a depot holds. */
struct inventory {
    struct depot_folder *folders; /* New copies go to the first. */
    uint32_t folders_count;
    struct holding *holdings;
    uint32_t holdings_count;
    struct save_id remnant; /* The newest folder that has files of a save, but no copy. */
    bool scanned;           /* Every folder has been looked through. */
    uint64_t verification;  /* The last request to verify that it has taken up. */
    const char *problem;    /* From the broker: why it takes no copies. Nobody waits for it then. */
};

/* The name under which a folder's copies are recorded. It points into the arguments. */
const char *placement_name(const char *node, enum depot_kind kind,
                           const struct inventory *inventory, uint32_t folder);

/* An order to a node, to get a share and write it. */
struct chore {
    struct share_id id;
    uint64_t source; /* An incarnation, which may be its own. */
    enum depot_kind depot;
};

/* What is not to be pruned. */
struct keep {
    struct save_id *saves; /* Oldest first. */
    uint32_t saves_count;
    uint64_t series;
    uint64_t *earlier; /* Series whose saves go once the job has passed their step. */
    uint32_t earlier_count;
    /* Parting saves from this step on, of plans up to this one, go at once. A later coordinator
     * would not know that they are spoilt. */
    struct state_name spoilt;
};

bool keep_knows(const struct keep *keep, uint64_t series);

/* What a manifest says, but for the state's tree. */
struct seal {
    enum depot_kind depot;
    struct checkpoint checkpoint;
    struct spec spec;
    uint32_t threads;
    uint64_t resumed_from; /* The --resume-from that the job has obeyed, or 0. */
};

/* Each node leaves a file in the --checkpoint-dir, and looks for those of the others. */
struct volume_mark {
    const char *path;
    uint64_t token; /* The same for all marks of one run. */
    uint64_t node;  /* An incarnation. Its broker adds this and the next. */
    bool remove;
};

enum { MARK_LOOK_MS = 1000 };

enum volume_sight { SIGHT_UNKNOWN, SIGHT_HUNG, SIGHT_FAILED, SIGHT_ALONE, SIGHT_SHARED };

/* A depot of a node, as a client sees it. */
struct site {
    const char *node;
    uint64_t incarnation; /* 0 if the client has looked for itself. */
    enum depot_kind kind;
    struct inventory inventory;
};

/* The published checkpoints, and where their copies are. */
struct catalog {
    struct checkpoint *checkpoints;
    uint32_t checkpoints_count;
    struct site *sites;
    uint32_t sites_count;
    struct save_id *gone; /* Those of which a share is lost or damaged in every copy. */
    uint32_t gone_count;
};

extern const char *const depot_kind_names[], *const volume_sight_names[];
extern const struct schema id_schema, save_id_schema, share_id_schema, share_file_schema,
    checkpoint_schema, inventory_schema, chore_schema, keep_schema, seal_schema, catalog_schema,
    volume_mark_schema;

#endif
