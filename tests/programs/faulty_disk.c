/* Linked into a copy of the paceline program, between its checkpoint services and the real disk.
 *
 * TEST_SLOW_DISK_MS slows each write. While the file "hang" exists, a write whose path holds the
 * file's text does not return. While "eio" does, syncing such a file fails.
 * With TEST_NO_FOLDER_SYNC, no process can sync a folder, as on some network file systems.
 *
 * With TEST_FREEZE_AT, the services count their changes to files together. The one that comes to
 * that number makes the file "frozen", and from then on no service changes anything. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/format/disk.h"
#include "checkpoint/io/real_disk.h"
#include "common/os/folder.h"
#include "script.h"

static struct disk real;

static struct path signal_file(const char *name)
{
    return path_format("%s/%s", getenv("TEST_DIR"), name);
}

static bool is_named_in(const char *name, const char *path)
{
    struct error error;
    char *text = file_tail(signal_file(name).text, PATH_MAX, &error);
    bool named = text != NULL && strstr(path, text) != NULL;
    free(text);
    return named;
}

static bool is_time_to_freeze(void)
{
    if (setting("FREEZE_AT", 0) == 0)
        return false;
    int fd = open(signal_file("operations").text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    bool due =
        write(fd, ".", 1) == 1 && (uint64_t)lseek(fd, 0, SEEK_CUR) >= setting("FREEZE_AT", 0);
    close(fd);
    return due;
}

static void freeze(void)
{
    close(open(signal_file("frozen").text, O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    await_file("never");
}

static void count_change(void)
{
    if (is_time_to_freeze())
        freeze();
}

static bool make_folder(struct disk *disk, const char *path, struct error *error)
{
    count_change();
    return real.make_folder(disk, path, error);
}

static bool write_file(struct disk *disk, const char *path, const struct iovec *parts, size_t count,
                       struct error *error)
{
    usleep((useconds_t)setting("SLOW_DISK_MS", 0) * 1000);
    if (is_named_in("hang", path))
        freeze();
    if (is_time_to_freeze()) {
        real.write(disk, path, &(struct iovec){parts->iov_base, parts->iov_len / 2}, 1, error);
        freeze();
    }
    return real.write(disk, path, parts, count, error);
}

static bool rename_file(struct disk *disk, const char *from, const char *to, struct error *error)
{
    count_change();
    return real.rename(disk, from, to, error);
}

static bool sync_folder(struct disk *disk, const char *path, struct error *error)
{
    count_change();
    return real.sync_folder(disk, path, error);
}

static bool remove_path(struct disk *disk, const char *path, struct error *error)
{
    count_change();
    return real.remove(disk, path, error);
}

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): the linker's names.
 */
__typeof__(disk_real) __real_disk_real, __wrap_disk_real;
__typeof__(fsync) __real_fsync, __wrap_fsync;

struct disk __wrap_disk_real(void)
{
    real = __real_disk_real();
    return (struct disk){make_folder, write_file, rename_file, sync_folder, real.size,
                         real.read,   real.list,  remove_path, real.writer};
}

int __wrap_fsync(int fd)
{
    char path[PATH_MAX] = "";
    struct stat status;
    if (setting("NO_FOLDER_SYNC", 0) != 0 && fstat(fd, &status) == 0 && S_ISDIR(status.st_mode)) {
        errno = EINVAL;
        return -1;
    }
    if (real.write == NULL ||
        readlink(path_format("/proc/self/fd/%d", fd).text, path, sizeof path - 1) < 0 ||
        !is_named_in("eio", path))
        return __real_fsync(fd);
    errno = EIO;
    return -1;
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*,readability-identifier-naming) */
