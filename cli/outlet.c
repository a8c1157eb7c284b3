#include "cli/outlet.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "common/must.h"

#define FULL (1 * MIB)

struct outlet_piece {
    int fd;
    size_t size, written;
    struct outlet_piece *prev, *next;
    char text[];
};

static void drop_first(struct outlet *outlet)
{
    struct outlet_piece *first = outlet->pieces;
    DL_DELETE(outlet->pieces, first);
    outlet->queued -= sizeof *first + first->size;
    free(first);
}

/* The descriptors are shared with other programs, so they cannot be made non-blocking. But one
 * that polls as writable takes PIPE_BUF bytes at once. */
void outlet_flush(struct outlet *outlet)
{
    while (outlet->pieces != NULL) {
        struct outlet_piece *piece = outlet->pieces;
        if (poll(&(struct pollfd){piece->fd, POLLOUT, 0}, 1, 0) <= 0)
            return;
        ssize_t written = write(piece->fd, piece->text + piece->written,
                                min_u64(piece->size - piece->written, PIPE_BUF));
        if (written < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (written < 0 && errno != EPIPE && piece->fd == STDOUT_FILENO)
            outlet->lost_output = errno;
        if (written < 0 || (piece->written += (size_t)written) == piece->size)
            drop_first(outlet);
    }
}

void outlet_write(struct outlet *outlet, int fd, const char *text, size_t size)
{
    if (outlet->queued < 4 * FULL) {
        struct outlet_piece *piece = must_alloc(1, sizeof *piece + size);
        piece->fd = fd;
        piece->size = size;
        memcpy(piece->text, text, size);
        DL_APPEND(outlet->pieces, piece);
        outlet->queued += sizeof *piece + size;
    }
    outlet_flush(outlet);
}

void outlet_clear(struct outlet *outlet)
{
    while (outlet->pieces != NULL)
        drop_first(outlet);
}

int outlet_blocked_on(const struct outlet *outlet)
{
    return outlet->pieces == NULL ? -1 : outlet->pieces->fd;
}

bool outlet_is_full(const struct outlet *outlet)
{
    return outlet->queued >= FULL;
}
