#include "common/util/strbuf.h"

#include <stdarg.h>
#include <stdio.h>

void strbuf_set(struct strbuf *buffer, const char *format, ...)
{
    struct strbuf next = {{0}};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(next.text, sizeof next.text, format, arguments);
    va_end(arguments);
    *buffer = next;
}
