/* disk.h: the checkpoint service's seam for files. A test can put in a disk that fails anywhere. */
#ifndef PACE_CHECKPOINT_FORMAT_DISK_H
#define PACE_CHECKPOINT_FORMAT_DISK_H

#include <sys/uio.h>

#include "common/util/error.h"
#include "common/util/string_list.h"

/* Each is false on failure, with an error that names the path. A name is durable only once its
 * folder has been synced. */
struct disk {
    /* With its parents. Only theirs are durable. */
    bool (*make_folder)(struct disk *disk, const char *path, struct error *error);
    /* Creates or empties the file. Its contents are durable afterwards. */
    bool (*write)(struct disk *disk, const char *path, const struct iovec *parts, size_t count,
                  struct error *error);
    bool (*rename)(struct disk *disk, const char *from, const char *to, struct error *error);
    bool (*sync_folder)(struct disk *disk, const char *path, struct error *error);
    /* The size is NEVER if there is no such file. */
    bool (*size)(struct disk *disk, const char *path, uint64_t *size, struct error *error);
    bool (*read)(struct disk *disk, const char *path, uint64_t offset, void *bytes, size_t size,
                 struct error *error);
    /* Appends the names in a folder, in order, but no hidden ones. One that does not exist has
     * none. */
    bool (*list)(struct disk *disk, const char *path, struct strings *names, struct error *error);
    /* A file, or a folder if it is empty. */
    bool (*remove)(struct disk *disk, const char *path, struct error *error);
    /* Keeps apart the temporary files of two who write to one shared dir. */
    uint32_t writer;
};

/* Leaves the whole file under `name`, or what was there before. The folder is not synced. */
bool disk_replace(struct disk *disk, const char *folder, const char *name,
                  const struct iovec *parts, size_t count, struct error *error);

/* Of `name` without the ending that disk_replace() gives a temporary file. */
size_t lasting_name_length(const char *name);

#endif
