/* store.h: sends the record to the database, and tracks which revision is durable. One revision is
 * in flight at a time, and changes made meanwhile go into the next. */
#ifndef PACE_COORD_JOB_STORE_H
#define PACE_COORD_JOB_STORE_H

#include "coord/context.h"

/* Whether every change so far is durable. */
bool store_is_current(const struct coord *coord);

/* Whether the last write has failed, or is taking long. */
bool store_is_stuck(const struct coord *coord);

/* Whether store_send() should be called. */
bool store_is_due(const struct coord *coord);

/* Sends the record with this status and these members, which are borrowed. */
void store_send(struct coord *coord, const struct status *status, struct member *members,
                uint32_t members_count);

/* Notes that the revision in flight is durable. Returns whether it has news for the brokers. */
bool store_confirm(struct coord *coord);

/* Notes why the database cannot be written, or with NULL that it can be again. */
void store_set_problem(struct coord *coord, const char *problem);

void store_clear(struct record_store *store);

#endif
