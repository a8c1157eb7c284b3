/* db_writer.h: the thread that writes the database, so that no heartbeat waits for a disk. */
#ifndef PACE_COORD_DATABASE_DB_WRITER_H
#define PACE_COORD_DATABASE_DB_WRITER_H

#include "coord/database/database.h"

struct db_writer;

/* Takes ownership of the database. Returns NULL on failure. */
struct db_writer *db_writer_new(struct database *database, struct error *error);

/* Waits a while for what is queued. A thread that is stuck is abandoned, so exit afterwards. */
void db_writer_free(struct db_writer *db_writer);

/* Queues a message of a type that database_write() takes. A failed write is retried until it
 * succeeds. */
void db_writer_add(struct db_writer *db_writer, struct message *message);

/* The descriptor is readable when a record has been stored. */
int db_writer_fd(const struct db_writer *db_writer);
bool db_writer_take_stored(struct db_writer *db_writer);

/* Whether the last attempt to write has failed, and why. */
bool db_writer_is_failing(struct db_writer *db_writer, struct error *problem);

#endif
