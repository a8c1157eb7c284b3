/* message.h: every message of the protocol.
 *
 * On the wire a message is three msgpack values: [version, type], the envelope and the body. Bulk
 * data is not encoded: it travels as further ZeroMQ frames, or as a loan of shared memory. */
#ifndef PACE_COMMON_PROTO_MESSAGE_H
#define PACE_COMMON_PROTO_MESSAGE_H

#include "common/proto/groups.h"
#include "common/proto/nccl.h"
#include "common/proto/object.h"
#include "common/proto/record.h"
#include "common/proto/term.h"
#include "common/util/codec.h"

/* Processes of different versions refuse each other. */
enum { WIRE_VERSION = 6 };

/* The most that an encoded message may have. */
#define MAX_MESSAGE (16 * MIB)

/* A link between brokers has up to so many connections; see broker/transport/connections.h. */
enum {
    MAIN_CONNECTION,
    DATA_CONNECTIONS = 8,
    CREDIT_CONNECTION = DATA_CONNECTIONS,
    LINK_CONNECTIONS
};

struct envelope {
    uint64_t job_id; /* Messages of another job are refused. */
    uint64_t sender; /* A node's incarnation. */
    uint32_t plan;
    /* The sender's coordinator, in a job that lives in a place. See common/proto/term.h. */
    uint64_t term;
    bool has_coord; /* A broker has lately heard that coordinator. */
    /* Flow control and loss detection between brokers; see broker/transport/link.h. */
    uint32_t connection;
    uint64_t sent, seen[DATA_CONNECTIONS];
    uint32_t losses;
    int64_t at_us, lag_us;
    uint64_t echo_us;
    uint32_t hears; /* A bit for each connection that has lately reached the sender. */
    uint64_t to;    /* Whom the coordinator should relay it to, or 0. See common/proto/relay.h. */
};

/* A worker has one channel to its broker for the step loop, and one for its process groups. */
enum channel_role { CHANNEL_JOB, CHANNEL_GROUP, CHANNEL_ROLES };

/* What a worker learns from its environment. */
#define ENV_BROKER "PACELINE_BROKER"
#define ENV_TOKEN "PACELINE_TOKEN"
#define ENV_WORKER "PACELINE_WORKER"
#define ENV_EXACT "PACELINE_EXACT"
#define ENV_MERGE_SLOTS "PACELINE_MERGE_SLOTS"
#define ENV_MODE "PACELINE_MODE"
#define ENV_LOCAL_STEPS "PACELINE_LOCAL_STEPS"
#define ENV_GPU "PACELINE_GPU"
#define ENV_RANK "PACELINE_RANK"
#define ENV_WORLD_SIZE "PACELINE_WORLD_SIZE"
#define ENV_STACK "PACELINE_STACK"
#define ENV_LEADER "PACELINE_LEADER"

/* Shared memory that a worker lends with its HELLO. The worker keeps its position there, which
 * costs no message, and the broker reads it when the worker has died. */
struct progress_word {
    _Atomic uint8_t in_step, in_slot;
    _Atomic uint32_t first_slot, end_slot;
    _Atomic uint64_t step;
};

struct hello {
    uint64_t token;
    enum channel_role role;
    struct spec spec;
    bool on_gpu;
    uint32_t gpu;        /* The GPU's number, if `on_gpu`. */
    uint64_t state_size; /* As far as the program has described it. */
    struct description description;
    /* If set, the caller wants no channel, and only fails the job with this reason. */
    const char *failure;
    uint64_t frozen; /* The digest of its frozen tensors, if it can do without those in a LOAD. */
    bool asks_first_start; /* The caller wants no channel, but only a FIRST_START. */
    bool must_finish;      /* The caller wants no channel; see pace_job_must_finish(). */
};

/* What the coordinator admits or refuses a worker by. */
struct applicant {
    struct spec spec;
    struct description description;
};

/* Workers of this digest have the job's description. The digests of two such workers may differ,
 * so one digest in the heartbeat reply would not do. */
struct acceptance {
    uint64_t digest;      /* Of a struct applicant. */
    uint64_t coordinator; /* As in a heartbeat reply. */
};

extern const struct schema applicant_schema;

