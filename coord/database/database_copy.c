/* The log's format is in "Database File Format" at sqlite.org, section 4.
 *
 * The writer appends pages to the log, now and then copies them into the file, and then starts the
 * log over under a new header. So the file is read first and the log second: any page that changed
 * meanwhile is in the log, unless the header is no longer the same. */
#include "coord/database/database_copy.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/os/folder.h"
#include "common/util/xalloc.h"

/* Its lowest bit is set if the checksums take the words as big-endian. */
#define LOG_MAGIC 0x377f0682U

enum { SMALLEST_PAGE = 512, LARGEST_PAGE = 65536, ATTEMPTS = 100 };

/* The two bytes of the file's header that are 2 if it has a log, and 1 otherwise. */
enum { JOURNAL_MODE_AT = 18 };

/* All numbers are big-endian. */
struct log_header {
    uint32_t magic, version, page_size, sequence, salt[2], checksum[2];
};

struct frame_header {
    uint32_t page;
    uint32_t pages_after; /* 0 unless this frame ends a transaction. */
    uint32_t salt[2], checksum[2];
};

struct database_copy {
    const char *path;
    int file, log; /* -1 for none. */
    uint8_t *bytes;
    size_t size;
    struct log_header header; /* Zeroed if there was no log. */
    struct frame_header last; /* That of the last applied commit, if any. */
    size_t frames;            /* Up to and including that commit. */
};

struct database_copy *database_copy_new(const char *path)
{
    return xmemdup(&(struct database_copy){path, -1, -1}, 1, sizeof(struct database_copy));
}

static void close_files(struct database_copy *copy)
{
    if (copy->file >= 0)
        close(copy->file);
    if (copy->log >= 0)
        close(copy->log);
}

void database_copy_free(struct database_copy *copy)
{
    if (copy == NULL)
        return;
    close_files(copy);
    free(copy->bytes);
    free(copy);
}

bool database_copy_has_moved(const struct database_copy *copy)
{
    struct stat held;
    struct stat named;
    return copy->file >= 0 && (fstat(copy->file, &held) != 0 || stat(copy->path, &named) != 0 ||
                               held.st_ino != named.st_ino);
}

