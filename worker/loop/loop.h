/* loop.h: the worker's side of the step protocol, as a state machine.
 *
 * The broker's messages are commands, which are obeyed strictly in order. So the broker knows the
 * state on which each will be carried out, and never waits for an answer. The driver adds messages
 * to `inbox`, asks what to do next, and sends what appears in `outbox`. */
#ifndef PACE_WORKER_LOOP_LOOP_H
#define PACE_WORKER_LOOP_LOOP_H

#include "common/proto/outbox.h"
#include "worker/loop/outer.h"
#include "worker/reduce/early_send.h"
#include "worker/reduce/kept_buffers.h"
#include "worker/reduce/reduction.h"
#include "worker/state/owed.h"
#include "worker/state/readers.h"

enum loop_phase {
    PHASE_BETWEEN, /* No step is open. */
    PHASE_INNER,   /* Slots are being computed, or the result is awaited. */
    PHASE_APPLY,   /* The caller is applying `totals`. */
};

enum loop_action {
    LOOP_WAIT,   /* Wait for another message. */
    LOOP_SEND,   /* Send the outbox at once. Then ask again. */
    LOOP_POLL,   /* The GPU is at work. Ask again soon, or when a message has come. */
    LOOP_SAVE,   /* Answer with loop_save(). */
    LOOP_LOAD,   /* Take `incoming`, and answer with loop_loaded(). */
    LOOP_READ,   /* Read a sharded stream at `sharded.wanted`, and learn from that. */
    LOOP_VALUES, /* The values of the parameters are needed. Answer with loop_use_values(). */
    LOOP_MERGED, /* The values are the shared ones, unless a state is about to be loaded. */
    LOOP_STEP,   /* The step after `progress.state` has begun. */
    LOOP_SLOT,   /* Compute the slots of `pass` into the accumulator. */
    LOOP_RESULT, /* Apply `totals`. */
    LOOP_CALL,   /* Run the call `map.index`, and give it a value. */
    LOOP_MAPPED, /* See `map.done`. */
    LOOP_OBJECT, /* See `objects.answer`. */
    LOOP_GONE,   /* The worker has departed, or its state is secured. */
    LOOP_END,    /* See `end`. */
    LOOP_BROKEN, /* See `error`. */
};

/* The latest map; see common/proto/map.h. */
struct loop_map {
    struct map_key key;
    struct map_key last_unnamed; /* The next map without a name counts on from this one. */
    bool on_leader;
    uint32_t calls, index;
    uint64_t ticket;
    bool open, calling, asked;
    bool alone;         /* No other worker shares the map. */
    struct bytes value; /* The current call's value. */
    struct mapped done;
    struct message *answer; /* Holds the values of a shared map. */
    struct arena *arena;    /* Holds the values if `alone`. */
};

/* The latest request about an object; see common/proto/object.h. */
struct loop_objects {
    uint64_t ticket;
    bool asked;
    struct message *answer; /* An OBJECT. */
};

/* The worker's place in its NCCL communicator; see common/proto/nccl.h. */
struct nccl_session {
    uint32_t number; /* 0 for none. */
    uint32_t rank, size;
    bool joining, failed, aborting;
    bool computing; /* The GPU is still at the passes that have been handed in. */
    bool said_unpinned;
    struct reduction reduction;
    struct span on_host; /* What is left of the buffer for this worker's host chunks. */
    uint64_t next_turn;  /* Counts all of the sum's chunks, in the order of their copies. */
};

/* The worker's latest request in async mode; see loop_ps.c. */
struct loop_async {
    uint64_t serial;
    bool wants, idle;
    bool beyond_end; /* It has given back a batch that a sharded stream does not have. */
    bool begun;      /* It has had a step. */
    uint64_t batch, staleness;
    bool pushed, settled;
    bool unpacked; /* The state at the head of the inbox is in the program's memory. */
};

/* What LOOP_VALUES is for. The last two write the values. */
enum use_of_values {
    VALUES_ADOPTED,
    VALUES_COMPARED,
    VALUES_MERGED,
    VALUES_CORRECTED,
    VALUES_REPLACED
};

/* The weighted loss and the weight of the node's steps since the last merge. */
struct round_sums {
    double loss, weight;
};

/* See local.h. */
struct loop_local {
    struct outer outer;
    bool has_shared; /* The outer values belong to the worker's state. */
    /* The step that is open or next, and the steps that are in the program's values. */
    uint64_t step, done;
    struct round_sums sums;
    uint32_t asks; /* As in struct ask_merge. */
    bool has_asked, has_stepped_out;
    enum use_of_values use;
    /* The RESULT of a merge whose step the worker has yet to reach, and when the program last got
     * its values. That is 0 until the merge has been applied. */
    struct message *merge;
    uint64_t written_at;
    /* Where the worker has gone on from a merge, or 0. */
    uint64_t kept_at;
    struct round_sums kept_sums;
    /* The program has run since it got the shared values, and the step in which it last edited the
     * weights, counted from 1. */
    bool may_be_edited;
    uint64_t edited_in;
    bool owes_correction; /* That merge has been applied, but not yet to the program's values. */
};

