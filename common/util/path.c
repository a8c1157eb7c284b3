#include "common/util/path.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

struct path path_format(const char *format, ...)
{
    struct path path;
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(path.text, sizeof path.text, format, arguments) >= (int)sizeof path.text)
        path.text[0] = '\0';
    va_end(arguments);
    return path;
}

bool path_is_in_bucket(const char *path)
{
    return path != NULL && strncmp(path, BUCKET_SCHEME, strlen(BUCKET_SCHEME)) == 0;
}
