/* place.h: the coordinator's files in a job's place, which is a bucket or a shared folder.
 *
 * They are the record, which is replaced only by compare-and-swap, and files that never change. */
#ifndef PACE_COMMON_PLACE_PLACE_H
#define PACE_COMMON_PLACE_PLACE_H

#include <jansson.h>

#include "common/proto/term.h"
#include "common/util/codec.h"
#include "common/util/strbuf.h"
#include "common/util/string_list.h"

#define PLACE_FOLDER "coordinator"

/* For one thread at a time. Asks nothing yet. `on_wait` is as for s3_new(). */
struct place;
struct place *place_open(const char *path, void (*on_wait)(void));
void place_close(struct place *place); /* Accepts NULL. */

/* Absolute. */
const char *place_path(const struct place *place);

/* Whether the place can be written, and obeys the conditions of a write. */
bool place_check(struct place *place, struct error *error);

/* Zeroed if there is none. */
struct place_record {
    json_t *json; /* The caller frees it. */
    struct term term;
    struct strbuf tag; /* Names this version, for the next write. */
    uint64_t age_ms;   /* Only a hint, since clocks may be wrong. */
};

bool place_read_record(struct place *place, struct place_record *record, struct error *error);

/* Adds the remedy to an error that says what is wrong with the record. Always false. */
bool place_fail_as_damaged(const struct place *place, struct error *error);

/* Replaces the version `held` with `json` under that term, and updates `held`. With WRITE_AGAIN,
 * there is an error, and only the same call can tell whether the write has happened. */
enum write_verdict place_write_record(struct place *place, struct place_record *held,
                                      const struct term *term, json_t *json, struct error *error);

/* A file that is not there has no bytes. */
bool place_read_file(struct place *place, const char *name, struct bytes *bytes,
                     struct error *error);
bool place_write_file(struct place *place, const char *name, struct bytes bytes,
                      struct error *error);
bool place_remove_file(struct place *place, const char *name, struct error *error);
bool place_list_files(struct place *place, struct strings *names, struct error *error);

#endif
