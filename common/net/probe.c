#include "common/net/probe.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/util/xalloc.h"

enum {
    PATIENCE_MS = 3000,
    /* One failed handshake may be the other side's death. */
    HANDSHAKE_TRIES = 3,
    WARM_UP_MS = 100,
    MEASURE_MS = 400,
    PADDINGS_IN_FLIGHT = 32,
};

/* How every ZeroMQ connection begins. */
struct zmtp_greeting {
    uint8_t first, padding[8], last, version[2];
    char mechanism[20];
};

struct visit {
    struct net *net;
    struct address numeric, local;
    struct address_text name;
    struct zmtp_greeting theirs;
    struct error *error;
};

#define FIND(finding, visit, ...) (error_set((visit)->error, __VA_ARGS__), finding)

static enum finding explain_no_connection(const struct visit *visit, int cause)
{
    if (cause == ECONNREFUSED)
        return FIND(FOUND_NOTHING, visit,
                    "nothing is listening at %s; check the address and the port, and that the job "
                    "is running",
                    visit->name.text);
    return FIND(FOUND_NOTHING, visit,
                "cannot reach %s: %s; check the address, and that no firewall blocks its port",
                visit->name.text, strerror(cause));
}

/* The line ends in our padding make a server of a text protocol answer at once. */
static enum finding read_greeting(struct visit *visit, int fd, uint64_t deadline_ms)
{
    static const struct zmtp_greeting ours = {0xff, "\r\n\r\n", 0x7f, {3, 0}, "NULL"};
    struct zmtp_greeting *theirs = &visit->theirs;
    send(fd, &ours, sizeof ours, MSG_NOSIGNAL);
    for (size_t got = 0; got < sizeof *theirs;) {
        ssize_t more = poll(&(struct pollfd){fd, POLLIN, 0}, 1, clock_timeout(deadline_ms)) <= 0
                           ? -1
                           : recv(fd, (char *)theirs + got, sizeof *theirs - got, 0);
        if (more <= 0)
            return FIND(FOUND_NOTHING, visit,
                        "%s takes connections but does not answer; the process there may be "
                        "frozen, be a proxy with nothing behind it, or speak another protocol",
                        visit->name.text);
        got += (size_t)more;
        if (theirs->first != ours.first ||
            (got > offsetof(struct zmtp_greeting, last) && theirs->last != ours.last))
            return FIND(FOUND_MISMATCH, visit,
                        "%s speaks another protocol, so it is not Paceline; check the port",
                        visit->name.text);
    }
    theirs->mechanism[sizeof theirs->mechanism - 1] = '\0';
    return FOUND;
}

static enum finding connect_and_greet(struct visit *visit)
{
    uint64_t deadline_ms = clock_now_ms() + PATIENCE_MS;
    int fd = address_connect(&visit->numeric, deadline_ms, &visit->local);
    if (fd < 0)
        return explain_no_connection(visit, errno);
    enum finding finding = read_greeting(visit, fd, deadline_ms);
    close(fd);
    return finding;
}

static bool uses(const struct visit *visit, const char *mechanism)
{
    return strcmp(visit->theirs.mechanism, mechanism) == 0;
}

static enum finding compare_keys(const struct visit *visit)
{
    if (uses(visit, "CURVE") && !net_has_key(visit->net))
        return FIND(FOUND_MISMATCH, visit, "%s asks for a key; give the job's with --key FILE",
                    visit->name.text);
    if (uses(visit, "NULL") && net_has_key(visit->net))
        return FIND(FOUND_MISMATCH, visit,
                    "%s runs without a key; start it with the same --key, or leave that out here",
                    visit->name.text);
    return FOUND;
}

