/* allreduce.h: combining contributions across nodes. Pure, and ignorant of steps and plans.
 *
 * A comm is a fixed set of nodes among which slots are divided. Its allreduces are numbered, and
 * several may be in flight. Each is cut into chunks, which the owners take in turn:
 *
 *     node: sum of its own slots --PART--> owner: sum of all slots --SUM--> every receiver
 *
 * An owner adds up a chunk only when its parts cover every slot exactly once.
 *
 * Chunks leave in the order in which they become ready, and those of a draft before its
 * contribution is complete. A node whose draft is withdrawn begins a new attempt at the allreduce.
 * Whoever hears of a later attempt forgets all parts and sums, and sends its own again. */
#ifndef PACE_BROKER_ALLREDUCE_ALLREDUCE_H
#define PACE_BROKER_ALLREDUCE_ALLREDUCE_H

#include "broker/transport/link.h"
#include "common/mem/pool.h"

struct comm_member {
    uint64_t peer;
    struct range
        slots; /* The members' slots are consecutive. A member with none is receive only. */
    bool owner;
    bool receiver; /* Each member with slots is one. Nobody waits for a receive only one. */
};

/* What the comms of one broker share. */
struct comm_resources {
    struct links *links;
    struct pool *results; /* Workers map these. */
    struct pool *scratch;
    struct reducer *reducer;
    bool wire_bf16;         /* What a table allows to is sent as bfloat16. */
    uint64_t largest_chunk; /* 0 for the usual. The same on every member. */
};

struct comm_config {
    uint64_t id;
    const struct comm_member *members; /* This broker is among them. Copied. */
    uint32_t members_count;
    uint32_t slots;
    bool exact;
    uint64_t first_sequence;
    const struct table
        *table; /* If every allreduce has this one. A receive only member needs it. */
    struct comm_resources resources;
    bool of_group; /* As in struct chunk. */
};

/* A member contributes to no allreduce this far beyond its low watermark. */
enum { ALLREDUCES_IN_FLIGHT = 32 };

struct comm;

struct comm *comm_new(const struct comm_config *config);

/* Accepts NULL. */
void comm_free(struct comm *comm);

/* A local contribution to one allreduce. Its spans are referenced, not copied. */
struct input {
    struct range slots;
    struct span data, rows;
    uint64_t early_send; /* That it is, or completes, or 0. */
};

/* False, changing nothing, if it is not a possible one: its slots are not ours or are covered
 * already, or it does not fit its table. */
bool comm_contribute(struct comm *comm, uint64_t sequence, const struct table *table,
                     const struct input *input);

/* The same for one that is still being made, in a comm with a table: these ranges, which overlap
 * no earlier ones of the draft, are final. Any other input for its slots withdraws it. */
bool comm_send_early(struct comm *comm, uint64_t sequence, const struct input *input,
                     const struct byte_range *ranges, uint32_t count);

/* How many bytes are worth a call of that, or 0 if nothing could leave early. */
uint64_t comm_early_size(const struct comm *comm);

/* For a contribution that has only its rows so far, in a comm with a table. Its dense chunks
 * follow one by one, and each is sent on as soon as it has come. */
void comm_announce_input(struct comm *comm, uint64_t sequence, const struct input *input);
uint64_t comm_chunk_size(const struct comm *comm, uint64_t size);

/* False if it was not promised, or is there already. */
bool comm_add_input_chunk(struct comm *comm, uint64_t sequence, struct range slots, uint32_t index,
                          struct span data);

/* For a comm of one, whose next allreduce has been added up elsewhere. */
void comm_skip(struct comm *comm, uint64_t sequence);

/* Takes a PART or SUM of this comm. Repeats and impossible ones change nothing. */
void comm_receive(struct comm *comm, struct message *message);

/* Every earlier allreduce is finished here. A peer that hears of it can let go of its sums. */
uint64_t comm_low_watermark(const struct comm *comm);
void comm_hear_low_watermark(struct comm *comm, uint64_t peer, uint64_t low_watermark);

/* Repeats whatever `peer` may have lost and still need. */
void comm_rewind(struct comm *comm, uint64_t peer);

/* Adds up and sends a bounded amount. True if there is more to do at once. */
bool comm_advance(struct comm *comm);

struct outcome {
    uint64_t sequence;
    struct span data, rows; /* The caller drops these. */
};

/* Gives each complete result once, and not always in order. */
bool comm_take(struct comm *comm, struct outcome *outcome);

/* Why this member can complete nothing more, or NULL. The others are not told. */
const char *comm_failure(const struct comm *comm);

#endif
