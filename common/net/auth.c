#include "common/net/auth.h"

#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>
#include <zmq.h>

#include "common/os/clock.h"
#include "common/util/xalloc.h"

/* libzmq declares this option only in its draft API, but every build since 4.3 has it. */
#define ZAP_ENFORCE_DOMAIN 93
#define DOMAIN "paceline"

enum { SPARE_STRANGERS = 32, LONGEST_CREDENTIAL = 32 };

/* The frames of a ZAP request. A password follows a user's name, so a credential is always last. */
enum { ZAP_REQUEST_ID = 1, ZAP_CREDENTIALS = 6 };

enum connection_state { CLOSED, STRANGER, EVICTED, KNOWN };

struct connection {
    enum connection_state state;
    uint64_t arrival; /* Rises with each connection. */
    uint64_t id;
};

struct auth {
    void *listener, *zap, *monitor;
    int epoll;
    uint8_t credential[LONGEST_CREDENTIAL];
    size_t credential_size;
    uint16_t port;
    uint32_t expected, strangers;
    uint64_t arrivals;
    struct connection *connections; /* By descriptor. */
    uint32_t connections_count;
    uint64_t *hangups;
    uint32_t hangups_count;
};

static void *inner_socket(void *context, int type)
{
    void *socket = or_abort(zmq_socket(context, type));
    zmq_setsockopt(socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    /* libzmq's thread would block on a full queue. */
    zmq_setsockopt(socket, ZMQ_RCVHWM, &(int){0}, sizeof(int));
    return socket;
}

void *monitor_open(void *context, void *socket, int events)
{
    char endpoint[64];
    snprintf(endpoint, sizeof endpoint, "inproc://monitor-%" PRIx64, random_id());
    zmq_socket_monitor(socket, endpoint, events);
    void *monitor = inner_socket(context, ZMQ_PAIR);
    zmq_connect(monitor, endpoint);
    return monitor;
}

static int receive(void *socket, void *bytes, size_t size)
{
    int got;
    do
        got = zmq_recv(socket, bytes, size, ZMQ_DONTWAIT);
    while (got < 0 && errno == EINTR);
    return got;
}

int monitor_take(void *monitor, int *value)
{
    uint8_t event[sizeof(uint16_t) + sizeof *value];
    uint16_t kind;
    char endpoint;
    if (receive(monitor, event, sizeof event) < 0)
        return 0;
    receive(monitor, &endpoint, sizeof endpoint);
    memcpy(&kind, event, sizeof kind);
    memcpy(value, event + sizeof kind, sizeof *value);
    return kind;
}

void monitor_close(void *monitor, void *socket)
{
    zmq_socket_monitor(socket, NULL, 0);
    zmq_close(monitor);
}

static void watch(const struct auth *auth, void *socket)
{
    int fd;
    zmq_getsockopt(socket, ZMQ_FD, &fd, &(size_t){sizeof fd});
    if (epoll_ctl(auth->epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN}) != 0)
        out_of_memory();
}

struct auth *auth_open(void *context, void *listener, const void *credential, size_t size)
{
    struct auth *auth = xcalloc(1, sizeof *auth);
    auth->listener = listener;
    auth->credential_size = size;
    memcpy(auth->credential, credential, size);
    auth->zap = inner_socket(context, ZMQ_REP);
    zmq_bind(auth->zap, "inproc://zeromq.zap.01");
    zmq_setsockopt(listener, ZMQ_ZAP_DOMAIN, DOMAIN, strlen(DOMAIN));
    zmq_setsockopt(listener, ZAP_ENFORCE_DOMAIN, &(int){1}, sizeof(int));
    auth->monitor = monitor_open(context, listener, ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_DISCONNECTED);
    auth->epoll = epoll_create1(EPOLL_CLOEXEC);
    watch(auth, auth->zap);
    watch(auth, auth->monitor);
    /* ZeroMQ's descriptors signal only after a read that found nothing. */
    auth_serve(auth);
    return auth;
}

void auth_close(struct auth *auth)
{
    if (auth == NULL)
        return;
    monitor_close(auth->monitor, auth->listener);
    zmq_close(auth->zap);
    close(auth->epoll);
    free(auth->connections);
    free(auth->hangups);
    free(auth);
}

void auth_expect(struct auth *auth, uint32_t callers, uint16_t port)
{
    auth->expected = callers;
    auth->port = port;
}

int auth_fd(const struct auth *auth)
{
    return auth->epoll;
}

