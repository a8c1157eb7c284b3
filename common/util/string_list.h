/* string_list.h: growing lists of strings, for daemons. */
#ifndef PACE_COMMON_UTIL_STRING_LIST_H
#define PACE_COMMON_UTIL_STRING_LIST_H

#include "common/util/util.h"

/* A list of strings that ends in NULL, for arguments or an environment. Zeroed when empty. */
struct strings {
    char **items;
    uint32_t items_count;
};

void strings_add(struct strings *strings, const char *format, ...) PRINTF_LIKE(2, 3);
void strings_add_all(struct strings *strings, char *const *items);
void strings_clear(struct strings *strings);

#endif
