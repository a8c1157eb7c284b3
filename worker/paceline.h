/* paceline.h: fault-tolerant data-parallel training, and operations among workers.
 *
 *     while (pace_next_step(job, &step) == PACE_OK) {
 *         while (pace_next_batch(job, &batch) == PACE_OK) {
 *             double loss = gradient_of(batch.indices, batch.count, gradient);
 *             pace_backward(job, loss, batch.count);
 *             pace_add(job, segment, gradient);
 *         }
 *         pace_read(job, segment, gradient, NULL);    // the mean over the whole global batch
 *         update(weights, gradient);
 *     }
 *
 * No peer's fault reaches this loop. Started without `paceline run`, it trains alone.
 *
 * The library prints nothing, never exits and never calls back. The only signal that it handles is
 * SIGTERM; see pace_job_preempt(). Its only thread is a short-lived one that prepares memory for
 * saves. Use a handle from one thread at a time. In a forked child every call on it fails.
 *
 * Each struct starts with its own size, so that later versions can add fields. Start from its
 * _INIT macro. */
#ifndef PACELINE_H
#define PACELINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

#define PACE_VERSION "0.1.0"

/* The version of the library that is loaded. */
const char *pace_version(void);

/* Failures are negative, and the handle's pace_*_error() describes them. */
typedef enum pace_status {
    PACE_OK = 0,
    PACE_END = 1,        /* The loop is over. */
    PACE_AGAIN = 2,      /* A wait timed out or was interrupted. Repeat the call. */
    PACE_SAVE_STATE = 3, /* With `manual_state`: describe the state, then repeat the call. */
    PACE_LOAD_STATE = 4, /* With `manual_state`: take the incoming state, then repeat the call. */
    PACE_STOPPED = 5,    /* The loop is over, but this worker lacks the last state. */
    PACE_READ_AHEAD = 6, /* With `shards`: see pace_reader_wanted(), then repeat the call. */
    /* With `manual_state` and local steps; see pace_merge(). Then repeat the call. */
    PACE_SET_VALUES = 7, /* The parameters' values are about to be used: say where they are now. */
    PACE_NEW_VALUES = 8, /* They have been written. */
    PACE_INVALID = -1,   /* A wrong argument, or a call out of turn. */
    PACE_NO_MEMORY = -2,
    PACE_MISMATCH = -3,     /* This worker's data or model is not the job's. */
    PACE_DISCONNECTED = -4, /* The node's broker has gone. */
    PACE_FAILED = -5,       /* The job or the operation failed elsewhere. */
    PACE_GPU_FAILED = -6,   /* The GPU or its driver is missing, or has failed. */
} pace_status;

typedef enum pace_dtype {
    PACE_F32,
    PACE_F64,
    PACE_F16,
    PACE_BF16,
    PACE_I64,
    PACE_I32,
    PACE_I16,
    PACE_I8,
    PACE_U64,
    PACE_U32,
    PACE_U16,
    PACE_U8,
    PACE_BOOL,
    PACE_F8_E4M3,
    PACE_F8_E5M2,
    PACE_F8_E4M3FNUZ,
    PACE_F8_E5M2FNUZ,
    PACE_F8_E8M0,
    PACE_C64, /* A real and an imaginary part, each a float. */
    PACE_C128,
} pace_dtype;

/* ---- Setting up a job ---- */

typedef struct pace_job pace_job;

typedef struct pace_options {
    size_t size;
    uint64_t samples;     /* The length of the data. */
    uint32_t batch_size;  /* Samples in a step, over all workers. */
    uint32_t micro_batch; /* Samples in a slot. 0 for an eighth of the batch, rounded up. */
    uint64_t epochs;      /* Give `epochs` or `steps`. With both, the job ends at the earlier. */
    uint64_t steps;
    uint64_t seed;
    bool in_order;     /* Do not shuffle. */
    bool drop_last;    /* Leave out an epoch's last step if it would be short. */
    bool manual_state; /* For states whose layout changes: see PACE_SAVE_STATE, PACE_LOAD_STATE. */
    bool stream; /* Each worker brings its own batches. Give only `seed`, and perhaps `steps`. */
    uint32_t wait_ms; /* If not 0, waits return PACE_AGAIN after this long, or on a signal. */
    uint64_t shards;  /* In the place of `samples`: the data is a stream in this many shards. */
    bool every_rank;  /* With `stream`: each step waits for every rank that has more batches. */
    /* With a `micro_batch` of 0, and without --exact: slots are fine, and a batch has as many of
     * them as a worker had at the job's first start. It may have `batch_size` samples. */
    bool merge_slots;
    uint8_t reserved[6];
    /* The job keeps these for pace_ask_first_start(). Indexable data begins `first_step` steps into
     * its order, as for a run that was begun elsewhere. `epochs` includes those, and `steps` does
     * not. */
    uint64_t first_workers, first_step;
} pace_options;
#define PACE_OPTIONS_INIT                                                                          \
    {                                                                                              \
        .size = sizeof(pace_options)                                                               \
    }

typedef struct pace_first_start {
    size_t size;
    uint64_t workers; /* The job's `first_workers`, or else how many it was first started with. */
    uint64_t step;    /* The job's `first_step`, if `is_fixed`. */
    bool is_fixed;    /* Another worker or an earlier start has made the job. */
    bool has_begun;   /* The job is under way, or has a checkpoint. */
    uint8_t reserved[6];
} pace_first_start;
#define PACE_FIRST_START_INIT                                                                      \
    {                                                                                              \
        .size = sizeof(pace_first_start)                                                           \
    }

