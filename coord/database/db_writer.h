/* db_writer.h: the thread that writes the database, so that no heartbeat waits for a disk. */
#ifndef PACE_COORD_DATABASE_DB_WRITER_H
#define PACE_COORD_DATABASE_DB_WRITER_H

#include "coord/database/mirror.h"

struct db_writer;

/* Takes ownership of the database and of its mirror, which may be NULL. With one, a record is
 * stored only once the place has it. Returns NULL on failure. */
struct db_writer *db_writer_new(struct database *database, struct mirror *mirror,
                                struct error *error);

/* Has db_writer_free() end the term in the place, as with mirror_end_term(). */
void db_writer_end_term(struct db_writer *db_writer, enum job_state outcome);

/* Waits a while for what is queued. Returns false if it abandons a thread that is stuck. */
bool db_writer_free(struct db_writer *db_writer);

/* Queues a message of a type that database_write() takes. A failed write is retried until it
 * succeeds. */
void db_writer_add(struct db_writer *db_writer, struct message *message);

/* The descriptor is readable when a record has been stored, or none ever will be. */
int db_writer_fd(const struct db_writer *db_writer);
bool db_writer_take_stored(struct db_writer *db_writer);

/* Whether another coordinator has written the place. */
bool db_writer_is_deposed(struct db_writer *db_writer);

/* Whether the last attempt to write has failed, and why. */
bool db_writer_is_failing(struct db_writer *db_writer, struct error *problem);

#endif
