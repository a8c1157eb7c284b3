/* A caller on loopback sends each cue's message and data as ZeroMQ frames, on the plane `who`. An
 * odd `detail` joins them to the next cue's. */
#include <stdlib.h>

#include "common/net/net.h"
#include "tests/fuzz/scene.h"

enum { PLANES = NET_BULK + 1 };

struct line {
    struct net_socket *listener, *caller;
    bool midway;
};

/* The sockets serve every input. */
static const struct key no_key;
static struct net *net;
static struct line lines[PLANES];

static void close_lines(void)
{
    for (enum net_plane plane = 0; plane < PLANES; plane++) {
        net_close(lines[plane].caller);
        net_close(lines[plane].listener);
    }
    net_free(net);
}

static void open_lines(void)
{
    net = net_new(&no_key);
    for (enum net_plane plane = 0; plane < PLANES; plane++) {
        struct address address = {"127.0.0.1"};
        struct error error;
        lines[plane].listener = or_abort(net_listen(net, plane, &address, 0, &error));
        lines[plane].caller =
            or_abort(net_dial(net, (struct dial_options){plane, &address, 1}, &error));
    }
    atexit(close_lines);
}

static void send_frame(struct line *line, const void *bytes, size_t size, bool more)
{
    /* A longer one would end the connection. */
    size = min_u64(size, line == &lines[NET_CONTROL] ? 16 * KIB : MIB);
    /* Unless it is polled, as a daemon's is, a socket is slow to learn that its queue has room. */
    zmq_pollitem_t room = {net_poll_item(line->caller).socket, .events = ZMQ_POLLOUT};
    while (!line->midway && room.revents == 0)
        net_poll(&room, 1, NEVER);
    while (zmq_send(room.socket, bytes, size, more ? ZMQ_SNDMORE : 0) < 0)
        expect(zmq_errno() == EINTR, "a frame can be queued");
    line->midway = more;
    if (more)
        return;
    struct arrival arrival;
    zmq_pollitem_t items[] = {net_poll_item(line->listener), net_auth_item(line->listener)};
    while (!net_receive(line->listener, &arrival)) {
        net_poll(items, COUNT_OF(items), NEVER);
        net_serve_auth(line->listener);
    }
    message_unref(arrival.message);
    expect(!net_receive(line->listener, &arrival), "all frames of a message are taken with it");
}

static void play(const struct scene *scene)
{
    if (net == NULL)
        open_lines();
    EACH (cue, scene, cues) {
        struct line *line = &lines[cue->who % PLANES];
        struct span data = bulk_span(&cue->data);
        bool joined = cue->detail % 2 == 1;
        send_frame(line, cue->message, cue->message_count, joined || data.buffer != NULL);
        if (data.buffer != NULL)
            send_frame(line, span_bytes(data), data.size, joined);
        span_drop(&data);
    }
    for (struct line *line = lines; line < lines + PLANES; line++)
        if (line->midway)
            send_frame(line, "", 0, false);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return scene_play(data, size, play);
}
