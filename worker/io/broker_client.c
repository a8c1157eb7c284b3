#include "worker/io/broker_client.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/util/text.h"

/* The eventfd counts interruptions in its lower half, and mere wake-ups in its upper. */
#define WAKE ((eventfd_t)1 << 32)

pace_status broker_client_init(struct broker_client *client, struct error *error)
{
    *client = (struct broker_client){.interrupt = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                                     .pid = getpid()};
    if (client->interrupt >= 0)
        return PACE_OK;
    error_set(error, "cannot make an eventfd: %s", strerror(errno));
    return PACE_NO_MEMORY;
}

void broker_client_clear(struct broker_client *client)
{
    /* A forked child may hold the socket open too. The broker must still see us leave. */
    if (client->channel != NULL)
        shutdown(channel_fd(client->channel), SHUT_RDWR);
    channel_free(client->channel);
    if (client->interrupt >= 0)
        close(client->interrupt);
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

bool broker_client_has_broker(void)
{
    return text_is_set(getenv(ENV_BROKER));
}

static uint32_t number_in(const char *variable)
{
    const char *text = getenv(variable);
    return text == NULL ? 0 : (uint32_t)strtoul(text, NULL, 10);
}

bool broker_client_read_rank(uint32_t *rank, uint32_t *world_size, struct error *error)
{
    bool alone = !broker_client_has_broker();
    *rank = alone ? 0 : number_in(ENV_RANK);
    *world_size = alone ? 1 : number_in(ENV_WORLD_SIZE);
    return (*rank < *world_size && *world_size <= MAX_SLOTS) ||
           FAIL(error,
                ENV_RANK " and " ENV_WORLD_SIZE " are not a rank among up to %d; leave them as "
                         "Paceline has set them",
                MAX_SLOTS);
}

pace_status broker_client_connect(struct broker_client *client, struct message hello,
                                  struct error *error)
{
    const char *name = getenv(ENV_BROKER);
    const char *token = getenv(ENV_TOKEN);
    if (!text_is_set(name))
        return PACE_OK;
    int fd = dial(name);
    if (fd < 0 || (client->channel = channel_new(fd)) == NULL) {
        error_set(error,
                  "cannot reach the node's broker: %s; start this program with `paceline run`, or "
                  "unset " ENV_BROKER " to run it alone",
                  strerror(errno));
        return PACE_DISCONNECTED;
    }
    struct outbox outbox = {0};
    hello.hello.token = token == NULL ? 0 : strtoull(token, NULL, 16);
    outbox_send(&outbox, TO_BROKER, 0, &hello);
    return broker_client_send(client, &outbox, true, error);
}

bool broker_client_is_forked(const struct broker_client *client)
{
    return getpid() != client->pid;
}

pace_status broker_client_send(struct broker_client *client, struct outbox *outbox, bool flush,
                               struct error *error)
{
    bool ok = !outbox->out_of_memory || FAIL(error, "out of memory while sending a message");
    for (struct action *action; (action = outbox_take(outbox)) != NULL; action_free(action))
        ok = ok && channel_send(client->channel, action, error);
    if (!ok)
        return PACE_NO_MEMORY;
    return !flush || channel_flush(client->channel, false, error) ? PACE_OK : PACE_DISCONNECTED;
}

pace_status broker_client_receive(struct broker_client *client, struct message **inbox,
                                  struct error *error)
{
    enum channel_state state = channel_receive(client->channel, inbox, error);
    if (state == CHANNEL_CLOSED)
        error_set(error, "the node's broker closed the connection; see its output for the cause");
    return state == CHANNEL_OPEN ? PACE_OK : PACE_DISCONNECTED;
}

/* Returns `otherwise` if nothing has come. */
static pace_status sleep_on(struct broker_client *client, const struct timespec *timeout,
                            pace_status otherwise, struct message **inbox, struct error *error)
{
    if (!channel_flush(client->channel, false, error))
        return PACE_DISCONNECTED;
    struct pollfd items[] = {
        {channel_fd(client->channel), POLLIN | (channel_is_blocked(client->channel) ? POLLOUT : 0),
         0},
        {client->interrupt, POLLIN, 0},
    };
    int ready = ppoll(items, COUNT_OF(items), timeout, NULL);
    eventfd_t count;
    if (ready <= 0)
        return otherwise;
    if (items[1].revents != 0 && eventfd_read(client->interrupt, &count) == 0 && count % WAKE != 0)
        return PACE_AGAIN;
    return broker_client_receive(client, inbox, error);
}

static struct timespec as_timespec(uint64_t microseconds)
{
    return (struct timespec){(time_t)(microseconds / 1000000),
                             (long)(microseconds % 1000000 * 1000)};
}

pace_status broker_client_wait(struct broker_client *client, uint64_t deadline_ms,
                               struct message **inbox, struct error *error)
{
    if (deadline_ms == NEVER)
        return sleep_on(client, NULL, PACE_OK, inbox, error);
    struct timespec timeout = as_timespec((uint64_t)clock_timeout(deadline_ms) * 1000);
    return sleep_on(client, &timeout, PACE_AGAIN, inbox, error);
}

pace_status broker_client_nap(struct broker_client *client, uint64_t microseconds,
                              struct message **inbox, struct error *error)
{
    struct timespec timeout = as_timespec(microseconds);
    return sleep_on(client, &timeout, PACE_OK, inbox, error);
}

static void signal_eventfd(const struct broker_client *client, eventfd_t amount)
{
    int saved = errno;
    eventfd_write(client->interrupt, amount);
    errno = saved;
}

void broker_client_interrupt(struct broker_client *client)
{
    signal_eventfd(client, 1);
}

void broker_client_wake(struct broker_client *client)
{
    signal_eventfd(client, WAKE);
}

struct message *broker_client_ask(struct hello hello, uint64_t timeout_ms)
{
    struct broker_client client;
    struct message *answer = NULL;
    struct error error;
    uint64_t deadline_ms = clock_now_ms() + timeout_ms;
    pace_status status = broker_client_init(&client, &error);
    if (status == PACE_OK)
        status =
            broker_client_connect(&client, (struct message){MSG_HELLO, .hello = hello}, &error);
    while (status >= PACE_OK && answer == NULL && clock_now_ms() < deadline_ms)
        status = broker_client_wait(&client, deadline_ms, &answer, &error);
    broker_client_clear(&client);
    return answer;
}
