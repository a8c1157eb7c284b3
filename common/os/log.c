#include "common/os/log.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/os/folder.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

/* A reader that has stopped must not cost a daemon its heartbeats. */
enum { WRITE_DEADLINE_MS = 500 };

#define PREFIX "paceline: "
#define TIME_LENGTH (sizeof "2026-01-31T12:00:00.123Z" - 1)

static const char *const level_names[] = {"info", "warning", "error"};

static bool stamps;

void log_as_daemon(void)
{
    stamps = !isatty(STDERR_FILENO);
}

char *log_format(enum log_level level, const char *text)
{
    struct timespec now;
    struct tm parts;
    char seconds[32];
    if (!stamps)
        return xformat(PREFIX "%s\n", text);
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(seconds, sizeof seconds, "%FT%T", gmtime_r(&now.tv_sec, &parts));
    return xformat("%s.%03ldZ %s " PREFIX "%s\n", seconds, now.tv_nsec / 1000000,
                   level_names[level], text);
}

size_t log_stamp_length(const char *line, size_t size)
{
    for (size_t i = 0; i < COUNT_OF(level_names); i++) {
        struct strbuf rest;
        strbuf_set(&rest, "Z %s " PREFIX, level_names[i]);
        size_t length = strlen(rest.text);
        if (size >= TIME_LENGTH - 1 + length &&
            memcmp(line + TIME_LENGTH - 1, rest.text, length) == 0)
            return TIME_LENGTH - 1 + length - strlen(PREFIX);
    }
    return 0;
}

void log_line(enum log_level level, const char *format, ...)
{
    /* With its stamp, the line stays within one atomic write to a pipe. */
    char text[4000];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_sanitize(text, true);
    char *line = log_format(level, text);
    if (poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, WRITE_DEADLINE_MS) > 0)
        write_all(STDERR_FILENO, line, strlen(line));
    free(line);
}
