/* database.h: the job's SQLite file: its record, its maps and its history. */
#ifndef PACE_COORD_DATABASE_DATABASE_H
#define PACE_COORD_DATABASE_DATABASE_H

#include <jansson.h>

#include "common/proto/message.h"

struct database;

/* There is one writer at a time, which makes the file if need be. A reader may be on any host, and
 * changes and locks nothing. A reader sees new events and history, and sees the rest as it was when
 * it last read those. Returns NULL on failure. */
struct database *database_open(const char *dir, bool writer, struct error *error);

/* Opens a reader in the writer's own process, which must open the file in no other way. */
struct database *database_open_beside_writer(const char *dir, struct error *error);

/* Opens a writer on a copy of a database, which replaces any in `dir`, or is in memory if that is
 * NULL. Without bytes it is a new one. Its writes are not synced. */
struct database *database_from_snapshot(const char *dir, struct bytes snapshot,
                                        struct error *error);

/* A writer's whole database, which the caller frees. It has no bytes on failure. */
struct bytes database_snapshot(struct database *database);

void database_close(struct database *database); /* Accepts NULL. */

/* Whether a reader's file has been removed or replaced. */
bool database_has_moved(struct database *database);

/* `record` is zeroed if none has been stored, and points into `arena` otherwise. */
bool database_read_record(struct database *database, struct record *record, struct arena *arena,
                          struct error *error);

/* Appends the MAPPED messages, oldest first. */
bool database_read_maps(struct database *database, struct message **list, struct error *error);

/* Reads up to EVENTS_PER_PAGE events with ids above `after`, into `arena`. */
enum { EVENTS_PER_PAGE = 500 };
bool database_read_events(struct database *database, uint64_t after, struct events *events,
                          struct arena *arena, struct error *error);

/* Reads the history into `arena`. Of the events, it has only the latest notable ones. */
enum history_part { WHOLE_HISTORY, ONLY_SERIES };
bool database_read_history(struct database *database, enum history_part part,
                           struct history *history, struct arena *arena, struct error *error);

/* Returns the id of the last event, or 0 if there is none. */
uint64_t database_last_event(struct database *database);

/* Stores a list of RECORD, MAPPED, EVENT, TIME_SERIES and STATE_CHANGE messages, all or none. */
bool database_write(struct database *database, const struct message *list, struct error *error);

/* Decodes and checks a stored record. */
bool record_from_json(const json_t *json, struct record *record, struct arena *arena,
                      struct error *error);

#endif
