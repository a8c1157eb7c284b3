#include "common/os/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/magic.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/util/xalloc.h"

#define ZFS_SUPER_MAGIC 0x2fc12fc1

bool folder_is_local(const char *path)
{
    static const uint32_t local[] = {EXT4_SUPER_MAGIC,     XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                     F2FS_SUPER_MAGIC,     ZFS_SUPER_MAGIC, TMPFS_MAGIC,
                                     OVERLAYFS_SUPER_MAGIC};
    struct statfs disk = {0};
    statfs(path, &disk);
    for (size_t i = 0; i < COUNT_OF(local); i++)
        if ((uint32_t)disk.f_type == local[i])
            return true;
    return false;
}

bool folder_sync(const char *path, struct error *error)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some file systems, such as CIFS, have no such call, since their server stores each name. */
    bool ok = (fd >= 0 && (fsync(fd) == 0 || errno == EINVAL || errno == EOPNOTSUPP)) ||
              FAIL(error, "cannot sync %s: %s; check the disk", path, strerror(errno));
    if (fd >= 0)
        close(fd);
    return ok;
}

bool folder_make(const char *path, struct error *error)
{
    struct stat status;
    if (stat(path, &status) == 0)
        return S_ISDIR(status.st_mode) ||
               FAIL(error, "%s is a file, not a folder; move it, or choose another folder", path);
    struct path copy = path_format("%s", path);
    const char *parent = dirname(copy.text);
    if (errno == ENOENT && strcmp(parent, path) != 0 && !folder_make(parent, error))
        return false;
    if (mkdir(path, 0777) != 0 && errno != EEXIST)
        return FAIL(error,
                    "cannot make the folder %s: %s; check the disk, or choose another folder", path,
                    strerror(errno));
    return folder_sync(parent, error);
}

static bool is_empty(const char *dir)
{
    unsigned entries = 0;
    DIR *folder = opendir(dir);
    while (folder != NULL && entries <= 2 && readdir(folder) != NULL)
        entries++;
    if (folder != NULL)
        closedir(folder);
    return entries == 2;
}

bool folder_make_private(const char *dir, struct error *error)
{
    struct stat status;
    if (!folder_make(dir, error))
        return false;
    /* A folder that also holds other things is not ours to hide. */
    if (stat(dir, &status) == 0 && status.st_uid == geteuid() && is_empty(dir))
        chmod(dir, 0700);
    return true;
}

bool folder_lock(const char *folder, const char *lock, struct error *error)
{
    if (!folder_make_private(folder, error))
        return false;
    /* A classic lock, which children do not inherit. The descriptor stays open for good. */
    struct flock whole = {.l_type = F_WRLCK};
    int fd = open(path_format("%s/%s", folder, lock).text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd >= 0 && fcntl(fd, F_SETLK, &whole) == 0)
        return true;
    if (fd >= 0 && (errno == EACCES || errno == EAGAIN))
        error_set(
            error,
            "%s is in use by another job (process %d); stop that one, or choose another --dir",
            folder, (int)folder_lock_holder(folder, lock));
    else
        error_set(error, "cannot lock %s/%s: %s; %s", folder, lock, strerror(errno),
                  fd < 0 ? "choose a --dir that you can write to"
                         : "mount its file system with locks, or choose another --dir");
    if (fd >= 0)
        close(fd);
    return false;
}

pid_t folder_lock_holder(const char *folder, const char *lock)
{
    struct flock whole = {.l_type = F_WRLCK};
    int fd = open(path_format("%s/%s", folder, lock).text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    bool held = fcntl(fd, F_GETLK, &whole) == 0 && whole.l_type != F_UNLCK;
    close(fd);
    if (!held)
        return 0;
    /* A holder in another pid namespace shows as 0. */
    return whole.l_pid == 0 ? -1 : whole.l_pid;
}

bool write_all(int fd, const void *bytes, size_t size)
{
    for (const char *at = bytes; size > 0;) {
        ssize_t written = write(fd, at, size);
        if (written < 0 && errno == EAGAIN)
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (written < 0 && errno != EINTR)
            return false;
        if (written > 0) {
            at += written;
            size -= (size_t)written;
        }
    }
    return true;
}

bool file_replace(const char *folder, const char *name, const char *text, bool durable,
                  struct error *error)
{
    struct path path = path_format("%s/%s", folder, name);
    struct path temporary = path_format("%s.%d.tmp", path.text, (int)getpid());
    int fd = open(temporary.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool ok = fd >= 0 && write_all(fd, text, strlen(text)) && (!durable || fsync(fd) == 0) &&
              rename(temporary.text, path.text) == 0;
    if (!ok) {
        error_set(error, "cannot write %s: %s; check the disk", path.text, strerror(errno));
        unlink(temporary.text);
    }
    if (fd >= 0)
        close(fd);
    return ok && (!durable || folder_sync(folder, error));
}

char *file_tail(const char *path, size_t limit, struct error *error)
{
    struct stat status;
    char *text = NULL;
    ssize_t got = -1;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && fstat(fd, &status) == 0) {
        size_t size = min_u64((size_t)status.st_size, limit);
        text = xcalloc(size + 1, 1);
        got = pread(fd, text, size, status.st_size - (off_t)size);
    }
    if (got < 0) {
        error_set(error, "cannot read %s: %s", path, strerror(errno));
        free(text);
        text = NULL;
    }
    for (ssize_t i = 0; i < got; i++)
        if (text[i] == '\0')
            text[i] = ' ';
    if (fd >= 0)
        close(fd);
    return text;
}

struct path path_absolute(const char *path)
{
    char here[PATH_MAX];
    struct path whole =
        path[0] == '/' || path_is_in_bucket(path) || getcwd(here, sizeof here) == NULL
            ? path_format("%s", path)
            : path_format("%s/%s", here, path);
    size_t root = path_is_in_bucket(path) ? strlen(BUCKET_SCHEME) : 1;
    for (size_t length = strlen(whole.text); length > root && whole.text[length - 1] == '/';)
        whole.text[--length] = '\0';
    return whole;
}

bool is_same_place(const char *a, const char *b)
{
    struct stat one;
    struct stat other;
    if (b != NULL && strcmp(path_absolute(a).text, path_absolute(b).text) == 0)
        return true;
    return b != NULL && stat(a, &one) == 0 && stat(b, &other) == 0 && one.st_dev == other.st_dev &&
           one.st_ino == other.st_ino;
}
