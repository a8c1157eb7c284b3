#include "common/util/xalloc.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void out_of_memory(void)
{
    fputs("paceline: out of memory; free some, or run fewer workers on this node\n", stderr);
    abort();
}

void *xcalloc(size_t count, size_t size)
{
    return or_abort(calloc(max_u64(count, 1), size));
}

void *xmemdup(const void *items, size_t count, size_t size)
{
    void *copy = xcalloc(count, size);
    if (count > 0)
        memcpy(copy, items, count * size);
    return copy;
}

static char *format_list(const char *format, va_list arguments)
{
    char *text = NULL;
    if (vasprintf(&text, format, arguments) < 0)
        out_of_memory();
    return text;
}

char *xformat(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = format_list(format, arguments);
    va_end(arguments);
    return text;
}

void xreplace(char **text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *next = format_list(format, arguments);
    va_end(arguments);
    free(*text);
    *text = next;
}

void *xgrow(void *items, size_t count, size_t size)
{
    items = or_abort(room_for_one_more(items, count, size));
    memset((char *)items + count * size, 0, size);
    return items;
}
