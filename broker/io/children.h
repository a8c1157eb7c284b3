/* children.h: the node's child processes and the channels to them: a subreaper for each worker, and
 * the checkpoint services. It turns what they do into the broker's events. */
#ifndef PACE_BROKER_IO_CHILDREN_H
#define PACE_BROKER_IO_CHILDREN_H

#include "broker/broker.h"
#include "broker/io/main.h"
#include "common/net/net.h"

struct children;

/* Where events go. `take` may call children_act(). */
struct event_sink {
    void (*take)(void *context, struct broker_event *event);
    void *context;
};

/* Returns NULL on failure. */
struct children *children_new(const struct node_options *options, struct event_sink sink,
                              struct error *error);

/* Lets the checkpoint services finish, and then ends every descendant. */
void children_free(struct children *children);

/* These carry out the actions that concern a child. They emit no event. */
void children_start_worker(struct children *children, uint32_t index, const struct launch *launch,
                           const struct address *coord);
void children_act(struct children *children, const struct action *action);

/* Starts a child that ends by itself, and kills the previous such child. */
bool children_start_helper(struct children *children, const struct spawn *spawn,
                           struct error *error);

/* Writes the queued messages. `eager` is as in channel_flush(). */
void children_flush(struct children *children, bool eager);

size_t children_max_poll_items(const struct children *children);

/* Fills in what to poll, and returns how many. Sets `*pending` if there are events already. */
size_t children_poll_items(struct children *children, zmq_pollitem_t *items, bool *pending);

void children_handle(struct children *children, const zmq_pollitem_t *items, size_t count);

/* Call it on SIGCHLD. */
void children_reap(struct children *children);

/* Sets the answer for a worker that asks about the job's first start. */
void children_set_beginning(struct children *children, struct job_beginning beginning);

#endif
