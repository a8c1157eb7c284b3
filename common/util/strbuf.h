/* strbuf.h: a short formatted text, as a value. */
#ifndef PACE_COMMON_UTIL_STRBUF_H
#define PACE_COMMON_UTIL_STRBUF_H

#include "common/util/util.h"

struct strbuf {
    char text[1024];
};

/* Cuts off what does not fit. The arguments may include the buffer's own text. */
void strbuf_set(struct strbuf *buffer, const char *format, ...) PRINTF_LIKE(2, 3);

#endif