/* Sets `*socket` if it is FOUND. A mismatch is left for the caller to explain. */
static enum finding shake_hands(const struct visit *visit, struct dial_options options,
                                struct net_socket **socket, int *fd)
{
    uint64_t deadline_ms = clock_now_ms() + PATIENCE_MS;
    enum handshake outcome = HANDSHAKE_FAILED;
    options.address = &visit->numeric;
    options.watched = true;
    for (int i = 0; i < HANDSHAKE_TRIES && outcome == HANDSHAKE_FAILED; i++) {
        if ((*socket = net_dial(visit->net, options, visit->error)) == NULL)
            return FOUND_NOTHING;
        if ((outcome = net_await_handshake(*socket, deadline_ms, fd)) == HANDSHAKE_DONE)
            return FOUND;
        net_close(*socket);
    }
    *socket = NULL;
    return outcome == HANDSHAKE_FAILED
               ? FOUND_MISMATCH
               : FIND(FOUND_NOTHING, visit,
                      "%s does not finish its handshake; see whether that process is frozen",
                      visit->name.text);
}

static enum finding other_role(const struct visit *visit, enum net_plane wanted)
{
    return FIND(
        FOUND_OTHER_ROLE, visit, "%s is the port of %s; check the address", visit->name.text,
        wanted == NET_CONTROL ? "a node, not of the coordinator" : "a coordinator, not of a node");
}

static enum finding connect_or_explain(const struct visit *visit, struct dial_options options,
                                       struct net_socket **socket, int *fd)
{
    enum finding finding = options.token != 0 ? FOUND : compare_keys(visit);
    if (finding != FOUND || (finding = shake_hands(visit, options, socket, fd)) != FOUND_MISMATCH)
        return finding;
    /* A socket of the wrong type is turned away just as a wrong key is. */
    struct dial_options other = {options.plane == NET_BULK ? NET_CONTROL : NET_BULK,
                                 .id = random_id()};
    finding = shake_hands(visit, other, socket, fd);
    net_close(*socket);
    *socket = NULL;
    if (finding != FOUND_MISMATCH)
        return finding == FOUND ? other_role(visit, options.plane) : finding;
    if (options.token != 0)
        return FIND(finding, visit,
                    "%s refuses the token, so another node is there; check the "
                    "node's --advertise",
                    visit->name.text);
    if (uses(visit, "CURVE"))
        return FIND(finding, visit,
                    "wrong key for %s; give --key a copy of the file that the job was started with",
                    visit->name.text);
    return FIND(finding, visit, "%s speaks another protocol over ZeroMQ; check the port",
                visit->name.text);
}

static enum finding await_cluster_info(const struct visit *visit, struct net_socket *socket,
                                       struct message **cluster_info)
{
    struct arrival arrival;
    zmq_pollitem_t item = net_poll_item(socket);
    net_send_message(socket, 0, &(struct message){.type = MSG_ASK_CLUSTER_INFO});
    for (uint64_t deadline_ms = clock_now_ms() + PATIENCE_MS; !net_receive(socket, &arrival);) {
        if (clock_now_ms() >= deadline_ms)
            return FIND(FOUND_NOTHING, visit,
                        "%s speaks ZeroMQ but does not answer; it is frozen, or not Paceline",
                        visit->name.text);
        net_poll(&item, 1, deadline_ms);
    }
    if (arrival.message != NULL && arrival.message->type == MSG_CLUSTER_INFO) {
        *cluster_info = arrival.message;
        return FOUND;
    }
    message_unref(arrival.message);
    if (arrival.other_version)
        return FIND(FOUND_MISMATCH, visit, "%s runs another version: %s", visit->name.text,
                    arrival.error.text);
    return FIND(FOUND_MISMATCH, visit, "%s speaks another protocol over ZeroMQ; check the port",
                visit->name.text);
}

static enum finding visit_coord(struct visit *visit, uint64_t job_id, struct meeting *meeting)
{
    struct net_socket *socket = NULL;
    int fd;
    enum finding finding = connect_and_greet(visit);
    if (finding == FOUND && uses(visit, "PLAIN"))
        return other_role(visit, NET_CONTROL);
    if (finding == FOUND)
        finding = connect_or_explain(visit, (struct dial_options){NET_CONTROL, .id = random_id()},
                                     &socket, &fd);
    if (finding == FOUND)
        finding = await_cluster_info(visit, socket, &meeting->cluster_info);
    net_close(socket);
    meeting->coord = visit->numeric;
    meeting->local = visit->local;
    if (finding != FOUND || job_id == 0 || meeting->cluster_info->envelope.job_id == job_id)
        return finding;
    message_unref(meeting->cluster_info);
    meeting->cluster_info = NULL;
    return FIND(FOUND_MISMATCH, visit,
                "%s runs another job than the one of this folder; check --dir and --coord",
                visit->name.text);
}

