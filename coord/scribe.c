#include "coord/scribe.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>
#include <utlist.h>

#include "common/must.h"
#include "common/process.h"

/* Events beyond this, and likewise curves and shifts, are dropped while the disk is stuck. There is
 * only ever one record, and workers wait for the maps. */
enum { MAX_QUEUED = 4096, RETRY_SECONDS = 1, FAREWELL_SECONDS = 10 };

struct scribe {
    struct database *database;
    pthread_t thread;
    int stored_fd;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    struct message *queue;
    unsigned events, measures; /* In it. */
    bool closing;
    struct error problem; /* Empty while writes succeed. */
};

static void set_problem(struct scribe *scribe, const char *text)
{
    pthread_mutex_lock(&scribe->lock);
    error_set(&scribe->problem, "%s", text);
    pthread_mutex_unlock(&scribe->lock);
}

static void write_until_stored(struct scribe *scribe, struct message *batch)
{
    struct error error;
    struct message *record;
    for (bool said = false; !database_write(scribe->database, batch, &error); said = true) {
        if (!said)
            say("%s. Steps go on, but no fault can be handled until it can be written", error.text);
        set_problem(scribe, error.text);
        sleep(RETRY_SECONDS);
    }
    set_problem(scribe, "");
    DL_SEARCH_SCALAR(batch, record, type, MSG_RECORD);
    if (record != NULL)
        eventfd_write(scribe->stored_fd, 1);
    messages_clear(&batch);
}

static void *run(void *argument)
{
    struct scribe *scribe = argument;
    pthread_mutex_lock(&scribe->lock);
    while (scribe->queue != NULL || !scribe->closing) {
        struct message *batch = scribe->queue;
        if (batch == NULL) {
            pthread_cond_wait(&scribe->wake, &scribe->lock);
            continue;
        }
        scribe->queue = NULL;
        scribe->events = scribe->measures = 0;
        pthread_mutex_unlock(&scribe->lock);
        write_until_stored(scribe, batch);
        pthread_mutex_lock(&scribe->lock);
    }
    pthread_mutex_unlock(&scribe->lock);
    database_close(scribe->database);
    return NULL;
}

struct scribe *scribe_new(struct database *database, struct error *error)
{
    struct scribe *scribe = must_alloc(1, sizeof *scribe);
    scribe->database = database;
    scribe->stored_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    pthread_mutex_init(&scribe->lock, NULL);
    pthread_cond_init(&scribe->wake, NULL);
    int cause = scribe->stored_fd < 0 ? errno : pthread_create(&scribe->thread, NULL, run, scribe);
    if (cause == 0)
        return scribe;
    error_set(error, "cannot start a thread: %s; raise the limit on processes", strerror(cause));
    database_close(database);
    free(scribe);
    return NULL;
}

void scribe_free(struct scribe *scribe)
{
    struct timespec deadline;
    pthread_mutex_lock(&scribe->lock);
    scribe->closing = true;
    pthread_cond_signal(&scribe->wake);
    pthread_mutex_unlock(&scribe->lock);
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += FAREWELL_SECONDS;
    if (pthread_timedjoin_np(scribe->thread, NULL, &deadline) == 0) {
        close(scribe->stored_fd);
        free(scribe);
    }
}

void scribe_add(struct scribe *scribe, struct message *message)
{
    pthread_mutex_lock(&scribe->lock);
    bool is_measure = message->type == MSG_CURVE || message->type == MSG_SHIFT;
    if (is_measure ? scribe->measures++ < MAX_QUEUED
                   : message->type != MSG_EVENT || scribe->events++ < MAX_QUEUED)
        DL_APPEND(scribe->queue, message);
    else
        message_unref(message);
    pthread_cond_signal(&scribe->wake);
    pthread_mutex_unlock(&scribe->lock);
}

int scribe_fd(const struct scribe *scribe)
{
    return scribe->stored_fd;
}

bool scribe_take_stored(struct scribe *scribe)
{
    eventfd_t count;
    return eventfd_read(scribe->stored_fd, &count) == 0;
}

bool scribe_is_failing(struct scribe *scribe, struct error *problem)
{
    pthread_mutex_lock(&scribe->lock);
    bool failing = scribe->problem.text[0] != '\0';
    if (failing)
        *problem = scribe->problem;
    pthread_mutex_unlock(&scribe->lock);
    return failing;
}
