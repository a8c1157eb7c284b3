/* map.h: the messages of a distributed map, whose calls the workers divide between steps.
 *
 * The coordinator leases each call to a worker that asks, and stores the values before any worker
 * sees them. So all workers go on from the same values, even if a call is not deterministic. */
#ifndef PACE_COMMON_PROTO_MAP_H
#define PACE_COMMON_PROTO_MAP_H

#include "common/proto/lineage.h"

enum { MAX_MAP_CALLS = 65536, MAX_MAP_BYTES = 4 << 20 };

#define MAP_TOO_LARGE "a map's values have over 4 MiB together; return summaries, or write files"

enum map_place { MAP_IN_STEP, MAP_AWAY, MAP_AFTER_END };

/* Identifies a map. Workers at the same point of their program compute the same key. */
struct map_key {
    struct state_version state; /* In a step, this is the state that the step leads to. */
    enum map_place place;
    uint32_t ordinal; /* The number of earlier maps without a name at that state and place. */
    uint64_t name;    /* The hash of its name, or 0. A map with a name has no ordinal. */
};

/* Negative, 0 or positive, in the order in which a job comes to them. Names at one state and place
 * may come in any order. */
int map_keys_compare(struct map_key a, struct map_key b);

struct map_value {
    const uint8_t *bytes;
    uint32_t bytes_count;
};

/* Identifies one request of one worker. The worker sets the ticket, and its broker the rest. */
struct map_asker {
    uint32_t worker, start;
    uint64_t ticket;
};

/* Asks what to do next. The broker repeats it until the verdict is other than MAP_WAIT. */
struct map_ask {
    struct map_asker asker;
    struct map_key key;
    uint32_t calls;
    bool on_leader; /* Its first call waits a while for the leader to ask. */
    bool has_value; /* `value` is the result of the call `index`. */
    uint32_t index;
    struct map_value value;
};

enum map_verdict { MAP_WAIT, MAP_RUN, MAP_DONE, MAP_FORGOTTEN, MAP_REFUSED };

/* A finished map. */
struct mapped {
    uint64_t id; /* Counts the job's maps. */
    struct map_key key;
    struct map_value *values;
    uint32_t values_count;
};

struct map_answer {
    struct map_asker asker;
    enum map_verdict verdict;
    uint32_t index; /* The call to run, for MAP_RUN. */
    struct mapped done;
    const char *refusal;
};

extern const struct schema map_key_schema, map_ask_schema, mapped_schema, map_answer_schema;

#endif
