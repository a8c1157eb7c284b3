/* mirror.h: a job's database as its place holds it, for a coordinator whose own disk may be lost.
 *
 * The place has a snapshot of job.db. The record's object names that, and also has a log of the
 * events, series and maps since. So one conditional write stores all that is new, and a deposed
 * coordinator can change nothing. When the log has grown, a thread uploads a new snapshot. */
#ifndef PACE_COORD_DATABASE_MIRROR_H
#define PACE_COORD_DATABASE_MIRROR_H

#include "common/place/place.h"
#include "coord/database/database.h"

/* Makes the database that `found` stands for, in place of any in `dir`, or in memory if that is
 * NULL. `found` may be zeroed. Returns NULL on failure, which may only mean that it is outdated. */
struct database *mirror_load(struct place *place, const struct place_record *found, const char *dir,
                             struct error *error);

/* The coordinator's record in `found`, which needs no request. It is zeroed if `found` is. */
bool mirror_decode_record(const struct place *place, const struct place_record *found,
                          struct record *record, struct arena *arena, struct error *error);

/* The options that the coordinator of that record was started with. */
const char *mirror_options(const struct place_record *found);

/* Whether the record was written in another place, and has been copied here. */
bool mirror_is_copy(const struct place *place, const struct place_record *found);

struct mirror;

/* Goes on from `found`, under a new term. Takes the place, and borrows the rest. */
struct mirror *mirror_new(struct place *place, const struct place_record *found,
                          const struct term *term, const char *options);
void mirror_free(struct mirror *mirror); /* Accepts NULL. Waits for an upload. */

/* Takes in messages that database_write() has stored. They go with the next write. */
void mirror_add(struct mirror *mirror, const struct message *list);

/* The next write is the term's last. The outcome is JOB_WAITING if the job is to go on. */
void mirror_end_term(struct mirror *mirror, enum job_state outcome);

/* After WRITE_AGAIN, call it again before anything else. `database` has all that was added. */
enum write_verdict mirror_write(struct mirror *mirror, struct database *database,
                                struct error *error);

#endif
