/* perfetto.h: the nodes' traces as one timeline, in the JSON that Perfetto and Chrome open. */
#ifndef PACE_CLI_PERFETTO_H
#define PACE_CLI_PERFETTO_H

#include "common/proto/message.h"

struct node_trace {
    struct message *message; /* A TRACE. */
    double offset_us;        /* From its clock to one that all share. */
};

struct node_traces {
    struct node_trace *items;
    uint32_t items_count;
    uint64_t first_step, last_step; /* To be shown. */
};

bool perfetto_shows(const struct node_traces *traces, const struct trace *trace,
                    const struct interval *interval);

/* The caller frees it. */
char *perfetto_text(const struct node_traces *traces);

#endif
