/* nccl_upload.h: brings a large result from the host to the node's GPUs in parts; see
 * common/proto/nccl.h. Each GPU's link to the host then carries only its part, and NCCL the rest.
 *
 * The ranks get no result meanwhile. If this fails, each gets the whole result, as without it. */
#ifndef PACE_BROKER_SYNC_NCCL_UPLOAD_H
#define PACE_BROKER_SYNC_NCCL_UPLOAD_H

#include "broker/context.h"

/* Does nothing unless every rank is waiting for just this result. */
void nccl_upload_begin(struct broker *broker, struct result result, struct span data);

bool nccl_upload_holds_back(const struct broker *broker, const struct worker *worker);

/* Whether every rank has its part, so that the all-gather is due. Gives up on a late rank. */
bool nccl_upload_is_ready(struct broker *broker);

/* Once every rank has said REDUCED. */
void nccl_upload_end(struct broker *broker);

#endif
