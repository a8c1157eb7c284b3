#include "tests/support/memory_disk.h"

#include <stdlib.h>
#include <string.h>

#include "common/must.h"

static struct memory_file *find(struct disk *disk, const char *path, struct error *error)
{
    EACH (file, (struct memory_disk *)disk, files)
        if (strcmp(file->path, path) == 0)
            return file;
    error_set(error, "%s does not exist", path);
    return NULL;
}

static bool remove_file(struct disk *disk, const char *path, struct error *error)
{
    struct memory_disk *memory = (struct memory_disk *)disk;
    struct memory_file *file = find(disk, path, error);
    if (file != NULL) {
        free(file->path);
        free(file->contents.data);
        *file = memory->files[--memory->files_count];
    }
    return true;
}

static bool write_file(struct disk *disk, const char *path, const struct iovec *parts, size_t count,
                       struct error *error)
{
    struct memory_disk *memory = (struct memory_disk *)disk;
    remove_file(disk, path, error);
    struct memory_file *file = APPEND(memory, files);
    file->path = must_format("%s", path);
    for (size_t i = 0; i < count && !memory->full; i++)
        bytes_append(&file->contents, parts[i].iov_base, parts[i].iov_len);
    return !memory->full || FAIL(error, "no space is left for %s", path);
}

static bool make_folder(struct disk *disk, const char *path, struct error *error)
{
    return write_file(disk, path, NULL, 0, error);
}

static bool rename_file(struct disk *disk, const char *from, const char *to, struct error *error)
{
    remove_file(disk, to, error);
    struct memory_file *file = find(disk, from, error);
    if (file != NULL)
        must_replace(&file->path, "%s", to);
    return file != NULL;
}

static bool sync_folder(struct disk *disk, const char *path, struct error *error)
{
    return find(disk, path, error) != NULL;
}

static bool file_size(struct disk *disk, const char *path, uint64_t *size, struct error *error)
{
    const struct memory_file *file = find(disk, path, error);
    *size = file == NULL ? 0 : file->contents.size;
    return file != NULL;
}

static bool read_file(struct disk *disk, const char *path, uint64_t offset, void *bytes,
                      size_t size, struct error *error)
{
    const struct memory_file *file = find(disk, path, error);
    if (file == NULL || offset + size > file->contents.size)
        return FAIL(error, "%s is missing or cut short", path);
    if (size > 0)
        memcpy(bytes, file->contents.data + offset, size);
    return true;
}

static bool list_folder(struct disk *disk, const char *path, struct strings *names,
                        struct error *error)
{
    size_t length = strlen(path);
    (void)error;
    EACH (file, (struct memory_disk *)disk, files)
        if (strncmp(file->path, path, length) == 0 &&
            strrchr(file->path, '/') == file->path + length)
            strings_add(names, "%s", file->path + length + 1);
    return true;
}

struct memory_disk memory_disk_new(void)
{
    return (struct memory_disk){.disk = {make_folder, write_file, rename_file, sync_folder,
                                         file_size, read_file, list_folder, remove_file}};
}

void memory_disk_clear(struct memory_disk *disk)
{
    EACH (file, disk, files) {
        free(file->path);
        free(file->contents.data);
    }
    free(disk->files);
    *disk = memory_disk_new();
}
