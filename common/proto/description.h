/* description.h: what makes a start the same job, beyond its spec: the program's arguments and
 * settings, where the job came from, and whether it has ended. */
#ifndef PACE_COMMON_PROTO_DESCRIPTION_H
#define PACE_COMMON_PROTO_DESCRIPTION_H

#include "common/util/error.h"
#include "common/util/schema.h"

/* The first three are those of pace_topic. */
enum topic { TOPIC_SETTING, TOPIC_SCHEDULE, TOPIC_DATA, TOPIC_ARGUMENT };

enum {
    MAX_SETTINGS = 16384, /* Of the first three topics together. */
    MAX_SETTINGS_BYTES = 2 * 1024 * 1024,
    MAX_ARGUMENTS = 1024,
    MAX_ARGUMENT_BYTES = 256,
};

struct setting {
    enum topic topic;
    const char *name, *value;
    bool varies; /* An argument in which the job's workers have differed. It is never compared. */
};

struct description {
    uint64_t steps;           /* The job's length, or 0 if the job has no description. */
    struct setting *settings; /* Sorted by settings_compare(). */
    uint32_t settings_count;
};

/* The checkpoint that --init-from took. The step is 0 if the job began with initial weights. */
struct origin {
    const char *place;
    uint64_t step;
};

enum end_cause {
    NOT_ENDED,
    ENDED_BY_STOP,    /* The program stopped the job, and did not mean a pause. */
    ENDED_BY_STREAMS, /* Every stream ran dry. */
    ENDED_BY_LEAVING, /* Every worker brought its own batches, and left for good. */
};

/* An end short of the job's length. It holds only while the newest checkpoint is of this step. */
struct early_end {
    enum end_cause cause;
    uint64_t step;
};

extern const char *const end_cause_names[];
extern const struct schema description_schema, origin_schema, early_end_schema;

/* By topic, and then by name. It has the signature that qsort() needs. */
int settings_compare(const void *left, const void *right);

/* Appends a setting, whose texts it copies into `arena`. The caller frees the list. False without
 * memory. */
bool description_add(struct description *description, struct setting setting, struct arena *arena);

/* Whether an untrusted description is sorted, and within the limits. */
bool description_check(const struct description *description, struct error *error);

#endif
