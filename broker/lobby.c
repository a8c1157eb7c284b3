#include "broker/lobby.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/must.h"
#include "common/process.h"

enum { SPARE_PLACES = 8 };

bool lobby_open(struct lobby *lobby, uint32_t workers, struct error *error)
{
    struct sockaddr_un address;
    *lobby = (struct lobby){.callers_count = workers * LINK_ROLES + SPARE_PLACES};
    lobby->callers = must_alloc(lobby->callers_count, sizeof(struct channel *));
    snprintf(lobby->name, sizeof lobby->name, "paceline-%016" PRIx64, random_id());
    socklen_t length = channel_address(lobby->name, &address);
    lobby->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return (lobby->listener >= 0 &&
            bind(lobby->listener, (struct sockaddr *)&address, length) == 0 &&
            listen(lobby->listener, (int)lobby->callers_count) == 0) ||
           FAIL(error, "cannot make a socket for the workers: %s", strerror(errno));
}

void lobby_close(struct lobby *lobby)
{
    EACH (caller, lobby, callers)
        channel_free(*caller);
    if (lobby->listener >= 0)
        close(lobby->listener);
    free(lobby->callers);
}

/* An abstract socket has no permissions, so the caller's user is checked here. */
struct channel **lobby_accept(struct lobby *lobby)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    int fd = accept4(lobby->listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct channel **place = &lobby->callers[lobby->next_place % lobby->callers_count];
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
        (peer.uid != geteuid() && geteuid() != 0)) {
        close(fd);
        return place;
    }
    lobby->next_place++;
    channel_free(*place);
    *place = must(channel_new(fd));
    return place;
}

struct channel *lobby_hear(struct channel **caller, struct message **messages)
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
        say("turned a worker away: %s", error.text);
    error_set(&error, "the broker could not read this worker's first message%s%s",
              state == CHANNEL_BROKEN ? ": " : "", state == CHANNEL_BROKEN ? error.text : "");
    messages_clear(messages);
    /* A worker of another version learns ours from any answer. */
    lobby_turn_away(channel, error.text);
    return NULL;
}

void lobby_turn_away(struct channel *caller, const char *reason)
{
    struct outbox outbox = {0};
    struct error error;
    outbox_send(&outbox, TO_WORKER, 0,
                &(struct message){MSG_END, .end = {END_REFUSED, .reason = reason}});
    if (channel_send(caller, must(outbox.actions), &error))
        channel_flush(caller, false, &error);
    outbox_clear(&outbox);
    channel_free(caller);
}
