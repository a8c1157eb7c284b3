/* lines.h: reads a pipe in whole lines, so that several processes' output does not mix. */
#ifndef PACE_COMMON_OS_LINES_H
#define PACE_COMMON_OS_LINES_H

#include "common/util/util.h"

/* Longer lines come in pieces. */
#define LINE_LIMIT (256 * KIB)

struct lines {
    int fd; /* Non-blocking. -1 after its end. */
    char bytes[LINE_LIMIT];
    size_t size, taken;
};

/* Makes a pipe and returns the end to write to, or -1. */
int lines_open(struct lines *lines);

/* The next line, with its newline or carriage return if it has one, valid until the next call.
 * False if there is none for now. */
bool lines_next(struct lines *lines, const char **line, size_t *size);

#endif
