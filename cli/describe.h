/* describe.h: a status, in words. */
#ifndef PACE_CLI_DESCRIBE_H
#define PACE_CLI_DESCRIBE_H

#include <stdio.h>

#include "common/proto/status.h"

struct phrase {
    char text[200];
};

/* As in "loss 0.412  21000 samples/s  4 workers  0:12 left". What is not known is left out. */
struct phrase describe_pace(const struct status *status);

void describe_status(FILE *out, const struct status *status);

#endif
