/* The connection that a worker's groups share, from any number of threads. */
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <time.h>
#include <utlist.h>

#include "common/clock.h"
#include "common/text.h"
#include "worker/group.h"

enum { TRIM_MS = 5000, FAREWELL_MS = 10000 };

struct group_link *link_new(void)
{
    struct group_link *link = calloc(1, sizeof *link);
    pthread_condattr_t attributes;
    if (link == NULL)
        return NULL;
    pthread_mutex_init(&link->lock, NULL);
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&link->news, &attributes);
    pthread_condattr_destroy(&attributes);
    link->references = 1;
    link->failure = uplink_init(&link->uplink, &link->error);
    if (link->failure == PACE_OK)
        link->failure = uplink_connect(
            &link->uplink, (struct message){MSG_HELLO, .hello.role = LINK_GROUP}, &link->error);
    link->staging = (struct pool){.shared = link->uplink.channel != NULL, .varied = true};
    link_lock(link);
    return link;
}

void link_lock(struct group_link *link)
{
    pthread_mutex_lock(&link->lock);
}

void link_unlock(struct group_link *link)
{
    pthread_mutex_unlock(&link->lock);
}

void link_release(struct group_link *link)
{
    bool last = --link->references == 0;
    link_unlock(link);
    if (!last)
        return;
    device_close(link->device);
    uplink_clear(&link->uplink);
    pool_clear(&link->staging);
    pthread_cond_destroy(&link->news);
    pthread_mutex_destroy(&link->lock);
    free(link);
}

static void fail(struct group_link *link, pace_status status, const char *reason)
{
    pace_task *task;
    if (link->failure != PACE_OK)
        return;
    link->failure = status;
    error_set(&link->error, "%s", reason);
    DL_FOREACH (link->tasks, task)
        if (task->phase == TASK_IN_FLIGHT)
            task_answer(task, status, reason, (struct span){0});
    pthread_cond_broadcast(&link->news);
    uplink_wake(&link->uplink);
}

pace_status link_send(struct group_link *link, const struct message *message)
{
    struct outbox outbox = {0};
    struct error error;
    if (link->failure != PACE_OK || link->uplink.channel == NULL)
        return link->failure;
    link->stuck_in = message->type == MSG_STUCK ? message->stuck.task : 0;
    if (message->type != MSG_STUCK)
        link->blocked_in = 0;
    outbox_send(&outbox, TO_BROKER, 0, message);
    pace_status status = uplink_send(&link->uplink, &outbox, true, &error);
    if (status != PACE_OK)
        fail(link, status, error.text);
    else if (link->reading && channel_is_blocked(link->uplink.channel))
        uplink_wake(&link->uplink);
    return status;
}

static void take_message(struct group_link *link, const struct message *message)
{
    pace_task *task;
    if (message->type == MSG_END)
        fail(link, PACE_FAILED, message->end.reason);
    if (message->type != MSG_DONE)
        return;
    link->in_flight -= link->in_flight > 0;
    DL_SEARCH_SCALAR(link->tasks, task, id, message->done.task);
    if (task == NULL || task->phase != TASK_IN_FLIGHT)
        return;
    task->source = message->done.source;
    if (text_is_set(message->done.error))
        task_answer(task, PACE_FAILED, message->done.error, (struct span){0});
    else if (message->data.size != task->size)
        task_answer(task, PACE_FAILED, "the result has the wrong size; use one version of Paceline",
                    (struct span){0});
    else
        task_answer(task, PACE_OK, NULL, message->data);
}

static bool read_link(struct group_link *link, uint64_t deadline_ms)
{
    struct channel *channel = link->uplink.channel;
    struct pollfd items[] = {
        {channel_fd(channel), POLLIN | (channel_is_blocked(channel) ? POLLOUT : 0), 0},
        {link->uplink.interrupt, POLLIN, 0}};
    struct message *inbox = NULL;
    struct message *message;
    struct error error;
    link->reading = true;
    link_unlock(link);
    int ready = poll(items, COUNT_OF(items), clock_timeout(deadline_ms));
    link_lock(link);
    link->reading = false;
    if (items[1].revents != 0)
        eventfd_read(link->uplink.interrupt, &(eventfd_t){0});
    bool sound =
        items[0].revents == 0 || (uplink_receive(&link->uplink, &inbox, &error) == PACE_OK &&
                                  channel_flush(channel, false, &error));
    DL_FOREACH (inbox, message)
        take_message(link, message);
    messages_clear(&inbox);
    if (!sound)
        fail(link, PACE_DISCONNECTED, error.text);
    pthread_cond_broadcast(&link->news);
    return ready >= 0;
}

bool link_wait(struct group_link *link, uint64_t deadline_ms)
{
    if (!link->reading)
        return read_link(link, deadline_ms);
    struct timespec deadline = {(time_t)(deadline_ms / 1000), (long)(deadline_ms % 1000 * 1000000)};
    if (deadline_ms == NEVER)
        pthread_cond_wait(&link->news, &link->lock); // NOLINT(bugprone-spuriously-wake-up-*,cert-*)
    else
        pthread_cond_timedwait(&link->news, &link->lock, &deadline);
    return true;
}

void link_hang_up(struct group_link *link)
{
    struct channel *channel = link->uplink.channel;
    uint64_t deadline_ms = clock_now_ms() + FAREWELL_MS;
    while (channel != NULL && link->failure == PACE_OK && channel_is_blocked(channel) &&
           clock_now_ms() < deadline_ms)
        link_wait(link, deadline_ms);
    fail(link, PACE_INVALID, "every group has been freed; wait for their tasks first");
    if (channel != NULL)
        shutdown(channel_fd(channel), SHUT_RDWR);
}

void link_trim(struct group_link *link)
{
    uint64_t now_ms = clock_now_ms();
    if (now_ms < link->trim_at_ms)
        return;
    link->trim_at_ms = now_ms + TRIM_MS;
    pool_trim(&link->staging);
    if (link->device != NULL)
        device_trim(link->device);
}
