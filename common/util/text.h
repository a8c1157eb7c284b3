/* text.h: validates and sanitizes text. Programs print any bytes, but JSON holds only UTF-8 and
 * terminals obey control characters. */
#ifndef PACE_COMMON_UTIL_TEXT_H
#define PACE_COMMON_UTIL_TEXT_H

#include "common/util/util.h"

bool text_is_utf8(const char *text);

/* Replaces with '?' each byte that is not part of a valid character. */
void text_repair_utf8(char *text);

/* The same, and also for each character that would steer a terminal or reorder what it shows. A
 * tab becomes a space, as does a newline unless `lines` are wanted. */
void text_sanitize(char *text, bool lines);

struct sanitized {
    char text[4200];
};

/* A copy as one line, cut short if need be. Accepts NULL. */
struct sanitized text_sanitized(const char *text);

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