/* Tells a worker to enter the step that follows `state`, and compute these slots. */
struct assign {
    struct state_version state;
    uint32_t plan;
    struct range slots;
    bool exact, leader;
    uint32_t shares; /* The number of shares in a save, or 0 if this worker copies none. */
    bool stopping;   /* The plan knows of the program's stop, and does this step all the same. */
    /* The NCCL communicator that is to sum the slots, or 0 if the broker does. */
    uint32_t nccl_comm;
    uint64_t early_size;  /* How many bytes are worth an EARLY_SEND, or 0 if none is wanted. */
    bool donates;         /* The worker will soon be asked for a copy of its state. */
    bool accepts_changes; /* As in the plan. */
    struct passes passes;
    bool thawed;       /* As in the plan. */
    bool save_is_near; /* The worker will soon be asked for its share. */
    bool nccl_bf16;    /* A REDUCE may be `as_bf16`, which takes memory. */
    /* These are for a local step. */
    uint32_t asks; /* See struct ask_merge. */
    bool ends_job; /* The step is a round of its own, as the job's last must be. */
};

struct stop {
    uint64_t at; /* The steps that the job should have done by then, or 0 for any number. */
    bool final;  /* It ends the job, and is no pause. */
};

/* A worker that has asked for a stop starts no later step unless it is told to. So where the job
 * ends does not depend on how soon the coordinator hears of the request. */
static inline bool stop_forbids(struct stop stop, const struct assign *assign)
{
    return stop.at != 0 && assign->state.step >= stop.at && !assign->stopping;
}

/* The steps that the epochs of a sharded stream have turned out to have. */
struct length {
    uint64_t steps;
};

struct contribute {
    struct state_version state;
    uint32_t plan;
    struct range slots;
    uint32_t nccl_comm;  /* Set in an NCCL_READY, whose data stays on the GPU. */
    uint64_t early_send; /* The number of the early send whose bytes are still correct, or 0. */
};

struct byte_range {
    uint64_t offset, size;
};

/* More ranges of an unfinished contribution that are probably final, and so can be sent now. */
struct early_send {
    struct contribute of;
    struct byte_range *ranges;
    uint32_t ranges_count;
};

struct result {
    struct state_version version, parent;
    /* The sum is the one that NCCL has just left on the GPU. It comes along only if the host has it
     * anyway. Sparse rows always do. */
    bool on_gpu;
    /* These are for local steps; see common/proto/local.h. */
    bool is_local;      /* It is the sum of the node's own slots, and no merge. */
    uint32_t asks;      /* If it is local. */
    bool is_overlapped; /* The worker has gone on from this merge, and keeps those steps. */
};

/* One share of a state to load. With no shares, the worker's own state gets the version. */
struct load {
    struct state_version version;
    uint32_t share, shares;
};

struct leave {
    bool away; /* False on coming back. */
};

struct retire {
    bool for_good; /* The worker is not to be started again. */
};

/* A worker that has left the loop sends this, with only the serial, to ask whether its state is
 * safe. Its broker asks the coordinator, and answers with a check order. If the state is not safe,
 * the answer also names a share to copy. */
struct secure {
    uint64_t serial;
    uint32_t worker; /* Set by the coordinator. */
    bool must_save;  /* The coordinator's verdict. */
    struct check_order check;
    struct share_id share;
    bool withhold; /* From the worker: its copy counts only if it exits with status 0. */
    bool leader;   /* In the verdict and the answer: it leads until it is back in the loop. */
};

/* Asks a worker for a copy of a share. */
struct share_order {
    struct share_id id;
    uint64_t has_frozen; /* Frozen tensors with this digest may be left out; see snapshot.h. */
};

struct no_snapshot {
    struct share_id id;
    const char *problem;
    bool for_joiner; /* It answers a DONATE, and not a SAVE. */
};

struct not_finite {
    struct position where;
    uint32_t segment;
    uint64_t count;   /* How many such slots this worker has had so far. */
    bool is_overflow; /* The program scales its loss, and expects these. */
};

enum ending { END_COMPLETE, END_WITHOUT_STATE, END_FAILED, END_REFUSED };

struct end {
    enum ending ending;
    bool leader;
    const char *reason;
    bool finished; /* The job did all its steps, and was not stopped early. */
};

