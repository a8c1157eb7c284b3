#include "common/must.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void out_of_memory(void)
{
    fputs("paceline: out of memory; free some, or run fewer workers on this node\n", stderr);
    abort();
}

void *must_alloc(size_t count, size_t size)
{
    return must(calloc(max_u64(count, 1), size));
}

void *must_copy(const void *items, size_t count, size_t size)
{
    void *copy = must_alloc(count, size);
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

char *must_format(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = format_list(format, arguments);
    va_end(arguments);
    return text;
}

void must_replace(char **text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *next = format_list(format, arguments);
    va_end(arguments);
    free(*text);
    *text = next;
}

void *must_grow(void *items, size_t count, size_t size)
{
    items = must(room_for_one_more(items, count, size));
    memset((char *)items + count * size, 0, size);
    return items;
}
