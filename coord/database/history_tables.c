/* The database's tables for people: events, time series and the workers' states. Each is bounded.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/database/tables.h"

#define MAX_EVENTS "100000"
#define MAX_STATE_CHANGES "20000"

#define EVENT_COLUMNS                                                                              \
    "id, time, kind, step, node, worker, text, loss, lr, cause, action, lost_seconds, lost_steps"

/* Checkpoints are many, and must not crowd out the faults. */
static const char notable_events[] =
    "SELECT * FROM (SELECT " EVENT_COLUMNS " FROM events WHERE kind = 'checkpoint'"
    " ORDER BY id DESC LIMIT 200) UNION ALL "
    "SELECT * FROM (SELECT " EVENT_COLUMNS " FROM events"
    " WHERE kind NOT IN ('checkpoint', 'plan', 'progress') ORDER BY id DESC LIMIT 1000) ORDER BY "
    "id";

static const char *column_text(sqlite3_stmt *row, int column, struct arena *arena)
{
    const char *text = (const char *)sqlite3_column_text(row, column);
    return or_abort(arena_text(arena, text, text == NULL ? 0 : strlen(text)));
}

static uint64_t column_count(sqlite3_stmt *row, int column)
{
    return (uint64_t)sqlite3_column_int64(row, column);
}

static double column_measure(sqlite3_stmt *row, int column)
{
    return sqlite3_column_type(row, column) == SQLITE_NULL ? NAN
                                                           : sqlite3_column_double(row, column);
}

static unsigned column_choice(sqlite3_stmt *row, int column, const char *const *names,
                              unsigned unknown)
{
    const char *text = (const char *)sqlite3_column_text(row, column);
    for (unsigned i = 0; text != NULL && names[i] != NULL; i++)
        if (strcmp(text, names[i]) == 0)
            return i;
    return unknown;
}

static struct event read_event(sqlite3_stmt *row, struct arena *arena)
{
    return (struct event){.id = column_count(row, 0),
                          .time = sqlite3_column_double(row, 1),
                          .kind = column_choice(row, 2, event_kind_names, EVENT_PLAN),
                          .step = column_count(row, 3),
                          .node = column_text(row, 4, arena),
                          .worker = column_text(row, 5, arena),
                          .text = column_text(row, 6, arena),
                          .loss = column_measure(row, 7),
                          .lr = column_measure(row, 8),
                          .cause = column_text(row, 9, arena),
                          .action = column_text(row, 10, arena),
                          .lost_seconds = column_measure(row, 11),
                          .lost_steps = column_count(row, 12)};
}

bool database_read_events(struct database *database, uint64_t after, struct events *events,
                          struct arena *arena, struct error *error)
{
    if (!sql_catch_up(database, error))
        return false;
    sqlite3_stmt *statement = sql_prepare(
        database, "SELECT " EVENT_COLUMNS " FROM events WHERE id > ? ORDER BY id", error);
    if (statement == NULL)
        return false;
    sqlite3_bind_int64(statement, 1, (int64_t)after);
    *events =
        (struct events){or_abort(arena_alloc(arena, EVENTS_PER_PAGE, sizeof(struct event))), 0};
    int status = SQLITE_DONE;
    while (events->events_count < EVENTS_PER_PAGE &&
           (status = sqlite3_step(statement)) == SQLITE_ROW)
        events->events[events->events_count++] = read_event(statement, arena);
    bool ok = status == SQLITE_ROW || status == SQLITE_DONE || sql_failed(database, error);
    sqlite3_finalize(statement);
    return ok;
}

uint64_t database_last_event(struct database *database)
{
    struct error error;
    int64_t id = sql_catch_up(database, &error)
                     ? sql_number(database, "SELECT max(id) FROM events", &error)
                     : -1;
    return id < 0 ? 0 : (uint64_t)id;
}

static void take_event(sqlite3_stmt *row, struct history *history, struct arena *arena)
{
    *APPEND(history, events) = read_event(row, arena);
}

static void take_state_change(sqlite3_stmt *row, struct history *history, struct arena *arena)
{
    *APPEND(history, state_changes) =
        (struct state_change){sqlite3_column_double(row, 0), column_text(row, 1, arena),
                              column_choice(row, 2, worker_state_names, WORKER_STARTING)};
}

static void take_point(sqlite3_stmt *row, struct history *history, struct arena *arena)
{
    const char *name = (const char *)sqlite3_column_text(row, 1);
    bool logged = sqlite3_column_int(row, 0) != 0;
    struct time_series *time_series = history->series_list_count == 0
                                          ? NULL
                                          : &history->series_list[history->series_list_count - 1];
    if (time_series == NULL || time_series->logged != logged || name == NULL ||
        strcmp(time_series->name, name) != 0)
        *(time_series = APPEND(history, series_list)) =
            (struct time_series){column_text(row, 1, arena), logged};
    *APPEND(time_series, points) =
        (struct point){column_count(row, 2), column_measure(row, 3), column_count(row, 4)};
}

static bool read_rows(const struct database *database, const char *sql,
                      void (*take)(sqlite3_stmt *, struct history *, struct arena *),
                      struct history *history, struct arena *arena, struct error *error)
{
    sqlite3_stmt *statement = sql_prepare(database, sql, error);
    int status = SQLITE_ERROR;
    while (statement != NULL && (status = sqlite3_step(statement)) == SQLITE_ROW)
        take(statement, history, arena);
    bool ok = status == SQLITE_DONE || sql_failed(database, error);
    sqlite3_finalize(statement);
    return ok;
}

