/* service.h: the checkpoint service's process. File calls have no time-out, so they run in a
 * process of their own, which the broker can lose without missing a step. */
#ifndef PACE_CHECKPOINT_IO_SERVICE_H
#define PACE_CHECKPOINT_IO_SERVICE_H

#include "common/proto/checkpoint.h"

/* Serves the broker on PARENT_FD until it closes. Returns the exit status. */
int service_main(enum storage_kind kind, char *const *folders);

#endif
