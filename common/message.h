/* message.h: every message of the protocol.
 *
 * On the wire a message is three msgpack values: [version, type], the envelope and the body. Bulk
 * data is not encoded: it travels as further ZeroMQ frames, or as a loan of shared memory. */
#ifndef PACE_MESSAGE_H
#define PACE_MESSAGE_H

#include "common/codec.h"
#include "common/record.h"

/* Processes of different versions refuse each other. */
enum { WIRE_VERSION = 1 };

/* The most that an encoded message may have. */
#define MAX_MESSAGE (16 * MIB)

struct envelope {
    uint64_t epoch;  /* Names the job. */
    uint64_t sender; /* A node's incarnation. */
    uint32_t plan;
    /* Between brokers; see broker/links.h. */
    uint64_t sent, seen;
    uint32_t losses;
};

/* A worker has one connection for the step loop, and one for collective operations. */
enum link_role { LINK_JOB, LINK_GROUP, LINK_ROLES };

/* What a worker learns from its environment. */
#define ENV_BROKER "PACELINE_BROKER"
#define ENV_TOKEN "PACELINE_TOKEN"
#define ENV_WORKER "PACELINE_WORKER"
#define ENV_EXACT "PACELINE_EXACT"
#define ENV_RANK "PACELINE_RANK"
#define ENV_WORLD_SIZE "PACELINE_WORLD_SIZE"

/* Lent with a HELLO. The worker keeps it up to date, which costs no message, and the broker reads
 * it when the worker has gone. Each number is one more than the step or slot, or 0 outside one. */
struct beacon {
    _Atomic uint64_t step, slot;
};

struct hello {
    uint64_t token;
    enum link_role role;
    struct spec spec;
};

/* Enter the step that follows `state`, and compute these slots. */
struct assign {
    struct state_name state;
    uint32_t plan;
    struct cover slots;
    bool exact, leader;
    uint32_t shares; /* Into which saves are cut, or 0 if this worker has no part in them. */
    bool stopping;   /* The job is stopping, and does this step all the same. */
};

struct stop {
    uint64_t at; /* The steps that the job should have done by then, or 0 for any number. */
};

/* A worker that has asked for a stop goes no further unbidden, so where the job ends does not
 * depend on how soon the coordinator hears of it. */
static inline bool stop_forbids(struct stop stop, const struct assign *assign)
{
    return stop.at != 0 && assign->state.step >= stop.at && !assign->stopping;
}

struct contribute {
    struct state_name state;
    uint32_t plan;
    struct cover slots;
};

struct result {
    struct state_name name, parent;
};

/* One share of a state to take on. With no shares, the worker's own state gets the name. */
struct load {
    struct state_name name;
    uint32_t share, shares;
};

struct leave {
    bool away; /* False on coming back. */
};

struct retire {
    bool for_good; /* It is not to be started again. */
};

struct not_finite {
    struct whereabouts where;
    uint32_t segment;
    uint64_t count; /* Of such slots on this worker so far. */
};

enum ending { END_COMPLETE, END_WITHOUT_STATE, END_FAILED, END_REFUSED };

struct end {
    enum ending ending;
    bool leader;
    const char *reason;
    bool finished; /* Rather than stopped. */
};

struct rank {
    uint32_t rank, size;
};

struct submit {
    uint64_t sequence;
    enum dtype dtype;
    enum reduce_op op;
};

struct done {
    uint64_t sequence;
    const char *error;
};

/* A piece of an exchange: a node's part on its way to the owner, or the owner's sum. */
struct chunk {
    uint64_t group, sequence;
    uint64_t floor; /* The sender has finished every earlier exchange. */
    uint64_t shape; /* A digest of the sender's table. */
    uint32_t index;
    struct cover slots;
};

struct abandon {
    uint64_t group;
    const char *reason;
};

enum blob_kind { BLOB_RESULT, BLOB_STATE, BLOB_SHARE };

/* A result or state is `share.save.state`. A state with no plan is any from that step on. */
struct fetch {
    uint64_t ticket;
    enum blob_kind kind;
    struct share_id share;
    uint64_t offset;
};

enum piece_status { PIECE_DATA, PIECE_LATER, PIECE_GONE };

struct piece {
    uint64_t ticket;
    enum piece_status status;
    struct state_name name, parent;
    uint64_t data_size, rows_size; /* A blob is its data, then its rows. */
    uint64_t offset;
};

/* Every request to a checkpoint service gets one of these, after any news of its inventory. */
struct receipt {
    const char *error;
};

/* Has a checkpoint service look whether its files are still there. With a new verification, none
 * counts as checked any more. */
struct patrol {
    uint64_t verification;
};

struct ask_manifest {
    enum depot_kind depot;
    struct save_id id;
};

/* For a checkpoint of at least this step. */
struct ask_save {
    uint64_t step;
};

/* Both last for a few seconds after each request. */
struct ask_catalog {
    uint64_t verification; /* Unless it is 0, every copy is checked, and none is repaired. */
    struct save_id pin;    /* Is not pruned. */
    bool pin_newest;       /* In its place. */
};

/* A client's request for a part of a share, as a snapshot, and then the answer. */
struct excerpt {
    uint64_t client, holder;
    struct share_id id;
    uint64_t offset;
    enum piece_status status;
    uint64_t size; /* Of the whole. */
    const uint8_t *bytes;
    uint32_t bytes_count;
};

#define EXCERPT_SIZE (256 * KIB)

struct ask_events {
    uint64_t after;
};

