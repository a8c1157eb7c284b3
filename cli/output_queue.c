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

static void drop_first(struct output_queue *output_queue)
{
    struct output_queue_piece *first = output_queue->pieces;
    DL_DELETE(output_queue->pieces, first);
    output_queue->queued -= sizeof *first + first->size;
    free(first);
}

/* The descriptors are shared with other programs, so they cannot be made non-blocking. But one
 * that polls as writable takes PIPE_BUF bytes at once. */
void output_queue_flush(struct output_queue *output_queue)
{
    while (output_queue->pieces != NULL) {
        struct output_queue_piece *piece = output_queue->pieces;
        if (poll(&(struct pollfd){piece->fd, POLLOUT, 0}, 1, 0) <= 0)
            return;
        ssize_t written = write(piece->fd, piece->text + piece->written,
                                min_u64(piece->size - piece->written, PIPE_BUF));
        if (written < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (written < 0 && errno != EPIPE && piece->fd == STDOUT_FILENO)
            output_queue->lost_output = errno;
        if (written < 0 || (piece->written += (size_t)written) == piece->size)
            drop_first(output_queue);
    }
}

void output_queue_write(struct output_queue *output_queue, int fd, const char *text, size_t size)
{
    if (output_queue->queued < 4 * FULL) {
        struct output_queue_piece *piece = xcalloc(1, sizeof *piece + size);
        piece->fd = fd;
        piece->size = size;
        memcpy(piece->text, text, size);
        DL_APPEND(output_queue->pieces, piece);
        output_queue->queued += sizeof *piece + size;
    }
    output_queue_flush(output_queue);
}

void output_queue_clear(struct output_queue *output_queue)
{
    while (output_queue->pieces != NULL)
        drop_first(output_queue);
}

int output_queue_blocked_on(const struct output_queue *output_queue)
{
    return output_queue->pieces == NULL ? -1 : output_queue->pieces->fd;
}

bool output_queue_is_full(const struct output_queue *output_queue)
{
    return output_queue->queued >= FULL;
}