/* For a program whose options depend on the job's first start, as a batch size that grows with the
 * workers does. It needs no job. PACE_AGAIN means that the nodes are still looking for checkpoints,
 * so ask again after a pause. */
pace_status pace_ask_first_start(pace_first_start *first_start);

/* Sets `*job` on failure too, so that its error can be read, unless memory has run out.
 *
 * A job's first failure is final: every later call returns it. So it is enough to check the call
 * that ends the loop. */
pace_status pace_job_new(const pace_options *options, pace_job **job);

/* Leaves the job, whose other workers go on. Accepts NULL. */
void pace_job_free(pace_job *job);

/* The cause and the remedy, or "". Accepts NULL. */
const char *pace_job_error(const pace_job *job);

/* As in "n0.1": the node, then the worker's number on it. */
const char *pace_job_name(const pace_job *job);

/* 0 for a stream without `steps`. */
uint64_t pace_job_total_steps(const pace_job *job);

/* The slots of a step. Each reader of a sharded stream has one. */
uint32_t pace_job_slots(const pace_job *job);

/* Whether `merge_slots` has taken effect. */
bool pace_job_merges_slots(const pace_job *job);

typedef enum pace_topic {
    PACE_SETTING,  /* Such as a layer's class, or the optimizer's initial rate. */
    PACE_SCHEDULE, /* A setting that may change together with the job's length. */
    PACE_DATA,     /* A digest, which is never shown. A '?' in it matches any character. */
} pace_topic;

/* Before the first wait: states something that makes this job what it is. Workers that differ in it
 * are refused, and so is a resume without --accept-changes. Names are unique within a topic, and
 * their order does not matter. A job has at most 16,384 entries, with 2 MiB of UTF-8 together. */
pace_status pace_job_describe(pace_job *job, pace_topic topic, const char *name, const char *value);

/* True on one worker at a time, before and after the loop too. It can move to another. */
bool pace_job_is_leader(const pace_job *job);

/* After PACE_END: true if the job has done all its steps, and false if it was stopped earlier. */
bool pace_job_is_finished(const pace_job *job);

/* Tells `paceline status` the learning rate of the current step. */
pace_status pace_job_set_lr(pace_job *job, double lr);

/* Records a value of the current step, for `paceline status` and the dashboard. The values that
 * any workers give one name in one step are averaged. The name has 1 to 100 bytes of UTF-8, and a
 * job keeps 100 names. A value that is not finite is left out, as is one from a replayed step. */
pace_status pace_job_log(pace_job *job, const char *name, double value);

/* Ends the job for everyone, with a checkpoint. Keep looping until then. The current step is the
 * last, unless the others are beyond it because this worker has no slots. Started again, the job
 * trains no further, unless it is made longer or --accept-changes is given. */
pace_status pace_job_stop(pace_job *job);

/* The same, but the next start goes on with the job. */
pace_status pace_job_pause(pace_job *job);

/* Says that the program is wrong, and that a restart cannot help. The job fails at once with this
 * reason, and saves nothing more. It works at any time, even after another failure, and returns
 * once the broker has the reason, or after 5 seconds. Alone it does nothing. */
pace_status pace_job_fail(pace_job *job, const char *reason);

/* After the loop: says that this process has work that no other does, such as an export. The job
 * then ends as failed unless the process exits with status 0, also if it is killed or its machine
 * is lost. It waits like pace_job_fail(). */
pace_status pace_job_must_finish(pace_job *job);

/* Makes the current or the next wait return PACE_AGAIN. Safe in signal handlers and threads. */
void pace_job_interrupt(pace_job *job);

/* Says that this process has to end soon, as on SIGTERM. Keep looping: the loop ends with
 * PACE_STOPPED once another worker or a checkpoint has the state. Then exit, and the worker is
 * started again. Safe in signal handlers and threads. Inside the loop, a SIGTERM for which the
 * program has no handler does this by itself, and then ends the process. */
void pace_job_preempt(pace_job *job);

/* ---- GPUs ----
 *
 * A job on a GPU accumulates and sums there. Any pointer to a tensor's elements, or to the numbers
 * of its rows, may then be in that GPU's memory. The library uses such memory in the order of the
 * program's stream, as a kernel would, and is done with the host's when a call returns. */

/* The GPU that `--gpus` has given this worker, as cudaSetDevice() counts, or -1. Its job is on it.
 */
int pace_gpu(void);

/* Before the first step: puts the job on a GPU, or finds out early that the given one is missing.
 */
pace_status pace_job_set_gpu(pace_job *job, int gpu);

/* The cudaStream_t on which the program computes from now on, if that is not the default one. It
 * must last until it is replaced, or the job is freed. Does nothing without a GPU. */
pace_status pace_job_set_stream(pace_job *job, void *stream);

/* ---- Segments: what is combined in each step ---- */

