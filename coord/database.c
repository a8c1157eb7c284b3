#include "coord/database.h"

#include <math.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "common/folder.h"
#include "common/json.h"
#include "common/must.h"
#include "common/text.h"

/* A later format gets the next number, and a migration from this one. */
#define FORMAT_VERSION 1
#define APPLICATION_ID 1346454341 /* "PACE" */
#define MAX_EVENTS 100000

#define REMEDY "move it away, and the job goes on from its checkpoints"

#define QUOTE(number) #number
#define TEXT_OF(number) QUOTE(number)

#define STAMP                                                                                      \
    "PRAGMA application_id = " TEXT_OF(APPLICATION_ID) ";PRAGMA user_version = " TEXT_OF(          \
        FORMAT_VERSION)

static const char create_tables[] =
    "BEGIN IMMEDIATE;"
    "CREATE TABLE job (id INTEGER PRIMARY KEY CHECK (id = 1), record TEXT NOT NULL);"
    "CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL,"
    " kind TEXT NOT NULL, step INTEGER NOT NULL, node TEXT, worker TEXT, text TEXT NOT NULL,"
    " loss REAL, lr REAL);"
    "CREATE TABLE maps (id INTEGER PRIMARY KEY, message BLOB NOT NULL);" STAMP ";COMMIT";

struct database {
    sqlite3 *handle;
    struct path path;
};

static bool failed(const struct database *database, struct error *error)
{
    int code = sqlite3_errcode(database->handle);
    return FAIL(
        error, "cannot use %s: %s; %s", database->path.text, sqlite3_errmsg(database->handle),
        code == SQLITE_CORRUPT || code == SQLITE_NOTADB ? REMEDY : "check the file and its disk");
}

static bool execute(const struct database *database, const char *sql, struct error *error)
{
    return sqlite3_exec(database->handle, sql, NULL, NULL, NULL) == SQLITE_OK ||
           failed(database, error);
}

static sqlite3_stmt *prepare(const struct database *database, const char *sql, struct error *error)
{
    sqlite3_stmt *statement = NULL;
    if (sqlite3_prepare_v2(database->handle, sql, -1, &statement, NULL) != SQLITE_OK)
        failed(database, error);
    return statement;
}

/* -1 on failure. */
static int64_t query_number(const struct database *database, const char *sql, struct error *error)
{
    sqlite3_stmt *statement = prepare(database, sql, error);
    int64_t number = -1;
    if (statement != NULL && (sqlite3_step(statement) == SQLITE_ROW || failed(database, error)))
        number = sqlite3_column_int64(statement, 0);
    sqlite3_finalize(statement);
    return number;
}

static bool check_format(const struct database *database, bool writer, struct error *error)
{
    int64_t tables = query_number(database, "SELECT count(*) FROM sqlite_master", error);
    int64_t version = query_number(database, "PRAGMA user_version", error);
    int64_t application = query_number(database, "PRAGMA application_id", error);
    if (tables < 0 || version < 0)
        return false;
    if (tables > 0 && application != APPLICATION_ID)
        return FAIL(error, "%s is not a Paceline job's database; choose another --dir",
                    database->path.text);
    if (version > FORMAT_VERSION)
        return FAIL(error,
                    "%s has format version %" PRId64 ", from a newer Paceline; upgrade this one",
                    database->path.text, version);
    if (!writer)
        return tables > 0 || FAIL(error, "%s holds no job yet", database->path.text);
    /* A plan that has been announced must survive a power cut. */
    return execute(database, "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL", error) &&
           (tables > 0 || execute(database, create_tables, error));
}

struct database *database_open(const char *dir, bool writer, struct error *error)
{
    struct database *database = must_alloc(1, sizeof *database);
    /* Debian's SQLite takes a name that starts with "file:" for a URI. */
    database->path =
        path_format("%s%s/" DATABASE_FILE, strncmp(dir, "file:", 5) == 0 ? "./" : "", dir);
    int flags = writer ? SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE : SQLITE_OPEN_READONLY;
    if (!writer && access(database->path.text, F_OK) != 0)
        error_set(error, "there is no job in %s; name its folder with --dir, or use --coord", dir);
    else if (sqlite3_open_v2(database->path.text, &database->handle, flags, NULL) != SQLITE_OK)
        failed(database, error);
    else if (sqlite3_busy_timeout(database->handle, 2000) == SQLITE_OK &&
             check_format(database, writer, error))
        return database;
    database_close(database);
    return NULL;
}

