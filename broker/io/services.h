/* services.h: the process of a checkpoint service, and the channel to it. */
#ifndef PACE_BROKER_IO_SERVICES_H
#define PACE_BROKER_IO_SERVICES_H

#include "broker/io/children.h"
#include "common/os/channel.h"

/* Zeroed, but for its kind, until it is first started. */
struct service {
    enum storage_kind kind;
    pid_t pid; /* Until it has been reaped. */
    struct channel *channel;
    bool is_new, has_failed; /* The broker is yet to be told. */
};

/* For TO_SERVICE, DO_START_SERVICE and DO_KILL_SERVICE. It makes no event. */
void service_act(struct service *service, const struct action *action,
                 const struct node_options *options);

void service_flush(struct service *service, bool eager);
void service_handle(struct service *service, bool readable, struct event_sink sink);

#endif