typedef enum pace_role {
    PACE_GRADIENT,        /* The weighted mean over the whole batch. Floats. */
    PACE_SPARSE_GRADIENT, /* The same, for some rows of the first dimension. */
    PACE_AVERAGE,         /* The weighted mean over the slots that added to it. Floats. */
    PACE_MAXIMUM,         /* The largest that any slot added, whatever its weight. Integers. */
    PACE_CONSTANT,        /* Never added to, as frozen weights. Only async mode needs it. */
    PACE_TOTAL,           /* The sum of what the slots added, whatever their weights. Floats. */
    PACE_GATHERED, /* Each batch's own bytes, for every worker. It is U8, and has no shape. */
} pace_role;

/* Declare every segment before the first step, in the same order on every worker. 16-bit floats
 * are accumulated and sent as float32. `segment` may be NULL: they are numbered from 0. */
pace_status pace_segment_add(pace_job *job, const char *name, pace_role role, pace_dtype dtype,
                             uint32_t dimensions, const uint64_t *shape, uint32_t *segment);

/* Before the first step: says that a dense gradient is not expected, as for a weight that may be
 * trained later. It then takes no memory and no time, unless the job has pace_parameter_set(). */
pace_status pace_segment_freeze(pace_job *job, uint32_t segment);

/* Makes room for all frozen segments, on every worker, which needs the coordinator. Call it before
 * the inner loop. Without that, a batch that adds to one of them does so, and is given again. */
pace_status pace_job_thaw(pace_job *job);

/* ---- State: what is checkpointed and copied to joiners ---- */

typedef enum pace_kind {
    PACE_DICT,
    PACE_LIST,
    PACE_TUPLE,
    PACE_NONE,
    PACE_BOOLEAN, /* `data` is a bool. */
    PACE_INTEGER, /* `data` is an int64_t. */
    PACE_REAL,    /* `data` is a double. */
    PACE_TEXT,    /* `data` is UTF-8 that ends in NUL. It is copied, and a load leaves it alone. */
    PACE_TENSOR,  /* `data` is its elements, in row-major order. */
    PACE_ALIAS,   /* Another name for an earlier tensor, as for tied weights. */
} pace_kind;

/* The id of the dict that holds everything. */
#define PACE_ROOT 0

typedef struct pace_entry {
    size_t size;
    uint32_t parent;
    pace_kind kind;
    const char *key; /* NULL if its key is `index`, as in a list. */
    int64_t index;
    void *data;
    pace_dtype dtype;
    uint32_t dimensions;
    const uint64_t *shape;
    uint32_t target; /* Of an alias. */
    /* A tensor that training leaves alone. All workers must say the same. As long as it stays the
     * same, checkpoints share one copy of it, and a joiner that has it is sent none. In an incoming
     * entry it means just that: keep the tensor that was described before the first step. */
    bool frozen;
    /* A text in which workers may differ, as one with timings. It is not compared, and a checkpoint
     * or a joiner gets that of any one worker. */
    bool may_differ;
    uint8_t reserved[2];
} pace_entry;
#define PACE_ENTRY_INIT                                                                            \
    {                                                                                              \
        .size = sizeof(pace_entry)                                                                 \
    }

/* Adds an entry to the state's tree. `id` may be NULL.
 *
 * The library keeps `data`. It reads it inside pace_next_step() and pace_next_batch(), and,
 * without `manual_state`, writes it inside pace_next_step(). So change the state only between the
 * end of the inner loop and the next step, and in the same way on every worker. */
pace_status pace_state_add(pace_job *job, const pace_entry *entry, uint32_t *id);

/* Adds a tensor at a path such as "model/fc1.weight", and any dicts that lead to it. A tensor with
 * the data, type and shape of an earlier one becomes its alias. */
pace_status pace_state_add_tensor(pace_job *job, const char *path, pace_dtype dtype,
                                  uint32_t dimensions, const uint64_t *shape, void *data);

/* Forgets every entry but the root, so that the tree can be described anew. */
pace_status pace_state_clear(pace_job *job);

/* During PACE_SAVE_STATE and PACE_LOAD_STATE: the steps that the state has behind it. */
uint64_t pace_job_state_step(const pace_job *job);

/* Tells whether the state has changed. Of a large state it reads 16 MiB, from all its tensors. */
pace_status pace_state_digest(pace_job *job, uint64_t *digest);

/* These work from PACE_LOAD_STATE until the next pace_next_step(). Entries are numbered from 1,
 * each after its parent, and the one past the last is PACE_END. A tensor's `data` is NULL: copy it
 * out with pace_incoming_read(). */
pace_status pace_incoming_entry(pace_job *job, uint32_t id, pace_entry *entry);
pace_status pace_incoming_read(pace_job *job, uint32_t id, void *data);

/* Says why this worker cannot take the incoming state, and returns PACE_MISMATCH. The job goes on
 * without the worker, which is not started again. */
pace_status pace_incoming_refuse(pace_job *job, const char *reason);

/* ---- The loop ---- */

typedef struct pace_step {
    size_t size;
    uint64_t number; /* From 0. It jumps, forwards or back, when a state is loaded. */
    uint64_t epoch;
    uint64_t index;  /* In the epoch. */
    uint64_t seed;   /* For random choices after the inner loop. The same on every worker. */
    bool ends_epoch; /* With `shards`, see the result's. */
    bool replaying;  /* Others have computed it already. */
    /* In sync mode: this start has --accept-changes, or begins a job from another's checkpoint. It
     * is for a program that compares more with the state than it can describe before its first
     * wait. */
    bool accepts_changes;
    bool merged;   /* The nodes merge after it, so pace_merge() costs only the wait. */
    bool has_owed; /* It also has samples of earlier steps; see `step` in pace_batch. */
    uint8_t reserved[3];
    uint64_t
        oldest_epoch; /* No later batch has samples of an earlier one, unless a state is loaded. */
} pace_step;
#define PACE_STEP_INIT                                                                             \
    {                                                                                              \
        .size = sizeof(pace_step)                                                                  \
    }

