/* allreduce.h: the allreduce between nodes, as a reduce-scatter followed by an all-gather. It knows
 * nothing of steps and plans, so sync mode and process groups both use it.
 *
 * A comm (communicator) is a fixed set of nodes among which the slots are divided. Its allreduces
 * are numbered, and several may be in flight. Each is cut into chunks, which are assigned to the
 * owners round-robin:
 *
 *     node: sum of its own slots --PART--> owner: sum of all slots --SUM--> every receiver
 *
 * An owner reduces a chunk only when its parts cover every slot exactly once.
 *
 * retransmit.h tells what happens when a chunk is lost.
 *
 * Chunks leave in the order in which they become ready. With an early send, which overlaps the
 * backward pass, they leave before the contribution is complete. A node whose early send is
 * withdrawn begins a new attempt at the allreduce. Whoever hears of a later attempt forgets all
 * parts and sums, and sends its own again. */
#ifndef PACE_BROKER_ALLREDUCE_ALLREDUCE_H
#define PACE_BROKER_ALLREDUCE_ALLREDUCE_H

#include "broker/transport/link.h"
#include "common/mem/pool.h"

struct comm_member {
    uint64_t peer;
    /* The members' slots are consecutive. A member with none is receive-only. */
    struct range slots;
    bool owner;
    bool receiver; /* True of each member with slots. Nobody waits for a receive-only member. */
};

/* What the comms of one broker share. */
struct comm_resources {
    struct links *links;
    struct pool *results; /* Workers map these. */
    struct pool *scratch;
    struct reducer *reducer;
    enum wire_type wire;    /* For the bytes that a table lets be rounded. */
    uint64_t largest_chunk; /* It must be equal on all members. 0 for the default. */
};

struct comm_config {
    uint64_t id;
    const struct comm_member *members; /* This broker is among them. Copied. */
    uint32_t members_count;
    uint32_t slots;
    bool exact;
    uint64_t first_sequence;
    /* Set if every allreduce has this layout. A receive-only member needs it. */
    const struct table *table;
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
    uint64_t early_send; /* The id of the early send that this input is or completes, or 0. */
};

/* Adds a complete local input. Returns false, and changes nothing, if its slots are not ours or are
 * covered already, or if it does not fit the table. */
bool comm_contribute(struct comm *comm, uint64_t sequence, const struct table *table,
                     const struct input *input);

/* Like comm_contribute(), for an input that is still being computed, in a comm with a table. The
 * ranges are final, and overlap no earlier ones of this early send. Any other input for the same
 * slots withdraws the early send. */
bool comm_send_early(struct comm *comm, uint64_t sequence, const struct input *input,
                     const struct byte_range *ranges, uint32_t count);

/* Returns how many bytes are worth a call of comm_send_early(), or 0 if nothing could leave
 * early. */
uint64_t comm_early_size(const struct comm *comm);

/* Adds an input that has only its sparse rows so far, in a comm with a table. Its dense chunks
 * follow by comm_add_input_chunk(), and each is sent on as soon as it has come. */
void comm_announce_input(struct comm *comm, uint64_t sequence, const struct input *input);

uint64_t comm_chunk_size(const struct comm *comm, uint64_t size);

/* Returns false if the input was not announced, or has that chunk already. */
bool comm_add_input_chunk(struct comm *comm, uint64_t sequence, struct range slots, uint32_t index,
                          struct span data);

/* From now on, `excess` gets by how much each value that this member rounds is too large. That is
 * its part of a chunk, or the sum of a chunk that it owns. The span is borrowed, and has the
 * table's `roundable_bytes`. Only for a comm that has one allreduce in flight. */
void comm_note_rounding(struct comm *comm, struct span excess);

/* Skips an allreduce that was done elsewhere, as on the GPUs. Only for a comm of one member. */
void comm_skip(struct comm *comm, uint64_t sequence);

/* Takes a PART or a SUM of this comm. Duplicates and invalid ones change nothing. */
void comm_receive(struct comm *comm, struct message *message);

/* These give this member's low watermark, and take a peer's. A member has finished every allreduce
 * below it, so the owners need not keep those sums for it. */
uint64_t comm_low_watermark(const struct comm *comm);
void comm_hear_low_watermark(struct comm *comm, uint64_t peer, uint64_t low_watermark);

/* Tells the peers this member's, if it has risen. */
void comm_announce_low_watermark(struct comm *comm);

/* The lowest of all members', as far as it is known. */
uint64_t comm_common_low_watermark(const struct comm *comm);

/* Reduces and sends a bounded amount. Returns true if there is more to do at once. */
bool comm_advance(struct comm *comm);

struct allreduce_result {
    uint64_t sequence;
    struct span data, rows; /* The caller drops these. */
};

/* Gives each complete result once, and not always in order. */
bool comm_take(struct comm *comm, struct allreduce_result *outcome);

/* Returns why this member can complete nothing more, or NULL. The other members are not told. */
const char *comm_failure(const struct comm *comm);

#endif
