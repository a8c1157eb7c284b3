#include "common/net.h"

#include <czmq.h>

#include "common/clock.h"
#include "common/must.h"

/* Longer data is sent as several frames of one message. */
#define MAX_BULK_FRAME (4 * MIB)

/* Free ports are drawn from below the ephemeral range, where a redial can connect to itself. */
enum { FREE_PORTS_BEGIN = 20000, FREE_PORTS_END = 32768, FREE_PORT_TRIES = 200 };

struct net {
    void *bulk_context;
};

/* Who last spoke on a connection. libzmq names a closed one only by its descriptor. */
struct caller {
    int fd; /* -1 once it is known to have closed. */
    uint64_t id;
};

struct net_socket {
    void *handle;
    zsock_t *control; /* Owns `handle`, on the control plane. */
    bool routes;
    zsock_t *monitor;
    struct caller *callers;
    uint32_t callers_count;
};

/* Routing ids that start with a zero byte are reserved. */
struct routing_id {
    uint8_t bytes[1 + sizeof(uint64_t)];
};

static struct routing_id routing_id(uint64_t id)
{
    struct routing_id routing = {{'p'}};
    memcpy(routing.bytes + 1, &id, sizeof id);
    return routing;
}

struct net *net_new(void)
{
    zsys_handler_set(NULL);
    zsys_set_logstream(stderr);
    return must_alloc(1, sizeof(struct net));
}

void net_free(struct net *net)
{
    while (net->bulk_context != NULL && zmq_ctx_term(net->bulk_context) != 0 && errno == EINTR)
        continue;
    zsys_shutdown();
    free(net);
}

static void set(void *handle, int option, int value)
{
    zmq_setsockopt(handle, option, &value, sizeof value);
}

/* Every option is set here, before the socket binds or connects. Keys belong here too. ZMTP
 * heartbeats stay off: they abort the process when a receive queue fills. */
static void configure(void *handle, enum net_plane plane, const struct address *address)
{
    int64_t largest = plane == NET_BULK ? MAX_BULK_FRAME : MAX_MESSAGE;
    zmq_setsockopt(handle, ZMQ_MAXMSGSIZE, &largest, sizeof largest);
    set(handle, ZMQ_IPV6, address_is_ipv6(address));
    set(handle, ZMQ_LINGER, 0);
    set(handle, ZMQ_SNDTIMEO, 0);
    set(handle, ZMQ_RCVTIMEO, 0);
    /* On the bulk plane the credit window is the bound, and these are a backstop. */
    set(handle, ZMQ_SNDHWM, plane == NET_BULK ? 16384 : 64);
    set(handle, ZMQ_RCVHWM, plane == NET_BULK ? 1024 : 64);
    set(handle, ZMQ_BACKLOG, MAX_NODES);
    set(handle, ZMQ_RECONNECT_IVL, 20);
    set(handle, ZMQ_RECONNECT_IVL_MAX, 200);
    set(handle, ZMQ_CONNECT_TIMEOUT, 5000);
    set(handle, ZMQ_HANDSHAKE_IVL, 10000);
    set(handle, ZMQ_TCP_MAXRT, 120000);
    set(handle, ZMQ_TCP_KEEPALIVE, 1);
    set(handle, ZMQ_TCP_KEEPALIVE_IDLE, 60);
}

static struct net_socket *open_socket(struct net *net, enum net_plane plane, int type,
                                      const struct address *address, struct error *error)
{
    struct net_socket *socket = must_alloc(1, sizeof *socket);
    if (plane == NET_CONTROL) {
        socket->control = must(zsock_new(type));
        socket->handle = zsock_resolve(socket->control);
    } else {
        if (net->bulk_context == NULL) {
            net->bulk_context = must(zmq_ctx_new());
            zmq_ctx_set(net->bulk_context, ZMQ_MAX_SOCKETS, 2 * MAX_NODES);
        }
        socket->handle = zmq_socket(net->bulk_context, type);
    }
    if (socket->handle == NULL) {
        error_set(error, "cannot make a socket: %s; raise the limit on open files",
                  zmq_strerror(errno));
        free(socket);
        return NULL;
    }
    configure(socket->handle, plane, address);
    return socket;
}

static bool attach(const struct net_socket *socket, const struct address *address,
                   int (*bind_or_connect)(void *, const char *))
{
    char endpoint[sizeof(struct address_text) + 8];
    snprintf(endpoint, sizeof endpoint, "tcp://%s", address_format(address).text);
    return bind_or_connect(socket->handle, endpoint) == 0;
}