typedef struct pace_batch {
    size_t size;
    uint32_t slot;
    uint32_t count;
    const uint64_t
        *indices;  /* Of its samples, or NULL with `shards`. Valid until the next batch. */
    uint64_t seed; /* For its random choices. The same whoever computes it. */
    uint32_t first_slot, end_slot; /* This worker has the slots from the one up to the other. */
    bool sends_early;              /* What is added to this slot can leave before it ends. */
    uint8_t reserved[3];
    uint32_t slots;  /* It has this many, from `slot` on. That is 1 without `merge_slots`. */
    uint64_t epoch;  /* The step's, but for a batch that an async checkpoint had left unfinished. */
    uint64_t offset; /* In a sharded stream: the samples that its reader has had in the epoch. */
    /* The step whose samples it has. That is an earlier one if a node had not got to them. */
    uint64_t step;
} pace_batch;
#define PACE_BATCH_INIT                                                                            \
    {                                                                                              \
        .size = sizeof(pace_batch)                                                                 \
    }

typedef struct pace_result {
    size_t size;
    double loss;    /* The weighted mean. NaN if the weight is 0. */
    double weight;  /* Of the whole batch. */
    bool discarded; /* The step is not valid: nothing is touched, and a state is loaded next. */
    bool counted;   /* It holds what this worker added. If not, keep a stream's batch. */
    bool
        ends_epoch; /* With `shards`, it is sure if the program looks one sample past each batch. */
    /* With local steps: this node has left the step to the others. Nothing is touched, and the loss
     * is the mean since the last merge. */
    bool skipped;
    uint8_t reserved[4];
    double lr;          /* The first group's in this step, or as given to pace_job_set_lr(). */
    uint64_t staleness; /* In async mode: the updates that came between its weights and its own. */
} pace_result;
#define PACE_RESULT_INIT                                                                           \
    {                                                                                              \
        .size = sizeof(pace_result)                                                                \
    }

/* Waits for the next step. After PACE_END the state is the one at which the job finished or was
 * stopped. */
pace_status pace_next_step(pace_job *job, pace_step *step);

/* Gives this worker's next batch: more come if a peer fails, and none while it is catching up.
 * After the last it waits for the step's result, and returns PACE_END. */
pace_status pace_next_batch(pace_job *job, pace_batch *batch);

/* Gives any slot of any step, so that its samples can be loaded ahead of time. Its indices are
 * valid until the next such call. PACE_END if there is no such slot, or it is empty, or if a
 * sharded stream has yet to show that it has the step. */
pace_status pace_peek_batch(pace_job *job, uint64_t step, uint32_t slot, pace_batch *batch);

/* The same for the batch that would begin with that slot, if this worker kept the slots that it has
 * now. Call it in the inner loop. */
pace_status pace_peek_pass(pace_job *job, uint64_t step, uint32_t slot, pace_batch *batch);

/* States the batch's mean loss and its weight, usually its count. Call it before adding. In a
 * further call the loss adds up and the weight, which must be the same, counts once. With a weight
 * of 0, or no call, the slot counts as done and adds no gradient and no average. */
pace_status pace_backward(pace_job *job, double loss, double weight);

/* Adds the gradient of the batch's mean loss, or a buffer's new value, in the segment's type. Add
 * each as soon as it is known: on the CPU, the last slot's leave while the rest is computed. */
pace_status pace_add(pace_job *job, uint32_t segment, const void *data);

/* The same for `count` rows of a sparse segment, in any order and with repeats. */
pace_status pace_add_rows(pace_job *job, uint32_t segment, size_t count, const uint64_t *rows,
                          const void *data);

/* Gives a gathered segment up to 256 MiB from the host's memory, at most once in a batch. They
 * count whenever the batch does, whatever its weight. It needs sync mode, and no `stream`. */
pace_status pace_add_bytes(pace_job *job, uint32_t segment, const void *data, size_t size);

/* Takes back what the batch has added, as after a backward pass that has failed half-way. The loop
 * gives it again, perhaps after some earlier slots that had been added up with it. */
pace_status pace_batch_retract(pace_job *job);

/* These work from the end of the inner loop until the next step. */
pace_status pace_step_result(pace_job *job, pace_result *result);

/* Writes the segment's combined value. If no slot added to it, a gradient is zeros and a buffer
 * is left as it is. A sparse gradient is written out whole. `touched` may be NULL. */
pace_status pace_read(pace_job *job, uint32_t segment, void *data, bool *touched);

/* Sets `*count` to the number of touched rows, and writes the first `capacity`, in rising order. */
pace_status pace_read_rows(pace_job *job, uint32_t segment, size_t capacity, uint64_t *rows,
                           void *data, size_t *count);

/* Finds the first batch from `*slot` on that has added bytes, and sets `*slot` to its own. Returns
 * PACE_END if there is none. `*data` may be unaligned, and is valid until the next step. */
