#include "broker/io/endpoint.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "broker/io/parent.h"
#include "common/net/contact.h"
#include "common/net/probe.h"
#include "common/os/clock.h"
#include "common/os/log.h"

enum { FIRST_PAUSE_MS = 50, LONGEST_PAUSE_MS = 500, QUIET_MS = 1000 };

static bool is_told_to_stop(int signals, int wait_ms)
{
    poll(&(struct pollfd){signals, POLLIN, 0}, 1, wait_ms);
    for (int number; (number = signals_take(signals)) != 0;)
        if (number != SIGCHLD)
            return true;
    return false;
}

/* The address in a place may be old, and by now another program's. */
static enum finding probe_term(struct net *net, const struct node_order *order,
                               struct meeting *meeting, struct error *error)
{
    enum finding finding = probe_coord(net, &order->coord, 0, meeting, error);
    if (order->term.id == 0)
        return finding;
    if (finding != FOUND)
        return order->is_alive ? finding : FOUND_NOTHING;
    if (meeting->cluster_info->envelope.term == order->term.id)
        return FOUND;
    message_unref(meeting->cluster_info);
    error_set(error, "%s is another coordinator than the one that the place names",
              address_format(&order->coord).text);
    return FOUND_NOTHING;
}

static int meet_coord(const struct node_options *options, struct net *net, int signals,
                      struct node_order *order, struct meeting *meeting, struct error *error)
{
    struct error said = {""};
    uint64_t speak_at_ms = clock_now_ms() + QUIET_MS;
    for (int pause_ms = FIRST_PAUSE_MS;;
         pause_ms = (int)min_u64(2 * (uint64_t)pause_ms, LONGEST_PAUSE_MS)) {
        enum finding finding = probe_term(net, order, meeting, error);
        if (finding == FOUND)
            return -1;
        struct term probed = order->term;
        if (options->follows_place && parent_take_order(order, false) &&
            order->term.id != probed.id)
            continue;
        if (finding != FOUND_NOTHING) {
            error_set(error, "%s: cannot join: %s", options->name, error->text);
            return EXIT_FAILED;
        }
        if (clock_now_ms() >= speak_at_ms && strcmp(said.text, error->text) != 0) {
            log_info("%s: waiting for the coordinator: %s", options->name, error->text);
            said = *error;
        }
        if (is_told_to_stop(signals, pause_ms))
            return 0;
    }
}

/* By default, the node listens on the address from which it reaches the coordinator. */
static bool choose_listener(const struct node_options *options, const struct meeting *meeting,
                            bool may_open, struct address *bound, struct error *error)
{
    struct address coord_listens = {0};
    if (options->listen.host[0] != '\0')
        return address_resolve_own(&options->listen, may_open, bound, error);
    snprintf(coord_listens.host, sizeof coord_listens.host, "%s",
             meeting->cluster_info->cluster_info.listens_on);
    /* On the coordinator's machine, the node listens where the coordinator does, so that peers
     * reach both. */
    bool beside_coord = address_is_loopback(&meeting->local) && address_is_wildcard(&coord_listens);
    *bound = beside_coord && may_open ? coord_listens : meeting->local;
    bound->port = options->advertise.port;
    return true;
}

static int listen_for_peers(struct endpoint *endpoint, const struct node_options *options,
                            struct net *net, const struct meeting *meeting, struct error *error)
{
    bool may_open = net_has_key(net) || options->insecure;
    if (!choose_listener(options, meeting, may_open, &endpoint->bound, error))
        return EXIT_USAGE;
    if (!address_is_loopback(&endpoint->bound) && !may_open) {
        error_set(error,
                  "this node would listen on %s, where anyone on the network could reach it; give "
                  "the job a --key from `paceline keygen`, or pass --insecure if you trust that "
                  "network",
                  endpoint->bound.host);
        return EXIT_USAGE;
    }
    if (address_is_wildcard(&endpoint->bound) && !address_is_ipv6(&endpoint->bound) &&
        address_is_ipv6(&meeting->local) && !address_is_loopback(&meeting->local) &&
        options->advertise.host[0] == '\0') {
        error_set(error,
                  "other nodes would dial this one at %s, but %s takes only IPv4; give --listen "
                  "[::]:%u, or --advertise",
                  meeting->local.host, endpoint->bound.host, endpoint->bound.port);
        return EXIT_USAGE;
    }
    endpoint->token =
        net_has_key(net) && meeting->cluster_info->cluster_info.plain_bulk ? random_id() : 0;
    if ((endpoint->listener =
             net_listen(net, NET_BULK, &endpoint->bound, endpoint->token, error)) == NULL)
        return EXIT_FAILED;
    struct address advertised =
        address_is_wildcard(&endpoint->bound) ? meeting->local : endpoint->bound;
    advertised.port = endpoint->bound.port;
    /* A name is left for each peer to resolve, as often as it dials. */
    endpoint->advertised =
        address_format(options->advertise.host[0] == '\0' ? &advertised : &options->advertise);
    return -1;
}

int endpoint_find(struct endpoint *endpoint, const struct node_options *options, struct net *net,
                  int signals, struct error *error)
{
    struct meeting meeting;
    endpoint->order.coord = options->coord;
    if (options->follows_place && !parent_take_order(&endpoint->order, true))
        return 0;
    int status = meet_coord(options, net, signals, &endpoint->order, &meeting, error);
    if (status >= 0)
        return status;
    endpoint->coord = meeting.coord;
    if (!node_is_archive(options))
        status = listen_for_peers(endpoint, options, net, &meeting, error);
    if (status < 0 && !options->follows_place &&
        !contact_leave(options->dir, &options->coord, meeting.cluster_info->envelope.job_id,
                       options->key_file, error))
        status = EXIT_FAILED;
    message_unref(meeting.cluster_info);
    return status;
}
