#include "coord/database/db_writer.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>
#include <utlist.h>

#include "common/os/log.h"
#include "common/os/process.h"
#include "common/util/xalloc.h"

/* While the disk is stuck, events beyond MAX_QUEUED are dropped, and so are time series and state
 * changes. Records and maps need no bound: only one record is in flight, and workers wait for maps.
 */
enum { MAX_QUEUED = 4096, RETRY_SECONDS = 1, FAREWELL_SECONDS = 10 };

struct db_writer {
    struct database *database;
    struct mirror *mirror;
    pthread_t thread;
    int stored_fd;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    struct message *queue;
    unsigned events, measures; /* How many of each are in the queue. */
    bool closing, ends_term;
    enum job_state outcome;
    _Atomic bool is_deposed;
    struct error problem; /* Empty while writes succeed. */
};

static void set_problem(struct db_writer *db_writer, const char *text)
{
    pthread_mutex_lock(&db_writer->lock);
    error_set(&db_writer->problem, "%s", text);
    pthread_mutex_unlock(&db_writer->lock);
}

static void await_retry(struct db_writer *db_writer, const struct error *error)
{
    struct error last;
    if (!db_writer_is_failing(db_writer, &last))
        log_warning("%s. Steps go on, but no fault can be handled until it can be written",
                    error->text);
    set_problem(db_writer, error->text);
    sleep(RETRY_SECONDS);
}

static void write_mirror(struct db_writer *db_writer)
{
    struct error error;
    enum write_verdict verdict;
    while ((verdict = mirror_write(db_writer->mirror, db_writer->database, &error)) == WRITE_AGAIN)
        await_retry(db_writer, &error);
    db_writer->is_deposed = verdict == WRITE_LOST;
}

static void write_until_stored(struct db_writer *db_writer, const struct message *batch)
{
    struct error error;
    const struct message *record;
    while (!database_write(db_writer->database, batch, &error))
        await_retry(db_writer, &error);
    DL_SEARCH_SCALAR(batch, record, type, MSG_RECORD);
    if (db_writer->mirror != NULL)
        mirror_add(db_writer->mirror, batch);
    if (db_writer->mirror != NULL && record != NULL)
        write_mirror(db_writer);
    set_problem(db_writer, "");
    if (record != NULL)
        eventfd_write(db_writer->stored_fd, 1);
}

static void *run(void *argument)
{
    struct db_writer *db_writer = argument;
    pthread_mutex_lock(&db_writer->lock);
    while (db_writer->queue != NULL || !db_writer->closing) {
        struct message *batch = db_writer->queue;
        if (batch == NULL) {
            pthread_cond_wait(&db_writer->wake, &db_writer->lock);
            continue;
        }
        db_writer->queue = NULL;
        db_writer->events = db_writer->measures = 0;
        pthread_mutex_unlock(&db_writer->lock);
        if (!db_writer->is_deposed)
            write_until_stored(db_writer, batch);
        messages_clear(&batch);
        pthread_mutex_lock(&db_writer->lock);
    }
    pthread_mutex_unlock(&db_writer->lock);
    if (db_writer->mirror != NULL && db_writer->ends_term && !db_writer->is_deposed) {
        mirror_end_term(db_writer->mirror, db_writer->outcome);
        write_mirror(db_writer);
    }
    mirror_free(db_writer->mirror);
    database_close(db_writer->database);
    return NULL;
}

struct db_writer *db_writer_new(struct database *database, struct mirror *mirror,
                                struct error *error)
{
    struct db_writer *db_writer = xcalloc(1, sizeof *db_writer);
    db_writer->database = database;
    db_writer->mirror = mirror;
    db_writer->stored_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    pthread_mutex_init(&db_writer->lock, NULL);
    pthread_cond_init(&db_writer->wake, NULL);
    int cause =
        db_writer->stored_fd < 0 ? errno : pthread_create(&db_writer->thread, NULL, run, db_writer);
    if (cause == 0)
        return db_writer;
    error_set(error, "cannot start a thread: %s; raise the limit on processes", strerror(cause));
    mirror_free(mirror);
    database_close(database);
    free(db_writer);
    return NULL;
}

void db_writer_end_term(struct db_writer *db_writer, enum job_state outcome)
{
    db_writer->ends_term = true;
    db_writer->outcome = outcome;
}

bool db_writer_free(struct db_writer *db_writer)
{
    struct timespec deadline;
    pthread_mutex_lock(&db_writer->lock);
    db_writer->closing = true;
    pthread_cond_signal(&db_writer->wake);
    pthread_mutex_unlock(&db_writer->lock);
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += FAREWELL_SECONDS;
    if (pthread_timedjoin_np(db_writer->thread, NULL, &deadline) != 0)
        return false;
    close(db_writer->stored_fd);
    free(db_writer);
    return true;
}

void db_writer_add(struct db_writer *db_writer, struct message *message)
{
    pthread_mutex_lock(&db_writer->lock);
    bool is_measure = message->type == MSG_TIME_SERIES || message->type == MSG_STATE_CHANGE;
    if (is_measure ? db_writer->measures++ < MAX_QUEUED
                   : message->type != MSG_EVENT || db_writer->events++ < MAX_QUEUED)
        DL_APPEND(db_writer->queue, message);
    else
        message_unref(message);
    pthread_cond_signal(&db_writer->wake);
    pthread_mutex_unlock(&db_writer->lock);
}

int db_writer_fd(const struct db_writer *db_writer)
{
    return db_writer->stored_fd;
}

bool db_writer_take_stored(struct db_writer *db_writer)
{
    eventfd_t count;
    return eventfd_read(db_writer->stored_fd, &count) == 0 && !db_writer->is_deposed;
}

bool db_writer_is_deposed(struct db_writer *db_writer)
{
    return db_writer->is_deposed;
}

bool db_writer_is_failing(struct db_writer *db_writer, struct error *problem)
{
    pthread_mutex_lock(&db_writer->lock);
    bool failing = db_writer->problem.text[0] != '\0';
    if (failing)
        *problem = db_writer->problem;
    pthread_mutex_unlock(&db_writer->lock);
    return failing;
}
