#include "coord/database/database.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "common/util/json.h"
#include "common/util/xalloc.h"
#include "coord/database/tables.h"

/* A later format gets the next number, and a migration from this one. */
#define FORMAT_VERSION 1
#define APPLICATION_ID 1346454341 /* "PACE" */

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
    " loss REAL, lr REAL, cause TEXT, action TEXT, lost_seconds REAL, lost_steps INTEGER);"
    "CREATE TABLE points (logged INTEGER, name TEXT, step INTEGER, value REAL NOT NULL,"
    " count INTEGER NOT NULL, PRIMARY KEY (logged, name, step)) WITHOUT ROWID;"
    "CREATE TABLE shifts (id INTEGER PRIMARY KEY, time REAL NOT NULL, worker TEXT,"
    " state TEXT NOT NULL);"
    "CREATE TABLE maps (id INTEGER PRIMARY KEY, message BLOB NOT NULL);" STAMP ";COMMIT";

bool sql_failed(const struct database *database, struct error *error)
{
    int code = sqlite3_errcode(database->handle);
    int cause = code == SQLITE_CANTOPEN || code == SQLITE_IOERR
                    ? sqlite3_system_errno(database->handle)
                    : 0;
    const char *remedy = "check the file and its disk";
    if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB)
        remedy = REMEDY;
    if (code == SQLITE_BUSY)
        remedy = "close the other program that has it open";
    return FAIL(error, "cannot use %s: %s%s%s; %s", database->path.text,
                sqlite3_errmsg(database->handle), cause == 0 ? "" : ": ",
                cause == 0 ? "" : strerror(cause), remedy);
}

bool sql_execute(const struct database *database, const char *sql, struct error *error)
{
    return sqlite3_exec(database->handle, sql, NULL, NULL, NULL) == SQLITE_OK ||
           sql_failed(database, error);
}

sqlite3_stmt *sql_prepare(const struct database *database, const char *sql, struct error *error)
{
    sqlite3_stmt *statement = NULL;
    if (sqlite3_prepare_v2(database->handle, sql, -1, &statement, NULL) != SQLITE_OK)
        sql_failed(database, error);
    return statement;
}

int64_t sql_number(const struct database *database, const char *sql, struct error *error)
{
    sqlite3_stmt *statement = sql_prepare(database, sql, error);
    int64_t number = -1;
    if (statement != NULL && (sqlite3_step(statement) == SQLITE_ROW || sql_failed(database, error)))
        number = sqlite3_column_int64(statement, 0);
    sqlite3_finalize(statement);
    return number;
}

static bool check_format(const struct database *database, bool writer, struct error *error)
{
    int64_t tables = sql_number(database, "SELECT count(*) FROM sqlite_master", error);
    int64_t version = sql_number(database, "PRAGMA user_version", error);
    int64_t application = sql_number(database, "PRAGMA application_id", error);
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
    return sql_execute(database, "PRAGMA journal_mode = WAL", error) &&
           (database->is_scratch || sql_execute(database, "PRAGMA synchronous = FULL", error)) &&
           (tables > 0 || sql_execute(database, create_tables, error));
}

/* SQLite shares the index of its log through a mapped file, which works only within one host, and
 * not on every file system. Where that is in doubt, "unix-excl" keeps the index in this process's
 * memory, and locks other SQLite programs out. Paceline's readers need neither. */
static const char *choose_vfs(const char *dir)
{
    return folder_is_local(dir) ? "unix" : "unix-excl";
}

static struct database *database_new(const char *dir)
{
    struct database *database = xcalloc(1, sizeof *database);
    /* Debian's SQLite takes a name that starts with "file:" for a URI. */
    database->path =
        path_format("%s%s/" DATABASE_FILE, strncmp(dir, "file:", 5) == 0 ? "./" : "", dir);
    return database;
}

static bool open_file(struct database *database, const char *dir, int flags, struct error *error)
{
    return (sqlite3_open_v2(database->path.text, &database->handle, flags, choose_vfs(dir)) ==
                SQLITE_OK &&
            sqlite3_busy_timeout(database->handle, 2000) == SQLITE_OK) ||
           sql_failed(database, error);
}

bool sql_catch_up(struct database *database, struct error *error)
{
    uint8_t *bytes;
    size_t size;
    return database->copy == NULL ||
           (database_copy_update(database->copy, &bytes, &size, error) &&
            (sqlite3_deserialize(database->handle, "main", bytes, (int64_t)size, (int64_t)size,
                                 SQLITE_DESERIALIZE_READONLY) == SQLITE_OK ||
             sql_failed(database, error)));
}

