/* outlet.h: writing to standard output and error, in order, without ever blocking. A reader that
 * has stopped must not keep `paceline run` from its signals. A zeroed outlet is empty. */
#ifndef PACE_OUTLET_H
#define PACE_OUTLET_H

#include "common/base.h"

struct outlet_piece;

struct outlet {
    struct outlet_piece *pieces;
    size_t queued;
    int lost_output; /* The errno with which standard output failed, other than EPIPE. */
};

/* Writes what it can now, and queues the rest. Far beyond full, it drops the text. */
void outlet_write(struct outlet *outlet, int fd, const char *text, size_t size);
void outlet_flush(struct outlet *outlet);
void outlet_clear(struct outlet *outlet);

/* The descriptor that it is waiting to write to, or -1. */
int outlet_blocked_on(const struct outlet *outlet);

/* Whether whoever produces the output should be made to wait. */
bool outlet_is_full(const struct outlet *outlet);

#endif