/* One chunk of an allreduce: a node's part on its way to the chunk's owner (reduce-scatter), or the
 * owner's sum on its way to every node (all-gather). */
struct chunk {
    uint64_t comm, sequence;
    /* The sender has finished every allreduce before this sequence number. */
    uint64_t low_watermark;
    uint64_t shape; /* A digest of the sender's table. */
    uint32_t index;
    struct range slots;
    uint32_t attempt;
    bool of_group;       /* The comm is a process group's, and not that of the steps. */
    enum wire_type wire; /* What its float32 gradients have been rounded to. */
};

/* The sender has finished every allreduce of the steps' comm before this one. Chunks say so too,
 * but only in the next step, when the memory of the last result is wanted again. */
struct watermark {
    uint64_t comm, low_watermark;
};

enum blob_kind { BLOB_RESULT, BLOB_STATE, BLOB_SHARE, BLOB_OBJECT };

/* Asks a peer for a large object; see broker/transport/transfer.h. The version of a result or state
 * is `share.save.state`. A state with no plan means any from that step on. */
struct fetch {
    uint64_t ticket;
    enum blob_kind kind;
    struct share_id share;
    uint64_t offset;
    uint32_t attempt;    /* Rises when the sender is to go back to `offset`. */
    bool done;           /* The receiver wants no more. */
    uint64_t has_frozen; /* As in struct share_order. */
    uint64_t object;     /* The number of a BLOB_OBJECT. */
};

enum fragment_status { FRAGMENT_DATA, FRAGMENT_LATER, FRAGMENT_GONE };

/* A part of the answer to a FETCH. Without data, it says how far the sender has come. */
struct fragment {
    uint64_t ticket;
    enum fragment_status status;
    struct state_version version, parent;
    uint64_t data_size, rows_size; /* A blob is its data, then its rows. */
    uint64_t offset;
    uint32_t attempt;
    const char *problem; /* Why there is no data, if something is wrong. */
};

/* Every request to a checkpoint service gets one of these, after the service's inventory. */
struct store_reply {
    const char *error;
    bool sees_others;       /* For a MARK. */
    struct share_file file; /* For an UPLOAD_SHARE. */
};

/* Asks a checkpoint service whether its files are still there. With a new `verification`, no copy
 * counts as checked any more. */
struct stat_check {
    uint64_t verification;
    bool is_awaited; /* A client is still waiting for that verification. */
};

/* What a node knows of its job, for a coordinator whose database does not. */
struct running_job {
    struct plan plan;
    struct spec spec; /* It has no steps if none of the node's workers has been admitted. */
    struct keep keep;
    uint32_t threads;
    uint64_t resumed_from;
    bool has_begun; /* Its workers have a state, or fixed ranks. */
    struct description description;
    struct origin origin;
};

struct ask_manifest {
    enum storage_kind storage;
    struct save_id id;
};

/* Asks for a checkpoint of at least this step. */
struct ask_save {
    uint64_t step;
};

/* A verification and a pin both last for a few seconds after each request. */
struct ask_catalog {
    uint64_t verification; /* Unless it is 0, every copy is checked, and none is repaired. */
    struct save_id pin;    /* This save is not pruned. */
    bool pin_newest;       /* Pins the newest checkpoint in place of `pin`. */
};

struct ask_events {
    uint64_t after;
};

struct events {
    struct event *events;
    uint32_t events_count;
};

enum output_kind { OUTPUT_LOG, OUTPUT_CHECKUP, OUTPUT_STACK };

/* A client's request for a worker's log or stack, or a node's check-up, and then the answer. */
struct output {
    uint64_t client;
    const char *name, *text, *error;
    enum output_kind kind;
    bool pending; /* In an answer: ask again. In a request for a stack: this is a repeat. */
};

struct peer_info {
    const char *name, *address;
    uint64_t token;
};

/* The coordinator's answer to anyone who has the key. A node needs it before it can listen. */
struct cluster_info {
    const char *version;
    const char *listens_on; /* A numeric host. */
    bool plain_bulk;
    struct peer_info *nodes; /* The nodes that are up. */
    uint32_t nodes_count;
    uint32_t nodes_down;
    bool has_local_steps;
};

