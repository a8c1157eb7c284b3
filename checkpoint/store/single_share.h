/* single_share.h: writes or reads one share in a shared dir whose saves another node looks after.
 */
#ifndef PACE_CHECKPOINT_STORE_SINGLE_SHARE_H
#define PACE_CHECKPOINT_STORE_SINGLE_SHARE_H

#include "checkpoint/format/format.h"

bool single_share_write(struct disk *disk, const char *storage_folder, struct share_id id,
                        const struct snapshot *snapshot, struct share_file *file,
                        struct error *error);

bool single_share_read(struct disk *disk, const char *storage_folder,
                       const struct stored_copy *share, struct pool *pool, struct span *out,
                       struct error *error);

#endif
