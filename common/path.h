/* path.h: file names as values. */
#ifndef PACE_PATH_H
#define PACE_PATH_H

#include <limits.h>

#include "common/error.h"

struct path {
    char text[PATH_MAX];
};

/* A path that is too long comes out empty, so that using it fails. */
struct path path_format(const char *format, ...) PRINTF_LIKE(1, 2);

/* From the root, without following links. It need not exist. */
struct path path_absolute(const char *path);

#endif
