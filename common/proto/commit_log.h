/* commit_log.h: updates and queries of async mode's commit log (struct commit_log in ps.h). Only
 * daemons use it. A zeroed log is empty. */
#ifndef PACE_COMMON_PROTO_COMMIT_LOG_H
#define PACE_COMMON_PROTO_COMMIT_LOG_H

#include "common/proto/ps.h"

/* Both replace the contents of `to` with a deep copy of `from`. */
void pending_batches_assign(struct pending_batches *to, const struct pending_batches *from);
void commit_log_assign(struct commit_log *to, const struct commit_log *from);
void commit_log_clear(struct commit_log *commit_log);

/* Whether the batch is still pending, and the log has room for those that it would overtake. */
bool commit_log_may_commit(const struct commit_log *commit_log, uint64_t batch);
void commit_log_append(struct commit_log *commit_log, struct commit commit, uint32_t plan);

/* The request's commit, or NULL unless it is that worker's last. */
const struct commit *commit_log_find_last(const struct commit_log *commit_log,
                                          struct request_id request);

/* The stripes that a fenced server can bring to the commit log's state, which must be valid. */
uint64_t commit_log_reached_by(const struct commit_log *commit_log,
                               const struct server_heartbeat *server,
                               const struct lineage *lineage);

/* The highest staleness that the bucket counts. */
static inline uint64_t staleness_bucket_limit(uint32_t bucket)
{
    return bucket == 0 ? 0 : (uint64_t)1 << (bucket - 1);
}

#endif
