/* Linked into a copy of the paceline program, whose calls the linker sends through here.
 *
 * TEST_POINT names a point of the protocol. When node n0 first comes to it, in or after step
 * TEST_POINT_STEP, it makes the file "reached-solo" and sends the signals that the file "signals"
 * lists. It sends them itself: were it to wait for the test, it could be left out as silent. */
#include <string.h>

#include "broker/node.h"

#include "common/must.h"
#include "common/net.h"
#include "script.h"

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): the linker's names.
 */
__typeof__(net_send) __real_net_send, __wrap_net_send;
__typeof__(net_receive) __real_net_receive, __wrap_net_receive;

__typeof__(node_main) __real_node_main, __wrap_node_main;

static bool is_n0;

int __wrap_node_main(const struct node_options *options)
{
    is_n0 = strcmp(options->name, "n0") == 0;
    return __real_node_main(options);
}

static void pass(const char *point, bool here)
{
    if (here && is_n0 && setting_is("POINT", point) && first_time("reached"))
        send_signals("signals");
}

static bool is_mid_transfer(const struct message *message)
{
    return message->type == MSG_PIECE && message->piece.name.step >= setting("POINT_STEP", 0) &&
           message->piece.offset > 0;
}

/* A joiner asks whichever node can serve it first, and the point is on n0. */
static bool would_take_the_point_away(const struct message *message)
{
    return !is_n0 && is_mid_transfer(message) && setting_is("POINT", "mid-transfer") &&
           !file_exists("reached-solo");
}

static void pass_points(const struct message *message)
{
    uint64_t step = setting("POINT_STEP", 0);
    bool part = message->type == MSG_PART && message->part.sequence >= step;
    /* Of three nodes, the second has been sent its chunk of this step, and the third has not. */
    pass("mid-chunk", part && message->part.index >= 2);
    pass("last-step", part);
    pass("mid-recovery", message->type == MSG_REPORT && message->report.head >= step &&
                             message->report.frozen > message->report.plan);
    pass("mid-transfer", is_mid_transfer(message));
}

void __wrap_net_send(struct net_socket *socket, const struct action *action)
{
    struct error error;
    struct message *message = must(action_message(action, &error));
    pass_points(message);
    bool lost = would_take_the_point_away(message);
    message_unref(message);
    if (lost)
        return;
    /* A message starts with an array, whose first item is the version. */
    action->bytes.data[1] = (uint8_t)setting("WIRE_VERSION", WIRE_VERSION);
    __real_net_send(socket, action);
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
