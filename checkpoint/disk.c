#include "checkpoint/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/folder.h"

static bool failed(const char *verb, const char *path, struct error *error)
{
    return FAIL(error, "cannot %s %s: %s; check the disk", verb, path, strerror(errno));
}

static bool make_folder(struct disk *disk, const char *path, struct error *error)
{
    (void)disk;
    return folder_make(path, error);
}

static bool write_file(struct disk *disk, const char *path, const struct iovec *parts, size_t count,
                       struct error *error)
{
    (void)disk;
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool ok = fd >= 0;
    for (size_t i = 0; ok && i < count; i++)
        ok = write_all(fd, parts[i].iov_base, parts[i].iov_len);
    ok = (ok && fsync(fd) == 0) || failed("write", path, error);
    if (fd >= 0 && close(fd) != 0 && ok)
        ok = failed("write", path, error);
    return ok;
}

static bool rename_file(struct disk *disk, const char *from, const char *to, struct error *error)
{
    (void)disk;
    return rename(from, to) == 0 || failed("rename", from, error);
}

static bool sync_folder(struct disk *disk, const char *path, struct error *error)
{
    (void)disk;
    return folder_sync(path, error);
}

static bool file_size(struct disk *disk, const char *path, uint64_t *size, struct error *error)
{
    struct stat status;
    (void)disk;
    if (stat(path, &status) != 0)
        return failed("find", path, error);
    *size = (uint64_t)status.st_size;
    return true;
}

static bool read_file(struct disk *disk, const char *path, uint64_t offset, void *bytes,
                      size_t size, struct error *error)
{
    (void)disk;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool ok = fd >= 0 || failed("read", path, error);
    for (size_t done = 0; ok && done < size;) {
        ssize_t got = pread(fd, (char *)bytes + done, size - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got == 0)
            ok = FAIL(error, "%s is cut short", path);
        else if (errno != EINTR)
            ok = failed("read", path, error);
    }
    if (fd >= 0)
        close(fd);
    return ok;
}

static bool list_folder(struct disk *disk, const char *path, struct strings *names,
                        struct error *error)
{
    struct dirent **entries;
    (void)disk;
    int count = scandir(path, &entries, NULL, alphasort);
    if (count < 0)
        return errno == ENOENT || failed("list", path, error);
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.')
            strings_add(names, "%s", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return true;
}

static bool remove_path(struct disk *disk, const char *path, struct error *error)
{
    (void)disk;
    return remove(path) == 0 || errno == ENOENT || failed("remove", path, error);
}

struct disk disk_real(void)
{
    return (struct disk){make_folder, write_file, rename_file, sync_folder,
                         file_size,   read_file,  list_folder, remove_path};
}

bool disk_publish(struct disk *disk, const char *folder, const char *name,
                  const struct iovec *parts, size_t count, struct error *error)
{
    struct path path = path_format("%s/%s", folder, name);
    struct path temporary = path_format("%s" TEMPORARY_SUFFIX, path.text);
    if (disk->write(disk, temporary.text, parts, count, error) &&
        disk->rename(disk, temporary.text, path.text, error))
        return disk->sync_folder(disk, folder, error);
    struct error ignored;
    disk->remove(disk, temporary.text, &ignored);
    return false;
}