pace_status pace_read_bytes(pace_job *job, uint32_t segment, uint32_t *slot, const void **data,
                            size_t *size);

/* Leaves the loop, as to evaluate: the other workers take this one's slots at once. The next
 * pace_next_step() catches up and rejoins. After the inner loop, `applied` says whether the result
 * has been applied to the state. If not, and from inside the inner loop, the step comes again.
 * Unless the state is manual, this goes on to pace_job_secure(). */
pace_status pace_job_leave(pace_job *job, bool applied);

/* After pace_job_leave(): copies the state for a checkpoint, unless a worker that is still in the
 * loop has it. In async mode it is first replaced with the servers' newest. Then the program may
 * change its state and exit. If there is no memory for the copy, an event says so, and a job that
 * ends without the steps fails. */
pace_status pace_job_secure(pace_job *job);

/* For a program that leaves the loop on an error, which may have cut an update short. Call it
 * before pace_job_leave() or pace_job_secure(). In sync mode the copy that those make then becomes
 * a checkpoint only if this process exits with status 0. It holds until the next pace_next_step().
 */
pace_status pace_job_withhold(pace_job *job);

/* Leaves for good, before the program exits. If no other worker has the newest state, this waits
 * until that is in a checkpoint. If the last result has been applied, say so first, with
 * pace_job_leave(). */
pace_status pace_job_depart(pace_job *job);

/* Says that the program scales its loss, and skips an update whose gradients overflow. Those are
 * then not reported as faults. */
pace_status pace_job_expect_overflows(pace_job *job);

/* ---- Tables: many tensors in one call ----
 *
 * On a GPU each of these takes a fixed number of launches, and the host waits for none. */

typedef struct pace_table {
    size_t size;
    const uint32_t *segments; /* Dense ones, in rising order. */
    void *const *data;        /* For each. All are in the host's memory, or all in the GPU's. */
    uint64_t count;
} pace_table;
#define PACE_TABLE_INIT                                                                            \
    {                                                                                              \
        .size = sizeof(pace_table)                                                                 \
    }

/* pace_backward() for a loss that is still being computed on the GPU. */
pace_status pace_backward_on_gpu(pace_job *job, const double *loss, double weight);

/* pace_add() for each whose `data` is not NULL. */
pace_status pace_add_table(pace_job *job, const pace_table *table);

/* pace_read() for each whose `data` is not NULL, and that some batch has added to. */
pace_status pace_read_table(pace_job *job, const pace_table *table);

/* Gives a checksum of each tensor on the host, or 0 for NULL. It shows whether a gradient has
 * changed since it was added. */
pace_status pace_table_checksums(pace_job *job, const pace_table *table, uint64_t *checksums);

/* For buffers that a forward pass changes in place. The first copies their values, once a step has
 * begun. At the end of each batch, the second adds those that differ from that copy, and the third
 * puts the copy back. All take the same segments. */
pace_status pace_buffers_keep(pace_job *job, const pace_table *table);
pace_status pace_buffers_add_changes(pace_job *job, const pace_table *table);
pace_status pace_buffers_restore(pace_job *job, const pace_table *table);

typedef struct pace_buffer pace_buffer;

/* After the inner loop, without a GPU: lends the memory in which batches are added up, which is
 * idle until the next one. So the result can be read into it at no cost in memory. It has at least
 * `size` bytes. While it is lent, the job takes other memory.
 *
 * pace_buffer_data() gives its address. pace_buffer_give_back() ends the loan and keeps that
 * address mapped, since it is likely to be lent again. pace_buffer_free() ends both. */
pace_status pace_job_lend(pace_job *job, size_t size, pace_buffer **buffer);
void pace_buffer_give_back(pace_buffer *buffer);

/* ---- A worker's own stream ---- */

/* How many batches of this worker's rank have counted, in all its starts. Ask after each
 * pace_next_step(), and give the batch of that number. A program that never asks is refused when it
 * would train on a batch again. */
uint64_t pace_job_position(pace_job *job);

/* Says that this worker's stream has no batch at its position. Keep looping: the worker follows
 * until every stream has run dry, which finishes the job. Call it between steps, or before a step's
 * first batch. PACE_AGAIN means that this step is taken back: call pace_next_step() next. */
pace_status pace_job_run_dry(pace_job *job);

/* A mark is this many bytes that are kept with a rank's position, such as an offset in a file. That
 * is 3,072 for up to 64 ranks, and never fewer than 144. */
size_t pace_job_mark_size(const pace_job *job);

/* The mark becomes the rank's when this worker's next batch counts. */
pace_status pace_job_set_mark(pace_job *job, const void *mark);

/* Gives any rank's mark, which is zeros at first. In async mode another rank's may be torn. */
pace_status pace_job_read_mark(pace_job *job, uint32_t rank, void *mark);

/* Gives this worker up, since its stream cannot go on from its position. Returns PACE_MISMATCH. */
pace_status pace_job_refuse(pace_job *job, const char *reason);

