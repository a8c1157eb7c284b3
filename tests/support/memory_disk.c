#include "tests/support/memory_disk.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"

static struct memory_file *find(const struct memory_disk *disk, const char *path)
{
    EACH (file, disk, files)
        if (strcmp(file->path, path) == 0)
            return file;
    return NULL;
}

static void drop(struct memory_file *files, uint32_t *count, struct memory_file *file)
{
    free(file->path);
    free(file->contents.data);
    *file = files[--*count];
}

static bool is_in(const char *path, const char *folder)
{
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && strrchr(path, '/') == path + length;
}

/* Takes the name away, and remembers what a power cut may bring back. */
static void clear_name(struct memory_disk *disk, const char *path)
{
    struct memory_file *file = find(disk, path);
    bool known = false;
    EACH (old, disk, durable)
        known |= strcmp(old->path, path) == 0;
    if (!known) {
        struct memory_file *old = APPEND(disk, durable);
        *old = (struct memory_file){xformat("%s", path), .absent = file == NULL};
        if (file != NULL) {
            old->contents = file->contents;
            file->contents = (struct bytes){0};
        }
    }
    if (file != NULL)
        drop(disk->files, &disk->files_count, file);
}

static struct memory_file *create(struct memory_disk *disk, const char *path)
{
    clear_name(disk, path);
    struct memory_file *file = APPEND(disk, files);
    file->path = xformat("%s", path);
    return file;
}

/* The disk, or NULL if this operation fails. */
static struct memory_disk *operate(struct disk *seam, const char *path, struct error *error)
{
    struct memory_disk *disk = (struct memory_disk *)seam;
    disk->operations++;
    if (disk->fails_at == 0 || disk->operations < disk->fails_at ||
        (disk->operations > disk->fails_at && !disk->stays_dead))
        return disk;
    error_set(error, "the disk fails at %s", path);
    return NULL;
}

static bool remove_file(struct disk *seam, const char *path, struct error *error)
{
    struct memory_disk *disk = operate(seam, path, error);
    if (disk != NULL && find(disk, path) != NULL)
        clear_name(disk, path);
    return disk != NULL;
}

/* A write that fails leaves half of the bytes. */
static bool write_file(struct disk *seam, const char *path, const struct iovec *parts, size_t count,
                       struct error *error)
{
    struct memory_disk *disk = (struct memory_disk *)seam;
    bool ok = operate(seam, path, error) != NULL;
    if (!ok && disk->operations > disk->fails_at)
        return false;
    struct memory_file *file = create(disk, path);
    for (size_t i = 0; i < count; i++)
        bytes_append(&file->contents, parts[i].iov_base, parts[i].iov_len);
    ok = ok && (!disk->full || FAIL(error, "no space is left for %s", path));
    if (!ok)
        file->contents.size /= 2;
    return ok;
}

static bool make_folder(struct disk *seam, const char *path, struct error *error)
{
    struct memory_disk *disk = operate(seam, path, error);
    if (disk != NULL && find(disk, path) == NULL)
        create(disk, path);
    return disk != NULL;
}

static bool rename_file(struct disk *seam, const char *from, const char *to, struct error *error)
{
    struct memory_disk *disk = operate(seam, from, error);
    if (disk == NULL || (find(disk, from) == NULL && !FAIL(error, "%s does not exist", from)))
        return false;
    struct memory_file *target = create(disk, to);
    const struct memory_file *source = find(disk, from);
    bytes_append(&target->contents, source->contents.data, source->contents.size);
    clear_name(disk, from);
    return true;
}

static bool sync_folder(struct disk *seam, const char *path, struct error *error)
{
    struct memory_disk *disk = operate(seam, path, error);
    if (disk == NULL || (disk->sync_fails && !FAIL(error, "cannot sync %s", path)))
        return false;
    for (uint32_t i = disk->durable_count; i > 0; i--) {
        const struct memory_file *old = &disk->durable[i - 1];
        const char *slash = strrchr(old->path, '/');
        /* What was in a folder does not come back once that is durably gone. */
        bool orphan =
            slash != NULL && strncmp(old->path, path, strlen(path)) == 0 && !is_in(old->path, path);
        if (orphan) {
            char *folder = xformat("%.*s", (int)(slash - old->path), old->path);
            orphan = find(disk, folder) == NULL;
            free(folder);
        }
        if (orphan || is_in(old->path, path))
            drop(disk->durable, &disk->durable_count, &disk->durable[i - 1]);
    }
    return true;
}

static bool file_size(struct disk *seam, const char *path, uint64_t *size, struct error *error)
{
    const struct memory_disk *disk = operate(seam, path, error);
    const struct memory_file *file = disk == NULL ? NULL : find(disk, path);
    *size = file == NULL ? NEVER : file->contents.size;
    return disk != NULL;
}

static bool read_file(struct disk *seam, const char *path, uint64_t offset, void *bytes,
                      size_t size, struct error *error)
{
    const struct memory_disk *disk = operate(seam, path, error);
    if (disk == NULL)
        return false;
    const struct memory_file *file = find(disk, path);
    if (file == NULL || offset + size > file->contents.size)
        return FAIL(error, "%s is missing or cut short", path);
    if (size > 0)
        memcpy(bytes, file->contents.data + offset, size);
    return true;
}

static bool list_folder(struct disk *seam, const char *path, struct strings *names,
                        struct error *error)
{
    const struct memory_disk *disk = operate(seam, path, error);
    if (disk == NULL)
        return false;
    EACH (file, disk, files)
        if (is_in(file->path, path) && strrchr(file->path, '/')[1] != '.')
            strings_add(names, "%s", strrchr(file->path, '/') + 1);
    return true;
}

struct memory_disk memory_disk_new(void)
{
    return (struct memory_disk){.disk = {make_folder, write_file, rename_file, sync_folder,
                                         file_size, read_file, list_folder, remove_file}};
}

static void erase_from(struct memory_file *files, uint32_t *count, const char *part)
{
    for (uint32_t i = *count; i > 0; i--)
        if (strstr(files[i - 1].path, part) != NULL)
            drop(files, count, &files[i - 1]);
}

void memory_disk_erase(struct memory_disk *disk, const char *part)
{
    erase_from(disk->files, &disk->files_count, part);
    erase_from(disk->durable, &disk->durable_count, part);
}

void memory_disk_cut_power(struct memory_disk *disk, struct chance *chance)
{
    struct strings gone = {0};
    EACH (old, disk, durable) {
        struct memory_file *file = find(disk, old->path);
        if (chance_percent(chance, 50))
            continue;
        if (file != NULL)
            drop(disk->files, &disk->files_count, file);
        if (old->absent) {
            strings_add(&gone, "%s/", old->path);
            continue;
        }
        *APPEND(disk, files) = (struct memory_file){xformat("%s", old->path), old->contents};
        old->contents = (struct bytes){0};
    }
    erase_from(disk->durable, &disk->durable_count, "");
    EACH (folder, &gone, items)
        memory_disk_erase(disk, *folder);
    strings_clear(&gone);
    disk->fails_at = 0;
}

void memory_disk_clear(struct memory_disk *disk)
{
    memory_disk_erase(disk, "");
    free(disk->files);
    free(disk->durable);
    *disk = memory_disk_new();
}
