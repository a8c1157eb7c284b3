#include "common/os/lines.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

int lines_open(struct lines *lines)
{
    int ends[2];
    lines->fd = -1;
    lines->size = lines->taken = 0;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    lines->fd = ends[0];
    return ends[1];
}

/* The length of the first line that is complete or cannot grow, or 0. */
static size_t first_length(const struct lines *lines)
{
    const char *begin = lines->bytes + lines->taken;
    size_t left = lines->size - lines->taken;
    for (size_t i = 0; i < left; i++)
        if (begin[i] == '\n' || (begin[i] == '\r' && i + 1 < left && begin[i + 1] != '\n'))
            return i + 1;
    return lines->fd < 0 || left == LINE_LIMIT ? left : 0;
}

bool lines_next(struct lines *lines, const char **line, size_t *size)
{
    while ((*size = first_length(lines)) == 0 && lines->fd >= 0) {
        lines->size -= lines->taken;
        memmove(lines->bytes, lines->bytes + lines->taken, lines->size);
        lines->taken = 0;
        ssize_t got = read(lines->fd, lines->bytes + lines->size, LINE_LIMIT - lines->size);
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            return false;
        if (got > 0) {
            lines->size += (size_t)got;
        } else {
            close(lines->fd);
            lines->fd = -1;
        }
    }
    *line = lines->bytes + lines->taken;
    lines->taken += *size;
    return *size > 0;
}