static bool open_copy(struct database *database, const char *dir, struct error *error)
{
    if (access(database->path.text, F_OK) != 0)
        return FAIL(error, "there is no job in %s; name its folder with --dir, or use --coord",
                    dir);
    database->copy = database_copy_new(database->path.text);
    return (sqlite3_open(":memory:", &database->handle) == SQLITE_OK ||
            sql_failed(database, error)) &&
           sql_catch_up(database, error);
}

struct database *database_open(const char *dir, bool writer, struct error *error)
{
    struct database *database = database_new(dir);
    database->writer = writer;
    if ((writer ? open_file(database, dir, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, error)
                : open_copy(database, dir, error)) &&
        check_format(database, writer, error))
        return database;
    database_close(database);
    return NULL;
}

struct database *database_open_beside_writer(const char *dir, struct error *error)
{
    struct database *database = database_new(dir);
    /* Under "unix-excl", a connection that is opened read-only would change the writer's lock. */
    if (open_file(database, dir, SQLITE_OPEN_READWRITE, error) &&
        sql_execute(database, "PRAGMA query_only = ON", error) &&
        check_format(database, false, error))
        return database;
    database_close(database);
    return NULL;
}

static bool replace_file(struct database *database, const char *dir, struct bytes snapshot,
                         struct error *error)
{
    const char *path = database->path.text;
    unlink(path_format("%s-wal", path).text);
    unlink(path_format("%s-shm", path).text);
    unlink(path);
    FILE *file = fopen(path, "we");
    bool ok =
        file != NULL && (snapshot.size == 0 || fwrite(snapshot.data, snapshot.size, 1, file) == 1);
    ok = (file == NULL || fclose(file) == 0) && ok;
    return (ok || FAIL(error, "cannot write %s: %s; check the disk", path, strerror(errno))) &&
           open_file(database, dir, SQLITE_OPEN_READWRITE, error);
}

static bool open_in_memory(struct database *database, struct bytes snapshot, struct error *error)
{
    /* These two bytes of the header ask for a write-ahead log, which memory cannot have. */
    enum { WRITE_VERSION = 18, READ_VERSION = 19 };
    if (sqlite3_open(":memory:", &database->handle) != SQLITE_OK)
        return sql_failed(database, error);
    if (snapshot.size <= READ_VERSION)
        return true;
    uint8_t *bytes = or_abort(sqlite3_malloc64(snapshot.size));
    memcpy(bytes, snapshot.data, snapshot.size);
    bytes[WRITE_VERSION] = bytes[READ_VERSION] = 1;
    return sqlite3_deserialize(
               database->handle, "main", bytes, (int64_t)snapshot.size, (int64_t)snapshot.size,
               SQLITE_DESERIALIZE_FREEONCLOSE | SQLITE_DESERIALIZE_RESIZEABLE) == SQLITE_OK ||
           sql_failed(database, error);
}

struct database *database_from_snapshot(const char *dir, struct bytes snapshot, struct error *error)
{
    struct database *database = database_new(dir == NULL ? "the copy" : dir);
    database->writer = database->is_scratch = true;
    if ((dir == NULL ? open_in_memory(database, snapshot, error)
                     : replace_file(database, dir, snapshot, error)) &&
        sql_execute(database, "PRAGMA synchronous = OFF", error) &&
        check_format(database, true, error))
        return database;
    database_close(database);
    return NULL;
}

struct bytes database_snapshot(struct database *database)
{
    sqlite3_int64 size = 0;
    uint8_t *bytes = sqlite3_serialize(database->handle, "main", &size, 0);
    struct bytes snapshot = {0};
    if (bytes != NULL)
        bytes_append(&snapshot, bytes, (size_t)size);
    sqlite3_free(bytes);
    return snapshot;
}

void database_close(struct database *database)
{
    if (database == NULL)
        return;
    /* Leaves everything in the one file, even while a reader has it open. */
    if (database->handle != NULL && database->writer)
        sqlite3_wal_checkpoint_v2(database->handle, NULL, SQLITE_CHECKPOINT_TRUNCATE, NULL, NULL);
    sqlite3_close(database->handle);
    database_copy_free(database->copy);
    free(database);
}

bool database_has_moved(struct database *database)
{
    return database->copy != NULL && database_copy_has_moved(database->copy);
}

bool record_from_json(const json_t *json, struct record *record, struct arena *arena,
                      struct error *error)
{
    if (!json_to_struct(&record_schema, json, record, arena, error))
        return false;
    EACH (checkpoint, record, checkpoints)
        if (checkpoint->files_count == 0 || checkpoint->files_count > MAX_SHARES)
            return FAIL(error, "a checkpoint has %u shares", checkpoint->files_count);
    return (record->spec.total_steps == 0 && record->checkpoints_count == 0) ||
           spec_check(&record->spec, error);
}

