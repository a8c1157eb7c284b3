/* path.h: file names as values. */
#ifndef PACE_COMMON_UTIL_PATH_H
#define PACE_COMMON_UTIL_PATH_H

#include <limits.h>

#include "common/util/error.h"

struct path {
    char text[PATH_MAX];
};

/* A path that is too long comes out empty, so that using it fails. */
struct path path_format(const char *format, ...) PRINTF_LIKE(1, 2);

#define BUCKET_SCHEME "s3://"

/* Accepts NULL. */
bool path_is_in_bucket(const char *path);

#endif
