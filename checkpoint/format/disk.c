#include "checkpoint/format/disk.h"

#include <stdio.h>
#include <string.h>

#include "common/util/path.h"

bool disk_replace(struct disk *disk, const char *folder, const char *name,
                  const struct iovec *parts, size_t count, struct error *error)
{
    struct path path = path_format("%s/%s", folder, name);
    if (path_is_in_bucket(folder))
        return disk->write(disk, path.text, parts, count, error);
    struct path temporary = path_format("%s" TEMPORARY_ENDING, path.text, disk->writer);
    if (disk->write(disk, temporary.text, parts, count, error) &&
        disk->rename(disk, temporary.text, path.text, error))
        return true;
    struct error ignored;
    disk->remove(disk, temporary.text, &ignored);
    return false;
}

size_t lasting_name_length(const char *name)
{
    char ending[sizeof ".12345678.tmp"];
    size_t length = strlen(name);
    if (length < sizeof ending)
        return length;
    const char *found = name + length - (sizeof ending - 1);
    snprintf(ending, sizeof ending, TEMPORARY_ENDING, (unsigned)strtoul(found + 1, NULL, 16));
    return strcmp(found, ending) == 0 ? (size_t)(found - name) : length;
}
