#include "coord/database/mirror.h"

#include <gnutls/gnutls.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/os/thread.h"
#include "common/util/json.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

#define SNAPSHOT_PREFIX "history-"

/* Every write carries the whole log. Past the second size, writes wait for the snapshot. */
#define SNAPSHOT_AT_BYTES (64 * KIB)
#define MOST_LOG_BYTES (32 * MIB)

enum { RETRY_WRITES = 20 };

/* An entry of the log is an object with one of these keys. */
static const struct entry_kind {
    enum message_type type;
    const char *key;
    const struct schema *schema; /* NULL for a whole message in base 64, as job.db keeps maps. */
} entry_kinds[] = {{MSG_EVENT, "event", &event_schema},
                   {MSG_TIME_SERIES, "series", &time_series_schema},
                   {MSG_STATE_CHANGE, "state_change", &state_change_schema},
                   {MSG_MAPPED, "map", NULL}};

static const char *text_of(const json_t *json, const char *key)
{
    const char *text = json_string_value(json_object_get(json, key));
    return text == NULL ? "" : text;
}

const char *mirror_options(const struct place_record *found)
{
    return text_of(found->json, "options");
}

bool mirror_is_copy(const struct place *place, const struct place_record *found)
{
    const char *written_in = text_of(found->json, "place");
    return found->json != NULL && !is_same_place(written_in, place_path(place));
}

/* Reading */

/* NULL for a map of another wire version, which is from a run whose workers are gone. */
static struct message *decode_map(const char *text)
{
    gnutls_datum_t bytes = {0};
    struct error ignored;
    gnutls_base64_decode2(&(gnutls_datum_t){(uint8_t *)text, (unsigned)strlen(text)}, &bytes);
    struct message *message = message_decode(bytes.data, bytes.size, &ignored);
    gnutls_free(bytes.data);
    if (message != NULL && message->type == MSG_MAPPED)
        return message;
    message_unref(message);
    return NULL;
}

static bool decode(enum message_type type, const struct schema *schema, const json_t *json,
                   struct message **list, struct error *error)
{
    struct message *message = xcalloc(1, sizeof *message);
    *message = (struct message){type, .arena = or_abort(arena_new()), .references = 1};
    DL_APPEND(*list, message);
    /* Every body begins at the same address. */
    return json_to_struct(schema, json, &message->record, message->arena, error);
}

static bool decode_entry(const json_t *entry, struct message **list, struct error *error)
{
    for (const struct entry_kind *kind = entry_kinds; kind < entry_kinds + COUNT_OF(entry_kinds);
         kind++) {
        const json_t *body = json_object_get(entry, kind->key);
        if (body != NULL && kind->schema != NULL)
            return decode(kind->type, kind->schema, body, list, error);
        struct message *map = body == NULL ? NULL : decode_map(text_of(entry, kind->key));
        if (map != NULL)
            DL_APPEND(*list, map);
    }
    return true;
}

static bool decode_all(const struct place *place, const json_t *json, struct message **list,
                       struct error *error)
{
    size_t index;
    const json_t *entry;
    bool ok = true;
    json_array_foreach (json_object_get(json, "log"), index, entry)
        ok = ok && decode_entry(entry, list, error);
    return (ok &&
            decode(MSG_RECORD, &record_schema, json_object_get(json, "record"), list, error)) ||
           place_fail_as_damaged(place, error);
}

bool mirror_decode_record(const struct place *place, const struct place_record *found,
                          struct record *record, struct arena *arena, struct error *error)
{
    *record = (struct record){0};
    return found->json == NULL ||
           record_from_json(json_object_get(found->json, "record"), record, arena, error) ||
           place_fail_as_damaged(place, error);
}

/* A snapshot that is gone while the record still names it was left out of a copy, or removed by
 * hand. That costs the older history, and must not cost the job. */