static struct visit plan_visit(struct net *net, const struct address *address,
                               const struct address *numeric, struct error *error)
{
    struct visit visit = {net, *numeric, .name = address_format(address), .error = error};
    size_t length = strlen(visit.name.text);
    if (strcmp(address->host, numeric->host) != 0)
        snprintf(visit.name.text + length, sizeof visit.name.text - length, " (%s)", numeric->host);
    return visit;
}

enum finding probe_coord(struct net *net, const struct address *address, uint64_t job_id,
                         struct meeting *meeting, struct error *error)
{
    struct addresses found;
    enum finding finding = FOUND_NOTHING;
    meeting->cluster_info = NULL;
    if (!address_resolve_all(address, &found, error))
        return finding;
    for (uint32_t i = 0; i < found.items_count && finding == FOUND_NOTHING; i++) {
        struct error later;
        struct visit visit = plan_visit(net, address, &found.items[i], i == 0 ? error : &later);
        finding = visit_coord(&visit, job_id, meeting);
        if (i > 0 && finding != FOUND && finding != FOUND_NOTHING)
            *error = later;
    }
    return finding;
}

static enum finding visit_node(struct net *net, const struct address *address, uint64_t token,
                               struct net_socket **socket, int *fd, struct error *error)
{
    struct address numeric;
    *socket = NULL;
    if (!address_resolve(address, &numeric, error))
        return FOUND_NOTHING;
    struct visit visit = plan_visit(net, address, &numeric, error);
    enum finding finding = connect_and_greet(&visit);
    if (finding != FOUND)
        return finding;
    if (token != 0 || !uses(&visit, "PLAIN"))
        return connect_or_explain(&visit, (struct dial_options){NET_BULK, .token = token}, socket,
                                  fd);
    /* Even a refusal shows that the node is awake. */
    finding =
        shake_hands(&visit, (struct dial_options){NET_BULK, .token = random_id()}, socket, fd);
    return finding == FOUND_MISMATCH ? FOUND : finding;
}

enum finding probe_node(struct net *net, const struct address *address, uint64_t token,
                        struct error *error)
{
    struct net_socket *socket;
    int fd;
    enum finding finding = visit_node(net, address, token, &socket, &fd, error);
    net_close(socket);
    return finding;
}

static void flood(struct net_socket *socket, uint64_t for_ms)
{
    struct action action = {.data = {or_abort(buffer_new_zeros(MIB)), 0, MIB}};
    if (!message_encode(&(struct message){.type = MSG_PADDING}, &action.bytes))
        out_of_memory();
    for (uint64_t end_ms = clock_now_ms() + for_ms; clock_now_ms() < end_ms; poll(NULL, 0, 1))
        for (unsigned held = atomic_load(&action.data.buffer->references);
             held <= PADDINGS_IN_FLIGHT; held++)
            net_send(socket, &action);
    span_drop(&action.data);
    free(action.bytes.data);
}

static struct tcp_info read_tcp_info(int fd)
{
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

/* A node answers nothing on this link, but its kernel acknowledges each byte. */
bool probe_speed(struct net *net, const struct address *address, uint64_t token,
                 struct link_speed *speed, struct error *error)
{
    struct net_socket *socket;
    int fd = -1;
    if (visit_node(net, address, token, &socket, &fd, error) != FOUND || socket == NULL)
        return false;
    flood(socket, WARM_UP_MS);
    uint64_t began_us = clock_now_us();
    struct tcp_info before = read_tcp_info(fd);
    flood(socket, MEASURE_MS);
    struct tcp_info after = read_tcp_info(fd);
    double seconds = (double)(clock_now_us() - began_us) / 1e6;
    net_close(socket);
    *speed =
        (struct link_speed){(double)(after.tcpi_bytes_acked - before.tcpi_bytes_acked) / seconds,
                            after.tcpi_min_rtt / 1e3};
    return after.tcpi_bytes_acked > before.tcpi_bytes_acked ||
           FAIL(error, "%s takes connections but no large packets; check the MTU along the way",
                address_format(address).text);
}