/* A network file system shows another host's writes only to those who open the file afterwards. */
static bool reopen(struct database_copy *copy)
{
    if (database_copy_has_moved(copy))
        return true;
    int file = open(copy->path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    close_files(copy);
    copy->file = file;
    copy->log = open(path_format("%s-wal", copy->path).text, O_RDONLY | O_CLOEXEC);
    return copy->log >= 0 || errno == ENOENT;
}

/* What lies beyond the end reads as zeros, which no header or frame can be. */
static bool read_at(int fd, void *bytes, size_t size, size_t offset)
{
    size_t done = 0;
    for (ssize_t got = 1; fd >= 0 && got > 0 && done < size; done += (size_t)got)
        if ((got = pread(fd, (char *)bytes + done, size - done, (off_t)(offset + done))) < 0)
            return false;
    memset((char *)bytes + done, 0, size - done);
    return true;
}

static void add_to_checksum(const struct log_header *header, const void *bytes, size_t size,
                            uint32_t sum[2])
{
    bool big_endian = (ntohl(header->magic) & 1) != 0;
    for (size_t i = 0; i < size / sizeof *sum; i++) {
        uint32_t word;
        memcpy(&word, (const char *)bytes + i * sizeof word, sizeof word);
        sum[i % 2] += (big_endian ? ntohl(word) : word) + sum[1 - i % 2];
    }
}

static bool checksum_is(const uint32_t stored[2], const uint32_t sum[2])
{
    return ntohl(stored[0]) == sum[0] && ntohl(stored[1]) == sum[1];
}

static bool read_header(const struct database_copy *copy, struct log_header *header)
{
    uint32_t sum[2] = {0};
    if (!read_at(copy->log, header, sizeof *header, 0))
        return false;
    uint32_t page_size = ntohl(header->page_size);
    add_to_checksum(header, header, offsetof(struct log_header, checksum), sum);
    if ((ntohl(header->magic) & ~1U) != LOG_MAGIC || !checksum_is(header->checksum, sum) ||
        page_size < SMALLEST_PAGE || page_size > LARGEST_PAGE || page_size % SMALLEST_PAGE != 0)
        *header = (struct log_header){0};
    return true;
}

static size_t frame_size(const struct database_copy *copy)
{
    return sizeof(struct frame_header) + ntohl(copy->header.page_size);
}

static size_t frame_offset(const struct database_copy *copy, size_t frame)
{
    return sizeof copy->header + frame * frame_size(copy);
}

static void resize(struct database_copy *copy, size_t size)
{
    copy->bytes = or_abort(realloc(copy->bytes, size + 1));
    if (size > copy->size)
        memset(copy->bytes + copy->size, 0, size - copy->size);
    copy->size = size;
}

/* False if the last frame claims more pages than there can be. */
static bool apply_transaction(struct database_copy *copy, const uint8_t *frames, size_t count)
{
    size_t page_size = ntohl(copy->header.page_size);
    struct frame_header frame;
    memcpy(&frame, frames + (count - 1) * frame_size(copy), sizeof frame);
    size_t pages = ntohl(frame.pages_after);
    if (pages * page_size > copy->size + frame_offset(copy, copy->frames + count) + LARGEST_PAGE)
        return false;
    resize(copy, pages * page_size);
    for (const uint8_t *at = frames; at < frames + count * frame_size(copy);
         at += frame_size(copy)) {
        memcpy(&frame, at, sizeof frame);
        if (ntohl(frame.page) <= pages)
            memcpy(copy->bytes + (ntohl(frame.page) - 1) * page_size, at + sizeof frame, page_size);
    }
    copy->last = frame;
    copy->frames += count;
    return true;
}

/* Each frame's checksum continues the one before. The log ends at the first that does not fit. */
static bool apply_log(struct database_copy *copy)
{
    const struct log_header *header = &copy->header;
    const uint32_t *before = copy->frames == 0 ? header->checksum : copy->last.checksum;
    uint32_t sum[2] = {ntohl(before[0]), ntohl(before[1])};
    size_t size = frame_size(copy);
    uint8_t *pending = NULL;
    bool ok = true;
    for (size_t count = 0; header->magic != 0 && copy->size > 0;) {
        struct frame_header frame;
        pending = xgrow(pending, count, size);
        uint8_t *next = pending + count * size;
        if (!(ok = read_at(copy->log, next, size, frame_offset(copy, copy->frames + count++))))
            break;
        memcpy(&frame, next, sizeof frame);
        add_to_checksum(header, next, offsetof(struct frame_header, salt), sum);
        add_to_checksum(header, next + sizeof frame, size - sizeof frame, sum);
        if (frame.page == 0 || memcmp(frame.salt, header->salt, sizeof frame.salt) != 0 ||
            !checksum_is(frame.checksum, sum) ||
            (frame.pages_after != 0 && !apply_transaction(copy, pending, count)))
            break;
        count = frame.pages_after == 0 ? count : 0;
    }
    free(pending);
    return ok;
}

/* A commit whose sync has failed is overwritten by the next. */
static bool can_go_on(const struct database_copy *copy, const struct log_header *header)
{
    struct frame_header last;
    return copy->frames > 0 && memcmp(header, &copy->header, sizeof *header) == 0 &&
           read_at(copy->log, &last, sizeof last, frame_offset(copy, copy->frames - 1)) &&
           memcmp(&last, &copy->last, sizeof last) == 0;
}

/* `whole` is set to false if the writer has changed the files meanwhile. */
static bool attempt_update(struct database_copy *copy, bool *whole)
{
    struct log_header header;
    struct stat before;
    struct stat after;
    *whole = true;
    if (!reopen(copy) || !read_header(copy, &header))
        return false;
    if (can_go_on(copy, &header)) {
        /* A log that is emptied meanwhile seems to end early. */
        bool ok = apply_log(copy) && read_header(copy, &header);
        *whole = memcmp(&header, &copy->header, sizeof header) == 0;
        return ok;
    }
    copy->header = header;
    copy->frames = 0;
    if (!reopen(copy) || fstat(copy->file, &before) != 0)
        return false;
    resize(copy, (size_t)before.st_size);
    if (!read_at(copy->file, copy->bytes, copy->size, 0) || !reopen(copy) || !apply_log(copy) ||
        !reopen(copy) || !read_header(copy, &header) || fstat(copy->file, &after) != 0)
        return false;
    /* A whole run, log and all, may have come and gone. */
    *whole = memcmp(&header, &copy->header, sizeof header) == 0 &&
             (header.magic != 0 || (before.st_mtim.tv_sec == after.st_mtim.tv_sec &&
                                    before.st_mtim.tv_nsec == after.st_mtim.tv_nsec));
    return true;
}

bool database_copy_update(struct database_copy *copy, uint8_t **bytes, size_t *size,
                          struct error *error)
{
    bool whole = false;
    for (int attempt = 0; !whole; attempt++) {
        bool ok = attempt_update(copy, &whole);
        if (!ok || !whole)
            copy->frames = 0;
        if (!ok)
            return FAIL(error, "cannot read %s: %s; check the file and its disk", copy->path,
                        strerror(errno));
        if (!whole && attempt == ATTEMPTS)
            return FAIL(error, "%s changes faster than it can be read; use --coord", copy->path);
    }
    if (copy->size >= SMALLEST_PAGE)
        memset(copy->bytes + JOURNAL_MODE_AT, 1, 2);
    *bytes = copy->bytes;
    *size = copy->size;
    return true;
}
