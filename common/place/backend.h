/* backend.h: what differs between a place in a bucket and one in a folder. */
#ifndef PACE_COMMON_PLACE_BACKEND_H
#define PACE_COMMON_PLACE_BACKEND_H

#include "common/place/place.h"
#include "common/util/path.h"

#define RECORD_FILE "record.json"

struct place {
    const struct place_backend *backend;
    struct path path, folder;
    struct s3 *s3;
    bool has_had_record;
};

struct place_backend {
    bool (*check)(struct place *place, struct error *error);
    /* Sets the tag and the age, unless there is no record. */
    bool (*read_record)(struct place *place, struct bytes *bytes, struct place_record *record,
                        struct error *error);
    /* An empty tag stands for no record. False unless the write is confirmed. */
    bool (*swap_record)(struct place *place, struct strbuf *tag, struct bytes bytes,
                        struct error *error);
    bool (*read)(struct place *place, const char *path, struct bytes *bytes, struct error *error);
    bool (*write)(struct place *place, const char *path, struct bytes bytes, struct error *error);
    bool (*remove)(struct place *place, const char *path, struct error *error);
    bool (*list)(struct place *place, struct strings *names, struct error *error);
};

extern const struct place_backend bucket_backend, folder_backend;

#endif
