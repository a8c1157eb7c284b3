/* A bucket has no folders to make or sync, and nothing is renamed in it. An unfinished upload is
 * listed as a temporary file, so pruning removes it just as it does those. */
#include "checkpoint/io/any_disk.h"

#include <string.h>

#include "checkpoint/io/real_disk.h"
#include "common/os/clock.h"
#include "common/place/place.h"
#include "common/s3/objects.h"
#include "common/util/path.h"

static struct disk local;
static struct s3 *client;
static void (*report_wait)(void);

static struct s3 *bucket(void)
{
    return client = client != NULL ? client : s3_new(report_wait);
}

static bool make_folder(struct disk *disk, const char *path, struct error *error)
{
    return path_is_in_bucket(path) || local.make_folder(disk, path, error);
}

static bool write_file(struct disk *disk, const char *path, const struct iovec *parts, size_t count,
                       struct error *error)
{
    return path_is_in_bucket(path) ? s3_write(bucket(), path, parts, count, error)
                                   : local.write(disk, path, parts, count, error);
}

static bool sync_folder(struct disk *disk, const char *path, struct error *error)
{
    return path_is_in_bucket(path) || local.sync_folder(disk, path, error);
}

static bool file_size(struct disk *disk, const char *path, uint64_t *size, struct error *error)
{
    return path_is_in_bucket(path) ? s3_size(bucket(), path, size, error)
                                   : local.size(disk, path, size, error);
}

static bool read_file(struct disk *disk, const char *path, uint64_t offset, void *bytes,
                      size_t size, struct error *error)
{
    return path_is_in_bucket(path) ? s3_read(bucket(), path, offset, bytes, size, error)
                                   : local.read(disk, path, offset, bytes, size, error);
}

static int by_name(const void *one, const void *other)
{
    return strcmp(*(char *const *)one, *(char *const *)other);
}

static bool list_bucket(const char *path, struct strings *names, struct error *error)
{
    struct path prefix = path_format("%s/", path);
    struct strings found = {0};
    struct strings uploads = {0};
    bool ok = s3_list(bucket(), path, &found, error) &&
              s3_list_uploads(bucket(), prefix.text, &uploads, error);
    for (uint32_t i = 0; i < uploads.items_count; i += 2) {
        const char *name = uploads.items[i] + strlen(s3_key(prefix.text));
        int length = (int)strcspn(name, "/");
        strings_add(&found, name[length] == '/' ? "%.*s" : "%.*s" TEMPORARY_ENDING, length, name,
                    0);
    }
    if (found.items_count > 0)
        qsort(found.items, found.items_count, sizeof *found.items, by_name);
    EACH (name, &found, items)
        if (ok && **name != '.' && (name == found.items || strcmp(*name, name[-1]) != 0))
            strings_add(names, "%s", *name);
    strings_clear(&found);
    strings_clear(&uploads);
    return ok;
}

static bool list_folder(struct disk *disk, const char *path, struct strings *names,
                        struct error *error)
{
    return path_is_in_bucket(path) ? list_bucket(path, names, error)
                                   : local.list(disk, path, names, error);
}

static bool remove_path(struct disk *disk, const char *path, struct error *error)
{
    if (!path_is_in_bucket(path))
        return local.remove(disk, path, error);
    struct path lasting = path_format("%.*s", (int)lasting_name_length(path), path);
    /* Another tool may have copied a folder's temporary file here. */
    return s3_remove(bucket(), path, error) &&
           (strcmp(lasting.text, path) == 0 || s3_abort_uploads(bucket(), lasting.text, error));
}

/* A process has one place at most. */
static bool read_term(struct disk *disk, const char *path, uint64_t *term, struct error *error)
{
    static struct place *place;
    struct place_record record;
    (void)disk;
    place = place != NULL ? place : place_open(path, report_wait);
    bool ok = place_read_record(place, &record, error);
    *term = record.term.id;
    json_decref(record.json);
    return ok;
}

struct disk disk_any(void (*on_wait)(void))
{
    local = disk_real();
    report_wait = on_wait;
    return (struct disk){make_folder, write_file,  local.rename, sync_folder,  file_size,
                         read_file,   list_folder, remove_path,  local.writer, read_term};
}

bool bucket_check(const char *place, bool *is_refusal, struct error *error)
{
    struct path probe = path_format("%s/.paceline-check-%016" PRIx64, place, random_id());
    struct strings names = {0};
    char byte = 0;
    bool ok = s3_list(bucket(), place, &names, error) &&
              s3_write(bucket(), probe.text, &(struct iovec){&byte, 1}, 1, error) &&
              s3_read(bucket(), probe.text, 0, &byte, 1, error) &&
              s3_remove(bucket(), probe.text, error);
    *is_refusal = s3_was_refused(bucket());
    strings_clear(&names);
    return ok;
}

void buckets_disconnect(void)
{
    if (client != NULL)
        s3_free(client);
    client = NULL;
}
