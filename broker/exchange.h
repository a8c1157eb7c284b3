/* exchange.h: combining contributions across nodes. Pure, and ignorant of steps and plans.
 *
 * A group is a fixed set of nodes among which slots are divided. Its exchanges are numbered, and
 * several may be in flight. Each is cut into chunks, which the owners take in turn:
 *
 *     node: sum of its own slots --PART--> owner: sum of all slots --SUM--> every receiver
 *
 * An owner adds up a chunk only when its parts cover every slot exactly once.
 *
 * Chunks leave in the order in which they become ready, and those of a draft before its
 * contribution is complete. A node whose draft is withdrawn begins a new attempt at the exchange.
 * Whoever hears of a later attempt forgets all parts and sums, and sends its own again. */
#ifndef PACE_EXCHANGE_H
#define PACE_EXCHANGE_H

#include "broker/links.h"
#include "common/pool.h"

struct group_member {
    uint64_t peer;
    struct cover slots; /* The members' slots are consecutive. A member with none is passive. */
    bool owner;
    bool receiver; /* Each member with slots is one. Nobody waits for a passive one. */
};

/* What the groups of one broker share. */
struct exchange_seams {
    struct links *links;
    struct pool *results; /* Workers map these. */
    struct pool *scratch;
    struct summer *summer;
    bool rounds;            /* What a table allows to is sent as bfloat16. */
    uint64_t largest_chunk; /* 0 for the usual. The same on every member. */
};

struct group_config {
    uint64_t id;
    const struct group_member *members; /* This broker is among them. Copied. */
    uint32_t members_count;
    uint32_t slots;
    bool exact;
    uint64_t first_sequence;
    const struct table *table; /* If every exchange has this one. A passive member needs it. */
    struct exchange_seams seams;
};

/* A member contributes to no exchange this far beyond its floor. */
enum { EXCHANGES_IN_FLIGHT = 32 };

struct group;

struct group *group_new(const struct group_config *config);

/* Accepts NULL. */
void group_free(struct group *group);

/* A local contribution to one exchange. Its spans are referenced, not copied. */
struct input {
    struct cover slots;
    struct span data, rows;
    uint64_t draft; /* That it is, or completes, or 0. */
};

/* False, changing nothing, if it is not a possible one: its slots are not ours or are covered
 * already, or it does not fit its table. */
bool group_contribute(struct group *group, uint64_t sequence, const struct table *table,
                      const struct input *input);

/* The same for one that is still being made, in a group with a table: these ranges, which overlap
 * no earlier ones of the draft, are final. Any other input for its slots withdraws it. */
bool group_draft(struct group *group, uint64_t sequence, const struct input *input,
                 const struct byte_range *ranges, uint32_t count);

/* How many bytes are worth a call of that, or 0 if nothing could leave early. */
uint64_t group_draft_size(const struct group *group);

/* For a contribution that has only its rows so far, in a group with a table. Its dense chunks
 * follow one by one, and each is sent on as soon as it has come. */
void group_promise(struct group *group, uint64_t sequence, const struct input *input);
uint64_t group_chunk_size(const struct group *group, uint64_t size);

/* False if it was not promised, or is there already. */
bool group_supply(struct group *group, uint64_t sequence, struct cover slots, uint32_t index,
                  struct span data);

/* For a group of one, whose next exchange has been added up elsewhere. */
void group_skip(struct group *group, uint64_t sequence);

/* Takes a PART or SUM of this group. Repeats and impossible ones change nothing. */
void group_receive(struct group *group, struct message *message);

/* Every earlier exchange is finished here. A peer that hears of it can let go of its sums. */
uint64_t group_floor(const struct group *group);
void group_hear_floor(struct group *group, uint64_t peer, uint64_t floor);

/* Repeats whatever `peer` may have lost and still need. */
void group_rewind(struct group *group, uint64_t peer);

/* Adds up and sends a bounded amount. True if there is more to do at once. */
bool group_advance(struct group *group);

struct outcome {
    uint64_t sequence;
    struct span data, rows; /* The caller drops these. */
};

/* Gives each complete result once, and not always in order. */
bool group_take(struct group *group, struct outcome *outcome);

/* Why this member can complete nothing more, or NULL. The others are not told. */
const char *group_failure(const struct group *group);

#endif
