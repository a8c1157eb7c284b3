/* result_log.h: the results of the latest steps, which a worker that is behind replays. A zeroed
 * log is empty. */
#ifndef PACE_BROKER_REPLICA_RESULT_LOG_H
#define PACE_BROKER_REPLICA_RESULT_LOG_H

#include "broker/replica/state.h"

/* Who may ask for the log's results, which decides how many it keeps. */
enum log_readers {
    LOG_HOLDERS,
    LOG_FOLLOWERS,
    /* Nodes without slots, which may be joining. A change of plan drops the results that are on
     * their way to them. */
    LOG_JOINERS,
};

/* Does nothing if the log has that step. */
void result_log_add(struct result_log *log, struct result result, struct span data,
                    struct span rows);

/* Returns the result that leads to the state after `step` steps, or NULL. A merge may lead past it.
 */
const struct logged_result *result_log_find(const struct result_log *log, uint64_t step);

/* Returns the first step in (`after`, `last`] that the log lacks, or 0. */
uint64_t result_log_first_gap(const struct result_log *log, uint64_t after, uint64_t last);

/* Returns how many results of the present size the log would keep for a worker that is behind. */
uint64_t result_log_capacity(const struct result_log *log);

/* Drops old results. Those after `wanted_after` get a larger budget. The newest is always kept, and
 * the one before it if the job has followers. */
void result_log_trim(struct result_log *log, uint64_t wanted_after, enum log_readers readers);

/* Drops the results that are not valid in this lineage. */
void result_log_purge(struct result_log *log, const struct lineage *lineage);

void result_log_clear(struct result_log *log);

/* Whether results of this size are so large that holders alone make the log keep just one. */
bool result_log_is_short(const struct result_log *log, uint64_t size);

void result_log_drop_up_to(struct result_log *log, uint64_t step);

#endif
