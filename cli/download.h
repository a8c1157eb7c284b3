/* download.h: fetching a share from a node of a running job, through its coordinator. */
#ifndef PACE_CLI_DOWNLOAD_H
#define PACE_CLI_DOWNLOAD_H

#include "cli/client.h"
#include "common/mem/pool.h"

/* The client has had an answer from the coordinator. `out` is a snapshot, with a reference. */
bool download_share(struct client *client, uint64_t holder, struct share_id id, struct pool *pool,
                    struct span *out, struct error *error);

#endif