static bool read_snapshot(struct place *place, const struct place_record *found,
                          struct bytes *snapshot, struct error *error)
{
    const char *name = text_of(found->json, "snapshot");
    struct place_record now;
    if (name[0] == '\0' || strchr(name, '/') != NULL)
        return true;
    if (!place_read_file(place, name, snapshot, error))
        return false;
    if (snapshot->size > 0)
        return true;
    if (!place_read_record(place, &now, error))
        return false;
    bool is_lost = strcmp(text_of(now.json, "snapshot"), name) == 0;
    json_decref(now.json);
    if (is_lost)
        log_warning("%s/" PLACE_FOLDER "/%s is missing, and with it the job's earlier history",
                    place_path(place), text_sanitized(name).text);
    return is_lost || FAIL(error, "the record in %s has changed; try again", place_path(place));
}

struct database *mirror_load(struct place *place, const struct place_record *found, const char *dir,
                             struct error *error)
{
    struct bytes snapshot = {0};
    struct message *list = NULL;
    struct database *database = NULL;
    bool ok = found->json == NULL || (read_snapshot(place, found, &snapshot, error) &&
                                      decode_all(place, found->json, &list, error));
    ok = ok && (database = database_from_snapshot(dir, snapshot, error)) != NULL &&
         database_write(database, list, error);
    messages_clear(&list);
    free(snapshot.data);
    if (ok)
        return database;
    database_close(database);
    return NULL;
}

/* Uploading snapshots */

struct upload {
    struct place *place; /* Its own, since it is used on another thread. */
    pthread_t thread;
    bool is_running, has_succeeded;
    struct strbuf name;
    struct strbuf named; /* The one that the stored record names. Those before it are of no use. */
    struct bytes bytes;
    struct error error;
    size_t entries; /* How many of the log's it holds. */
};

struct mirror {
    struct place *place;
    struct place_record held;
    struct term term; /* For the next write. */
    json_t *json;
    size_t log_bytes;
    uint64_t snapshot_after; /* So many writes, if the last has failed. */
    bool is_unconfirmed, owes_removal;
    struct upload upload;
};

static void remove_earlier(struct place *place, const char *named)
{
    struct strings names = {0};
    struct error ignored;
    place_list_files(place, &names, &ignored);
    EACH (name, &names, items)
        if (strncmp(*name, SNAPSHOT_PREFIX, strlen(SNAPSHOT_PREFIX)) == 0 &&
            strcmp(*name, named) < 0)
            place_remove_file(place, *name, &ignored);
    strings_clear(&names);
}

static void *run_upload(void *argument)
{
    struct upload *upload = argument;
    if (upload->bytes.data == NULL)
        remove_earlier(upload->place, upload->named.text);
    else
        upload->has_succeeded =
            place_write_file(upload->place, upload->name.text, upload->bytes, &upload->error);
    return NULL;
}

static void start_upload(struct mirror *mirror, struct bytes bytes)
{
    struct upload *upload = &mirror->upload;
    upload->bytes = bytes;
    upload->entries = json_array_size(json_object_get(mirror->json, "log"));
    upload->has_succeeded = false;
    strbuf_set(&upload->named, "%s", text_of(mirror->json, "snapshot"));
    strbuf_set(&upload->name, SNAPSHOT_PREFIX "%016" PRIx64 "-%012" PRIu64 ".db", mirror->term.id,
               mirror->term.writes);
    upload->is_running = thread_start(&upload->thread, run_upload, upload);
    if (!upload->is_running)
        free(bytes.data);
}

static size_t size_of(const json_t *json)
{
    return json_dumpb(json, NULL, 0, JSON_COMPACT);
}

static void finish_upload(struct mirror *mirror)
{
    struct upload *upload = &mirror->upload;
    if (!upload->is_running ||
        !thread_join(upload->thread, mirror->log_bytes > MOST_LOG_BYTES ? NEVER : 0))
        return;
    upload->is_running = false;
    free(upload->bytes.data);
    if (!upload->has_succeeded && upload->bytes.size > 0) {
        log_warning("the record grows, since its history cannot be stored apart: %s",
                    upload->error.text);
        mirror->snapshot_after = mirror->term.writes + RETRY_WRITES;
    }
    if (!upload->has_succeeded)
        return;
    json_t *log = json_object_get(mirror->json, "log");
    json_t *rest = or_abort(json_array());
    for (size_t i = upload->entries; i < json_array_size(log); i++)
        json_array_append(rest, json_array_get(log, i));
    json_object_set_new(mirror->json, "log", rest);
    json_object_set_new(mirror->json, "snapshot", json_string(upload->name.text));
    mirror->log_bytes = size_of(rest);
    mirror->owes_removal = true;
}

