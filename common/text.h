/* text.h: UTF-8 checks. JSON holds only valid UTF-8, while programs print any bytes. */
#ifndef PACE_TEXT_H
#define PACE_TEXT_H

#include "common/base.h"

bool text_is_utf8(const char *text);

/* Replaces with '?' each byte that is not part of a valid character. */
void text_mend_utf8(char *text);

static inline bool text_is_set(const char *text)
{
    return text != NULL && text[0] != '\0';
}

/* The ending of a noun that follows `count`. */
static inline const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

#endif