/* ---- Sharded streams ----
 *
 * Each slot has a reader, with the slot's number. A batch is that reader's next `count` samples, or
 * as many as it has left:
 *
 *     for (uint32_t n = 0; n < batch.count &&
 *          pace_reader_locate(job, batch.epoch, batch.slot, batch.offset + n, &at) == PACE_OK;) {
 *         bool found = read_sample(at.shard, at.sample, &samples[n], &length);
 *         pace_shard_report(job, at.shard, found ? at.sample + 1 : length, !found);
 *         n += found;
 *     }
 *
 * The library keeps the lengths of the shards in the state, and works out every position from them.
 * So a shard must give the same samples each time. */

typedef struct pace_position {
    size_t size;
    uint32_t reader;
    uint32_t part;   /* Which of the reader's shards in this epoch it is, from 0. */
    uint64_t offset; /* The samples that the reader has had in the epoch. */
    uint64_t shard;
    uint64_t sample; /* Its number in the shard, which may prove to end before it. */
    uint64_t stride; /* So many readers take turns in this shard. */
    uint64_t length; /* Of the shard, or UINT64_MAX while nobody has seen its end. */
    uint64_t seen;   /* The samples that it is known to have. */
} pace_position;
#define PACE_POSITION_INIT                                                                         \
    {                                                                                              \
        .size = sizeof(pace_position)                                                              \
    }

/* Finds the sample that a reader takes after `offset` others. PACE_END if it has no more. */
pace_status pace_reader_locate(pace_job *job, uint64_t epoch, uint32_t reader, uint64_t offset,
                               pace_position *position);

/* Gives the reader's first sample in one of its shards, with an `offset` of 0, so that they can be
 * read ahead of time. PACE_END past its last. */
pace_status pace_reader_shard(pace_job *job, uint64_t epoch, uint32_t reader, uint32_t part,
                              pace_position *position);

/* Says that a shard has at least this many samples, or with `is_whole` exactly so many. If that
 * contradicts an earlier report, of any worker, the job fails. */
pace_status pace_shard_report(pace_job *job, uint64_t shard, uint64_t samples, bool is_whole);

/* After PACE_READ_AHEAD: whether the first epoch has another step depends on this sample. Look for
 * it, and report. In sync mode, to look one sample past each batch spares every worker this. */
pace_status pace_reader_wanted(pace_job *job, pace_position *position);

/* ---- Optimizers, and async mode ----
 *
 *     while (pace_next_step(job, &step) == PACE_OK) {
 *         ...                                 // the inner loop
 *         adam.lr = pace_lr_cosine(step.number, pace_job_total_steps(job), 0.001, 0);
 *         pace_optimizer_set(job, 0, &adam);
 *         pace_update(job);
 *     }
 *
 * A program that leaves its updates to the library also runs with `--mode async`. There servers
 * keep the parameters, and one worker runs each step, in no fixed order. */

bool pace_job_is_async(const pace_job *job);

/* They are PyTorch's, as are their settings. A sparse segment has only its touched rows updated. */
typedef enum pace_method {
    PACE_SGD,         /* With a momentum, it has one moment. */
    PACE_ADAM,        /* Two moments: the mean, and the mean of the squares. */
    PACE_ADAMW,       /* Adam, whose weight decay does not pass through the moments. */
    PACE_ADAGRAD,     /* One moment: the sum of the squares. */
    PACE_SPARSE_ADAM, /* Adam, but `epsilon` is added before the correction for bias. */
} pace_method;

typedef struct pace_optimizer {
    size_t size;
    pace_method method;
    bool nesterov, maximize;
    uint8_t reserved[2];
    double lr, weight_decay;
    double momentum, dampening; /* SGD */
    double beta1, beta2;        /* Adam */
    double epsilon;             /* Adam and Adagrad */
    double lr_decay;            /* Adagrad */
} pace_optimizer;
#define PACE_OPTIMIZER_INIT                                                                        \
    {                                                                                              \
        .size = sizeof(pace_optimizer), .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8              \
    }

/* Sets a group's optimizer for the next updates. Groups are numbered from 0, without gaps. */
pace_status pace_optimizer_set(pace_job *job, uint32_t group, const pace_optimizer *optimizer);

/* The group of a parameter that is never updated. */
#define PACE_NO_GROUP UINT32_MAX

typedef struct pace_parameter {
    size_t size;
    void *values; /* In the segment's type. */
    /* As many as its optimizer has, each with the shape of the values, and zeroed at the start.
     * Doubles for PACE_F64, and else floats. */
    void *moments[2];
    int64_t *updates; /* Counts them. NULL if every step has one. */
    uint32_t group;   /* Only for a gradient's segment. */
    uint32_t reserved;
} pace_parameter;
#define PACE_PARAMETER_INIT                                                                        \
    {                                                                                              \
        .size = sizeof(pace_parameter)                                                             \
    }

/* Says where the values of a segment are: weights, a buffer or a constant. Call it before the first
 * step, and again if they move. Add the same memory to the state, for checkpoints.
 *
 * In async mode the state may hold nothing else. The library then writes the values inside
 * pace_next_step() and pace_update(), and the rest only to save it, and at the end. */
pace_status pace_parameter_set(pace_job *job, uint32_t segment, const pace_parameter *parameter);

/* Between the inner loop and the update, these put a gradient, such as a clipped one, in the place
 * of the step's. Further calls add to it. With NULL the segment gets no update. */
pace_status pace_write(pace_job *job, uint32_t segment, const void *data);
pace_status pace_write_rows(pace_job *job, uint32_t segment, size_t count, const uint64_t *rows,
                            const void *data);

