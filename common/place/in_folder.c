/* A place in a shared folder. Each version of the record is a file with the next number, which is
 * its tag. link() lets only one writer have a name, on NFS too. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/place/backend.h"
#include "common/util/xalloc.h"

#define VERSION_PREFIX "record-"
#define TEMPORARY_PREFIX ".writing-"

enum {
    /* A reader may have listed the folder some writes ago. */
    KEPT_VERSIONS = 4,
    READ_TRIES = 20,
    /* Only a writer that has died leaves a temporary file for so long. */
    ABANDONED_SECONDS = 24 * 3600,
};

static bool failed(const char *verb, const char *path, struct error *error)
{
    return FAIL(error, "cannot %s %s: %s; check that the folder is mounted, and can be written",
                verb, path, strerror(errno));
}

static bool list(struct place *place, struct strings *names, struct error *error)
{
    struct dirent **entries;
    int count = scandir(place->folder.text, &entries, NULL, alphasort);
    if (count < 0)
        return errno == ENOENT || failed("list", place->folder.text, error);
    for (int i = 0; i < count; i++) {
        strings_add(names, "%s", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return true;
}

/* A record that has been copied from a bucket is version 1, and the numbered ones follow it. */
static struct path version_path(const struct place *place, uint64_t version)
{
    return version == 1 ? path_format("%s/" RECORD_FILE, place->folder.text)
                        : path_format("%s/" VERSION_PREFIX "%012" PRIu64 ".json",
                                      place->folder.text, version);
}

/* 0 for any other file. */
static uint64_t version_of(const struct place *place, const char *name)
{
    bool is_numbered = strncmp(name, VERSION_PREFIX, strlen(VERSION_PREFIX)) == 0;
    uint64_t version = is_numbered ? strtoull(name + strlen(VERSION_PREFIX), NULL, 10) : 1;
    return strcmp(strrchr(version_path(place, version).text, '/') + 1, name) == 0 ? version : 0;
}

static uint64_t newest_version(const struct place *place, const struct strings *names)
{
    uint64_t newest = 0;
    EACH (name, names, items)
        newest = max_u64(newest, version_of(place, *name));
    return newest;
}

/* False with errno set. */
static bool read_whole(const char *path, struct bytes *bytes, struct stat *status)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t got = fstat(fd, status) == 0 ? 1 : -1;
    for (bytes->size = 0; got > 0; bytes->size += got > 0 ? (size_t)got : 0) {
        if (!bytes_reserve(bytes, 64 * KIB))
            out_of_memory();
        got = read(fd, bytes->data + bytes->size, bytes->capacity - bytes->size);
    }
    int cause = errno;
    close(fd);
    errno = cause;
    return got == 0;
}

static bool read_file(struct place *place, const char *path, struct bytes *bytes,
                      struct error *error)
{
    (void)place;
    return read_whole(path, bytes, &(struct stat){0}) || errno == ENOENT ||
           failed("read", path, error);
}

static bool read_record(struct place *place, struct bytes *bytes, struct place_record *record,
                        struct error *error)
{
    for (int tries = 1;; tries++) {
        struct strings names = {0};
        struct stat status;
        bool ok = list(place, &names, error);
        uint64_t version = newest_version(place, &names);
        strings_clear(&names);
        /* What is left of a mount that has gone is each machine's own folder, where each would win.
         */
        if (ok && version == 0 && place->has_had_record)
            return FAIL(error, "the job's record has gone from %s; mount that folder again",
                        place->folder.text);
        if (!ok || version == 0)
            return ok;
        place->has_had_record = true;
        if (read_whole(version_path(place, version).text, bytes, &status)) {
            double age = clock_wall_seconds() - (double)status.st_mtime - 1;
            strbuf_set(&record->tag, "%" PRIu64, version);
            record->age_ms = age > 0 ? (uint64_t)(1000 * age) : 0;
            return true;
        }
        if ((errno != ENOENT && errno != ESTALE) || tries == READ_TRIES)
            return failed("read", version_path(place, version).text, error);
    }
}

/* The file appears whole or not at all. Fails with EEXIST if the name is taken. */
static bool write_new(struct place *place, const char *path, struct bytes bytes,
                      struct error *error)
{
    struct path temporary =
        path_format("%s/" TEMPORARY_PREFIX "%016" PRIx64, place->folder.text, random_id());
    int fd = open(temporary.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool ok = fd >= 0 && write_all(fd, bytes.data, bytes.size) && fsync(fd) == 0;
    ok = ((fd < 0 || close(fd) == 0) && ok && link(temporary.text, path) == 0) ||
         failed("write", path, error);
    int cause = errno;
    unlink(temporary.text);
    errno = cause;
    return ok && folder_sync(place->folder.text, error);
}

static void remove_old(const struct place *place, const struct strings *names, uint64_t newest)
{
    EACH (name, names, items) {
        struct path path = path_format("%s/%s", place->folder.text, *name);
        struct stat status;
        uint64_t version = version_of(place, *name);
        if ((version != 0 && version + KEPT_VERSIONS <= newest) ||
            (strncmp(*name, TEMPORARY_PREFIX, strlen(TEMPORARY_PREFIX)) == 0 &&
             stat(path.text, &status) == 0 &&
             clock_wall_seconds() > (double)status.st_mtime + ABANDONED_SECONDS))
            unlink(path.text);
    }
}

/* A writer that is far behind finds its number free again, so it must also be the highest. */
static bool swap_record(struct place *place, struct strbuf *tag, struct bytes bytes,
                        struct error *error)
{
    uint64_t version = strtoull(tag->text, NULL, 10) + 1;
    struct strings names = {0};
    bool ok = (version > 1 || folder_make(place->folder.text, error)) &&
              write_new(place, version_path(place, version).text, bytes, error) &&
              list(place, &names, error) &&
              (newest_version(place, &names) == version ||
               FAIL(error, "another has written the record in %s", place->folder.text));
    if (ok) {
        place->has_had_record = true;
        remove_old(place, &names, version);
        strbuf_set(tag, "%" PRIu64, version);
    }
    strings_clear(&names);
    return ok;
}

static bool remove_file(struct place *place, const char *path, struct error *error)
{
    (void)place;
    return unlink(path) == 0 || errno == ENOENT || failed("remove", path, error);
}

static bool check(struct place *place, struct error *error)
{
    struct path path = path_format("%s/.check-%016" PRIx64, place->folder.text, random_id());
    if (!folder_make(place->folder.text, error))
        return false;
    bool made = write_new(place, path.text, (struct bytes){0}, error);
    if (!made && errno != EPERM && errno != EOPNOTSUPP && errno != ENOSYS)
        return false;
    bool is_exclusive =
        made && !write_new(place, path.text, (struct bytes){0}, error) && errno == EEXIST;
    unlink(path.text);
    return is_exclusive ||
           FAIL(error,
                "the file system of %s has no hard links, which keep two coordinators apart; "
                "choose another, or name a mounted bucket as s3://BUCKET/PREFIX",
                place->path.text);
}

const struct place_backend folder_backend = {check,     read_record, swap_record, read_file,
                                             write_new, remove_file, list};
