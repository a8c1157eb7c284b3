/* result_log.h: the latest results, from which workers catch up. A zeroed log is empty. */
#ifndef PACE_BROKER_REPLICA_RESULT_LOG_H
#define PACE_BROKER_REPLICA_RESULT_LOG_H

#include "common/proto/message.h"

/* Who else may ask for a log's results. */
enum log_readers {
    LOG_HOLDERS,
    LOG_FOLLOWERS,
    /* Nodes without slots, which may be joining. A change of plan drops the results that are on
     * their way to them. */
    LOG_JOINERS,
};

struct logged_result {
    struct result result;
    struct span data, rows; /* These hold references. */
    struct logged_result *prev, *next;
};

struct log {
    struct logged_result *entries; /* Oldest first. There may be gaps. */
    uint32_t count;
    uint64_t bytes;
    uint64_t usual_bytes; /* Its budget, or 0 for the default. */
};

/* Does nothing if the log has that step. */
void result_log_add(struct log *log, struct result result, struct span data, struct span rows);

/* The result that leads to the state after `step` steps, or NULL. */
const struct logged_result *result_log_find(const struct log *log, uint64_t step);

/* The first step after `after`, up to `last`, that it lacks. 0 if there is none. */
uint64_t result_log_first_gap(const struct log *log, uint64_t after, uint64_t last);

/* How many results like those that it has it would keep for a worker that is behind. */
uint64_t result_log_capacity(const struct log *log);

/* Drops old results. Those after `wanted_after` get a larger budget. The newest is always kept, and
 * the one before it if the job has followers. */
void result_log_trim(struct log *log, uint64_t wanted_after, enum log_readers readers);

/* Drops the results that do not stand. */
void result_log_purge(struct log *log, const struct lineage *lineage);
void result_log_clear(struct log *log);

#endif
