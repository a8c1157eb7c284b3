/* job.h: struct pace_job, and the helpers that the public job calls share. */
#ifndef PACE_WORKER_API_JOB_H
#define PACE_WORKER_API_JOB_H

#include "worker/api/text_set.h"
#include "worker/io/broker_client.h"
#include "worker/io/prefault.h"
#include "worker/loop/standalone.h"

struct pace_job {
    pace_options options;
    struct spec spec;
    struct description description;
    size_t described_bytes;
    struct arena *arena; /* For the spec's names and shapes, and the description's texts. */
    struct text_set segment_names;
    const char *name;
    struct device *device; /* NULL without a GPU. */
    struct state state;
    struct loop loop;
    struct broker_client broker_client;
    struct standalone standalone;
    struct prefault prefault, copy_prefault;
    uint64_t *indices, *peeked;
    struct logbook *logbook; /* NULL until the first metric. */
    bool started;
    bool in_batch;
    size_t mapped_bytes; /* The size of this worker's values in the current map. */
    atomic_bool preempted;
    bool retiring;     /* The broker has been told that this worker is about to end. */
    pace_status asked; /* A status such as PACE_SAVE_STATE, while the caller is doing that. */
    uint64_t polling_since_us; /* 0 unless the loop's last action was LOOP_POLL. */
    uint64_t slot_began_us, slots_us, slots_timed; /* In this step. */
    bool gpu_is_behind; /* It is still at the last pass, whose time runs on. */
    uint64_t result_at_ms, trim_at_ms;
    pace_status failure;
    struct error error;
};

/* PACE_OK if the job can be used. */
pace_status job_check(pace_job *job);

/* job_check(), and then opens the GPU that the worker was given, if that is yet to be done. */
pace_status job_open_gpu(pace_job *job);

/* job_open_gpu(), and then connects to the broker if that is yet to be done. */
pace_status job_start(pace_job *job);

/* The same for a worker that will wait for a step, and so may be sent a state. */
pace_status job_start_for_step(pace_job *job);

/* Room for the samples of any pass. */
size_t job_most_indices(const struct spec *spec);

/* Runs the loop's state machine, and does its I/O, until the caller has something to do. */
pace_status job_drive(pace_job *job, enum loop_action (*next)(struct loop *),
                      enum loop_action *next_action);

/* Sends the loop's outbox. Without `flush`, the write is left for the next wait. */
pace_status job_send(pace_job *job, bool flush);

/* Takes a message from the broker if there is one, without waiting. */
pace_status job_receive(pace_job *job);

/* Adds the time since the last call, or since the pass began, to that of this step's passes. */
void job_time_passes(pace_job *job);

/* Puts the logged metrics into the outbox. */
void job_queue_metrics(pace_job *job);

enum segment_form { DENSE, SPARSE, EITHER };

/* job_check(), and then that a batch is open. The second also checks that it has a weight, and that
 * the segment can be added to. */
pace_status job_check_in_batch(pace_job *job);
pace_status job_check_addition(pace_job *job, uint32_t segment, enum segment_form segment_form,
                               bool lacks_data);

/* job_check(), and then that the inner loop has ended. The second also checks that the step has had
 * no update yet. */
pace_status job_check_result(pace_job *job);
pace_status job_check_updatable(pace_job *job);
pace_status job_check_segment(pace_job *job, uint32_t segment, enum segment_form segment_form,
                              bool lacks_data);

/* Adds the program's arguments and the job's length to the description, and sorts it. */
pace_status job_finish_description(pace_job *job);

/* Checks that the parameter servers can hold all of the state. */
pace_status job_check_async(pace_job *job);

/* Checks that a merge can reach all the weights. */
pace_status job_check_local(pace_job *job);

/* With local steps: ends the open step, and merges. It may have to be repeated. */
pace_status job_merge_to_leave(pace_job *job, bool applied);

/* Fails the whole job with this worker's error, since a restart would go on with other samples. */
pace_status job_fail_on_data(pace_job *job);

/* Gives this worker up, with the job's error as the reason. */
pace_status job_refuse(pace_job *job);

/* Refuses a worker whose own stream is not at its rank's position. */
pace_status job_check_position(pace_job *job);

/* Aborts the NCCL communicator, if there is one. It works on a job that has failed, too. */
void job_quit_nccl_comm(pace_job *job);

/* Makes `status`, which `job->error` describes, the answer to every later call. */
pace_status job_settle(pace_job *job, pace_status status);

#define JOB_FAIL(job, status, ...) (error_set(&(job)->error, __VA_ARGS__), job_settle(job, status))

/* Copy between our struct and the caller's, which starts with its size and may be from another
 * version. Fields that only one side knows must be zero. */
pace_status job_take_struct(pace_job *job, void *ours, size_t size, const void *theirs);
pace_status job_give_struct(pace_job *job, const void *ours, size_t size, void *theirs);

#endif
