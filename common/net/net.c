#include "common/net/net.h"

#include <czmq.h>

#include "common/net/auth.h"
#include "common/os/clock.h"
#include "common/os/limits.h"
#include "common/os/process.h"
#include "common/util/xalloc.h"

/* Longer data is sent as several frames of one message. Even a caller without the key can make
 * libzmq hold one frame, so frames are no longer than speed needs. */
#define MAX_BULK_FRAME (MIB + 64 * KIB)
#define MAX_CONTROL_FRAME (16 * KIB)
#define CURVE_OVERHEAD 33

/* Where the credit window is the bound on a queue, these are a backstop. */
enum { BULK_SEND_QUEUE = 16384, BULK_RECEIVE_QUEUE = 1024, CONTROL_QUEUE = 64 };

/* Free ports are drawn from below the ephemeral range, where a redial can connect to itself. */
enum { FREE_PORTS_BEGIN = 20000, FREE_PORTS_END = 32768, FREE_PORT_TRIES = 200 };

enum { SOCKET_DESCRIPTORS = 10 + 2 * DATA_CONNECTIONS };

struct net {
    const struct key *key;
    void *bulk_context;
};

struct net_socket {
    void *handle;
    zsock_t *control; /* Owns `handle`, on the control plane. */
    bool routes;
    struct auth *auth; /* Only in a listener. */
    uint16_t port;
    void *monitor; /* Only in a socket that was dialled as `watched`. */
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

struct net *net_new(const struct key *key)
{
    zsys_handler_set(NULL);
    zsys_set_logstream(stderr);
    return xmemdup(&(struct net){key}, 1, sizeof(struct net));
}

bool net_has_key(const struct net *net)
{
    return net->key->present;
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

/* Every option is set here, before the socket binds or connects. ZMTP heartbeats stay off: they
 * abort the process when a receive queue fills. */
static void configure(void *handle, enum net_plane plane, const struct address *address)
{
    int64_t largest = (plane == NET_BULK ? MAX_BULK_FRAME : MAX_CONTROL_FRAME) + CURVE_OVERHEAD;
    zmq_setsockopt(handle, ZMQ_MAXMSGSIZE, &largest, sizeof largest);
    set(handle, ZMQ_IPV6, address_is_ipv6(address));
    set(handle, ZMQ_LINGER, 0);
    set(handle, ZMQ_SNDTIMEO, 0);
    set(handle, ZMQ_RCVTIMEO, 0);
    set(handle, ZMQ_SNDHWM, plane == NET_BULK ? BULK_SEND_QUEUE : CONTROL_QUEUE);
    set(handle, ZMQ_RCVHWM, plane == NET_BULK ? BULK_RECEIVE_QUEUE : CONTROL_QUEUE);
    set(handle, ZMQ_BACKLOG, MAX_NODES);
    set(handle, ZMQ_RECONNECT_IVL, 20);
    set(handle, ZMQ_RECONNECT_IVL_MAX, 200);
    set(handle, ZMQ_CONNECT_TIMEOUT, 5000);
    set(handle, ZMQ_HANDSHAKE_IVL, 10000);
    set(handle, ZMQ_TCP_MAXRT, 120000);
    set(handle, ZMQ_TCP_KEEPALIVE, 1);
    set(handle, ZMQ_TCP_KEEPALIVE_IDLE, 60);
}

static void use_key(void *handle, const struct key *key, bool listens)
{
    if (listens) {
        set(handle, ZMQ_CURVE_SERVER, 1);
    } else {
        zmq_setsockopt(handle, ZMQ_CURVE_SERVERKEY, key->public, KEY_SIZE);
        zmq_setsockopt(handle, ZMQ_CURVE_PUBLICKEY, key->public, KEY_SIZE);
    }
    zmq_setsockopt(handle, ZMQ_CURVE_SECRETKEY, key->secret, KEY_SIZE);
}

static void *context_of(const struct net *net, enum net_plane plane)
{
    return plane == NET_BULK ? net->bulk_context : zsys_init();
}

static struct net_socket *open_socket(struct net *net, enum net_plane plane, int type,
                                      const struct address *address, struct error *error)
{
    /* CZMQ and libzmq abort if they cannot make a socket, its monitor or a context. */
    if (!descriptors_are_spare(SOCKET_DESCRIPTORS, error)) {
        error_set(error, "cannot make a socket: %s", error->text);
        return NULL;
    }
    struct net_socket *socket = xcalloc(1, sizeof *socket);
    if (plane == NET_CONTROL) {
        socket->control = or_abort(zsock_new(type));
        socket->handle = zsock_resolve(socket->control);
    } else {
        if (net->bulk_context == NULL) {
            net->bulk_context = or_abort(zmq_ctx_new());
            zmq_ctx_set(net->bulk_context, ZMQ_MAX_SOCKETS, 4 * MAX_NODES);
            /* A connection stays on one thread, which also encrypts it. */
            zmq_ctx_set(net->bulk_context, ZMQ_IO_THREADS,
                        (int)min_u64(usable_cores(), DATA_CONNECTIONS));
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

/* Firewalls need a known range for nodes, but on loopback many jobs share the ports. */
static bool bind_free_port(const struct net_socket *socket, struct address *address)
{
    bool fixed = !socket->routes && !address_is_loopback(address);
    for (int i = 0; i < (fixed ? LAST_NODE_PORT - FIRST_NODE_PORT + 1 : FREE_PORT_TRIES); i++) {
        int drawn = FREE_PORTS_BEGIN + (int)(random_id() % (FREE_PORTS_END - FREE_PORTS_BEGIN));
        address->port = (uint16_t)(fixed ? FIRST_NODE_PORT + i : drawn);
        if (attach(socket, address, zmq_bind))
            return true;
        if (errno != EADDRINUSE)
            break;
    }
    return false;
}

static struct auth *require_credential(const struct net *net, enum net_plane plane, void *handle,
                                       uint64_t token)
{
    void *context = context_of(net, plane);
    if (token != 0) {
        set(handle, ZMQ_PLAIN_SERVER, 1);
        return auth_open(context, handle, &token, sizeof token);
    }
    if (net->key->present)
        use_key(handle, net->key, true);
    return auth_open(context, handle, net->key->public, net->key->present ? KEY_SIZE : 0);
}

struct net_socket *net_listen(struct net *net, enum net_plane plane, struct address *address,
                              uint64_t token, struct error *error)
{
    struct net_socket *socket =
        open_socket(net, plane, plane == NET_BULK ? ZMQ_PULL : ZMQ_ROUTER, address, error);
    if (socket == NULL)
        return NULL;
    socket->routes = plane == NET_CONTROL;
    if (socket->routes)
        zsock_set_router_handover(socket->control, 1);
    socket->auth = require_credential(net, plane, socket->handle, token);
    bool searched = address->port == 0;
    if (searched ? bind_free_port(socket, address) : attach(socket, address, zmq_bind)) {
        socket->port = address->port;
        net_expect(socket, socket->routes ? MAX_NODES : 0);
        return socket;
    }
    if (searched && errno == EADDRINUSE && address->port == LAST_NODE_PORT)
        error_set(error, "the ports %d to %d of %s are all in use; choose another with --listen",
                  FIRST_NODE_PORT, LAST_NODE_PORT, address->host);
    else
        error_set(error, "cannot listen on %s: %s; choose another address with --listen",
                  address_format(address).text, zmq_strerror(errno));
    net_close(socket);
    return NULL;
}

void net_expect(struct net_socket *listener, uint32_t callers)
{
    auth_expect(listener->auth, callers, listener->port);
}

zmq_pollitem_t net_auth_item(const struct net_socket *listener)
{
    return (zmq_pollitem_t){.fd = listener == NULL ? -1 : auth_fd(listener->auth),
                            .events = ZMQ_POLLIN};
}

void net_serve_auth(struct net_socket *listener)
{
    auth_serve(listener->auth);
}

struct net_socket *net_dial(struct net *net, struct dial_options options, struct error *error)
{
    struct net_socket *socket =
        open_socket(net, options.plane, options.plane == NET_BULK ? ZMQ_PUSH : ZMQ_DEALER,
                    options.address, error);
    if (socket == NULL)
        return NULL;
    if (options.plane == NET_CONTROL) {
        struct routing_id routing = routing_id(options.id);
        zmq_setsockopt(socket->handle, ZMQ_ROUTING_ID, &routing, sizeof routing);
    }
    /* libzmq takes the least loaded thread, but counts a new connection only after a while. */
    if (options.turn != 0) {
        uint32_t threads = (uint32_t)zmq_ctx_get(net->bulk_context, ZMQ_IO_THREADS);
        uint64_t affinity = UINT64_C(1) << options.turn % threads;
        zmq_setsockopt(socket->handle, ZMQ_AFFINITY, &affinity, sizeof affinity);
    }
    if (options.relays)
        set(socket->handle, ZMQ_SNDHWM, BULK_SEND_QUEUE);
    if (options.token != 0)
        zmq_setsockopt(socket->handle, ZMQ_PLAIN_PASSWORD, &options.token, sizeof options.token);
    else if (net->key->present)
        use_key(socket->handle, net->key, false);
    if (options.watched)
        socket->monitor = monitor_open(context_of(net, options.plane), socket->handle,
                                       ZMQ_EVENT_CONNECTED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED |
                                           ZMQ_EVENT_DISCONNECTED);
    if (attach(socket, options.address, zmq_connect))
        return socket;
    error_set(error, "cannot connect to %s: %s; check the address",
              address_format(options.address).text, zmq_strerror(errno));
    net_close(socket);
    return NULL;
}

enum handshake net_await_handshake(struct net_socket *socket, uint64_t deadline_ms, int *fd)
{
    while (clock_now_ms() < deadline_ms) {
        int value;
        int event = monitor_take(socket->monitor, &value);
        if (event == ZMQ_EVENT_CONNECTED)
            *fd = value;
        else if (event == 0)
            net_poll(&(zmq_pollitem_t){socket->monitor, .events = ZMQ_POLLIN}, 1, deadline_ms);
        else
            return event == ZMQ_EVENT_DISCONNECTED ? HANDSHAKE_FAILED : HANDSHAKE_DONE;
    }
    return HANDSHAKE_LATE;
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
        monitor_close(socket->monitor, socket->handle);
    auth_close(socket->auth);
    if (socket->control != NULL)
        zsock_destroy(&socket->control);
    else
        zmq_close(socket->handle);
    free(socket);
}

zmq_pollitem_t net_poll_item(const struct net_socket *socket)
{
    return (zmq_pollitem_t){socket == NULL ? NULL : socket->handle, -1, ZMQ_POLLIN};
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
    for (size_t at = 0, size; ok && at < action->bytes.size; at += size) {
        size =
            min_u64(action->bytes.size - at, socket->control == NULL ? NEVER : MAX_CONTROL_FRAME);
        ok = zmq_send(socket->handle, action->bytes.data + at, size,
                      left > 0 || at + size < action->bytes.size ? ZMQ_SNDMORE : 0) >= 0;
    }
    /* A control message has any number of frames, so an empty one marks the start of its data. */
    if (ok && left > 0 && socket->control != NULL)
        ok = zmq_send(socket->handle, "", 0, ZMQ_SNDMORE) >= 0;
    size_t largest = socket->control == NULL ? MAX_BULK_FRAME : MAX_CONTROL_FRAME;
    while (ok && left > 0) {
        struct span fragment =
            span_slice(action->data, action->data.size - left, min_u64(left, largest));
        left -= fragment.size;
        ok = send_data(socket->handle, fragment, left > 0 ? ZMQ_SNDMORE : 0);
    }
}

void net_send_message(struct net_socket *socket, uint64_t target, const struct message *message)
{
    struct action action = {.target = target, .data = message->data};
    if (!message_encode(message, &action.bytes))
        out_of_memory();
    net_send(socket, &action);
    free(action.bytes.data);
}

/* A buffer that wraps a received frame without copying it. */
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
    struct frame_buffer *held = or_abort(aligned_alloc(64, round_up(sizeof *held, 64)));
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

/* Appends the message's further frames, up to an empty one. */
static struct span receive_rest(void *handle, struct span data, bool *more)
{
    for (bool empty = false; *more && !empty;) {
        struct span next = receive_frame(handle, more);
        empty = next.size == 0;
        if (next.size > data.buffer->size - data.size) {
            struct buffer *larger = or_abort(buffer_new_private(2 * (data.size + next.size)));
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

bool net_take_hangup(struct net_socket *socket, uint64_t *from)
{
    return auth_take_hangup(socket->auth, from);
}

static void decode(struct span head, const zmq_msg_t *first, struct arrival *arrival)
{
    arrival->message = message_decode(span_bytes(head), head.size, &arrival->error);
    arrival->other_version =
        arrival->message == NULL && message_has_other_version(span_bytes(head), head.size);
    if (arrival->other_version) {
        const char *host = zmq_msg_gets(first, "Peer-Address");
        snprintf(arrival->host, sizeof arrival->host, "%s", host == NULL ? "somewhere" : host);
    }
}

bool net_receive(struct net_socket *socket, struct arrival *arrival)
{
    bool more;
    struct span first = receive_frame(socket->handle, &more);
    if (first.buffer == NULL)
        return false;
    arrival->from = 0;
    if (socket->routes && more) {
        if (first.size == sizeof(struct routing_id))
            memcpy(&arrival->from, span_bytes(first) + 1, sizeof arrival->from);
        span_drop(&first);
        first = receive_frame(socket->handle, &more);
    }
    const zmq_msg_t *frame = &((struct frame_buffer *)first.buffer)->frame;
    arrival->fd = socket->auth == NULL ? -1 : zmq_msg_get(frame, ZMQ_SRCFD);
    if (socket->routes || (socket->auth != NULL && auth_has_strangers(socket->auth)))
        auth_recognise(socket->auth, arrival->fd, arrival->from);
    struct span head = span_ref(first);
    struct span data = {0};
    if (socket->control != NULL)
        head = receive_rest(socket->handle, head, &more);
    if (more)
        data = receive_frame(socket->handle, &more);
    while (more)
        data = receive_rest(socket->handle, data, &more);
    decode(head, frame, arrival);
    if (arrival->message != NULL)
        arrival->message->data = span_ref(data);
    span_drop(&data);
    span_drop(&head);
    span_drop(&first);
    return true;
}

void net_poll(zmq_pollitem_t *items, size_t count, uint64_t deadline_ms)
{
    if (zmq_poll(items, (int)count, clock_timeout(deadline_ms)) < 0)
        for (size_t i = 0; i < count; i++)
            items[i].revents = 0;
}
