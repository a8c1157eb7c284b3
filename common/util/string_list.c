#include "common/util/string_list.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/util/xalloc.h"

void strings_add(struct strings *strings, const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&text, format, arguments) < 0)
        out_of_memory();
    va_end(arguments);
    strings->items =
        or_abort(reallocarray(strings->items, strings->items_count + 2, sizeof *strings->items));
    strings->items[strings->items_count++] = text;
    strings->items[strings->items_count] = NULL;
}

void strings_add_all(struct strings *strings, char *const *items)
{
    for (; items != NULL && *items != NULL; items++)
        strings_add(strings, "%s", *items);
}

void strings_clear(struct strings *strings)
{
    EACH (item, strings, items)
        free(*item);
    free(strings->items);
    *strings = (struct strings){0};
}