/* See sharded.h. Each array has a length_fact() for each shard. */
struct sharded {
    struct readers readers;
    int64_t *of_state, *of_result;
    double *on_servers; /* As they were last pulled or pushed. */
    bool result_has_facts, has_told_length;
    bool is_unsound; /* The loop's error is about the data, so no restart would help. */
    struct reader_position wanted;
};

/* See positions.h. */
struct positions {
    uint32_t rank; /* The driver sets it. */
    double *of_state;
    double *of_result, *change; /* What the last result adds to that, and what this worker adds. */
    double *mark;               /* One row, with the mark of this worker's next batch. */
    uint64_t passed;            /* The batches that a program which does not seek has behind it. */
};

struct loop_mode;

struct loop {
    const struct loop_mode *mode;
    struct message *inbox;
    struct outbox outbox;
    struct layout layout;
    struct accumulator accumulator;
    struct kept_buffers kept_buffers;
    struct early_sender early_sender;
    struct incoming incoming;
    struct state_size state_size; /* When the state was last described. */
    uint64_t own_frozen; /* The digest in its HELLO, while the program cannot have changed those. */
    /* See `frozen` in struct segment. The layout is of one of these two specs. */
    const struct spec *spec;
    struct spec thawed_spec;
    bool wants_thaw;
    struct pool pool, share_pool, copy_pool;
    struct gpu gpu;
    struct nccl_session nccl_comm;
    struct parameters parameters;
    struct loop_async async;
    struct pending_batches pending_batches; /* Those of the last state that was loaded. */
    struct loop_local local;
    struct owed owed;
    struct sharded sharded;
    struct positions positions;

    enum loop_phase phase;
    struct progress progress;
    struct assign assign;
    struct contribution *parts; /* This step's contributions, in the order of their slots. */
    struct range pass;          /* The slots that are being computed. */
    uint64_t pass_batch;        /* The step from which the sampler takes their samples. */
    /* The owed passes that may still go with the last pass of this step's own, and its slots. */
    struct range owed_left, owed_with;
    struct range pass_samples; /* Among those of its step. */
    bool replaying;
    struct totals totals;
    struct state_version arriving; /* The state that `totals` or `incoming` leads to. */
    bool loading;
    bool counted; /* `totals` hold a contribution of this worker. */
    bool updated; /* The step has had its update of `parameters`. */
    bool away, dry, departing;
    struct stop stop;
    bool unfinished; /* The worker left in mid-step, and gets that step again. */
    struct span progress_word;
    uint64_t not_finite; /* How many slots have had a gradient that is not finite. */
    bool expects_overflows;
    struct bytes never_finite;    /* See `exemptions` in worker/state/fingerprint.h. */
    uint64_t securing, securings; /* The serial of the open SECURE or 0, and the last serial. */
    bool withholds;               /* As in struct secure. */
    /* Once a worker that has left has sent a SECURE, the answer says whether it leads. */
    bool asked_away, leads_away;
    struct loop_map map;
    struct loop_objects objects;
    const struct end *end;
    bool out_of_memory;
    struct error error;
};

/* Borrows the spec, and the device, which may be NULL. False without memory, or if the device has
 * failed. Call loop_clear() either way. */
bool loop_init(struct loop *loop, const struct spec *spec, bool shared_memory,
               struct device *device);
void loop_clear(struct loop *loop);

/* Not in PHASE_INNER. Takes the last result as applied. */
enum loop_action loop_next_step(struct loop *loop);

/* In PHASE_INNER. Takes the last slot as computed. */
enum loop_action loop_next_slot(struct loop *loop);

/* After LOOP_SLOT. True if the outbox should be sent at once. */
bool loop_add(struct loop *loop, uint32_t segment, const void *data);

/* Likewise adds the buffers that differ from `kept_buffers`. */
void loop_add_changes(struct loop *loop, struct tensors tensors);

/* In PHASE_APPLY: the step's gradients, as parameters_close() gives them. */
struct contribution *loop_close_gradients(struct loop *loop);

/* Call it in PHASE_APPLY in async mode. Without gradients, the batch is committed with no update,
 * not even of a position. */
void loop_async_push(struct loop *loop, const struct contribution *gradients);

/* Call it after the push, until LOOP_RESULT. `counted` then says whether the push was committed. */
enum loop_action loop_next_verdict(struct loop *loop);

/* The number of the step that is open, or in sync mode next. */
static inline uint64_t loop_step(const struct loop *loop)
{
    if (loop->spec != NULL && loop->spec->local_steps > 0)
        return loop->local.step;
    return loop->async.begun ? loop->async.batch : loop->progress.state.step;
}

/* The step from which the sampler takes this one's samples. */
static inline uint64_t loop_batch(const struct loop *loop, uint64_t step)
{
    return loop->async.begun ? step : pending_batches_batch(&loop->pending_batches, step);
}

