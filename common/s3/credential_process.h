/* credential_process.h: runs the command that a profile names as its `credential_process`. */
#ifndef PACE_COMMON_S3_CREDENTIAL_PROCESS_H
#define PACE_COMMON_S3_CREDENTIAL_PROCESS_H

#include "common/s3/http.h"

/* Returns its output, which the caller frees, or NULL. `http` reports the wait. */
char *credential_process_run(const char *command, struct http *http, struct error *error);

#endif
