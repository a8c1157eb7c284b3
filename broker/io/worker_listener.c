#include "broker/io/worker_listener.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/os/log.h"
#include "common/util/xalloc.h"

enum { SPARE_PLACES = 8 };

bool worker_listener_open(struct worker_listener *worker_listener, uint32_t workers,
                          struct error *error)
{
    struct sockaddr_un address;
    *worker_listener =
        (struct worker_listener){.callers_count = workers * CHANNEL_ROLES + SPARE_PLACES};
    worker_listener->callers = xcalloc(worker_listener->callers_count, sizeof(struct channel *));
    snprintf(worker_listener->name, sizeof worker_listener->name, "paceline-%016" PRIx64,
             random_id());
    socklen_t length = channel_address(worker_listener->name, &address);
    worker_listener->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return (worker_listener->listener >= 0 &&
            bind(worker_listener->listener, (struct sockaddr *)&address, length) == 0 &&
            listen(worker_listener->listener, (int)worker_listener->callers_count) == 0) ||
           FAIL(error, "cannot make a socket for the workers: %s", strerror(errno));
}

void worker_listener_close(struct worker_listener *worker_listener)
{
    EACH (caller, worker_listener, callers)
        channel_free(*caller);
    if (worker_listener->listener >= 0)
        close(worker_listener->listener);
    free(worker_listener->callers);
}

/* An abstract socket has no permissions, so the caller's user is checked here. */
struct channel **worker_listener_accept(struct worker_listener *worker_listener)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    int fd = accept4(worker_listener->listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct channel **place =
        &worker_listener->callers[worker_listener->next_place % worker_listener->callers_count];
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
        (peer.uid != geteuid() && geteuid() != 0)) {
        close(fd);
        return place;
    }
    worker_listener->next_place++;
    channel_free(*place);
    *place = or_abort(channel_new(fd));
    return place;
}

struct channel *worker_listener_hear(struct channel **caller, struct message **messages)
{
    struct error error;
    struct channel *channel = *caller;
    enum channel_state state = channel_receive(channel, messages, &error);
    if (state == CHANNEL_OPEN && *messages == NULL)
        return NULL;
    *caller = NULL;
    if (state == CHANNEL_OPEN && (*messages)->type == MSG_HELLO)
        return channel;
    if (state == CHANNEL_BROKEN)
        log_warning("turned a worker away: %s", error.text);
    error_set(&error, "the broker could not read this worker's first message%s%s",
              state == CHANNEL_BROKEN ? ": " : "", state == CHANNEL_BROKEN ? error.text : "");
    messages_clear(messages);
    /* A worker of another version learns ours from any answer. */
    worker_listener_turn_away(channel, error.text);
    return NULL;
}

void worker_listener_answer(struct channel *caller, const struct message *message)
{
    struct outbox outbox = {0};
    struct error error;
    outbox_send(&outbox, TO_WORKER, 0, message);
    if (channel_send(caller, or_abort(outbox.actions), &error))
        channel_flush(caller, false, &error);
    outbox_clear(&outbox);
    channel_free(caller);
}

void worker_listener_turn_away(struct channel *caller, const char *reason)
{
    worker_listener_answer(caller,
                           &(struct message){MSG_END, .end = {END_REFUSED, .reason = reason}});
}
