#include "cli/output_queue.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "common/util/xalloc.h"

#define FULL (1 * MIB)

struct output_queue_piece {
    int fd;
    size_t size, written;
    struct output_queue_piece *prev, *next;
    char text[];
};

static void drop_first(struct output_queue *queue)
{
    struct output_queue_piece *first = queue->pieces;
    DL_DELETE(queue->pieces, first);
    queue->queued -= sizeof *first + first->size;
    free(first);
}

/* The descriptors are shared with other programs, so they cannot be made non-blocking. But one
 * that polls as writable takes PIPE_BUF bytes at once. */
void output_queue_flush(struct output_queue *queue)
{
    while (queue->pieces != NULL) {
        struct output_queue_piece *piece = queue->pieces;
        if (poll(&(struct pollfd){piece->fd, POLLOUT, 0}, 1, 0) <= 0)
            return;
        ssize_t written = write(piece->fd, piece->text + piece->written,
                                min_u64(piece->size - piece->written, PIPE_BUF));
        if (written < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (written < 0 && errno != EPIPE && piece->fd == STDOUT_FILENO)
            queue->lost_output = errno;
        if (written < 0 || (piece->written += (size_t)written) == piece->size)
            drop_first(queue);
    }
}

void output_queue_write(struct output_queue *queue, int fd, const char *text, size_t size)
{
    if (queue->queued < 4 * FULL) {
        struct output_queue_piece *piece = xcalloc(1, sizeof *piece + size);
        piece->fd = fd;
        piece->size = size;
        memcpy(piece->text, text, size);
        DL_APPEND(queue->pieces, piece);
        queue->queued += sizeof *piece + size;
    }
    output_queue_flush(queue);
}

void output_queue_clear(struct output_queue *queue)
{
    while (queue->pieces != NULL)
        drop_first(queue);
}

int output_queue_blocked_on(const struct output_queue *queue)
{
    return queue->pieces == NULL ? -1 : queue->pieces->fd;
}

bool output_queue_is_full(const struct output_queue *queue)
{
    return queue->queued >= FULL;
}
