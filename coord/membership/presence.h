/* presence.h: failure detection: which nodes are there, as their heartbeats and their silence tell.
 * A worker that is alive but late is policy/stragglers.h's concern. */
#ifndef PACE_COORD_MEMBERSHIP_PRESENCE_H
#define PACE_COORD_MEMBERSHIP_PRESENCE_H

#include "coord/context.h"

enum arrival {
    ARRIVAL_IGNORED, /* The heartbeat is stale or not credible, or its node has been turned away. */
    ARRIVAL_ACCEPTED,
    ARRIVAL_RESTARTED, /* The node's last incarnation is now down. Call presence_replace(). */
};

/* Finds or adds the node that a heartbeat is from. `sender` is set unless the heartbeat is
 * ignored. */
enum arrival presence_identify(struct coord *coord, const struct message *message,
                               struct node **sender);

/* Gives a node's entry to the incarnation that sent the heartbeat. Only its ranks are kept. */
void presence_replace(struct coord *coord, struct node *node, const struct message *message);

/* Keeps a reference to the message as the node's latest heartbeat. */
void presence_keep_heartbeat(struct coord *coord, struct node *node, struct message *message);

/* Sets whether the node is up, draining or gone, from its latest heartbeat. */
void presence_update_state(struct coord *coord, struct node *node);

/* Probes a node whose connection has closed. It is lost unless it answers soon. */
void presence_on_hangup(struct coord *coord, uint64_t incarnation);

/* Takes in what a new coordinator's machine knows of the nodes that it expects: that one is lost,
 * unless that is NULL, and for how long all have been silent. */
void presence_take_account(struct coord *coord, const char *lost_node, uint64_t silent_ms);

/* If the coordinator itself has not run for a while, that silence is not held against the nodes. */
void presence_discount_absence(struct coord *coord, uint64_t last_step_ms);

/* Marks a node as gone if it has been silent for `silence_ms`, or has hung up and not come back.
 * Returns whether it did so now. */
bool presence_expire(struct coord *coord, struct node *node, uint64_t silence_ms);

/* Emits the event for a node that has expired, unless it was meant to go. */
void presence_report_loss(struct coord *coord, const struct node *node);

#endif
