#include "cli/place_reader.h"

#include <poll.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/os/folder.h"

/* A place is read at most this often. */
enum { READ_PLACE_MS = 500 };

void place_reader_open(struct place_reader *reader, const char *dir)
{
    bool is_place =
        path_is_in_bucket(dir) || (access(path_format("%s/" PLACE_FOLDER, dir).text, F_OK) == 0 &&
                                   access(path_format("%s/" DATABASE_FILE, dir).text, F_OK) != 0);
    *reader = (struct place_reader){is_place ? place_open(dir, NULL) : NULL};
}

void place_reader_close(struct place_reader *reader)
{
    place_close(reader->place);
    json_decref(reader->record.json);
}

/* The address in a copy is the original job's, which must not get this command. But the same folder
 * may be mounted under another path here, and then its record goes on changing. */
static void tell_copy_from_original(struct place_reader *reader, struct place_record *record)
{
    struct place_record later;
    struct error ignored;
    uint64_t deadline_ms = clock_now_ms() + RENEW_MS + 2 * (uint64_t)READ_PLACE_MS;
    while (!reader->has_read && !record->term.is_over && record->age_ms < EXPIRY_MS &&
           !reader->is_original && clock_now_ms() < deadline_ms) {
        poll(NULL, 0, READ_PLACE_MS);
        reader->is_original = place_read_record(reader->place, &later, &ignored) &&
                              later.term.id == record->term.id &&
                              later.term.writes > record->term.writes;
        json_decref(later.json);
    }
    if (!reader->is_original)
        record->term = (struct term){record->term.id, .is_over = true};
}

bool place_reader_refresh(struct place_reader *reader, struct error *error)
{
    struct place_record record;
    if (reader->read_at_ms == 0 || clock_now_ms() >= reader->read_at_ms + READ_PLACE_MS) {
        if (place_read_record(reader->place, &record, &reader->failure)) {
            if (mirror_is_copy(reader->place, &record) && !reader->is_original)
                tell_copy_from_original(reader, &record);
            json_decref(reader->record.json);
            reader->record = record;
            reader->has_read = true;
        }
        reader->read_at_ms = clock_now_ms();
    }
    if (!reader->has_read)
        *error = reader->failure;
    return reader->has_read;
}

bool place_reader_has_job(const struct place_reader *reader, struct error *error)
{
    return reader->record.json != NULL ||
           FAIL(error, "there is no job in %s; give --dir the place of `paceline join`",
                place_path(reader->place));
}

bool place_reader_decode(struct place_reader *reader, struct record *record, struct arena *arena,
                         struct error *error)
{
    return place_reader_refresh(reader, error) &&
           mirror_decode_record(reader->place, &reader->record, record, arena, error);
}

/* The snapshot that a record names may be replaced before it is read. */
struct database *place_reader_load(struct place_reader *reader, struct error *error)
{
    enum { TRIES = 3 };
    for (int i = 0; i < TRIES; i++) {
        if (!place_reader_refresh(reader, error) || !place_reader_has_job(reader, error))
            return NULL;
        struct database *database = mirror_load(reader->place, &reader->record, NULL, error);
        if (database != NULL)
            return database;
        reader->read_at_ms = 0;
    }
    return NULL;
}