static bool bind_free_port(const struct net_socket *socket, struct address *address)
{
    for (int i = 0; i < FREE_PORT_TRIES; i++) {
        address->port =
            (uint16_t)(FREE_PORTS_BEGIN + random_id() % (FREE_PORTS_END - FREE_PORTS_BEGIN));
        if (attach(socket, address, zmq_bind))
            return true;
        if (errno != EADDRINUSE)
            break;
    }
    address->port = 0;
    return false;
}

/* libzmq's thread blocks on a monitor that is not being read, so its queue has no bound. */
static void watch_connections(struct net_socket *socket)
{
    char endpoint[64];
    snprintf(endpoint, sizeof endpoint, "inproc://monitor-%" PRIx64, random_id());
    zmq_socket_monitor(socket->handle, endpoint, ZMQ_EVENT_DISCONNECTED);
    socket->monitor = must(zsock_new(ZMQ_PAIR));
    zsock_set_rcvhwm(socket->monitor, 0);
    zmq_connect(zsock_resolve(socket->monitor), endpoint);
}

struct net_socket *net_listen(struct net *net, enum net_plane plane, struct address *address,
                              struct error *error)
{
    struct net_socket *socket =
        open_socket(net, plane, plane == NET_BULK ? ZMQ_PULL : ZMQ_ROUTER, address, error);
    if (socket == NULL)
        return NULL;
    socket->routes = plane == NET_CONTROL;
    if (socket->routes) {
        zsock_set_router_handover(socket->control, 1);
        watch_connections(socket);
    }
    if (address->port == 0 ? bind_free_port(socket, address) : attach(socket, address, zmq_bind))
        return socket;
    error_set(error, "cannot listen on %s: %s; choose another address with --listen",
              address_format(address).text, zmq_strerror(errno));
    net_close(socket);
    return NULL;
}

struct net_socket *net_dial(struct net *net, enum net_plane plane, const struct address *address,
                            uint64_t id, struct error *error)
{
    struct net_socket *socket =
        open_socket(net, plane, plane == NET_BULK ? ZMQ_PUSH : ZMQ_DEALER, address, error);
    if (socket == NULL)
        return NULL;
    if (plane == NET_CONTROL) {
        struct routing_id routing = routing_id(id);
        zmq_setsockopt(socket->handle, ZMQ_ROUTING_ID, &routing, sizeof routing);
    }
    if (attach(socket, address, zmq_connect))
        return socket;
    error_set(error, "cannot connect to %s: %s; check the address", address_format(address).text,
              zmq_strerror(errno));
    net_close(socket);
    return NULL;
}

void net_linger(struct net_socket *socket)
{
    set(socket->handle, ZMQ_LINGER, HEARTBEAT_MS);
}

void net_close(struct net_socket *socket)
{
    if (socket == NULL)
        return;
    if (socket->monitor != NULL)
        zmq_socket_monitor(socket->handle, NULL, 0);
    zsock_destroy(&socket->monitor);
    free(socket->callers);
    if (socket->control != NULL)
        zsock_destroy(&socket->control);
    else
        zmq_close(socket->handle);
    free(socket);
}

zmq_pollitem_t net_poll_item(const struct net_socket *socket)
{
    return (zmq_pollitem_t){.socket = socket->handle, .events = ZMQ_POLLIN};
}

/* Runs on libzmq's thread. */
static void on_frame_sent(void *bytes, void *buffer)
{
    (void)bytes;
    buffer_unref(buffer);
}

static bool send_data(void *handle, struct span data, int flags)
{
    zmq_msg_t frame;
    if (zmq_msg_init_data(&frame, span_bytes(data), data.size, on_frame_sent,
                          buffer_ref(data.buffer)) != 0)
        out_of_memory();
    if (zmq_msg_send(&frame, handle, flags) >= 0)
        return true;
    zmq_msg_close(&frame);
    return false;
}

void net_send(struct net_socket *socket, const struct action *action)
{
    struct routing_id routing = routing_id(action->target);
    size_t left = action->data.size;
    bool ok =
        !socket->routes || zmq_send(socket->handle, &routing, sizeof routing, ZMQ_SNDMORE) > 0;
    ok = ok && zmq_send(socket->handle, action->bytes.data, action->bytes.size,
                        left > 0 ? ZMQ_SNDMORE : 0) >= 0;
    while (ok && left > 0) {
        struct span piece =
            span_slice(action->data, action->data.size - left, min_u64(left, MAX_BULK_FRAME));
        left -= piece.size;
        ok = send_data(socket->handle, piece, left > 0 ? ZMQ_SNDMORE : 0);
    }
}

void net_send_message(struct net_socket *socket, uint64_t target, const struct message *message)
{
    struct action action = {.target = target};
    if (!message_encode(message, &action.bytes))
        out_of_memory();
    net_send(socket, &action);
    free(action.bytes.data);
}

/* A received frame, used where it lies. */
struct frame_buffer {
    struct buffer buffer;
    zmq_msg_t frame;
};