bool database_read_history(struct database *database, enum history_part part,
                           struct history *history, struct arena *arena, struct error *error)
{
    struct history read = {0};
    bool ok =
        sql_catch_up(database, error) &&
        read_rows(database, "SELECT logged, name, step, value, count FROM points ORDER BY 1, 2, 3",
                  take_point, &read, arena, error) &&
        (part == ONLY_SERIES ||
         (read_rows(database, "SELECT time, worker, state FROM shifts ORDER BY id",
                    take_state_change, &read, arena, error) &&
          read_rows(database, notable_events, take_event, &read, arena, error)));
    *history = read;
    if (!schema_own(&history_schema, history, arena))
        out_of_memory();
    EACH (time_series, &read, series_list)
        free(time_series->points);
    free(read.series_list);
    free(read.state_changes);
    free(read.events);
    return ok;
}

/* An empty text is stored as NULL, unless it is `needed`. */
static void bind_text(sqlite3_stmt *statement, int column, const char *text, bool needed)
{
    if (!text_is_set(text) && !needed)
        return;
    char *copy = xformat("%s", text);
    text_repair_utf8(copy);
    sqlite3_bind_text(statement, column, copy, -1, free);
}

static bool write_event(const struct database *database, const struct event *event,
                        struct error *error)
{
    sqlite3_stmt *statement = sql_prepare(
        database,
        "INSERT INTO events VALUES (?13, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)",
        error);
    if (statement == NULL)
        return false;
    if (event->id != 0)
        sqlite3_bind_int64(statement, 13, (int64_t)event->id);
    sqlite3_bind_double(statement, 1, event->time);
    bind_text(statement, 2, event_kind_names[event->kind], true);
    sqlite3_bind_int64(statement, 3, (int64_t)event->step);
    bind_text(statement, 4, event->node, false);
    bind_text(statement, 5, event->worker, false);
    bind_text(statement, 6, event->text, true);
    /* SQLite stores a NaN as NULL. */
    sqlite3_bind_double(statement, 7, event->loss);
    sqlite3_bind_double(statement, 8, event->lr);
    bind_text(statement, 9, event->cause, false);
    bind_text(statement, 10, event->action, false);
    if (event->kind == EVENT_FAULT) {
        sqlite3_bind_double(statement, 11, event->lost_seconds);
        sqlite3_bind_int64(statement, 12, (int64_t)event->lost_steps);
    }
    return sql_finish(database, statement, error);
}

static bool write_state_change(const struct database *database,
                               const struct state_change *state_change, struct error *error)
{
    sqlite3_stmt *statement =
        sql_prepare(database, "INSERT INTO shifts VALUES (NULL, ?, ?, ?)", error);
    if (statement == NULL)
        return false;
    sqlite3_bind_double(statement, 1, state_change->time);
    bind_text(statement, 2, state_change->worker, false);
    bind_text(statement, 3, worker_state_names[state_change->state], true);
    return sql_finish(database, statement, error);
}

static sqlite3_stmt *prepare_for(const struct database *database,
                                 const struct time_series *time_series, const char *sql,
                                 struct error *error)
{
    sqlite3_stmt *statement = sql_prepare(database, sql, error);
    if (statement != NULL) {
        sqlite3_bind_int(statement, 1, time_series->logged);
        bind_text(statement, 2, time_series->name, true);
        sqlite3_bind_int64(statement, 3, (int64_t)time_series->from);
    }
    return statement;
}

static bool write_time_series(const struct database *database,
                              const struct time_series *time_series, struct error *error)
{
    sqlite3_stmt *statement =
        prepare_for(database, time_series,
                    "DELETE FROM points WHERE logged = ? AND name = ? AND step >= ?", error);
    if (statement == NULL || !sql_finish(database, statement, error) ||
        (statement = prepare_for(database, time_series,
                                 "REPLACE INTO points VALUES (?, ?, ?, ?, ?)", error)) == NULL)
        return false;
    bool ok = true;
    for (uint32_t i = 0; ok && i < time_series->points_count; i++) {
        sqlite3_bind_int64(statement, 3, (int64_t)time_series->points[i].step);
        sqlite3_bind_double(statement, 4, time_series->points[i].value);
        sqlite3_bind_int64(statement, 5, (int64_t)time_series->points[i].count);
        ok = sqlite3_step(statement) == SQLITE_DONE || sql_failed(database, error);
        sqlite3_reset(statement);
    }
    sqlite3_finalize(statement);
    return ok;
}

bool history_tables_write(const struct database *database, const struct message *message,
                          struct error *error)
{
    if (message->type == MSG_TIME_SERIES)
        return write_time_series(database, &message->time_series, error);
    return message->type == MSG_STATE_CHANGE
               ? write_state_change(database, &message->state_change, error)
               : write_event(database, &message->event, error);
}

bool history_tables_trim(const struct database *database, struct error *error)
{
    return sql_execute(
        database,
        "DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - " MAX_EVENTS
        ";DELETE FROM shifts WHERE id <= (SELECT max(id) FROM shifts) - " MAX_STATE_CHANGES,
        error);
}
