#include "common/path.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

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

struct path path_absolute(const char *path)
{
    char here[PATH_MAX];
    struct path whole = path[0] == '/' || getcwd(here, sizeof here) == NULL
                            ? path_format("%s", path)
                            : path_format("%s/%s", here, path);
    for (size_t length = strlen(whole.text); length > 1 && whole.text[length - 1] == '/';)
        whole.text[--length] = '\0';
    return whole;
}