/* After LOOP_SAVE: copies the share that was asked for, or makes a fingerprint, or both. */
bool loop_save(struct loop *loop, struct state *state);

/* After LOOP_SAVE: whether a copy is wanted, and not only a fingerprint. */
bool loop_is_about_to_copy(const struct loop *loop);

/* Returns the digest of the frozen tensors, for the HELLO. Call it only if the program is waiting
 * for its first step, and so will not change them. */
uint64_t loop_offer_frozen(struct loop *loop, struct state *state);

/* Asks for room for the frozen segments. No pass begins until that is there. */
void loop_thaw(struct loop *loop);

/* Whether the open pass can add to the segment. If not, the pass will be taken back for a thaw. */
bool loop_has_room_for(struct loop *loop, uint32_t segment);

/* Records which weights are not finite from the start, such as masks. Call it before the first
 * state is loaded. False without memory. */
bool loop_note_initial_weights(struct loop *loop, struct state *state);

void loop_loaded(struct loop *loop);

/* The inner loop has ended without a result, because the state is about to be replaced. */
static inline bool loop_step_is_discarded(const struct loop *loop)
{
    return loop->phase == PHASE_APPLY && loop->totals.data.buffer == NULL;
}

/* These abort the NCCL communicator, as the worker must before it leaves, departs or is cleared.
 * Send the outbox between the two. The first is false if it has nothing to announce. */
bool loop_announce_abort(struct loop *loop);
void loop_abort(struct loop *loop);

/* After LOOP_VALUES. False without memory. */
bool loop_use_values(struct loop *loop);

static inline bool loop_writes_values(const struct loop *loop)
{
    return loop->local.use >= VALUES_CORRECTED;
}

/* Not in PHASE_INNER. Takes the last result as applied. Repeat it until LOOP_MERGED, which without
 * local steps comes at once. */
enum loop_action loop_next_merging(struct loop *loop);

/* Whether every node holds the same weights after the open step. */
bool loop_step_is_merged(struct loop *loop);

/* With local steps: ends the open step as loop_leave() would. The worker should then merge before
 * it leaves, or its steps since the last merge may be lost. */
void loop_step_out(struct loop *loop, bool applied);

/* Leaves the loop until the next loop_next_step(). `applied` says whether the caller has applied
 * the result that it holds. */
void loop_leave(struct loop *loop, bool applied);

/* Call these after loop_leave(). Repeat the second until another worker or a save has the state. */
void loop_secure(struct loop *loop);
enum loop_action loop_next_securing(struct loop *loop);

/* From now on the worker only follows. In PHASE_INNER it must not have begun a slot. The result is
 * true if that step is taken back, so that loop_next_step() comes next. */
bool loop_run_dry(struct loop *loop);

/* Asks for the job to stop once the open step, if any, is done. See struct stop for `final`. */
void loop_stop(struct loop *loop, bool final);

/* Before the first step it is `assign.leader`, which the driver sets. */
bool loop_is_leader(const struct loop *loop);

/* Leaves for good. loop_next_departing() then stays only as long as the state has to be saved. */
void loop_depart(struct loop *loop);
enum loop_action loop_next_departing(struct loop *loop);

/* The rest is for the other files of this folder. loop_broken() sets the error that the broker sent
 * `what`, and returns LOOP_BROKEN. */
enum loop_action loop_broken(struct loop *loop, const char *what);
enum loop_action loop_take_end(struct loop *loop, const struct end *end);
enum loop_action loop_out_of_memory(struct loop *loop);
bool loop_set_thawed(struct loop *loop, bool thawed); /* False without memory. */
bool loop_take_share(struct loop *loop, const struct message *message);
void loop_take_totals(struct loop *loop, struct totals totals);
bool loop_owes_copy(const struct loop *loop, const struct message *message); /* Or a fingerprint. */
void loop_tell(struct loop *loop, struct message message);
void loop_consume(struct loop *loop); /* Drops the head of the inbox. */

enum loop_action loop_async_next_verdict(struct loop *loop);
enum loop_action loop_local_next_merging(struct loop *loop);

struct map_order {
    uint32_t calls;
    uint64_t name; /* As in struct map_key. */
    bool on_leader, alone;
};

/* loop_map.c. Not in PHASE_INNER. False without memory. */
bool loop_open_map(struct loop *loop, struct map_order order);

/* While a map is open. Takes `map.value` as the last call's. */
enum loop_action loop_next_call(struct loop *loop);

/* Drops the values, and gives the map up if it is open. */
void loop_close_map(struct loop *loop);

/* loop_objects.c. The first two ask the broker, and the third is then repeated until LOOP_OBJECT.
 * Without memory for a copy, the first is false and asks nothing. */
bool loop_put_object(struct loop *loop, uint64_t series, const void *data, size_t size);
void loop_get_object(struct loop *loop, struct object_id id);
enum loop_action loop_next_object(struct loop *loop);

#endif
