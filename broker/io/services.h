/* services.h: the process of a checkpoint service, and the channel to it. */
#ifndef PACE_BROKER_IO_SERVICES_H
#define PACE_BROKER_IO_SERVICES_H

#include "broker/io/children.h"
#include "common/os/channel.h"

/* It is zeroed, except for its kind, until it is first started. */
struct service {
    enum storage_kind kind;
    pid_t pid; /* 0 once it has been reaped. */
    struct channel *channel;
    bool is_new, has_failed; /* The broker has yet to be told of the start, or of the failure. */
};

/* Carries out TO_SERVICE, DO_START_SERVICE or DO_KILL_SERVICE. It emits no event. */
void service_act(struct service *service, const struct action *action,
                 const struct node_options *options);

void service_flush(struct service *service, bool eager);
void service_handle(struct service *service, bool readable, struct event_sink sink);

#endif