void database_close(struct database *database)
{
    if (database == NULL)
        return;
    /* Leaves everything in the one file, even while a reader has it open. */
    if (database->handle != NULL && sqlite3_db_readonly(database->handle, "main") == 0)
        sqlite3_wal_checkpoint_v2(database->handle, NULL, SQLITE_CHECKPOINT_TRUNCATE, NULL, NULL);
    sqlite3_close(database->handle);
    free(database);
}

bool database_has_moved(struct database *database)
{
    int moved = 0;
    sqlite3_file_control(database->handle, "main", SQLITE_FCNTL_HAS_MOVED, &moved);
    return moved != 0;
}

static bool record_is_sound(const struct record *record, struct error *error)
{
    EACH (checkpoint, record, checkpoints)
        if (checkpoint->files_count == 0 || checkpoint->files_count > MAX_SHARES)
            return FAIL(error, "a checkpoint has %u shares", checkpoint->files_count);
    return (record->spec.total_steps == 0 && record->checkpoints_count == 0) ||
           spec_check(&record->spec, error);
}

bool database_read_record(struct database *database, struct record *record, struct arena *arena,
                          struct error *error)
{
    sqlite3_stmt *statement = prepare(database, "SELECT record FROM job", error);
    int status = statement == NULL ? SQLITE_ERROR : sqlite3_step(statement);
    bool ok = status == SQLITE_DONE || status == SQLITE_ROW || failed(database, error);
    *record = (struct record){0};
    if (status == SQLITE_ROW) {
        json_t *json = json_loads((const char *)sqlite3_column_text(statement, 0), 0, NULL);
        error_set(error, "it is not JSON");
        ok = (json != NULL && json_to_struct(&record_schema, json, record, arena, error) &&
              record_is_sound(record, error)) ||
             FAIL(error, "the record in %s is damaged: %s; " REMEDY, database->path.text,
                  error->text);
        json_decref(json);
    }
    sqlite3_finalize(statement);
    return ok;
}

bool database_read_maps(struct database *database, struct message **list, struct error *error)
{
    sqlite3_stmt *statement = prepare(database, "SELECT message FROM maps ORDER BY id", error);
    int status = SQLITE_ERROR;
    while (statement != NULL && (status = sqlite3_step(statement)) == SQLITE_ROW) {
        const uint8_t *bytes = sqlite3_column_blob(statement, 0);
        struct message *message =
            message_decode(bytes, (size_t)sqlite3_column_bytes(statement, 0), error);
        /* One of another version is from a run whose workers are gone. */
        if (message != NULL && message->type == MSG_MAPPED)
            DL_APPEND(*list, message);
        else
            message_unref(message);
    }
    bool ok = status == SQLITE_DONE || failed(database, error);
    sqlite3_finalize(statement);
    return ok;
}

static const char *column_text(sqlite3_stmt *statement, int column, struct arena *arena)
{
    const char *text = (const char *)sqlite3_column_text(statement, column);
    return must(arena_text(arena, text, text == NULL ? 0 : strlen(text)));
}

static double read_measure(sqlite3_stmt *row, int column)
{
    return sqlite3_column_type(row, column) == SQLITE_NULL ? NAN
                                                           : sqlite3_column_double(row, column);
}

static struct event read_event(sqlite3_stmt *row, struct arena *arena)
{
    struct event event = {.id = (uint64_t)sqlite3_column_int64(row, 0),
                          .time = sqlite3_column_double(row, 1),
                          .kind = EVENT_PLAN,
                          .step = (uint64_t)sqlite3_column_int64(row, 3),
                          .node = column_text(row, 4, arena),
                          .worker = column_text(row, 5, arena),
                          .text = column_text(row, 6, arena)};
    const char *kind = column_text(row, 2, arena);
    event.loss = read_measure(row, 7);
    event.lr = read_measure(row, 8);
    for (unsigned i = 0; event_kind_names[i] != NULL; i++)
        if (strcmp(kind, event_kind_names[i]) == 0)
            event.kind = i;
    return event;
}

