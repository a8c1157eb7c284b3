/* log.h: Paceline's own log lines, on standard error. */
#ifndef PACE_COMMON_OS_LOG_H
#define PACE_COMMON_OS_LOG_H

#include "common/proto/control.h"

/* From now on, lines begin with the time and a level, unless standard error is a terminal. That is
 * for daemons, whose lines are read long afterwards. Call it before any thread starts. */
void log_as_daemon(void);

/* As in "2026-01-31T12:00:00.123Z warning paceline: TEXT", with a newline. The caller frees it. */
char *log_format(enum log_level level, const char *text);

/* How many of a line's first bytes are such a time and level. */
size_t log_stamp_length(const char *line, size_t size);

/* Prints one line in one write, unless nobody is reading. */
void log_line(enum log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_info(...) log_line(LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LEVEL_ERROR, __VA_ARGS__)

#endif
