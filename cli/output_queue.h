/* output_queue.h: writing to standard output and error, in order, without ever blocking. A reader
 * that has stopped must not keep `paceline run` from its signals. A zeroed output queue is empty.
 */
#ifndef PACE_CLI_OUTPUT_QUEUE_H
#define PACE_CLI_OUTPUT_QUEUE_H

#include "common/util/util.h"

struct output_queue_piece;

struct output_queue {
    struct output_queue_piece *pieces;
    size_t queued;
    int lost_output; /* The errno with which standard output failed, other than EPIPE. */
};

/* Writes what it can now, and queues the rest. Far beyond full, it drops the text. */
void output_queue_write(struct output_queue *queue, int fd, const char *text, size_t size);
void output_queue_flush(struct output_queue *queue);
void output_queue_clear(struct output_queue *queue);

/* The descriptor that it is waiting to write to, or -1. */
int output_queue_blocked_on(const struct output_queue *queue);

/* Whether whoever produces the output should be made to wait. */
bool output_queue_is_full(const struct output_queue *queue);

#endif