/* Writing */

struct mirror *mirror_new(struct place *place, const struct place_record *found,
                          const struct term *term, const char *options)
{
    struct mirror *mirror = xcalloc(1, sizeof *mirror);
    const json_t *log = json_object_get(found->json, "log");
    *mirror = (struct mirror){place, {NULL, found->term, found->tag}, *term};
    mirror->json = or_abort(json_pack("{s:s, s:s, s:s, s:o}", "place", place_path(place), "options",
                                      options, "snapshot", text_of(found->json, "snapshot"), "log",
                                      json_is_array(log) ? json_deep_copy(log) : json_array()));
    mirror->log_bytes = size_of(json_object_get(mirror->json, "log"));
    mirror->upload.place = place_open(place_path(place), NULL);
    return mirror;
}

void mirror_free(struct mirror *mirror)
{
    if (mirror == NULL)
        return;
    if (mirror->upload.is_running && thread_join(mirror->upload.thread, NEVER))
        free(mirror->upload.bytes.data);
    place_close(mirror->upload.place);
    place_close(mirror->place);
    json_decref(mirror->json);
    free(mirror);
}

static json_t *encode_map(const struct message *message)
{
    struct bytes bytes = {0};
    gnutls_datum_t text;
    if (!message_encode(message, &bytes) ||
        gnutls_base64_encode2(&(gnutls_datum_t){bytes.data, (unsigned)bytes.size}, &text) != 0)
        out_of_memory();
    json_t *json = or_abort(json_stringn((const char *)text.data, text.size));
    gnutls_free(text.data);
    free(bytes.data);
    return json;
}

static void add_record(struct mirror *mirror, const struct record *record)
{
    json_object_set_new(mirror->json, "record",
                        json_from_struct(&record_schema, record, JSON_SKIP_ZEROS));
    mirror->term.job_id = record->job_id;
    mirror->term.nodes_up = 0;
    EACH (node, &record->status, nodes)
        mirror->term.nodes_up += node->state <= NODE_DRAINING;
}

void mirror_add(struct mirror *mirror, const struct message *list)
{
    const struct message *message;
    DL_FOREACH (list, message) {
        if (message->type == MSG_RECORD)
            add_record(mirror, &message->record);
        for (const struct entry_kind *kind = entry_kinds;
             kind < entry_kinds + COUNT_OF(entry_kinds); kind++) {
            if (kind->type != message->type)
                continue;
            json_t *entry = or_abort(
                json_pack("{s:o}", kind->key,
                          kind->schema == NULL
                              ? encode_map(message)
                              : json_from_struct(kind->schema, &message->record, JSON_SKIP_ZEROS)));
            mirror->log_bytes += size_of(entry);
            json_array_append_new(json_object_get(mirror->json, "log"), entry);
        }
    }
}

void mirror_end_term(struct mirror *mirror, enum job_state outcome)
{
    mirror->term.outcome = outcome;
    mirror->term.is_over = true;
}

enum write_verdict mirror_write(struct mirror *mirror, struct database *database,
                                struct error *error)
{
    /* An earlier attempt may yet arrive, so each must say the same. */
    if (!mirror->is_unconfirmed) {
        finish_upload(mirror);
        mirror->term.writes++;
    }
    enum write_verdict verdict =
        place_write_record(mirror->place, &mirror->held, &mirror->term, mirror->json, error);
    mirror->is_unconfirmed = verdict == WRITE_AGAIN;
    if (verdict != WRITE_DONE || mirror->upload.is_running || mirror->term.is_over)
        return verdict;
    if (mirror->owes_removal)
        start_upload(mirror, (struct bytes){0});
    else if (mirror->log_bytes > SNAPSHOT_AT_BYTES && mirror->term.writes >= mirror->snapshot_after)
        start_upload(mirror, database_snapshot(database));
    mirror->owes_removal = false;
    return verdict;
}
