#include "checkpoint/io/real_disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/mem/hugepages.h"
#include "common/os/clock.h"
#include "common/os/folder.h"

/* Large aligned ranges bypass the page cache, which would cost a copy and push out the data set. */
#define PAGE (4 * KIB)
#define READ_PIECE (2 * HUGE_PAGE)

/* While one reader waits for the disk, another faults in fresh pages. */
enum { READERS = 4 };

static bool failed(const char *verb, const char *path, struct error *error)
{
    const char *remedy = "check the disk";
    if (errno == ENOSPC || errno == EDQUOT)
        remedy = "free some space, or lower --keep";
    if (errno == EACCES || errno == EPERM || errno == EROFS)
        remedy = "check its permissions, and how it is mounted";
    return FAIL(error, "cannot %s %s: %s; %s", verb, path, strerror(errno), remedy);
}

static bool make_folder(struct disk *disk, const char *path, struct error *error)
{
    (void)disk;
    return folder_make(dirname(path_format("%s", path).text), error) &&
           (mkdir(path, 0777) == 0 || errno == EEXIST || failed("make", path, error));
}

static size_t direct_size(const void *bytes, uint64_t offset, size_t size)
{
    return size < MIB || ((uintptr_t)bytes | offset) % PAGE != 0 ? 0 : size / PAGE * PAGE;
}

/* Returns how much was written. The caller writes the rest through the page cache, which also
 * reports any error. */
static size_t write_direct(int fd, const char *bytes, size_t size)
{
    size_t done = 0;
    if (size == 0 || fcntl(fd, F_SETFL, O_DIRECT) != 0)
        return 0;
    for (ssize_t got; done < size && (got = write(fd, bytes + done, size - done)) > 0;)
        done += (size_t)got;
    fcntl(fd, F_SETFL, 0);
    return done;
}

static bool write_file(struct disk *disk, const char *path, const struct iovec *parts, size_t count,
                       struct error *error)
{
    (void)disk;
    uint64_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].iov_len;
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool ok = fd >= 0 && (size < MIB || fallocate(fd, 0, 0, (off_t)size) == 0 || errno != ENOSPC);
    for (size_t i = 0, offset = 0; ok && i < count; offset += parts[i++].iov_len) {
        const char *bytes = parts[i].iov_base;
        size_t done = write_direct(fd, bytes, direct_size(bytes, offset, parts[i].iov_len));
        ok = write_all(fd, bytes + done, parts[i].iov_len - done);
    }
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
    *size = NEVER;
    if (stat(path, &status) != 0)
        return errno == ENOENT || errno == ENOTDIR || failed("find", path, error);
    *size = (uint64_t)status.st_size;
    return S_ISREG(status.st_mode) || FAIL(error, "%s is not a plain file", path);
}

/* False with errno set, to 0 if the file ends first. */
static bool read_all(int fd, char *bytes, uint64_t offset, size_t size)
{
    for (size_t done = 0; done < size;) {
        errno = 0;
        ssize_t got = pread(fd, bytes + done, size - done, (off_t)(offset + done));
        if (got <= 0 && errno != EINTR)
            return false;
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}

struct direct_read {
    int fd;
    char *bytes;
    uint64_t offset, size;
    atomic_size_t next;
    atomic_bool failed;
};

/* Pieces meet at multiples of their size in memory, so that no two readers share a huge page. */
static void *read_pieces(void *argument)
{
    struct direct_read *job = argument;
    size_t skew = (uintptr_t)job->bytes % READ_PIECE;
    bool huge = true;
    while (!job->failed) {
        size_t claimed = atomic_fetch_add(&job->next, READ_PIECE);
        size_t begin = max_u64(claimed, skew) - skew;
        size_t end = min_u64(claimed + READ_PIECE - skew, job->size);
        if (begin >= end)
            break;
        huge = huge && pages_enlarge(job->bytes + begin, end - begin);
        if (!read_all(job->fd, job->bytes + begin, job->offset + begin, end - begin))
            job->failed = true;
    }
    return NULL;
}

/* Returns how much has been read, like write_direct(). */
static size_t read_direct(struct direct_read *job)
{
    pthread_t threads[READERS - 1];
    size_t count = 0;
    if (job->size == 0 || fcntl(job->fd, F_SETFL, O_DIRECT) != 0)
        return 0;
    while (count < min_u64(COUNT_OF(threads), (job->size - 1) / READ_PIECE) &&
           pthread_create(&threads[count], NULL, read_pieces, job) == 0)
        count++;
    read_pieces(job);
    while (count > 0)
        pthread_join(threads[--count], NULL);
    fcntl(job->fd, F_SETFL, 0);
    return job->failed ? 0 : job->size;
}

static bool read_file(struct disk *disk, const char *path, uint64_t offset, void *bytes,
                      size_t size, struct error *error)
{
    (void)disk;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return failed("read", path, error);
    size_t done =
        read_direct(&(struct direct_read){fd, bytes, offset, direct_size(bytes, offset, size)});
    bool ok = read_all(fd, (char *)bytes + done, offset + done, size - done) ||
              (errno == 0 ? FAIL(error, "%s is cut short", path) : failed("read", path, error));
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
        return errno == ENOENT || errno == ENOTDIR || failed("list", path, error);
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
    return remove(path) == 0 || errno == ENOENT || errno == ENOTEMPTY ||
           failed("remove", path, error);
}

struct disk disk_real(void)
{
    return (struct disk){make_folder, write_file,  rename_file, sync_folder,          file_size,
                         read_file,   list_folder, remove_path, (uint32_t)random_id()};
}