bool auth_has_strangers(const struct auth *auth)
{
    return auth->strangers > 0;
}

static struct connection *connection_at(struct auth *auth, int fd)
{
    while (auth->connections_count <= (uint32_t)fd)
        APPEND(auth, connections)->state = CLOSED;
    return &auth->connections[fd];
}

static void set_state(struct auth *auth, struct connection *connection, enum connection_state state)
{
    auth->strangers += (state == STRANGER) - (connection->state == STRANGER);
    connection->state = state;
}

static void evict_oldest(struct auth *auth)
{
    struct connection *oldest = NULL;
    EACH (connection, auth, connections)
        if (connection->state == STRANGER &&
            (oldest == NULL || connection->arrival < oldest->arrival))
            oldest = connection;
    if (oldest == NULL)
        return;
    set_state(auth, oldest, EVICTED);
    /* libzmq may have closed it already, and the number may be another socket's by now. */
    int fd = (int)(oldest - auth->connections);
    struct sockaddr_in6 local = {0}; /* The port is at the same place in both families. */
    if (getsockname(fd, (struct sockaddr *)&local, &(socklen_t){sizeof local}) == 0 &&
        local.sin6_family != AF_UNIX && ntohs(local.sin6_port) == auth->port)
        shutdown(fd, SHUT_RDWR);
}

static void note_hangup(struct auth *auth, uint64_t id)
{
    EACH (connection, auth, connections)
        if (connection->state == KNOWN && connection->id == id)
            return;
    *APPEND(auth, hangups) = id;
}

static void read_events(struct auth *auth)
{
    int fd;
    for (int kind; (kind = monitor_take(auth->monitor, &fd)) != 0;) {
        if (fd < 0)
            continue;
        struct connection *connection = connection_at(auth, fd);
        uint64_t id = connection->state == KNOWN ? connection->id : 0;
        set_state(auth, connection, kind == ZMQ_EVENT_ACCEPTED ? STRANGER : CLOSED);
        connection->arrival = ++auth->arrivals;
        if (id != 0)
            note_hangup(auth, id);
        if (auth->strangers > auth->expected + SPARE_STRANGERS)
            evict_oldest(auth);
    }
}

/* Compares in constant time. */
static bool matches(const struct auth *auth, const uint8_t *shown, size_t size)
{
    uint8_t difference = size != auth->credential_size;
    for (size_t i = 0; i < auth->credential_size; i++)
        difference |= shown[i] ^ auth->credential[i];
    return difference == 0;
}

static bool answer_request(struct auth *auth)
{
    uint8_t frame[LONGEST_CREDENTIAL] = {0};
    uint8_t id[LONGEST_CREDENTIAL];
    size_t id_size = 0;
    bool admitted = auth->credential_size == 0;
    for (int index = 0, more = 1; more; index++) {
        int size = receive(auth->zap, frame, sizeof frame);
        if (size < 0)
            return false;
        zmq_getsockopt(auth->zap, ZMQ_RCVMORE, &more, &(size_t){sizeof more});
        if (index == ZAP_REQUEST_ID)
            memcpy(id, frame, id_size = min_u64((size_t)size, sizeof id));
        if (index >= ZAP_CREDENTIALS)
            admitted = matches(auth, frame, (size_t)size);
    }
    /* This records the connection before any of its messages can arrive. */
    read_events(auth);
    zmq_send(auth->zap, "1.0", 3, ZMQ_SNDMORE);
    zmq_send(auth->zap, id, id_size, ZMQ_SNDMORE);
    zmq_send(auth->zap, admitted ? "200" : "400", 3, ZMQ_SNDMORE);
    zmq_send(auth->zap, "", 0, ZMQ_SNDMORE); /* The status's text, the user, and metadata. */
    zmq_send(auth->zap, "", 0, ZMQ_SNDMORE);
    zmq_send(auth->zap, "", 0, 0);
    return true;
}

void auth_serve(struct auth *auth)
{
    while (answer_request(auth))
        continue;
    read_events(auth);
}

void auth_recognise(struct auth *auth, int fd, uint64_t id)
{
    if (fd < 0)
        return;
    struct connection *connection = connection_at(auth, fd);
    if (connection->state != CLOSED) {
        set_state(auth, connection, KNOWN);
        connection->id = id;
    } else if (id != 0) {
        note_hangup(auth, id);
    }
}

bool auth_take_hangup(struct auth *auth, uint64_t *id)
{
    if (auth->hangups_count == 0)
        return false;
    *id = auth->hangups[--auth->hangups_count];
    return true;
}
