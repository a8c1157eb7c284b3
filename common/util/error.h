/* error.h: error messages, which are written where a failure is detected and give its cause and
 * remedy. */
#ifndef PACE_COMMON_UTIL_ERROR_H
#define PACE_COMMON_UTIL_ERROR_H

#include "common/util/strbuf.h"

/* Exit statuses. */
enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

struct error {
    char text[1024];
};

/* The arguments may include the error's own text, to add context to it. Any call can run out of
 * descriptors, so where that is the cause in "WHAT: CAUSE; REMEDY", the remedy is replaced. */
void error_set(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);

/* Sets the error and is false, for `return FAIL(error, ...)`. */
#define FAIL(...) (error_set(__VA_ARGS__), false)

#endif
