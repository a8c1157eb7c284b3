/* disk.h: the file operations of the checkpoint service, as an interface, so that a test can use a
 * disk that fails at any point. */
#ifndef PACE_CHECKPOINT_FORMAT_DISK_H
#define PACE_CHECKPOINT_FORMAT_DISK_H

#include <sys/uio.h>

#include "common/util/error.h"
#include "common/util/string_list.h"

/* Each operation returns false on failure, with an error that names the path. A file's name is
 * durable only once its folder has been synced. */
struct disk {
    /* Makes the parents too. Only the parents' names are durable afterwards. */
    bool (*make_folder)(struct disk *disk, const char *path, struct error *error);
    /* Creates or empties the file. Its contents are durable afterwards. In a bucket it appears
     * whole or not at all, and is never renamed. */
    bool (*write)(struct disk *disk, const char *path, const struct iovec *parts, size_t count,
                  struct error *error);
    bool (*rename)(struct disk *disk, const char *from, const char *to, struct error *error);
    bool (*sync_folder)(struct disk *disk, const char *path, struct error *error);
    /* The size is NEVER if there is no such file. */
    bool (*size)(struct disk *disk, const char *path, uint64_t *size, struct error *error);
    bool (*read)(struct disk *disk, const char *path, uint64_t offset, void *bytes, size_t size,
                 struct error *error);
    /* Appends the names in a folder, sorted, except hidden ones. A missing folder has none. */
    bool (*list)(struct disk *disk, const char *path, struct strings *names, struct error *error);
    /* Removes a file, or a folder if it is empty. */
    bool (*remove)(struct disk *disk, const char *path, struct error *error);
    /* A random id that keeps apart the temporary files of two writers to one shared dir. */
    uint32_t writer;
    /* The id of the term in the record of a job's place, or 0 if it has none. */
    bool (*read_term)(struct disk *disk, const char *place, uint64_t *term, struct error *error);
};

#define TEMPORARY_ENDING ".%08x.tmp"

/* Atomically writes the file `name`: a crash leaves the new file or the old. The folder is not
 * synced. */
bool disk_replace(struct disk *disk, const char *folder, const char *name,
                  const struct iovec *parts, size_t count, struct error *error);

/* The length of `name` without the suffix that disk_replace() gives a temporary file. */
size_t lasting_name_length(const char *name);

#endif
