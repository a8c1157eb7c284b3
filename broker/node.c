#include "broker/node.h"

#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "broker/children.h"
#include "broker/machine.h"
#include "broker/threads.h"
#include "common/clock.h"
#include "common/folder.h"
#include "common/must.h"

#define MAX_OUTPUT (4 * MIB)

enum {
    /* Messages to read from one socket before the others get their turn. */
    BURST = 32,
    RETURN_LOANS_MS = 1000,
    RESOLVE_PAUSE_MS = 500,
};

enum { ITEM_SIGNALS, ITEM_COORD, ITEM_PEERS, FIXED_ITEMS };

struct peer {
    uint64_t incarnation;
    struct net_socket *socket;
};

struct node {
    const struct node_options *options;
    int signals;
    uint64_t incarnation;
    struct address coord_address;
    struct address_text advertised;
    struct net *net;
    struct net_socket *coord, *listener;
    struct peer *peers;
    uint32_t peers_count;
    struct children *children;
    struct outbox outbox;
    struct broker *broker;
    uint64_t wake_at_ms;
    int exit_status; /* -1 while it runs. */
};

/* The folder's lock proves that the incarnation before this one is dead. */
static bool next_incarnation(const char *dir, uint64_t *incarnation, struct error *error)
{
    char *text = file_tail(path_format("%s/" IDENTITY_FILE, dir).text, 64, error);
    uint64_t last = text == NULL ? 0 : strtoull(text, NULL, 16);
    free(text);
    if (last == 0 || !same_folder(last, last + 1))
        last = random_id() << INCARNATION_START_BITS;
    *incarnation = last + 1;
    return file_replace(dir, IDENTITY_FILE, path_format("%016" PRIx64 "\n", *incarnation).text,
                        true, error);
}

static void close_peer(struct node *node, uint64_t incarnation)
{
    EACH (peer, node, peers) {
        if (peer->incarnation == incarnation) {
            net_close(peer->socket);
            *peer = node->peers[--node->peers_count];
            return;
        }
    }
}

static void connect_peer(struct node *node, uint64_t incarnation, const char *text)
{
    struct address address;
    struct error error;
    struct net_socket *socket = NULL;
    close_peer(node, incarnation);
    if (address_parse(text, &address, &error) &&
        (socket = net_dial(node->net, NET_BULK, &address, 0, &error)) != NULL)
        *APPEND(node, peers) = (struct peer){incarnation, socket};
    else
        say("%s: %s", node->options->name, error.text);
}

static bool dial_coord(struct node *node, struct error *error)
{
    struct net_socket *socket =
        net_dial(node->net, NET_CONTROL, &node->coord_address, node->incarnation, error);
    if (socket == NULL)
        return false;
    net_close(node->coord);
    node->coord = socket;
    return true;
}

static void perform(struct node *node, const struct action *action)
{
    struct error error;
    switch (action->kind) {
    case TO_COORD:
        net_send(node->coord, action);
        break;
    case TO_PEER:
        EACH (peer, node, peers)
            if (peer->incarnation == action->target)
                net_send(peer->socket, action);
        break;
    case DO_CONNECT:
        connect_peer(node, action->target, action_text(action));
        break;
    case DO_DISCONNECT:
        close_peer(node, action->target);
        break;
    case DO_REDIAL:
        dial_coord(node, &error);
        break;
    case DO_SAY:
        say("%s: %s", node->options->name, action_text(action));
        break;
    case DO_EXIT:
        if (action_text(action) != NULL && !node->options->supervised)
            say("the job failed: %s", action_text(action));
        /* `paceline run` restarts a node that has failed, but not one whose job has. */
        node->exit_status =
            action_text(action) != NULL && node->options->supervised ? 0 : (int)action->target;
        break;
    default:
        children_act(node->children, action, broker_launch(node->broker));
    }
}

static void step(void *context, struct broker_event *event)
{
    struct node *node = context;
    event->now_ms = clock_now_ms();
    node->wake_at_ms = broker_step(node->broker, event);
    for (struct action *action; (action = outbox_take(&node->outbox)) != NULL; action_free(action))
        perform(node, action);
}

/* `paceline logs` through the coordinator. It concerns files only, so the broker never sees it. */
static void send_output(struct node *node, const struct output *request)
{
    struct error error = {"there is no such worker"};
    char *text = NULL;
    if (strchr(request->worker, '/') == NULL)
        text = file_tail(
            path_format("%s/" LOGS_FOLDER "/%s.log", node->options->dir, request->worker).text,
            MAX_OUTPUT, &error);
    net_send_message(
        node->coord, 0,
        &(struct message){MSG_OUTPUT, .output = {request->client, request->worker, text,
                                                 text == NULL ? error.text : NULL}});
    free(text);
}

static void read_coord(struct node *node)
{
    struct arrival arrival;
    for (int i = 0; i < BURST && net_receive(node->coord, &arrival); i++) {
        if (arrival.other_version) {
            say("%s: cannot join: %s", node->options->name, arrival.error.text);
            node->exit_status = EXIT_FAILED;
            return;
        }
        if (arrival.message != NULL && arrival.message->type == MSG_ASK_OUTPUT)
            send_output(node, &arrival.message->ask_output);
        else if (arrival.message != NULL)
            step(node, &(struct broker_event){ON_COORD_MESSAGE, .message = arrival.message});
        message_unref(arrival.message);
    }
}

static void read_peers(struct node *node)
{
    struct arrival arrival;
    for (int i = 0; i < BURST && net_receive(node->listener, &arrival); i++) {
        if (arrival.message != NULL)
            step(node, &(struct broker_event){ON_PEER_MESSAGE, .message = arrival.message});
        message_unref(arrival.message);
    }
}

