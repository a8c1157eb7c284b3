/* log_forwarder.h: a thread that copies a worker's output to its log, and to our own output.
 * Standard output is passed on as it is. Lines of standard error get the worker's name. */
#ifndef PACE_BROKER_IO_LOG_FORWARDER_H
#define PACE_BROKER_IO_LOG_FORWARDER_H

#include "common/util/util.h"

struct log_forwarder;

/* `outputs` gets the descriptors for the worker's standard output and error, or -1 with errno
 * set. */
struct log_forwarder *log_forwarder_new(const char *name, const char *log_path, int outputs[2]);

void log_forwarder_start(struct log_forwarder *log_forwarder);

/* Waits a moment for the output to end, and gives the last line of standard error. */
void log_forwarder_wait(struct log_forwarder *log_forwarder, char *stderr_tail, size_t size);

/* Waits somewhat longer, and then abandons the thread. The caller must exit afterwards. */
void log_forwarder_free(struct log_forwarder *log_forwarder);

#endif