struct events {
    struct event *events;
    uint32_t events_count;
};

/* A client's request for a worker's output, and then the answer. */
struct output {
    uint64_t client;
    const char *worker, *text, *error;
};

struct words {
    const char *text;
};

struct empty {
    bool unused;
};

/* X(type, member of the union, struct). Add new ones at the end. */
#define MESSAGES(X)                                                                                \
    /* Broker and coordinator. */                                                                  \
    X(REPORT, report, report)                                                                      \
    X(SPEC, spec, spec)                                                                            \
    X(GUIDE, guide, guide)                                                                         \
    X(REFUSAL, refusal, refusal)                                                                   \
    X(PLAN, plan, plan)                                                                            \
    X(SEAL, seal, seal)                                                                            \
    /* Worker to broker. SNAPSHOT goes on to the checkpoint service. */                            \
    X(HELLO, hello, hello)                                                                         \
    X(CONTRIBUTE, contribute, contribute)                                                          \
    X(PROGRESS, progress, progress)                                                                \
    X(SNAPSHOT, snapshot, share_id)                                                                \
    X(SUBMIT, submit, submit)                                                                      \
    X(STOP, stop, stop)                                                                            \
    /* Broker to worker. A SAVE with no attempt is a whole copy for a joiner. A worker sends END   \
     * itself if the job's state does not fit it. */                                               \
    X(ASSIGN, assign, assign)                                                                      \
    X(RESULT, result, result)                                                                      \
    X(LOAD, load, load)                                                                            \
    X(SAVE, save, share_id)                                                                        \
    X(END, end, end)                                                                               \
    X(RANK, rank, rank)                                                                            \
    X(DONE, done, done)                                                                            \
    /* Between brokers. A PROBE from the coordinator asks for a report. */                         \
    X(PART, part, chunk)                                                                           \
    X(SUM, sum, chunk)                                                                             \
    X(ABANDON, abandon, abandon)                                                                   \
    X(FETCH, fetch, fetch)                                                                         \
    X(PIECE, piece, piece)                                                                         \
    X(PROBE, probe, empty)                                                                         \
    X(CREDIT, credit, empty)                                                                       \
    /* Broker and checkpoint service. The coordinator may ask for a manifest too. */               \
    X(READ, read, share_id)                                                                        \
    X(PRUNE, prune, keep)                                                                          \
    X(PATROL, patrol, patrol)                                                                      \
    X(SCRUB, scrub, empty)                                                                         \
    X(ASK_MANIFEST, ask_manifest, ask_manifest)                                                    \
    X(MANIFEST, manifest, seal)                                                                    \
    X(INVENTORY, inventory, inventory)                                                             \
    X(RECEIPT, receipt, receipt)                                                                   \
    X(DISK_PROBLEM, disk_problem, words)                                                           \
    /* Client and coordinator. STOP is answered with STATUS. */                                    \
    X(ASK_STATUS, ask_status, empty)                                                               \
    X(STATUS, status, status)                                                                      \
    X(ASK_EVENTS, ask_events, ask_events)                                                          \
    X(EVENTS, events, events)                                                                      \
    X(ASK_OUTPUT, ask_output, output)                                                              \
    X(OUTPUT, output, output)                                                                      \
    /* Coordinator to its database. */                                                             \
    X(RECORD, record, record)                                                                      \
    X(EVENT, event, event)                                                                         \
    X(MAPPED, mapped, mapped)                                                                      \
    /* From a worker, and back. CHECK is first the broker's order. */                              \
    X(LEAVE, leave, leave)                                                                         \
    X(RETIRE, retire, retire)                                                                      \
    X(DRY, dry, empty)                                                                             \
    X(NOT_FINITE, not_finite, not_finite)                                                          \
    X(CHECK, check, check)                                                                         \
    X(MAP_ASK, map_ask, map_ask)                                                                   \
    X(MAP_ANSWER, map_answer, map_answer)                                                          \
    /* From a client. DRAIN has a node's name. The first two are answered with STATUS. */          \
    X(DRAIN, drain, words)                                                                         \
    X(ASK_SAVE, ask_save, ask_save)                                                                \
    X(ASK_CATALOG, ask_catalog, ask_catalog)                                                       \
    X(CATALOG, catalog, catalog)                                                                   \
    X(ASK_EXCERPT, ask_excerpt, excerpt)                                                           \
    X(EXCERPT, excerpt, excerpt)

#define MESSAGE_TYPE(type, member, body) MSG_##type,
#define MESSAGE_MEMBER(type, member, body) struct body member;

enum message_type { MESSAGES(MESSAGE_TYPE) MSG_COUNT };

struct message {
    enum message_type type;
    union {
        MESSAGES(MESSAGE_MEMBER)
    };
    struct envelope envelope;
    struct span data, rows;
    /* Only in a decoded message, which also holds references to its spans. */
    struct arena *arena;
    unsigned references;
    struct message *prev, *next; /* For one list at a time. */
};

/* Appends to `out`. False without memory. */
bool message_encode(const struct message *message, struct bytes *out);

/* Reads untrusted input. Returns one reference, or NULL. */
struct message *message_decode(const uint8_t *data, size_t size, struct error *error);

/* Whether input that cannot be decoded comes from another version of Paceline. */
bool message_has_other_version(const uint8_t *data, size_t size);

/* For decoded messages only. Both accept NULL. */
struct message *message_ref(struct message *message);
void message_unref(struct message *message);

/* Drops every message of a list. */
void messages_clear(struct message **list);

#endif
