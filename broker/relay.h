/* relay.h: a thread that copies a worker's output to its log, and to our own output.
 * Standard output is passed on as it is. Lines of standard error get the worker's name. */
#ifndef PACE_RELAY_H
#define PACE_RELAY_H

#include "common/base.h"

struct relay;

/* Gives the descriptors for the worker's standard output and error, or -1 with errno set. */
struct relay *relay_new(const char *name, const char *log_path, int outputs[2]);
void relay_start(struct relay *relay);

/* Waits a moment for the output to end, and gives the last line of standard error. */
void relay_wait(struct relay *relay, char *last_words, size_t size);

/* Waits somewhat longer, and then abandons the thread. Exit afterwards. */
void relay_free(struct relay *relay);

#endif
