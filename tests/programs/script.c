#include "script.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct text {
    char bytes[4096];
};

static const char *variable(const char *prefix, const char *name, const char *otherwise)
{
    struct text full;
    snprintf(full.bytes, sizeof full.bytes, "%s%s", prefix, name);
    const char *value = getenv(full.bytes);
    return value == NULL ? otherwise : value;
}

static const char *worker(void)
{
    return variable("PACELINE_", "WORKER", "solo");
}

static struct text path_of(const char *name, bool own)
{
    struct text path;
    snprintf(path.bytes, sizeof path.bytes, "%s/%s%s%s", variable("TEST_", "DIR", "."), name,
             own ? "-" : "", own ? worker() : "");
    return path;
}

uint64_t setting(const char *name, uint64_t otherwise)
{
    const char *value = variable("TEST_", name, NULL);
    return value == NULL ? otherwise : strtoull(value, NULL, 10);
}

bool cue(const char *name, uint64_t number)
{
    const char *value = variable("TEST_", name, "");
    const char *colon = strchr(value, ':');
    return colon != NULL && strtoull(colon + 1, NULL, 10) == number &&
           (value[0] == '*' ||
            memmem(value, (size_t)(colon - value), worker(), strlen(worker())) != NULL);
}

bool first_time(const char *name)
{
    int fd = open(path_of(name, true).bytes, O_WRONLY | O_CREAT | O_EXCL, 0666);
    if (fd >= 0)
        close(fd);
    return fd >= 0;
}

bool setting_is(const char *name, const char *value)
{
    return strcmp(variable("TEST_", name, ""), value) == 0;
}

void await_file(const char *name)
{
    while (access(path_of(name, false).bytes, F_OK) != 0)
        usleep(2000);
}

void send_signals(const char *name)
{
    FILE *file = fopen(path_of(name, false).bytes, "r");
    if (file == NULL)
        abort();
    for (char line[64]; fgets(line, sizeof line, file) != NULL;) {
        char *rest = NULL;
        long number = strtol(line, &rest, 10);
        long pid = strtol(rest, NULL, 10);
        if (pid <= 1 || kill((pid_t)pid, (int)number) != 0)
            abort();
    }
    fclose(file);
}

void hold(void)
{
    if (first_time("held"))
        await_file("release");
}

void hold_on_cue(uint64_t number)
{
    if (cue("HOLD", number))
        hold();
}

bool file_exists(const char *name)
{
    return access(path_of(name, false).bytes, F_OK) == 0;
}

static useconds_t stretch = 1;

void dawdle_by_progress(uint64_t step, uint64_t total_steps)
{
    for (stretch = 1; stretch < 16 && (total_steps - step) * stretch * 2 <= total_steps;)
        stretch *= 2;
}

void dawdle(void)
{
    uint64_t times =
        cue("STRAGGLE", 0) && !file_exists("recovered") ? setting("STRAGGLE_TIMES", 10) : 1;
    if (file_exists("slow"))
        usleep(stretch * (useconds_t)(setting("DAWDLE_MS", 25) * times * 1000));
}

static FILE *open_own(const char *name, const char *mode)
{
    FILE *file = fopen(path_of(name, true).bytes, mode);
    if (file == NULL)
        abort();
    return file;
}

FILE *open_final(void)
{
    return open_own("final", "w");
}

FILE *open_log(void)
{
    return open_own("log", "a");
}

FILE *open_to_read(const char *name)
{
    return fopen(path_of(name, true).bytes, "re");
}
