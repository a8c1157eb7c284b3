#include "coord/handlers/clients.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "coord/checkpoint/requests.h"
#include "coord/checkpoint/schedule.h"
#include "coord/handlers/reply.h"
#include "coord/job/kind.h"
#include "coord/job/lifecycle.h"
#include "coord/membership/nodes.h"
#include "coord/monitor/status.h"
#include "coord/options.h"

void clients_send_status(struct coord *coord, uint64_t client)
{
    struct arena *arena = or_abort(arena_new());
    context_send(coord, TO_CLIENT, client,
                 (struct message){MSG_STATUS, .status = status_build(coord, false, arena)});
    arena_free(arena);
}

void clients_on_stop(struct coord *coord, uint64_t client)
{
    struct stop_clients *waiting = &coord->stop_clients;
    bool known = false;
    EACH (other, waiting, items)
        known |= *other == client;
    if (!known && waiting->items_count < MAX_STOP_CLIENTS)
        waiting->items[waiting->items_count++] = client;
    lifecycle_request_stop(coord);
    clients_send_status(coord, client);
}

void clients_on_end(struct coord *coord)
{
    struct stop_clients *waiting = &coord->stop_clients;
    while (waiting->items_count > 0)
        clients_send_status(coord, waiting->items[--waiting->items_count]);
}

void clients_on_drain(struct coord *coord, const char *name, uint64_t client)
{
    const struct node *node = nodes_drain(coord, name);
    if (node != NULL)
        reply_send(coord, node);
    clients_send_status(coord, client);
}

void clients_on_ask_save(struct coord *coord, uint64_t step, uint64_t client)
{
    schedule_ask(coord, step);
    clients_send_status(coord, client);
}

void clients_on_ask_catalog(struct coord *coord, const struct ask_catalog *ask, uint64_t client)
{
    if (requests_take_leases(coord, ask))
        reply_to_storages(coord, true);
    requests_send_catalog(coord, client);
}

/* A checkup names a node, and any other request one of its workers. */
static bool is_asked(const struct node *node, const struct output *request)
{
    size_t length = strlen(node->name);
    const char *dot =
        request->kind != OUTPUT_CHECKUP ? strrchr(request->name, '.') : strchr(request->name, '\0');
    return dot == request->name + length && strncmp(request->name, node->name, length) == 0;
}

void clients_on_ask_output(struct coord *coord, struct output request, uint64_t client)
{
    request.client = client;
    EACH (node, &coord->membership, nodes) {
        if (node_is_up(node) && is_asked(node, &request)) {
            context_send(coord, TO_NODE, node->incarnation,
                         (struct message){MSG_ASK_OUTPUT, .ask_output = request});
            return;
        }
    }
    request.error = request.kind != OUTPUT_CHECKUP
                        ? "no node that is up has such a worker; `paceline status` lists them"
                        : "the node is no longer up; see `paceline events`";
    request.pending = false;
    context_send(coord, TO_CLIENT, client, (struct message){MSG_OUTPUT, .output = request});
}

void clients_on_ask_trace(struct coord *coord, struct trace request, uint64_t client)
{
    request.client = client;
    request.intervals_count = 0;
    EACH (node, &coord->membership, nodes) {
        if (node_is_up(node) && strcmp(node->name, request.node) == 0) {
            context_send(coord, TO_NODE, node->incarnation,
                         (struct message){MSG_ASK_TRACE, .ask_trace = request});
            return;
        }
    }
    request.error = "it is no longer up";
    context_send(coord, TO_CLIENT, client, (struct message){MSG_TRACE, .trace = request});
}

void clients_send_cluster_info(struct coord *coord, uint64_t client)
{
    const struct job_options *options = &coord->options;
    struct cluster_info cluster_info = {options->version, options->listens_on, options->plain_bulk,
                                        .has_local_steps = kind_local_steps(coord) > 0};
    EACH (node, &coord->membership, nodes) {
        cluster_info.nodes_down += node->state == NODE_DOWN;
        if (node_is_up(node) && node->message != NULL)
            *APPEND(&cluster_info, nodes) =
                (struct peer_info){node->name, node->heartbeat->address, node->heartbeat->token};
    }
    context_send(coord, TO_CLIENT, client,
                 (struct message){MSG_CLUSTER_INFO, .cluster_info = cluster_info});
    free(cluster_info.nodes);
}
