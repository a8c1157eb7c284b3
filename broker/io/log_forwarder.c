#include "broker/io/log_forwarder.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/os/folder.h"
#include "common/os/lines.h"
#include "common/util/xalloc.h"

/* A log that passes this size becomes NAME.log.old, in place of the one before. */
#define MAX_LOG (64 * MIB)

enum { STANDARD_OUT, STANDARD_ERROR, STREAMS };
enum { MAX_PREFIX = 128, MAX_STDERR_TAIL = 512, TURN_DEADLINE_MS = 2000 };

struct log_forwarder {
    const char *name, *log_path;
    int log;
    uint64_t logged;
    struct lines streams[STREAMS];
    char out[MAX_PREFIX + LINE_LIMIT + 1];
    bool mid_line;
    pthread_t thread;
    bool running;
    pthread_mutex_t lock; /* Guards `stderr_tail`. */
    char stderr_tail[MAX_STDERR_TAIL + 1];
};

static void open_log(struct log_forwarder *log_forwarder)
{
    struct stat status;
    log_forwarder->log =
        open(log_forwarder->log_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    log_forwarder->logged = log_forwarder->log >= 0 && fstat(log_forwarder->log, &status) == 0
                                ? (uint64_t)status.st_size
                                : 0;
}

struct log_forwarder *log_forwarder_new(const char *name, const char *log_path, int outputs[2])
{
    struct log_forwarder *log_forwarder = xcalloc(1, sizeof *log_forwarder);
    log_forwarder->name = name;
    log_forwarder->log_path = log_path;
    pthread_mutex_init(&log_forwarder->lock, NULL);
    open_log(log_forwarder);
    for (int i = 0; i < STREAMS; i++)
        outputs[i] = lines_open(&log_forwarder->streams[i]);
    return log_forwarder;
}

/* A full disk loses the log's lines, but must not stop the worker. */
static void log_line(struct log_forwarder *log_forwarder, const char *line, size_t size)
{
    if (log_forwarder->logged > MAX_LOG) {
        rename(log_forwarder->log_path, path_format("%s.old", log_forwarder->log_path).text);
        close(log_forwarder->log);
        open_log(log_forwarder);
    }
    if (write_all(log_forwarder->log, line, size))
        log_forwarder->logged += size;
}

static void keep_stderr_tail(struct log_forwarder *log_forwarder, const char *line, size_t size)
{
    while (size > 0 && isspace((unsigned char)line[size - 1]))
        size--;
    if (size == 0)
        return;
    size = min_u64(size, MAX_STDERR_TAIL);
    pthread_mutex_lock(&log_forwarder->lock);
    for (size_t i = 0; i < size; i++)
        log_forwarder->stderr_tail[i] = (char)(iscntrl((unsigned char)line[i]) ? ' ' : line[i]);
    log_forwarder->stderr_tail[size] = '\0';
    pthread_mutex_unlock(&log_forwarder->lock);
}

/* A pipe interleaves writes of over PIPE_BUF bytes, so the subreapers take turns by a lock. A
 * frozen one must not silence the rest, so the wait for the lock is short. */
static void write_in_turn(int fd, const char *text, size_t size)
{
    struct stat status;
    bool shared_pipe = fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode);
    for (int waited = 0;
         shared_pipe && waited < TURN_DEADLINE_MS &&
         fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0 && errno == EAGAIN;
         waited++)
        poll(NULL, 0, 1);
    write_all(fd, text, size);
    if (shared_pipe)
        fcntl(fd, F_SETLK, &(struct flock){.l_type = F_UNLCK});
}

static void pass_on(struct log_forwarder *log_forwarder, int stream, const char *line, size_t size)
{
    char *out = log_forwarder->out;
    char last = line[size - 1];
    size_t prefix = 0;
    if (stream == STANDARD_ERROR) {
        keep_stderr_tail(log_forwarder, line, size);
        if (!log_forwarder->mid_line && line[0] != '\r')
            prefix = (size_t)snprintf(out, MAX_PREFIX, "[%.100s] ", log_forwarder->name);
        log_forwarder->mid_line = last != '\n' && last != '\r';
    }
    memcpy(out + prefix, line, size);
    size_t end = prefix + size;
    if (log_forwarder->streams[stream].fd < 0 && last != '\n')
        out[end++] = '\n';
    log_line(log_forwarder, out + prefix, end - prefix);
    write_in_turn(stream == STANDARD_OUT ? STDOUT_FILENO : STDERR_FILENO, out, end);
}

static void *copy_lines(void *argument)
{
    struct log_forwarder *log_forwarder = argument;
    struct lines *streams = log_forwarder->streams;
    while (streams[STANDARD_OUT].fd >= 0 || streams[STANDARD_ERROR].fd >= 0) {
        struct pollfd items[] = {{streams[0].fd, POLLIN, 0}, {streams[1].fd, POLLIN, 0}};
        poll(items, STREAMS, -1);
        const char *line;
        size_t size;
        for (int i = 0; i < STREAMS; i++)
            while (lines_next(&streams[i], &line, &size))
                pass_on(log_forwarder, i, line, size);
    }
    return NULL;
}

void log_forwarder_start(struct log_forwarder *log_forwarder)
{
    if (pthread_create(&log_forwarder->thread, NULL, copy_lines, log_forwarder) != 0)
        out_of_memory();
    log_forwarder->running = true;
}

static void join_within(struct log_forwarder *log_forwarder, time_t seconds)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += seconds;
    if (log_forwarder->running && pthread_timedjoin_np(log_forwarder->thread, NULL, &deadline) == 0)
        log_forwarder->running = false;
}

void log_forwarder_wait(struct log_forwarder *log_forwarder, char *stderr_tail, size_t size)
{
    join_within(log_forwarder, 1);
    pthread_mutex_lock(&log_forwarder->lock);
    snprintf(stderr_tail, size, "%s", log_forwarder->stderr_tail);
    pthread_mutex_unlock(&log_forwarder->lock);
}

void log_forwarder_free(struct log_forwarder *log_forwarder)
{
    join_within(log_forwarder, 10);
    if (!log_forwarder->running)
        free(log_forwarder);
}