/* After the inner loop: updates each parameter that has a gradient, and each buffer that has a new
 * value. A PACE_TOTAL is added to its values. A step without this call counts, and changes nothing.
 *
 * In async mode it waits until the servers have the update, and brings their latest weights. Then
 * pace_step_result() says `counted`, or `discarded` if the step has to be computed again. In sync
 * mode the parameters must be in the host's memory. */
pace_status pace_update(pace_job *job);

/* Learning rates by a step's number. The first two go from `first` at step 0 to `last` at `steps`,
 * and stay there. */
double pace_lr_polynomial(uint64_t step, uint64_t steps, double first, double last, double power);
double pace_lr_cosine(uint64_t step, uint64_t steps, double first, double last);

/* `rates[i]` below `boundaries[i]`, which rise, and `rates[count]` from the last of them on. */
double pace_lr_piecewise(uint64_t step, size_t count, const uint64_t *boundaries,
                         const double *rates);

/* A factor for any rate. It rises in a line from `first` at step 0 to 1 at `steps`. */
double pace_lr_warmup(uint64_t step, uint64_t steps, double first);

/* ---- Local steps ----
 *
 * With `--local-steps`, a step's result has only this node's slots, and the nodes merge their
 * values now and then. Give every segment that has values to pace_parameter_set(). The program may
 * still update them itself. The library reads them in any call that waits, and writes them in
 * pace_next_step() and in the calls that merge. */

/* 0 without local steps. */
uint32_t pace_job_local_steps(const pace_job *job);

/* After the step's update: waits until this worker has the values that all nodes share. Every
 * worker calls it in the same steps. A map and leaving the loop do it too. Without local steps it
 * does nothing. */
pace_status pace_merge(pace_job *job);

/* Says that the program has changed weights other than by its update, as by pruning. The next merge
 * is then a plain mean. A change between pace_merge() and the next step is found without this. */
pace_status pace_job_note_edit(pace_job *job);

/* ---- Maps: work that the workers share between steps ----
 *
 *     pace_map_begin(job, calls);
 *     while (pace_map_next(job, &index) == PACE_OK)
 *         pace_map_put(job, &(double){evaluate(index)}, sizeof(double));
 *     pace_map_get(job, 0, &value, &size);    // every call's value, on every worker
 *
 * Every worker begins the same maps at the same points, anywhere but in the inner loop. A call
 * whose worker is lost is run again, and a worker that is catching up gets the recorded values. */

/* At most 65,536 calls, whose values have at most 4 MiB together. */
pace_status pace_map_begin(pace_job *job, uint32_t calls);

/* The same for a map that some workers may leave out. Maps are the same one if they have the same
 * name, and are begun in the same step or after the end. With `on_leader`, other workers get the
 * first call only if the leader is lost, or is late by ten times the patience, or by 60 times after
 * the end.
 */
pace_status pace_map_begin_named(pace_job *job, const char *name, uint32_t calls, bool on_leader);

/* Gives this worker's next call. After the last it waits for all values, and returns PACE_END. */
pace_status pace_map_next(pace_job *job, uint32_t *index);

/* Appends to the current call's value, which starts empty. */
pace_status pace_map_put(pace_job *job, const void *data, size_t size);

/* `*data` is aligned to 8 bytes, and valid until the next map. `size` may be NULL. */
pace_status pace_map_get(pace_job *job, uint32_t index, const void **data, size_t *size);

/* ---- Objects: values that are too large for a map ----
 *
 * A call puts its value as an object, and gives the map its id, which is two numbers. The bytes
 * stay in the node's memory, and go straight to each worker that gets them. Both calls wait, need
 * sync mode, and return PACE_END if they cannot be done. The object must then be computed where it
 * is needed.
 */

/* A node keeps the objects of its two latest series, until it has the result of another step. Give
 * each map's objects a series of their own. */
pace_status pace_object_put(pace_job *job, uint64_t series, const void *data, size_t size,
                            uint64_t *id);

/* `*data` is valid until the next put or get. */
pace_status pace_object_get(pace_job *job, const uint64_t *id, const void **data, size_t *size);

/* ---- Groups: operations among fixed ranks, without the loop ----
 *
 *     pace_allreduce(group, gradient, gradient, count, PACE_F32, PACE_MEAN, &task);
 *     ...                                     // it goes on meanwhile
 *     pace_task_wait(task, PACE_FOREVER);
 *     pace_task_free(task);
 *
 * Every rank of a group starts the same operations in the same order, apart from sends and
 * receives. If they differ, the group fails with an error that shows both calls. It does not heal
 * as a job does: when a rank dies, every task fails and names it, and all workers are restarted.
 *
 * Different groups may be used from different threads, and a task from any. */

typedef struct pace_group pace_group;
typedef struct pace_task pace_task;

/* A mean is for floats, and the last three for integers and booleans. */
typedef enum pace_op {
    PACE_SUM,
    PACE_MEAN,
    PACE_MIN,
    PACE_MAX,
    PACE_PRODUCT,
    PACE_AND,
    PACE_OR,
    PACE_XOR,
} pace_op;

/* As a time-out. */
#define PACE_FOREVER (-1)

#define PACE_ANY_RANK UINT32_MAX

/* The group of all workers. It waits for nobody. A worker makes one, and any others as its subsets.
 * Sets `*group` on failure too, unless memory has run out. */
