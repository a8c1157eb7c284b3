/* scribe.h: the thread that writes the database, so that no heartbeat waits for a disk. */
#ifndef PACE_SCRIBE_H
#define PACE_SCRIBE_H

#include "coord/database.h"

struct scribe;

/* Takes the database. NULL on failure. */
struct scribe *scribe_new(struct database *database, struct error *error);

/* Waits a while for what is queued. A thread that is stuck is abandoned, so exit afterwards. */
void scribe_free(struct scribe *scribe);

/* Takes what database_write() does. A write that fails is tried until it succeeds. */
void scribe_add(struct scribe *scribe, struct message *message);

/* Readable when a record has been stored. */
int scribe_fd(const struct scribe *scribe);
bool scribe_take_stored(struct scribe *scribe);

/* Whether its last attempt to write has failed, and why. */
bool scribe_is_failing(struct scribe *scribe, struct error *problem);

#endif