struct words {
    const char *text;
};

struct empty {
    bool unused;
};

/* X(type, member of the union, struct). A change needs a new WIRE_VERSION. */
#define MESSAGES(X)                                                                                \
    /* Broker and coordinator. */                                                                  \
    X(HEARTBEAT, heartbeat, heartbeat)                                                             \
    X(APPLICANT, applicant, applicant)                                                             \
    X(ACCEPTANCE, acceptance, acceptance)                                                          \
    X(HEARTBEAT_REPLY, heartbeat_reply, heartbeat_reply)                                           \
    X(REFUSAL, refusal, refusal)                                                                   \
    X(PLAN, plan, plan)                                                                            \
    X(WRITE_MANIFEST, manifest_info, manifest_info)                                                \
    X(ASK_JOB, ask_job, empty)                                                                     \
    X(JOB, job, running_job)                                                                       \
    /* Worker to broker. SNAPSHOT goes on to the checkpoint service. */                            \
    X(HELLO, hello, hello)                                                                         \
    X(CONTRIBUTE, contribute, contribute)                                                          \
    X(EARLY_SEND, early_send, early_send)                                                          \
    X(PROGRESS, progress, progress)                                                                \
    X(SNAPSHOT, snapshot, share_id)                                                                \
    X(DONATION, donation, share_id)                                                                \
    X(STOP, stop, stop)                                                                            \
    X(NO_SNAPSHOT, no_snapshot, no_snapshot)                                                       \
    X(LEAVE, leave, leave)                                                                         \
    X(RETIRE, retire, retire)                                                                      \
    X(THAW, thaw, empty)                                                                           \
    X(LENGTH, length, length)                                                                      \
    X(DRY, dry, state_version)                                                                     \
    X(NOT_FINITE, not_finite, not_finite)                                                          \
    X(FINGERPRINT, fingerprint, fingerprint)                                                       \
    /* Broker to worker. DONATE asks for a whole snapshot for a joiner. A worker sends END itself  \
     * if the job's state does not fit it. */                                                      \
    X(ASSIGN, assign, assign)                                                                      \
    X(RESULT, result, result)                                                                      \
    X(LOAD, load, load)                                                                            \
    X(SAVE, save, share_order)                                                                     \
    X(DONATE, donate, share_order)                                                                 \
    X(CHECK, check, check_order)                                                                   \
    X(FIRST_START, first_start, job_beginning)                                                     \
    X(END, end, end)                                                                               \
    /* From a worker through its broker to the coordinator, and back. */                           \
    X(SECURE, secure, secure)                                                                      \
    X(MAP_ASK, map_ask, map_ask)                                                                   \
    X(MAP_ANSWER, map_answer, map_answer)                                                          \
    /* A worker's requests about objects, and its broker's answer to either. */                    \
    X(PUT_OBJECT, put_object, object_request)                                                      \
    X(GET_OBJECT, get_object, object_request)                                                      \
    X(OBJECT, object, object_request)                                                              \
    /* Between brokers. A PROBE from the coordinator asks for a heartbeat. */                      \
    X(PART, part, chunk)                                                                           \
    X(WATERMARK, watermark, watermark)                                                             \
    X(SUM, sum, chunk)                                                                             \
    X(PACKET, packet, packet)                                                                      \
    X(FETCH, fetch, fetch)                                                                         \
    X(FRAGMENT, fragment, fragment)                                                                \
    X(PROBE, probe, empty)                                                                         \
    X(CREDIT, credit, empty)                                                                       \
    /* Broker and checkpoint service. The coordinator may ask for a manifest too. */               \
    X(READ, read, share_id)                                                                        \
    X(UPLOAD_SHARE, upload_share, share_id)                                                        \
    X(ADOPT_SHARE, adopt_share, stored_copy)                                                       \
    X(DOWNLOAD_SHARE, download_share, stored_copy)                                                 \
    X(PRUNE, prune, keep)                                                                          \
    X(STAT_CHECK, stat_check, stat_check)                                                          \
    X(SCRUB, scrub, empty)                                                                         \
    X(MARK, mark, shared_dir_mark)                                                                 \
    X(ASK_MANIFEST, ask_manifest, ask_manifest)                                                    \
    X(MANIFEST, manifest, manifest_info)                                                           \
    X(INVENTORY, inventory, inventory)                                                             \
    X(STORE_REPLY, store_reply, store_reply)                                                       \
    X(STILL_AT_WORK, still_at_work, empty)                                                         \
    X(DISK_PROBLEM, disk_problem, words)                                                           \
    /* Client and coordinator. STOP, DRAIN and ASK_SAVE are answered with STATUS. */               \
    X(ASK_STATUS, ask_status, empty)                                                               \
    X(STATUS, status, status)                                                                      \
    X(ASK_EVENTS, ask_events, ask_events)                                                          \
    X(EVENTS, events, events)                                                                      \
    X(ASK_OUTPUT, ask_output, output)                                                              \
    X(OUTPUT, output, output)                                                                      \
    X(DRAIN, drain, words)                                                                         \
    X(ASK_SAVE, ask_save, ask_save)                                                                \
    X(ASK_CATALOG, ask_catalog, ask_catalog)                                                       \
    X(CATALOG, catalog, catalog)                                                                   \
    /* Coordinator to its database. */                                                             \
    X(RECORD, record, record)                                                                      \
    X(EVENT, event, event)                                                                         \
    X(MAPPED, mapped, mapped)                                                                      \
    /* Broker and a worker on a GPU; see common/proto/nccl.h. */                                   \
    X(NCCL_INIT, nccl_init, nccl_init)                                                             \
    X(NCCL_READY, nccl_ready, contribute)                                                          \
    X(REDUCE, reduce, reduce)                                                                      \
    X(COPY_TO_HOST, copy_to_host, copy_to_host)                                                    \
    X(HOST_CHUNK, host_chunk, host_chunk)                                                          \
    X(UPLOAD, upload, nccl_order)                                                                  \
    X(ALLGATHER, allgather, nccl_order)                                                            \
    X(NCCL_ABORT, nccl_abort, nccl_order)                                                          \
    X(NCCL_EVENT, nccl_event, nccl_event)                                                          \
    /* Broker and a worker's groups; see common/proto/groups.h. */                                 \
    X(OPEN, open, open)                                                                            \
    X(CLOSE, close, close)                                                                         \
    X(SUBMIT, submit, submit)                                                                      \
    X(STUCK, stuck, stuck)                                                                         \
    X(DONE, done, done)                                                                            \
    /* Broker and a worker in async mode; see common/proto/ps.h. */                                \
    X(WANT, want, want)                                                                            \
    X(PUSH, push, push)                                                                            \
    X(LEASE, lease, step_lease)                                                                    \
    X(VERDICT, verdict, push_verdict)                                                              \
    X(PULLED, pulled, pulled)                                                                      \
    X(GATHERED, gathered, whole_state)                                                             \
    X(ASK_INIT_STATE, ask_init_state, share_id)                                                    \
    X(INIT_STATE, init_state, whole_state)                                                         \
    /* Local steps; see common/proto/local.h. */                                                   \
    X(ASK_MERGE, ask_merge, ask_merge)                                                             \
    X(MERGE, merge, merge_order)                                                                   \
    X(DELTA, delta, delta)                                                                         \
    X(MERGE_BEGUN, merge_begun, merge_begun)                                                       \
    /* Probes; see common/net/probe.h. */                                                          \
    X(ASK_CLUSTER_INFO, ask_cluster_info, empty)                                                   \
    X(CLUSTER_INFO, cluster_info, cluster_info)                                                    \
    X(PADDING, padding, empty)                                                                     \
    /* Metrics; see common/proto/metrics.h. TIME_SERIES and STATE_CHANGE go to the database. */    \
    X(METRICS, metrics, metrics)                                                                   \
    X(TIME_SERIES, time_series, time_series)                                                       \
    X(STATE_CHANGE, state_change, state_change)                                                    \
    X(ASK_HISTORY, ask_history, empty)                                                             \
    X(HISTORY, history, history)                                                                   \
    X(ASK_TRACE, ask_trace, trace)                                                                 \
    X(TRACE, trace, trace)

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
    const char *unmapped; /* Why it lacks memory that was lent with it, or NULL. */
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
