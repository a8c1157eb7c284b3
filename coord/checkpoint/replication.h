/* replication.h: orders the copies and manifests that one checkpoint lacks.
 *
 * Each share is to be on two nodes, and in the shared dir or the archive. A copy is durable once
 * its storage has written the checkpoint's manifest. The orders follow only from what the nodes
 * hold now, so saving, repairing and draining are one mechanism. A storage that has a problem still
 * gets its copy tasks, but is not waited for. */
#ifndef PACE_COORD_CHECKPOINT_REPLICATION_H
#define PACE_COORD_CHECKPOINT_REPLICATION_H

#include "coord/context.h"

/* One pass over all checkpoints. */
struct pass {
    struct coord *coord;
    bool anyone_stays; /* Some node is not draining, and can take over copies. */
    bool may_repair;   /* All folders are searched, and no client is verifying them. */
};

/* A checkpoint that is being replicated, and what the pass finds it to lack. */
struct target {
    struct checkpoint *checkpoint;
    bool committed;
    uint32_t absent, unwritten,
        lacks_manifest; /* Shares with no copy at all, none on a disk, or no durable one. */
    uint32_t copies_awaited, manifests_awaited;
    bool lacks_second, lacks_shared_dir, lacks_archive, shared_dir_lacks_manifest, in_doubt;
    /* What the shared dir's writer has of it: a share that it writes itself, one that is written,
     * and a manifest. */
    bool writer_has_own, writer_has_written, writer_has_manifest;
};

/* Whether the node has that storage, and reports no problem with it. */
bool replication_storage_works(const struct coord *coord, const struct node *node,
                               enum storage_kind kind);

/* Fills in the files of a checkpoint that is not yet committed, and counts the shares that are
 * absent or unwritten. */
void replication_learn_files(const struct coord *coord, struct target *target);

/* Orders what the checkpoint lacks, and returns whether anything is waited for. Manifests come
 * last, so that a crash seldom leaves one beside too few shares. */
bool replication_order(const struct pass *pass, struct target *target);

#endif