bool database_read_record(struct database *database, struct record *record, struct arena *arena,
                          struct error *error)
{
    sqlite3_stmt *statement = sql_prepare(database, "SELECT record FROM job", error);
    int status = statement == NULL ? SQLITE_ERROR : sqlite3_step(statement);
    bool ok = status == SQLITE_DONE || status == SQLITE_ROW || sql_failed(database, error);
    *record = (struct record){0};
    if (status == SQLITE_ROW) {
        json_t *json = json_loads((const char *)sqlite3_column_text(statement, 0), 0, NULL);
        error_set(error, "it is not JSON");
        ok = (json != NULL && record_from_json(json, record, arena, error)) ||
             FAIL(error, "the record in %s is damaged: %s; " REMEDY, database->path.text,
                  error->text);
        json_decref(json);
    }
    sqlite3_finalize(statement);
    return ok;
}

bool database_read_maps(struct database *database, struct message **list, struct error *error)
{
    sqlite3_stmt *statement = sql_prepare(database, "SELECT message FROM maps ORDER BY id", error);
    int status = SQLITE_ERROR;
    while (statement != NULL && (status = sqlite3_step(statement)) == SQLITE_ROW) {
        const uint8_t *bytes = sqlite3_column_blob(statement, 0);
        struct message *message =
            message_decode(bytes, (size_t)sqlite3_column_bytes(statement, 0), error);
        /* A map of another wire version is from a run whose workers are gone, and is skipped. */
        if (message != NULL && message->type == MSG_MAPPED)
            DL_APPEND(*list, message);
        else
            message_unref(message);
    }
    bool ok = status == SQLITE_DONE || sql_failed(database, error);
    sqlite3_finalize(statement);
    return ok;
}

bool sql_finish(const struct database *database, sqlite3_stmt *statement, struct error *error)
{
    bool ok = sqlite3_step(statement) == SQLITE_DONE || sql_failed(database, error);
    sqlite3_finalize(statement);
    return ok;
}

static bool write_record(const struct database *database, const struct record *record,
                         struct error *error)
{
    sqlite3_stmt *statement = sql_prepare(database, "REPLACE INTO job VALUES (1, ?)", error);
    if (statement == NULL)
        return false;
    sqlite3_bind_text(
        statement, 1,
        json_into_text(json_from_struct(&record_schema, record, JSON_SKIP_ZEROS), JSON_COMPACT), -1,
        free);
    if (!sql_finish(database, statement, error) ||
        (statement = sql_prepare(database, "DELETE FROM maps WHERE id < ?", error)) == NULL)
        return false;
    sqlite3_bind_int64(statement, 1, (int64_t)record->first_map);
    return sql_finish(database, statement, error);
}

static bool write_map(const struct database *database, const struct message *message,
                      struct error *error)
{
    struct bytes bytes = {0};
    sqlite3_stmt *statement = sql_prepare(database, "REPLACE INTO maps VALUES (?, ?)", error);
    if (statement == NULL)
        return false;
    if (!message_encode(message, &bytes))
        out_of_memory();
    sqlite3_bind_int64(statement, 1, (int64_t)message->mapped.id);
    sqlite3_bind_blob(statement, 2, bytes.data, (int)bytes.size, free);
    return sql_finish(database, statement, error);
}

/* Time series and state changes are not synced, since a power cut may safely take the last. */
static bool must_last(const struct message *list)
{
    for (; list != NULL; list = list->next)
        if (list->type != MSG_TIME_SERIES && list->type != MSG_STATE_CHANGE)
            return true;
    return false;
}

bool database_write(struct database *database, const struct message *list, struct error *error)
{
    const struct message *message;
    bool ok = sql_execute(database,
                          database->is_scratch ? "BEGIN IMMEDIATE"
                          : must_last(list)    ? "PRAGMA synchronous = FULL; BEGIN IMMEDIATE"
                                               : "PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE",
                          error);
    DL_FOREACH (list, message) {
        if (message->type == MSG_RECORD)
            ok = ok && write_record(database, &message->record, error);
        else if (message->type == MSG_MAPPED)
            ok = ok && write_map(database, message, error);
        else
            ok = ok && history_tables_write(database, message, error);
    }
    ok = ok && history_tables_trim(database, error) && sql_execute(database, "COMMIT", error);
    if (!ok)
        sqlite3_exec(database->handle, "ROLLBACK", NULL, NULL, NULL);
    return ok;
}