static void destroy_frame(struct buffer *buffer)
{
    zmq_msg_close(&((struct frame_buffer *)buffer)->frame);
    free(buffer);
}

static struct span receive_frame(void *handle, bool *more)
{
    struct frame_buffer *held = must(aligned_alloc(64, round_up(sizeof *held, 64)));
    zmq_msg_init(&held->frame);
    int size;
    do
        size = zmq_msg_recv(&held->frame, handle, ZMQ_DONTWAIT);
    while (size < 0 && errno == EINTR);
    *more = size >= 0 && zmq_msg_more(&held->frame);
    if (size < 0) {
        destroy_frame(&held->buffer);
        return (struct span){0};
    }
    held->buffer = (struct buffer){.bytes = zmq_msg_data(&held->frame),
                                   .size = (size_t)size,
                                   .fd = -1,
                                   .references = 1,
                                   .destroy = destroy_frame};
    return (struct span){&held->buffer, 0, (size_t)size};
}

/* The remaining frames as one span. Only sparse rows are ever long enough to need a copy. */
static struct span receive_data(void *handle)
{
    bool more;
    struct span data = receive_frame(handle, &more);
    while (more) {
        struct span next = receive_frame(handle, &more);
        if (next.size > data.buffer->size - data.size) {
            struct buffer *larger = must(buffer_new_private(2 * (data.size + next.size)));
            memcpy(larger->bytes, span_bytes(data), data.size);
            buffer_unref(data.buffer);
            data.buffer = larger;
        }
        if (next.size > 0)
            memcpy(span_bytes(data) + data.size, span_bytes(next), next.size);
        data.size += next.size;
        span_drop(&next);
    }
    return data;
}

static void mark_closed(struct net_socket *socket, int fd)
{
    EACH (caller, socket, callers)
        if (caller->fd == fd)
            caller->fd = -1;
}

static void note_caller(struct net_socket *socket, int fd, uint64_t id)
{
    EACH (caller, socket, callers) {
        if (caller->id == id) {
            caller->fd = fd;
            return;
        }
    }
    mark_closed(socket, fd);
    *APPEND(socket, callers) = (struct caller){fd, id};
}

zmq_pollitem_t net_hangup_item(const struct net_socket *socket)
{
    return (zmq_pollitem_t){.socket = zsock_resolve(socket->monitor), .events = ZMQ_POLLIN};
}

bool net_take_hangup(struct net_socket *socket, uint64_t *from)
{
    /* An event's first frame is its 16-bit kind and then the descriptor. */
    uint8_t event[6];
    void *monitor = zsock_resolve(socket->monitor);
    while (zmq_recv(monitor, event, sizeof event, ZMQ_DONTWAIT) >= 0) {
        int fd;
        memcpy(&fd, event + 2, sizeof fd);
        mark_closed(socket, fd);
        zsock_flush(socket->monitor);
    }
    EACH (caller, socket, callers) {
        if (caller->fd < 0) {
            *from = caller->id;
            *caller = socket->callers[--socket->callers_count];
            return true;
        }
    }
    return false;
}

bool net_receive(struct net_socket *socket, struct arrival *arrival)
{
    bool more;
    struct span head = receive_frame(socket->handle, &more);
    if (head.buffer == NULL)
        return false;
    arrival->from = 0;
    if (socket->routes && more) {
        if (head.size == sizeof(struct routing_id))
            memcpy(&arrival->from, span_bytes(head) + 1, sizeof arrival->from);
        span_drop(&head);
        head = receive_frame(socket->handle, &more);
    }
    zmq_msg_t *frame = &((struct frame_buffer *)head.buffer)->frame;
    if (socket->routes)
        note_caller(socket, zmq_msg_get(frame, ZMQ_SRCFD), arrival->from);
    struct span data = more ? receive_data(socket->handle) : (struct span){0};
    arrival->message = message_decode(span_bytes(head), head.size, &arrival->error);
    arrival->other_version =
        arrival->message == NULL && message_has_other_version(span_bytes(head), head.size);
    if (arrival->other_version) {
        const char *host = zmq_msg_gets(frame, "Peer-Address");
        snprintf(arrival->host, sizeof arrival->host, "%s", host == NULL ? "somewhere" : host);
    }
    if (arrival->message != NULL && socket->control == NULL)
        arrival->message->data = span_ref(data);
    span_drop(&data);
    span_drop(&head);
    return true;
}

void net_poll(zmq_pollitem_t *items, size_t count, uint64_t deadline_ms)
{
    if (zmq_poll(items, (int)count, clock_timeout(deadline_ms)) < 0)
        for (size_t i = 0; i < count; i++)
            items[i].revents = 0;
}
