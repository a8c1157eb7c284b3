#include "broker/io/main.h"

#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "broker/io/children.h"
#include "broker/io/debug_requests.h"
#include "broker/io/master_port.h"
#include "broker/io/parent.h"
#include "broker/io/peers.h"
#include "broker/io/reduce_pool.h"
#include "broker/io/traces.h"
#include "common/net/dns.h"
#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/os/limits.h"
#include "common/os/log.h"
#include "common/proto/relay.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    /* Messages to read from one socket before the others get their turn. */
    BURST = 32,
    RETURN_LOANS_MS = 1000,
    WATCH_MS = HEARTBEAT_MS / 2,
};

enum { ITEM_SIGNALS, ITEM_COORD, ITEM_RELAY, ITEM_PEERS, ITEM_AUTH, ITEM_PARENT, FIXED_ITEMS };

struct node {
    const struct node_options *options;
    int signals;
    uint64_t incarnation;
    struct net *net;
    struct endpoint endpoint;
    struct net_socket *coord;
    struct net_socket *relay; /* NULL until it is needed. */
    struct lookup *coord_lookup;
    bool coord_has_moved; /* Its new name has yet to be resolved. */
    struct peers peers;
    struct master master;
    bool master_used;
    struct debug_requests debug_requests;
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

static bool dial_coord(struct node *node, struct error *error)
{
    struct net_socket *socket = net_dial(
        node->net, (struct dial_options){NET_CONTROL, &node->endpoint.coord, node->incarnation},
        error);
    if (socket == NULL)
        return false;
    net_close(node->coord);
    net_close(node->relay);
    node->coord = socket;
    node->relay = NULL;
    return true;
}

static void send_relayed(struct node *node, const struct action *action)
{
    struct error error;
    if (node->relay == NULL)
        node->relay = net_dial(node->net,
                               (struct dial_options){NET_CONTROL, &node->endpoint.coord,
                                                     relay_id(node->incarnation), .relays = true},
                               &error);
    if (node->relay != NULL)
        net_send(node->relay, action);
}

static void perform(struct node *node, const struct action *action)
{
    struct error error;
    switch (action->kind) {
    case TO_COORD:
        net_send(node->coord, action);
        break;
    case TO_PEER:
        peers_send(&node->peers, action);
        break;
    case TO_RELAY:
        send_relayed(node, action);
        break;
    case DO_CONNECT:
        peers_connect(&node->peers, action, broker_peer_token(node->broker, action->target));
        break;
    case DO_DISCONNECT:
        peers_disconnect(&node->peers, action->target);
        break;
    case DO_HANG_UP:
        peers_hang_up(&node->peers, action);
        break;
    case DO_REDIAL:
        dial_coord(node, &error);
        lookup_begin(&node->coord_lookup, &node->endpoint.order.coord);
        break;
    case DO_LOG:
        log_line((enum log_level)action->target, "%s: %s", node->options->name,
                 action_text(action));
        break;
    case DO_EXIT:
        if (action_text(action) != NULL && !node->options->supervised)
            log_error("the job failed: %s", text_sanitized(action_text(action)).text);
        /* `paceline run` restarts a node that has failed, but not one whose job has. */
        node->exit_status =
            action_text(action) != NULL && node->options->supervised ? 0 : (int)action->target;
        break;
    case DO_START_WORKER: {
        struct launch launch = broker_launch(node->broker, (uint32_t)action->target);
        children_start_worker(node->children, (uint32_t)action->target, &launch,
                              &node->endpoint.coord);
        break;
    }
    default:
        children_act(node->children, action);
    }
}

static void step(void *context, struct broker_event *event)
{
    struct node *node = context;
    uint64_t now_us = clock_now_us();
    event->now_ms = now_us / 1000;
    event->extra_us = (uint32_t)(now_us % 1000);
    node->wake_at_ms = broker_step(node->broker, event);
    for (struct action *action; (action = outbox_take(&node->outbox)) != NULL; action_free(action))
        perform(node, action);
}

/* The broker takes a step first, so that what it says is of this moment. */
static void tell_parent(struct node *node)
{
    step(node, &(struct broker_event){.kind = ON_TIME});
    struct coord_contact contact = broker_coord_contact(node->broker);
    parent_tell(&contact);
}

static void read_coord(struct node *node)
{
    struct arrival arrival;
    for (int i = 0; i < BURST && net_receive(node->coord, &arrival); i++) {
        if (arrival.other_version) {
            log_error("%s: cannot join: %s", node->options->name, arrival.error.text);
            node->exit_status = EXIT_FAILED;
            return;
        }
        if (arrival.message != NULL && arrival.message->type == MSG_ASK_OUTPUT)
            debug_requests_answer(&node->debug_requests, &arrival.message->ask_output, node->coord);
        else if (arrival.message != NULL && arrival.message->type == MSG_ASK_TRACE)
            traces_answer(node->broker, &arrival.message->ask_trace, node->coord);
        else if (arrival.message != NULL)
            step(node, &(struct broker_event){ON_COORD_MESSAGE, .message = arrival.message});
        /* The parent must know of the job's end before the place shows it. */
        if (arrival.message != NULL && arrival.message->type == MSG_PLAN &&
            node->options->follows_place)
            tell_parent(node);
        message_unref(arrival.message);
    }
}

static void read_relay(struct node *node)
{
    struct arrival arrival;
    for (int i = 0; i < BURST && node->relay != NULL && net_receive(node->relay, &arrival); i++) {
        if (arrival.message != NULL && arrival.message->envelope.to != 0)
            step(node, &(struct broker_event){ON_COORD_MESSAGE, .message = arrival.message});
        message_unref(arrival.message);
    }
}

static void read_peers(struct node *node)
{
    struct arrival arrival;
    for (int i = 0; i < BURST && net_receive(node->endpoint.listener, &arrival); i++) {
        if (arrival.message != NULL && arrival.message->type != MSG_PADDING) {
            step(node, &(struct broker_event){ON_PEER_MESSAGE, .message = arrival.message});
            peers_on_arrival(&node->peers, &arrival);
        }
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

static void watch_master(struct node *node)
{
    if (node->master_used || node->options->workers == 0)
        return;
    node->master_used = master_is_used(&node->master, broker_has_lost_master(node->broker),
                                       node->endpoint.bound.host);
    if (node->master_used)
        step(node, &(struct broker_event){.kind = ON_MASTER_USED});
}

static void watch_connections(struct node *node)
{
    struct broker_event event = {.kind = ON_PEER_BYTES};
    while (peers_take_progress(&node->peers, &event.peer, &event.connection))
        step(node, &event);
}

static void follow_names(struct node *node)
{
    struct error error;
    peers_follow_names(&node->peers);
    struct address numeric = node->coord_has_moved ? (struct address){0} : node->endpoint.coord;
    if (!lookup_has_moved(&node->coord_lookup, &numeric))
        return;
    if (!node->coord_has_moved)
        log_info("%s: %s is now at %s", node->options->name, node->endpoint.order.coord.host,
                 numeric.host);
    node->endpoint.coord = numeric;
    node->coord_has_moved = false;
    dial_coord(node, &error);
}

static void read_parent(struct node *node)
{
    struct error error;
    struct node_order *order = &node->endpoint.order;
    uint64_t followed = order->term.id;
    if (!parent_take_order(order, false) || order->term.id == followed)
        return;
    lookup_drop(&node->coord_lookup);
    node->coord_has_moved = !address_is_numeric(&order->coord);
    if (node->coord_has_moved) {
        lookup_begin(&node->coord_lookup, &order->coord);
    } else {
        node->endpoint.coord = order->coord;
        dial_coord(node, &error);
    }
    step(node, &(struct broker_event){ON_TERM, .term = &order->term});
}

static void serve(struct node *node)
{
    zmq_pollitem_t *items =
        xcalloc(FIXED_ITEMS + children_max_poll_items(node->children), sizeof *items);
    uint64_t return_at_ms = 0;
    uint64_t watch_at_ms = 0;
    bool has_parent = node->options->follows_place;
    if (has_parent)
        step(node, &(struct broker_event){ON_TERM, .term = &node->endpoint.order.term});
    while (node->exit_status < 0) {
        bool pending;
        items[ITEM_SIGNALS] = (zmq_pollitem_t){.fd = node->signals, .events = ZMQ_POLLIN};
        items[ITEM_COORD] = net_poll_item(node->coord);
        items[ITEM_RELAY] = net_poll_item(node->relay);
        items[ITEM_PEERS] = net_poll_item(node->endpoint.listener);
        items[ITEM_AUTH] = net_auth_item(node->endpoint.listener);
        items[ITEM_PARENT] =
            (zmq_pollitem_t){.fd = has_parent ? PARENT_FD : -1, .events = ZMQ_POLLIN};
        size_t count = children_poll_items(node->children, items + FIXED_ITEMS, &pending);
        net_poll(items, FIXED_ITEMS + count,
                 pending ? 0 : min_u64(node->wake_at_ms, has_parent ? watch_at_ms : NEVER));

        if (items[ITEM_PARENT].revents != 0)
            read_parent(node);
        if (items[ITEM_COORD].revents != 0)
            read_coord(node);
        if (items[ITEM_RELAY].revents != 0)
            read_relay(node);
        children_set_beginning(node->children, broker_job_beginning(node->broker));
        children_handle(node->children, items + FIXED_ITEMS, count);
        if (items[ITEM_PEERS].revents != 0)
            read_peers(node);
        if (items[ITEM_AUTH].revents != 0)
            net_serve_auth(node->endpoint.listener);
        if (items[ITEM_SIGNALS].revents != 0)
            read_signals(node);
        uint64_t now = clock_now_ms();
        if (now >= watch_at_ms) {
            watch_master(node);
            follow_names(node);
            watch_connections(node);
            if (has_parent)
                tell_parent(node);
            watch_at_ms = now + WATCH_MS;
        }
        if (now >= node->wake_at_ms)
            step(node, &(struct broker_event){.kind = ON_TIME});
        children_flush(node->children, now >= return_at_ms);
        if (now >= return_at_ms)
            return_at_ms = now + RETURN_LOANS_MS;
    }
    free(items);
}

static int open_node(struct node *node, struct error *error)
{
    const struct node_options *options = node->options;
    if (!folder_lock(options->dir, NODE_LOCK, error) ||
        !folder_make(path_format("%s/" LOGS_FOLDER, options->dir).text, error) ||
        !next_incarnation(options->dir, &node->incarnation, error))
        return EXIT_FAILED;
    int status = endpoint_find(&node->endpoint, options, node->net, node->signals, error);
    if (status >= 0)
        return status;
    if (!dial_coord(node, error) || !master_open(&node->master, options->master_port, error) ||
        (node->children = children_new(options, (struct event_sink){step, node}, error)) == NULL)
        return EXIT_FAILED;
    node->debug_requests = (struct debug_requests){options, node->children};
    return -1;
}

int node_main(const struct node_options *options)
{
    struct error error = {{0}};
    struct node node = {.options = options, .signals = signals_open(), .master = {0, -1, -1}};
    /* libzmq allocates each received chunk. Left alone, glibc would return that memory to the
     * kernel after every one, and fault it in again for the next. */
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    mallopt(M_TRIM_THRESHOLD, 128 * MIB);
    mallopt(M_TOP_PAD, 8 * MIB);
    buffers_free_in_background();
    node.net = net_new(options->key);
    node.peers = (struct peers){node.net, &node.endpoint};
    node.exit_status = open_node(&node, &error);
    if (node.exit_status < 0) {
        struct reducer *reducer = reduce_pool_new(usable_cores());
        node.broker =
            broker_new(&(struct broker_config){.name = options->name,
                                               .address = node.endpoint.advertised.text,
                                               .token = node.endpoint.token,
                                               .incarnation = node.incarnation,
                                               .pid = (uint32_t)getpid(),
                                               .workers = options->workers,
                                               .shared_memory = true,
                                               .reducer = reducer,
                                               .memory = usable_memory(),
                                               .memory_available = machine_memory_available,
                                               .master_port = node.master.port,
                                               .archive = node_is_archive(options),
                                               .grace_ms = options->grace_ms},
                       &node.outbox);
        serve(&node);
        net_linger(node.coord);
        traces_write_file(node.broker, options->dir);
        children_free(node.children);
        broker_free(node.broker);
        reduce_pool_free(reducer);
    } else if (node.exit_status > 0) {
        log_error("%s", error.text);
    }
    debug_requests_clear(&node.debug_requests);
    lookup_drop(&node.coord_lookup);
    peers_clear(&node.peers);
    master_close(&node.master);
    net_close(node.endpoint.listener);
    net_close(node.relay);
    net_close(node.coord);
    net_free(node.net);
    return node.exit_status;
}
