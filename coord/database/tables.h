/* tables.h: what the two halves of the database share. database.c has the file, the record and the
 * maps; history_tables.c has the events, the time series and the workers' states. */
#ifndef PACE_COORD_DATABASE_TABLES_H
#define PACE_COORD_DATABASE_TABLES_H

#include <sqlite3.h>

#include "common/os/folder.h"
#include "coord/database/database.h"
#include "coord/database/database_copy.h"

struct database {
    sqlite3 *handle;
    struct path path;
    bool writer;
    bool is_scratch;            /* The place has what must last, so nothing is synced. */
    struct database_copy *copy; /* What `handle` reads, outside the writer's process. */
};

/* Brings a reader's private copy up to date. */
bool sql_catch_up(struct database *database, struct error *error);

/* Describes the last failure, and returns false. */
bool sql_failed(const struct database *database, struct error *error);
bool sql_execute(const struct database *database, const char *sql, struct error *error);

/* Returns NULL on failure. */
sqlite3_stmt *sql_prepare(const struct database *database, const char *sql, struct error *error);

/* Runs a statement, and frees it. */
bool sql_finish(const struct database *database, sqlite3_stmt *statement, struct error *error);

/* Returns the single number that a query gives, or -1 on failure. */
int64_t sql_number(const struct database *database, const char *sql, struct error *error);

/* Call these within a transaction. The first writes an EVENT, a TIME_SERIES or a STATE_CHANGE, and
 * the second drops the oldest rows. */
bool history_tables_write(const struct database *database, const struct message *message,
                          struct error *error);
bool history_tables_trim(const struct database *database, struct error *error);

#endif