pace_status pace_group_new(pace_group **group);

/* The group whose rank i is rank `ranks[i]` of `parent`, with the parent's settings. Only those
 * ranks call it, and it waits for nobody. An error is the parent's. */
pace_status pace_group_subset(pace_group *parent, const uint32_t *ranks, uint32_t count,
                              pace_group **subset);

/* Leaves the group, as exiting with status 0 does. The others' sums and barriers go on without this
 * rank, and their means divide by the ranks that took part. What needs it fails. After an error,
 * abort first. Accepts NULL. */
void pace_group_free(pace_group *group);

/* Fails the group on every rank, with this reason. It must still be freed. */
void pace_group_abort(pace_group *group, const char *reason);

/* Why the last call on it failed. Accepts NULL. */
const char *pace_group_error(const pace_group *group);

uint32_t pace_group_rank(const pace_group *group);
uint32_t pace_group_size(const pace_group *group);

/* If not 0, later operations' endless waits return PACE_AGAIN after this long, as for signals. */
void pace_group_set_wait_ms(pace_group *group, uint32_t wait_ms);

/* Later operations' pointers may be in this GPU's memory, or with -1 only in the host's. It starts
 * as pace_gpu(). All of a worker's groups use one GPU. */
pace_status pace_group_set_gpu(pace_group *group, int gpu);

/* The cudaStream_t in whose order later operations read and write the GPU's memory, if that is not
 * the default one. It must last until every group and task is freed. */
void pace_group_set_stream(pace_group *group, void *stream);

/* Each of these starts an operation, and sets `*task`, to NULL on failure. With 256 tasks in
 * flight, it first waits for one of them.
 *
 * `in` has been read when the call returns, and may overlap `out`. `out` is written by the time
 * that pace_task_wait() returns PACE_OK, and must last until then, or until the task is freed. It
 * may be NULL: see pace_task_data(). `count` is the elements that one rank gives to another, so
 * those of all ranks together are a block of `count` for each. */
pace_status pace_allreduce(pace_group *group, const void *in, void *out, size_t count,
                           pace_dtype dtype, pace_op op, pace_task **task);

/* Only the root has an `out`. */
pace_status pace_reduce(pace_group *group, const void *in, void *out, size_t count,
                        pace_dtype dtype, pace_op op, uint32_t root, pace_task **task);

/* `in` has a block for each rank, which gets the combination of everyone's blocks for it. */
pace_status pace_reduce_scatter(pace_group *group, const void *in, void *out, size_t count,
                                pace_dtype dtype, pace_op op, pace_task **task);

/* `data` is the root's `in`, and the others' `out`. */
pace_status pace_broadcast(pace_group *group, void *data, size_t count, pace_dtype dtype,
                           uint32_t root, pace_task **task);

/* `out` has a block from each rank. In a gather, only the root's. */
pace_status pace_allgather(pace_group *group, const void *in, void *out, size_t count,
                           pace_dtype dtype, pace_task **task);
pace_status pace_gather(pace_group *group, const void *in, void *out, size_t count,
                        pace_dtype dtype, uint32_t root, pace_task **task);

/* Only the root has an `in`, with a block for each rank. */
pace_status pace_scatter(pace_group *group, const void *in, void *out, size_t count,
                         pace_dtype dtype, uint32_t root, pace_task **task);

/* `in` has a block for each rank, and `out` one from each. In the second, each has its own count.
 */
pace_status pace_alltoall(pace_group *group, const void *in, void *out, size_t count,
                          pace_dtype dtype, pace_task **task);
pace_status pace_alltoallv(pace_group *group, const void *in, const uint64_t *in_counts, void *out,
                           const uint64_t *out_counts, pace_dtype dtype, pace_task **task);

pace_status pace_barrier(pace_group *group, pace_task **task);

/* A send is done when it has been received. It goes to the earliest receive with its tag, from its
 * rank or PACE_ANY_RANK, whose count and type must be the same. */
pace_status pace_send(pace_group *group, const void *in, size_t count, pace_dtype dtype,
                      uint32_t to, uint32_t tag, pace_task **task);
pace_status pace_receive(pace_group *group, void *out, size_t count, pace_dtype dtype,
                         uint32_t from, uint32_t tag, pace_task **task);

/* PACE_AGAIN if it is not done in time, and perhaps on a signal. A time-out of 0 only tests it. */
pace_status pace_task_wait(pace_task *task, int timeout_ms);

/* Why it has failed, or "". Accepts NULL. */
const char *pace_task_error(const pace_task *task);

/* The result of a task without an `out`, once it is done, which saves a copy. It is in the host's
 * memory, is read-only, and lives as long as the task. NULL if it is empty. */
const void *pace_task_data(const pace_task *task);

/* The rank from which a receive has come, once it is done. */
uint32_t pace_task_source(const pace_task *task);

/* Accepts NULL. An unfinished operation goes on for the other ranks. */
void pace_task_free(pace_task *task);

/* Zeroed shared memory. An `in` that lies inside it is not copied, and so must not change until its
 * task is done. It serves all of the worker's groups. */
pace_status pace_buffer_new(pace_group *group, size_t bytes, pace_buffer **buffer);
void *pace_buffer_data(pace_buffer *buffer);
void pace_buffer_free(pace_buffer *buffer); /* Accepts NULL. */

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
