#include "common/util/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

static char *after_cause(char *text, int cause)
{
    const char *words = strerror(cause);
    char *at = strstr(text, words);
    if (at == NULL)
        return NULL;
    at += strlen(words);
    return *at == '\0' || *at == ';' ? at : NULL;
}

/* The remedy is written right after the cause, so a second call leaves it and any context alone. */
static void give_remedy_for_descriptors(struct error *error)
{
    struct rlimit files = {0};
    const char *end = error->text + sizeof error->text;
    char *at = after_cause(error->text, ENFILE);
    if (at != NULL) {
        snprintf(at, (size_t)(end - at), " (all processes together); raise the sysctl fs.file-max");
    } else if ((at = after_cause(error->text, EMFILE)) != NULL) {
        getrlimit(RLIMIT_NOFILE, &files);
        snprintf(at, (size_t)(end - at),
                 " (the limit is %" PRIu64 "); raise it with `ulimit -n`, systemd's LimitNOFILE or "
                 "Docker's --ulimit nofile",
                 (uint64_t)files.rlim_cur);
    }
}

void error_set(struct error *error, const char *format, ...)
{
    int cause = errno;
    struct error next = {{0}};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(next.text, sizeof next.text, format, arguments);
    va_end(arguments);
    give_remedy_for_descriptors(&next);
    *error = next;
    errno = cause;
}