static void read_signals(struct node *node)
{
    for (int number; (number = signals_take(node->signals)) != 0;) {
        if (number == SIGCHLD)
            children_reap(node->children);
        else
            step(node, &(struct broker_event){.kind = ON_DRAIN});
    }
}

static void serve(struct node *node)
{
    zmq_pollitem_t *items =
        must_alloc(FIXED_ITEMS + children_max_poll_items(node->children), sizeof *items);
    uint64_t return_at_ms = 0;
    while (node->exit_status < 0) {
        bool pending;
        items[ITEM_SIGNALS] = (zmq_pollitem_t){.fd = node->signals, .events = ZMQ_POLLIN};
        items[ITEM_COORD] = net_poll_item(node->coord);
        items[ITEM_PEERS] = net_poll_item(node->listener);
        size_t count = children_poll_items(node->children, items + FIXED_ITEMS, &pending);
        net_poll(items, FIXED_ITEMS + count, pending ? 0 : node->wake_at_ms);

        if (items[ITEM_COORD].revents != 0)
            read_coord(node);
        children_handle(node->children, items + FIXED_ITEMS, count);
        if (items[ITEM_PEERS].revents != 0)
            read_peers(node);
        if (items[ITEM_SIGNALS].revents != 0)
            read_signals(node);
        uint64_t now = clock_now_ms();
        if (now >= node->wake_at_ms)
            step(node, &(struct broker_event){.kind = ON_TIME});
        children_flush(node->children, now >= return_at_ms);
        if (now >= return_at_ms)
            return_at_ms = now + RETURN_LOANS_MS;
    }
    free(items);
}

/* The coordinator's name may not exist until it has started. False if we are told to stop. */
static bool find_coord(struct node *node)
{
    struct error error;
    for (bool said = false; !address_resolve(&node->options->coord, &node->coord_address, &error);
         said = true) {
        if (!said)
            say("%s: waiting for the coordinator: %s", node->options->name, error.text);
        if (poll(&(struct pollfd){node->signals, POLLIN, 0}, 1, RESOLVE_PAUSE_MS) > 0)
            return false;
    }
    return true;
}

/* Returns an exit status, or -1. By default peers reach us where the coordinator does. */
static int listen_for_peers(struct node *node, struct error *error)
{
    const struct node_options *options = node->options;
    struct address local;
    struct address bound;
    struct address advertised;
    if (!address_towards(&node->coord_address, &local, error))
        return EXIT_FAILED;
    bound = local;
    if (options->listen.host[0] != '\0' && !address_resolve(&options->listen, &bound, error))
        return EXIT_USAGE;
    if (!address_is_loopback(&bound) && !options->insecure) {
        error_set(error,
                  "this node would listen on %s, where anyone on the network could reach it; pass "
                  "--insecure if you trust that network",
                  bound.host);
        return EXIT_USAGE;
    }
    if ((node->listener = net_listen(node->net, NET_BULK, &bound, error)) == NULL)
        return EXIT_FAILED;
    advertised = address_is_wildcard(&bound) ? local : bound;
    advertised.port = bound.port;
    if (options->advertise.host[0] != '\0' &&
        !address_resolve(&options->advertise, &advertised, error))
        return EXIT_USAGE;
    node->advertised = address_format(&advertised);
    return -1;
}

static int open_node(struct node *node, struct error *error)
{
    const struct node_options *options = node->options;
    if (!folder_lock(options->dir, NODE_LOCK, error) ||
        !folder_make(path_format("%s/" LOGS_FOLDER, options->dir).text, error) ||
        !next_incarnation(options->dir, &node->incarnation, error))
        return EXIT_FAILED;
    if (!find_coord(node))
        return 0;
    int status = listen_for_peers(node, error);
    if (status >= 0)
        return status;
    struct path address = path_format("%s\n", address_format(&node->coord_address).text);
    if (!file_replace(options->dir, ADDRESS_FILE, address.text, false, error) ||
        !dial_coord(node, error) ||
        (node->children = children_new(options, (struct event_sink){step, node}, error)) == NULL)
        return EXIT_FAILED;
    return -1;
}

int node_main(const struct node_options *options)
{
    struct error error = {{0}};
    struct node node = {.options = options, .signals = signals_open()};
    /* libzmq allocates each received chunk. Left alone, glibc would return that memory to the
     * kernel after every one, and fault it in again for the next. */
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    mallopt(M_TRIM_THRESHOLD, 128 * MIB);
    mallopt(M_TOP_PAD, 8 * MIB);
    node.net = net_new();
    node.exit_status = open_node(&node, &error);
    if (node.exit_status < 0) {
        struct summer *summer = threads_new(usable_cores());
        node.broker = broker_new(&(struct broker_config){.name = options->name,
                                                         .address = node.advertised.text,
                                                         .incarnation = node.incarnation,
                                                         .pid = (uint32_t)getpid(),
                                                         .workers = options->workers,
                                                         .shared_memory = true,
                                                         .summer = summer,
                                                         .memory = usable_memory()},
                                 &node.outbox);
        serve(&node);
        net_linger(node.coord);
        children_free(node.children);
        broker_free(node.broker);
        threads_free(summer);
    } else if (node.exit_status > 0) {
        say("%s", error.text);
    }
    EACH (peer, &node, peers)
        net_close(peer->socket);
    free(node.peers);
    net_close(node.listener);
    net_close(node.coord);
    net_free(node.net);
    return node.exit_status;
}
