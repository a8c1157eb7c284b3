#include "worker/uplink.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/text.h"

/* The eventfd counts interruptions in its lower half, and mere wake-ups in its upper. */
#define WAKE ((eventfd_t)1 << 32)

pace_status uplink_init(struct uplink *uplink, struct error *error)
{
    *uplink = (struct uplink){.interrupt = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), .pid = getpid()};
    if (uplink->interrupt >= 0)
        return PACE_OK;
    error_set(error, "cannot make an eventfd: %s", strerror(errno));
    return PACE_NO_MEMORY;
}

void uplink_clear(struct uplink *uplink)
{
    /* A forked child may hold the socket open too. The broker must still see us leave. */
    if (uplink->channel != NULL)
        shutdown(channel_fd(uplink->channel), SHUT_RDWR);
    channel_free(uplink->channel);
    if (uplink->interrupt >= 0)
        close(uplink->interrupt);
}

static int dial(const char *name)
{
    struct sockaddr_un address;
    socklen_t length = channel_address(name, &address);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (fd >= 0 && connect(fd, (struct sockaddr *)&address, length) != 0) {
        if (errno != EINTR) {
            close(fd);
            return -1;
        }
    }
    return fd;
}

bool uplink_has_broker(void)
{
    return text_is_set(getenv(ENV_BROKER));
}

pace_status uplink_connect(struct uplink *uplink, struct message hello, struct error *error)
{
    const char *name = getenv(ENV_BROKER);
    const char *token = getenv(ENV_TOKEN);
    if (!text_is_set(name))
        return PACE_OK;
    int fd = dial(name);
    if (fd < 0 || (uplink->channel = channel_new(fd)) == NULL) {
        error_set(error,
                  "cannot reach the node's broker: %s; start this program with `paceline run`, or "
                  "unset " ENV_BROKER " to run it alone",
                  strerror(errno));
        return PACE_DISCONNECTED;
    }
    struct outbox outbox = {0};
    hello.hello.token = token == NULL ? 0 : strtoull(token, NULL, 16);
    outbox_send(&outbox, TO_BROKER, 0, &hello);
    return uplink_send(uplink, &outbox, true, error);
}

bool uplink_is_forked(const struct uplink *uplink)
{
    return getpid() != uplink->pid;
}

pace_status uplink_send(struct uplink *uplink, struct outbox *outbox, bool flush,
                        struct error *error)
{
    bool ok = !outbox->out_of_memory || FAIL(error, "out of memory while sending a message");
    for (struct action *action; (action = outbox_take(outbox)) != NULL; action_free(action))
        ok = ok && channel_send(uplink->channel, action, error);
    if (!ok)
        return PACE_NO_MEMORY;
    return !flush || channel_flush(uplink->channel, false, error) ? PACE_OK : PACE_DISCONNECTED;
}

pace_status uplink_receive(struct uplink *uplink, struct message **inbox, struct error *error)
{
    enum channel_state state = channel_receive(uplink->channel, inbox, error);
    if (state == CHANNEL_CLOSED)
        error_set(error, "the node's broker closed the connection; see its output for the cause");
    return state == CHANNEL_OPEN ? PACE_OK : PACE_DISCONNECTED;
}

/* Is `otherwise` if nothing has come. */
static pace_status sleep_on(struct uplink *uplink, const struct timespec *timeout,
                            pace_status otherwise, struct message **inbox, struct error *error)
{
    if (!channel_flush(uplink->channel, false, error))
        return PACE_DISCONNECTED;
    struct pollfd items[] = {
        {channel_fd(uplink->channel), POLLIN | (channel_is_blocked(uplink->channel) ? POLLOUT : 0),
         0},
        {uplink->interrupt, POLLIN, 0},
    };
    int ready = ppoll(items, COUNT_OF(items), timeout, NULL);
    eventfd_t count;
    if (ready <= 0)
        return otherwise;
    if (items[1].revents != 0 && eventfd_read(uplink->interrupt, &count) == 0 && count % WAKE != 0)
        return PACE_AGAIN;
    return uplink_receive(uplink, inbox, error);
}

static struct timespec as_timespec(uint64_t microseconds)
{
    return (struct timespec){(time_t)(microseconds / 1000000),
                             (long)(microseconds % 1000000 * 1000)};
}

pace_status uplink_wait(struct uplink *uplink, uint64_t deadline_ms, struct message **inbox,
                        struct error *error)
{
    if (deadline_ms == NEVER)
        return sleep_on(uplink, NULL, PACE_OK, inbox, error);
    struct timespec timeout = as_timespec((uint64_t)clock_timeout(deadline_ms) * 1000);
    return sleep_on(uplink, &timeout, PACE_AGAIN, inbox, error);
}

pace_status uplink_nap(struct uplink *uplink, uint64_t microseconds, struct message **inbox,
                       struct error *error)
{
    struct timespec timeout = as_timespec(microseconds);
    return sleep_on(uplink, &timeout, PACE_OK, inbox, error);
}

static void ring(const struct uplink *uplink, eventfd_t amount)
{
    int saved = errno;
    eventfd_write(uplink->interrupt, amount);
    errno = saved;
}

void uplink_interrupt(struct uplink *uplink)
{
    ring(uplink, 1);
}

void uplink_wake(struct uplink *uplink)
{
    ring(uplink, WAKE);
}
