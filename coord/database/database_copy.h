/* database_copy.h: a private copy of an SQLite file, with its write-ahead log applied.
 *
 * SQLite's own readers write to a mapped file beside the database. That fails on a read-only mount,
 * and from another host it can corrupt the database. A copy is made without a write or a lock, so
 * it works wherever the files can be read, and holds up no writer. */
#ifndef PACE_COORD_DATABASE_DATABASE_COPY_H
#define PACE_COORD_DATABASE_DATABASE_COPY_H

#include "common/util/error.h"

struct database_copy;

/* Borrows `path`. Never use it in the writer's process: closing a file drops the locks on it. */
struct database_copy *database_copy_new(const char *path);
void database_copy_free(struct database_copy *copy); /* Accepts NULL. */

/* Brings it to the last commit, mostly by reading only what the log has gained. The bytes are for
 * sqlite3_deserialize(), and last until the next call. It stays with the file that it first found.
 */
bool database_copy_update(struct database_copy *copy, uint8_t **bytes, size_t *size,
                          struct error *error);

/* Whether that file has been removed or replaced. */
bool database_copy_has_moved(const struct database_copy *copy);

#endif
