/* mark.h: tests whether the nodes really share the --checkpoint-dir; see struct shared_dir_mark. */
#ifndef PACE_CHECKPOINT_STORE_MARK_H
#define PACE_CHECKPOINT_STORE_MARK_H

#include "checkpoint/format/disk.h"
#include "common/proto/checkpoint.h"

/* Leaves or removes the node's mark. Of any two nodes that share the folder, the later one sees the
 * other's. */
bool mark_place(struct disk *disk, const struct shared_dir_mark *mark, bool *sees_others,
                struct error *error);

#endif
