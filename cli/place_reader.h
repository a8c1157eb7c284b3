/* place_reader.h: what a command reads of a job's place. */
#ifndef PACE_CLI_PLACE_READER_H
#define PACE_CLI_PLACE_READER_H

#include "coord/database/mirror.h"

struct place_reader {
    struct place *place; /* NULL if the folder is no place. */
    struct place_record record;
    bool has_read;
    bool is_original; /* Though it was written under another path. */
    uint64_t read_at_ms;
    struct error failure; /* Of the last read that has failed. */
};

void place_reader_open(struct place_reader *reader, const char *dir);
void place_reader_close(struct place_reader *reader);

/* Reads the record, unless it has just been read. One that has once been read stands while the
 * place is out of reach. */
bool place_reader_refresh(struct place_reader *reader, struct error *error);

/* Whether the place had a record when it was last read. */
bool place_reader_has_job(const struct place_reader *reader, struct error *error);

/* The coordinator's record, without its history. It is zeroed if the place has none. */
bool place_reader_decode(struct place_reader *reader, struct record *record, struct arena *arena,
                         struct error *error);

/* The whole database, in memory. NULL on failure. */
struct database *place_reader_load(struct place_reader *reader, struct error *error);

#endif
