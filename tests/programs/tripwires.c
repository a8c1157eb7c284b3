/* Linked into a copy of the paceline program, whose calls the linker sends through here.
 *
 * TEST_POINT names a point of the protocol. When node TEST_POINT_NODE, or n0, first comes to it, in
 * or after step TEST_POINT_STEP, it makes the file "reached-solo" and sends the signals that the
 * file "signals" lists. It sends them itself: were it to wait for the test, it could be left out as
 * silent. */
#include <stdlib.h>
#include <string.h>

#include "broker/io/main.h"

#include "common/net/net.h"
#include "common/util/xalloc.h"
#include "script.h"

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): the linker's names.
 */
__typeof__(net_send) __real_net_send, __wrap_net_send;
__typeof__(net_receive) __real_net_receive, __wrap_net_receive;

__typeof__(net_send_message) __wrap_net_send_message;
__typeof__(node_main) __real_node_main, __wrap_node_main;

static bool is_watched;

int __wrap_node_main(const struct node_options *options)
{
    const char *chosen = getenv("TEST_POINT_NODE");
    is_watched = strcmp(options->name, chosen == NULL ? "n0" : chosen) == 0;
    return __real_node_main(options);
}

static void pass(const char *point, bool here)
{
    if (here && is_watched && setting_is("POINT", point) && first_time("reached"))
        send_signals("signals");
}

static bool is_mid_transfer(const struct message *message)
{
    return message->type == MSG_FRAGMENT &&
           message->fragment.version.step >= setting("POINT_STEP", 0) &&
           message->fragment.offset > 0;
}

/* A joiner asks whichever node can serve it first, and the point is on n0. */
static bool would_take_the_point_away(const struct message *message)
{
    return !is_watched && is_mid_transfer(message) && setting_is("POINT", "mid-transfer") &&
           !file_exists("reached-solo");
}

static void pass_points(const struct message *message)
{
    uint64_t step = setting("POINT_STEP", 0);
    bool part = message->type == MSG_PART && message->part.sequence >= step;
    /* Of three nodes, the second has been sent its chunk of this step, and the third has not. */
    pass("mid-chunk", part && message->part.index >= 2);
    pass("last-step", part);
    pass("mid-recovery", message->type == MSG_HEARTBEAT && message->heartbeat.head >= step &&
                             message->heartbeat.fenced > message->heartbeat.plan);
    pass("mid-transfer", is_mid_transfer(message));
    if (message->type != MSG_PACKET || message->packet.rpcs_count == 0)
        return;
    /* A push or a commit has begun to leave, and this is a later packet of it. */
    static bool pushing;
    static bool committing;
    const struct rpc *rpc = message->packet.rpcs;
    pass("mid-push", pushing && rpc->kind == RPC_GRADIENT && message->packet.offset > 0);
    pass("mid-commit", committing && rpc->kind == RPC_COMMIT);
    pushing |= rpc->kind == RPC_PUSH && rpc->batch >= step;
    committing |= rpc->kind == RPC_COMMIT && rpc->batch >= step;
}

void __wrap_net_send(struct net_socket *socket, const struct action *action)
{
    struct error error;
    struct message *message = or_abort(action_message(action, &error));
    pass_points(message);
    bool lost = would_take_the_point_away(message);
    message_unref(message);
    if (lost)
        return;
    /* A message starts with an array, whose first item is the version. */
    action->bytes.data[1] = (uint8_t)setting("WIRE_VERSION", WIRE_VERSION);
    __real_net_send(socket, action);
}

/* The real one would not come by the wrapper above. */
void __wrap_net_send_message(struct net_socket *socket, uint64_t target,
                             const struct message *message)
{
    struct action action = {.target = target};
    if (!message_encode(message, &action.bytes))
        out_of_memory();
    __wrap_net_send(socket, &action);
    free(action.bytes.data);
}

/* To a program of another version, ours is the other. */
bool __wrap_net_receive(struct net_socket *socket, struct arrival *arrival)
{
    if (!__real_net_receive(socket, arrival))
        return false;
    if (setting("WIRE_VERSION", WIRE_VERSION) != WIRE_VERSION) {
        message_unref(arrival->message);
        arrival->message =
            message_decode((const uint8_t[]){0x92, WIRE_VERSION + 1, 0}, 3, &arrival->error);
        arrival->other_version = true;
    }
    return true;
}

/* NOLINTEND(*-reserved-identifier,cert-dcl*,readability-identifier-naming) */
