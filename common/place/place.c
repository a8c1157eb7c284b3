#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/os/folder.h"
#include "common/place/backend.h"
#include "common/s3/client.h"
#include "common/util/json.h"
#include "common/util/xalloc.h"

/* A later format gets the next number, and a migration from this one. */
enum { FORMAT_VERSION = 1 };

struct place *place_open(const char *path, void (*on_wait)(void))
{
    struct place *place = xcalloc(1, sizeof *place);
    place->path = path_absolute(path);
    place->folder = path_format("%s/" PLACE_FOLDER, place->path.text);
    place->backend = path_is_in_bucket(path) ? &bucket_backend : &folder_backend;
    place->s3 = path_is_in_bucket(path) ? s3_new(on_wait) : NULL;
    return place;
}

void place_close(struct place *place)
{
    if (place != NULL && place->s3 != NULL)
        s3_free(place->s3);
    free(place);
}

const char *place_path(const struct place *place)
{
    return place->path.text;
}

bool place_check(struct place *place, struct error *error)
{
    return place->backend->check(place, error);
}

/* A term as it is stored. */
struct stored_term {
    uint64_t id, writes, job_id;
    const char *node, *address;
    uint32_t nodes_up;
    bool is_over;
    enum job_state outcome;
};

#define SELF struct stored_term
extern const struct schema stored_term_schema;
SCHEMA(stored_term, HEX(id, "id"), PLAIN(writes, "writes"), HEX(job_id, "job"), PLAIN(node, "node"),
       PLAIN(address, "address"), PLAIN(nodes_up, "nodes_up"), PLAIN(is_over, "over"),
       ENUM(outcome, job_state_names, "outcome"));
#undef SELF

static bool parse_term(const json_t *json, struct term *term, struct error *error)
{
    struct arena *arena = or_abort(arena_new());
    struct stored_term stored = {0};
    bool ok = json_to_struct(&stored_term_schema, json, &stored, arena, error) &&
              (term_number(stored.id) - 1 < INT32_MAX || FAIL(error, "it has no term"));
    if (ok) {
        *term =
            (struct term){stored.id,      stored.writes, stored.job_id, .nodes_up = stored.nodes_up,
                          stored.is_over, stored.outcome};
        snprintf(term->node, sizeof term->node, "%s", stored.node);
        snprintf(term->address, sizeof term->address, "%s", stored.address);
    }
    arena_free(arena);
    return ok;
}

bool place_fail_as_damaged(const struct place *place, struct error *error)
{
    return FAIL(error,
                "the record in %s is damaged: %s; move that folder away, and every checkpoint in "
                "the place counts",
                place->folder.text, error->text);
}

static bool parse_record(const struct place *place, struct bytes bytes, struct place_record *record,
                         struct error *error)
{
    record->json = json_loadb((const char *)bytes.data, bytes.size, 0, NULL);
    json_int_t version = json_integer_value(json_object_get(record->json, "format"));
    if (version > FORMAT_VERSION)
        return FAIL(error,
                    "the record in %s has format version %lld, from a newer Paceline; "
                    "upgrade this one",
                    place->folder.text, version);
    return ((version > 0 || FAIL(error, "it is not a Paceline job's")) &&
            parse_term(json_object_get(record->json, "term"), &record->term, error)) ||
           place_fail_as_damaged(place, error);
}

bool place_read_record(struct place *place, struct place_record *record, struct error *error)
{
    struct bytes bytes = {0};
    *record = (struct place_record){0};
    bool ok = place->backend->read_record(place, &bytes, record, error) &&
              (record->tag.text[0] == '\0' || parse_record(place, bytes, record, error));
    free(bytes.data);
    if (!ok) {
        json_decref(record->json);
        *record = (struct place_record){0};
    }
    return ok;
}

static struct bytes format_record(const struct term *term, json_t *json)
{
    struct stored_term stored = {term->id,      term->writes,   term->job_id,  term->node,
                                 term->address, term->nodes_up, term->is_over, term->outcome};
    json_t *whole =
        or_abort(json_pack("{s:i, s:o}", "format", FORMAT_VERSION, "term",
                           json_from_struct(&stored_term_schema, &stored, JSON_ALL_FIELDS)));
    json_object_update(whole, json);
    char *text = json_into_text(whole, JSON_COMPACT);
    return (struct bytes){(uint8_t *)text, strlen(text)};
}

enum write_verdict place_write_record(struct place *place, struct place_record *held,
                                      const struct term *term, json_t *json, struct error *error)
{
    struct bytes bytes = format_record(term, json);
    struct place_record found;
    struct error ignored;
    enum write_verdict verdict = WRITE_AGAIN;
    if (place->backend->swap_record(place, &held->tag, bytes, error)) {
        verdict = WRITE_DONE;
    } else if (place_read_record(place, &found, &ignored)) {
        verdict = term_judge_write(&held->term, term, &found.term);
        if (verdict != WRITE_LOST)
            held->tag = found.tag;
        json_decref(found.json);
    }
    if (verdict == WRITE_DONE)
        held->term = *term;
    free(bytes.data);
    return verdict;
}

static struct path path_of(const struct place *place, const char *name)
{
    return path_format("%s/%s", place->folder.text, name);
}

bool place_read_file(struct place *place, const char *name, struct bytes *bytes,
                     struct error *error)
{
    *bytes = (struct bytes){0};
    return place->backend->read(place, path_of(place, name).text, bytes, error);
}

bool place_write_file(struct place *place, const char *name, struct bytes bytes,
                      struct error *error)
{
    return place->backend->write(place, path_of(place, name).text, bytes, error);
}

bool place_remove_file(struct place *place, const char *name, struct error *error)
{
    return place->backend->remove(place, path_of(place, name).text, error);
}

bool place_list_files(struct place *place, struct strings *names, struct error *error)
{
    return place->backend->list(place, names, error);
}