bool database_read_events(struct database *database, uint64_t after, struct events *events,
                          struct arena *arena, struct error *error)
{
    sqlite3_stmt *statement = prepare(database,
                                      "SELECT id, time, kind, step, node, worker, text, loss, lr "
                                      "FROM events WHERE id > ? ORDER BY id",
                                      error);
    if (statement == NULL)
        return false;
    sqlite3_bind_int64(statement, 1, (int64_t)after);
    *events = (struct events){must(arena_alloc(arena, EVENTS_PER_PAGE, sizeof(struct event))), 0};
    int status = SQLITE_DONE;
    while (events->events_count < EVENTS_PER_PAGE &&
           (status = sqlite3_step(statement)) == SQLITE_ROW)
        events->events[events->events_count++] = read_event(statement, arena);
    bool ok = status == SQLITE_ROW || status == SQLITE_DONE || failed(database, error);
    sqlite3_finalize(statement);
    return ok;
}

uint64_t database_last_event(struct database *database)
{
    struct error error;
    int64_t id = query_number(database, "SELECT max(id) FROM events", &error);
    return id < 0 ? 0 : (uint64_t)id;
}

static bool finish(const struct database *database, sqlite3_stmt *statement, struct error *error)
{
    bool ok = sqlite3_step(statement) == SQLITE_DONE || failed(database, error);
    sqlite3_finalize(statement);
    return ok;
}

static bool write_record(const struct database *database, const struct record *record,
                         struct error *error)
{
    sqlite3_stmt *statement = prepare(database, "REPLACE INTO job VALUES (1, ?)", error);
    if (statement == NULL)
        return false;
    sqlite3_bind_text(
        statement, 1,
        json_into_text(json_from_struct(&record_schema, record, JSON_SKIP_ZEROS), JSON_COMPACT), -1,
        free);
    if (!finish(database, statement, error) ||
        (statement = prepare(database, "DELETE FROM maps WHERE id < ?", error)) == NULL)
        return false;
    sqlite3_bind_int64(statement, 1, (int64_t)record->first_map);
    return finish(database, statement, error);
}

static bool write_map(const struct database *database, const struct message *message,
                      struct error *error)
{
    struct bytes bytes = {0};
    sqlite3_stmt *statement = prepare(database, "REPLACE INTO maps VALUES (?, ?)", error);
    if (statement == NULL)
        return false;
    if (!message_encode(message, &bytes))
        out_of_memory();
    sqlite3_bind_int64(statement, 1, (int64_t)message->mapped.id);
    sqlite3_bind_blob(statement, 2, bytes.data, (int)bytes.size, free);
    return finish(database, statement, error);
}

static void bind_text(sqlite3_stmt *statement, int column, const char *text)
{
    char *copy = must_format("%s", text);
    text_mend_utf8(copy);
    sqlite3_bind_text(statement, column, copy, -1, free);
}

static bool write_event(const struct database *database, const struct event *event,
                        struct error *error)
{
    sqlite3_stmt *statement = prepare(
        database,
        "INSERT INTO events VALUES (NULL, ?, ?, ?, nullif(?, ''), nullif(?, ''), ?, ?, ?)", error);
    if (statement == NULL)
        return false;
    sqlite3_bind_double(statement, 1, event->time);
    bind_text(statement, 2, event_kind_names[event->kind]);
    sqlite3_bind_int64(statement, 3, (int64_t)event->step);
    bind_text(statement, 4, event->node);
    bind_text(statement, 5, event->worker);
    bind_text(statement, 6, event->text);
    /* SQLite stores a NaN as NULL. */
    sqlite3_bind_double(statement, 7, event->loss);
    sqlite3_bind_double(statement, 8, event->lr);
    return finish(database, statement, error);
}

bool database_write(struct database *database, const struct message *list, struct error *error)
{
    const struct message *message;
    bool ok = execute(database, "BEGIN IMMEDIATE", error);
    DL_FOREACH (list, message) {
        if (message->type == MSG_RECORD)
            ok = ok && write_record(database, &message->record, error);
        else if (message->type == MSG_MAPPED)
            ok = ok && write_map(database, message, error);
        else
            ok = ok && write_event(database, &message->event, error);
    }
    ok = ok &&
         execute(
             database,
             "DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - " TEXT_OF(MAX_EVENTS),
             error) &&
         execute(database, "COMMIT", error);
    if (!ok)
        sqlite3_exec(database->handle, "ROLLBACK", NULL, NULL, NULL);
    return ok;
}
