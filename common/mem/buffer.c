#include "common/mem/buffer.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/mem/hugepages.h"

/* The kernel takes a good part of a second to free a gigabyte, and several on a busy machine. */
#define SLOW_TO_FREE (128 * MIB)
#define UNMAPPED_AT_ONCE (16 * MIB)

static atomic_bool frees_in_background;

void buffers_free_in_background(void)
{
    frees_in_background = true;
}

static void destroy_private(struct buffer *buffer)
{
    free(buffer->bytes);
    free(buffer);
}

static struct buffer *wrap_private(uint8_t *bytes, size_t size)
{
    struct buffer *buffer = malloc(sizeof *buffer);
    if (buffer == NULL || bytes == NULL) {
        free(buffer);
        free(bytes);
        return NULL;
    }
    *buffer = (struct buffer){
        .bytes = bytes, .size = size, .fd = -1, .references = 1, .destroy = destroy_private};
    return buffer;
}

struct buffer *buffer_new_private(size_t size)
{
    return wrap_private(aligned_alloc(64, round_up(size + 1, 64)), size);
}

struct buffer *buffer_new_zeros(size_t size)
{
    return wrap_private(calloc(size + 1, 1), size);
}

static void *free_shared(void *argument)
{
    struct buffer *buffer = argument;
    /* Each call keeps the other threads from mapping memory, so none may be long. */
    for (size_t at = 0; at < buffer->size; at += UNMAPPED_AT_ONCE)
        munmap(buffer->bytes + at, min_u64(UNMAPPED_AT_ONCE, buffer->size - at));
    close(buffer->fd);
    free(buffer);
    return NULL;
}

static void destroy_shared(struct buffer *buffer)
{
    pthread_t thread;
    if (frees_in_background && buffer->size >= SLOW_TO_FREE &&
        pthread_create(&thread, NULL, free_shared, buffer) == 0)
        pthread_detach(thread);
    else
        free_shared(buffer);
}

static struct buffer *map(int fd, size_t size, int protection, struct error *error)
{
    struct buffer *buffer = malloc(sizeof *buffer);
    void *bytes = buffer == NULL ? MAP_FAILED : pages_map(fd, size, protection);
    if (bytes == MAP_FAILED) {
        error_set(error, "cannot map %zu bytes of shared memory: %s; raise the memory limit", size,
                  strerror(errno));
        free(buffer);
        close(fd);
        return NULL;
    }
    /* A forked data loader must not keep the memory alive. */
    madvise(bytes, size, MADV_DONTFORK);
    madvise(bytes, size, MADV_HUGEPAGE);
    *buffer = (struct buffer){.bytes = bytes,
                              .size = size,
                              .read_only = protection == PROT_READ,
                              .fd = fd,
                              .references = 1,
                              .destroy = destroy_shared};
    return buffer;
}

static bool fits_in_memory(size_t size)
{
    if (size / (size_t)sysconf(_SC_PAGESIZE) < (size_t)sysconf(_SC_PHYS_PAGES))
        return true;
    errno = ENOMEM;
    return false;
}

static void explain_refusal(size_t size, struct error *error)
{
    error_set(error,
              "cannot make %zu bytes of shared memory: %s; free some memory, or raise the limits "
              "on memory and open files",
              size, strerror(errno));
}

struct buffer *buffer_new_lazy(size_t size, struct error *error)
{
    size = max_u64(size, 1);
    int fd = memfd_create("paceline", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && fits_in_memory(size) && ftruncate(fd, (off_t)size) == 0 &&
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return map(fd, size, PROT_READ | PROT_WRITE, error);
    explain_refusal(size, error);
    if (fd >= 0)
        close(fd);
    return NULL;
}

/* The pages are taken in small steps, because a signal undoes a whole fallocate(). */
bool buffer_back(struct buffer *buffer, size_t from, size_t to, bool *huge, struct error *error)
{
    while (from < to) {
        size_t piece = min_u64(to - from, 2 * HUGE_PAGE);
        *huge = *huge && pages_enlarge(buffer->bytes + from, piece);
        if (fallocate(buffer->fd, 0, (off_t)from, (off_t)piece) == 0) {
            from += piece;
        } else if (errno != EINTR) {
            explain_refusal(buffer->size, error);
            return false;
        }
    }
    return true;
}

size_t buffer_unbacked(const struct buffer *buffer)
{
    struct stat status;
    if (fstat(buffer->fd, &status) != 0)
        return 0;
    return buffer->size - min_u64(buffer->size, (uint64_t)status.st_blocks * S_BLKSIZE);
}

struct buffer *buffer_new_shared(size_t size, struct error *error)
{
    struct buffer *buffer = buffer_new_lazy(size, error);
    if (buffer == NULL || buffer_back(buffer, 0, buffer->size, &(bool){false}, error))
        return buffer;
    buffer_unref(buffer);
    return NULL;
}

struct buffer *buffer_map(int fd, struct error *error)
{
    struct stat status;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd, &status) != 0) {
        error_set(error, "a peer lent memory that is not sealed against shrinking");
        close(fd);
        return NULL;
    }
    return map(fd, (size_t)status.st_size, PROT_READ, error);
}

struct buffer *buffer_ref(struct buffer *buffer)
{
    if (buffer != NULL)
        atomic_fetch_add(&buffer->references, 1);
    return buffer;
}

void buffer_unref(struct buffer *buffer)
{
    if (buffer != NULL && atomic_fetch_sub(&buffer->references, 1) == 1)
        buffer->destroy(buffer);
}

void buffer_keep(struct buffer *buffer)
{
    buffer_ref(buffer)->pool_references++;
}

void buffer_unkeep(struct buffer *buffer)
{
    buffer->pool_references--;
    buffer_unref(buffer);
}
