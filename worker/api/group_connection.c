/* The connection that a worker's groups share, from any number of threads. */
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <time.h>
#include <utlist.h>

#include "common/os/clock.h"
#include "common/util/text.h"
#include "worker/api/group.h"

enum { TRIM_MS = 5000, HANG_UP_MS = 10000 };

struct group_connection *connection_new(void)
{
    struct group_connection *connection = calloc(1, sizeof *connection);
    pthread_condattr_t attributes;
    if (connection == NULL)
        return NULL;
    pthread_mutex_init(&connection->lock, NULL);
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&connection->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    connection->references = 1;
    connection->failure = broker_client_init(&connection->broker_client, &connection->error);
    if (connection->failure == PACE_OK)
        connection->failure = broker_client_connect(
            &connection->broker_client, (struct message){MSG_HELLO, .hello.role = CHANNEL_GROUP},
            &connection->error);
    connection->staging =
        (struct pool){.shared = connection->broker_client.channel != NULL, .varied = true};
    connection_lock(connection);
    return connection;
}

void connection_lock(struct group_connection *connection)
{
    pthread_mutex_lock(&connection->lock);
}

void connection_unlock(struct group_connection *connection)
{
    pthread_mutex_unlock(&connection->lock);
}

void connection_release(struct group_connection *connection)
{
    bool last = --connection->references == 0;
    connection_unlock(connection);
    if (!last)
        return;
    device_close(connection->device);
    broker_client_clear(&connection->broker_client);
    pool_clear(&connection->staging);
    pthread_cond_destroy(&connection->changed);
    pthread_mutex_destroy(&connection->lock);
    free(connection);
}

static void fail(struct group_connection *connection, pace_status status, const char *reason)
{
    pace_task *task;
    if (connection->failure != PACE_OK)
        return;
    connection->failure = status;
    error_set(&connection->error, "%s", reason);
    DL_FOREACH (connection->tasks, task)
        if (task->phase == TASK_IN_FLIGHT)
            task_answer(task, status, reason, (struct span){0});
    pthread_cond_broadcast(&connection->changed);
    broker_client_wake(&connection->broker_client);
}

pace_status connection_send(struct group_connection *connection, const struct message *message)
{
    struct outbox outbox = {0};
    struct error error;
    if (connection->failure != PACE_OK || connection->broker_client.channel == NULL)
        return connection->failure;
    connection->stuck_in = message->type == MSG_STUCK ? message->stuck.task : 0;
    if (message->type != MSG_STUCK)
        connection->blocked_in = 0;
    outbox_send(&outbox, TO_BROKER, 0, message);
    pace_status status = broker_client_send(&connection->broker_client, &outbox, true, &error);
    if (status != PACE_OK)
        fail(connection, status, error.text);
    else if (connection->reading && channel_is_blocked(connection->broker_client.channel))
        broker_client_wake(&connection->broker_client);
    return status;
}

static void take_message(struct group_connection *connection, const struct message *message)
{
    pace_task *task;
    if (message->type == MSG_END)
        fail(connection, PACE_FAILED, message->end.reason);
    if (message->type != MSG_DONE)
        return;
    connection->in_flight -= connection->in_flight > 0;
    DL_SEARCH_SCALAR(connection->tasks, task, id, message->done.task);
    if (task == NULL || task->phase != TASK_IN_FLIGHT)
        return;
    task->source = message->done.source;
    if (task->divisor != 0 && message->done.ranks != 0)
        task->divisor = message->done.ranks;
    if (text_is_set(message->done.error))
        task_answer(task, PACE_FAILED, message->done.error, (struct span){0});
    else if (message->data.size != task->size)
        task_answer(task, PACE_FAILED, "the result has the wrong size; use one version of Paceline",
                    (struct span){0});
    else
        task_answer(task, PACE_OK, NULL, message->data);
}

static bool read_connection(struct group_connection *connection, uint64_t deadline_ms)
{
    struct channel *channel = connection->broker_client.channel;
    struct pollfd items[] = {
        {channel_fd(channel), POLLIN | (channel_is_blocked(channel) ? POLLOUT : 0), 0},
        {connection->broker_client.interrupt, POLLIN, 0}};
    struct message *inbox = NULL;
    struct message *message;
    struct error error;
    connection->reading = true;
    connection_unlock(connection);
    int ready = poll(items, COUNT_OF(items), clock_timeout(deadline_ms));
    connection_lock(connection);
    connection->reading = false;
    if (items[1].revents != 0)
        eventfd_read(connection->broker_client.interrupt, &(eventfd_t){0});
    bool ok = items[0].revents == 0 ||
              (broker_client_receive(&connection->broker_client, &inbox, &error) == PACE_OK &&
               channel_flush(channel, false, &error));
    DL_FOREACH (inbox, message)
        take_message(connection, message);
    messages_clear(&inbox);
    if (!ok)
        fail(connection, PACE_DISCONNECTED, error.text);
    pthread_cond_broadcast(&connection->changed);
    return ready >= 0;
}

bool connection_wait(struct group_connection *connection, uint64_t deadline_ms)
{
    if (!connection->reading)
        return read_connection(connection, deadline_ms);
    struct timespec deadline = {(time_t)(deadline_ms / 1000), (long)(deadline_ms % 1000 * 1000000)};
    if (deadline_ms == NEVER)
        pthread_cond_wait(&connection->changed,
                          &connection->lock); // NOLINT(bugprone-spuriously-wake-up-*,cert-*)
    else
        pthread_cond_timedwait(&connection->changed, &connection->lock, &deadline);
    return true;
}

void connection_hang_up(struct group_connection *connection)
{
    struct channel *channel = connection->broker_client.channel;
    uint64_t deadline_ms = clock_now_ms() + HANG_UP_MS;
    while (channel != NULL && connection->failure == PACE_OK && channel_is_blocked(channel) &&
           clock_now_ms() < deadline_ms)
        connection_wait(connection, deadline_ms);
    fail(connection, PACE_INVALID, "every group has been freed; wait for their tasks first");
    if (channel != NULL)
        shutdown(channel_fd(channel), SHUT_RDWR);
}

void connection_trim(struct group_connection *connection)
{
    uint64_t now_ms = clock_now_ms();
    if (now_ms < connection->trim_at_ms)
        return;
    connection->trim_at_ms = now_ms + TRIM_MS;
    pool_trim(&connection->staging);
    if (connection->device != NULL)
        device_trim(connection->device);
}
