/* control.h: the control plane between brokers and the coordinator: heartbeats, their replies, and
 * plans (numbered views of the membership and the assignment of slots).
 *
 * Both sides state what is true now rather than what has changed. A broker repeats its heartbeat
 * and the coordinator replies, so a lost or repeated message needs no special handling. */
#ifndef PACE_COMMON_PROTO_CONTROL_H
#define PACE_COMMON_PROTO_CONTROL_H

#include "common/proto/fingerprint.h"
#include "common/proto/local.h"
#include "common/proto/metrics.h"
#include "common/proto/ps.h"

enum {
    HEARTBEAT_MS = 200,
    /* A link that is silent for this long is broken. A silent node gets at most this long too. */
    SILENCE_MS = 3000,
    /* The shortest default patience (the straggler timeout), and the factor by which it grows for
     * work that is expected to be slow. */
    LEAST_PATIENCE_MS = 1000,
    LENIENCE = 10,
    /* A follower that is at most this many steps behind has caught up. */
    CLOSE_ENOUGH = 2,
    /* Replicas are compared after steps 1, 2, 4 and so on up to this, and then at its multiples. */
    CHECK_EVERY = 100,
    /* Workers take the memory for a save this long before it. */
    SAVE_WARNING_MS = 2000,
};

enum job_state { JOB_WAITING, JOB_RUNNING, JOB_FINISHED, JOB_STOPPED, JOB_FAILED };
enum worker_state { WORKER_STARTING, WORKER_TRAINING, WORKER_FOLLOWING, WORKER_LEFT, WORKER_DEAD };

/* How a node adds up its workers' contributions. */
enum sum_kind { SUM_SHARED_MEMORY, SUM_ONE_GPU, SUM_NCCL };

enum event_kind {
    EVENT_JOB_STARTED,
    EVENT_JOB_RESUMED,
    EVENT_JOB_STOPPING,
    EVENT_JOB_FINISHED,
    EVENT_JOB_STOPPED,
    EVENT_JOB_FAILED,
    EVENT_PLAN,
    EVENT_STATE_LOST,
    EVENT_COORDINATOR_RESTARTED,
    EVENT_NODE_JOINED,
    EVENT_NODE_LOST,
    EVENT_NODE_LEFT,
    EVENT_WORKER_DIED,
    EVENT_WORKER_LEFT,
    EVENT_WORKER_REFUSED,
    EVENT_WORKER_JOINED,
    EVENT_SLOTS_MOVED,
    EVENT_CHECKPOINT,
    EVENT_CHECKPOINT_PROBLEM,
    EVENT_WORKER_BENCHED,
    EVENT_NODE_EXCLUDED,
    EVENT_NODE_REFUSED,
    EVENT_GRADIENT_NOT_FINITE,
    EVENT_REPLICA_DRIFT,
    EVENT_WARNING,
    EVENT_CHECKPOINT_REPAIRED,
    EVENT_NCCL_READY,
    EVENT_NCCL_FAILED,
    EVENT_WORKERS_RESTARTED,
    EVENT_SHARDS_MOVED,
    EVENT_PROGRESS,
    EVENT_FAULT,
    EVENT_SLOTS_BALANCED,
    EVENT_CHANGES_ACCEPTED,
};

extern const char *const job_state_names[], *const worker_state_names[],
                                                *const event_kind_names[], *const sum_kind_names[];

enum log_level { LEVEL_INFO, LEVEL_WARNING, LEVEL_ERROR };

enum log_level event_level(enum event_kind kind);

static inline bool job_has_ended(enum job_state state)
{
    return state >= JOB_FINISHED;
}

/* An incarnation names one start of a node: its folder's random id, then a count of starts. */
enum { INCARNATION_START_BITS = 24 };

static inline bool same_folder(uint64_t incarnation, uint64_t other)
{
    return incarnation >> INCARNATION_START_BITS == other >> INCARNATION_START_BITS;
}

/* How far a worker's own loop has come. */
struct progress {
    struct state_version state;
    double loss, lr;
    uint64_t slot_ns; /* The mean time for a slot in the last step, or 0. */
    bool cold; /* Its buffer for a copy of the state is not prefaulted, so a copy would be slow. */
    uint64_t epoch; /* Of a sharded stream. */
    bool seeks;     /* After a restart, its own stream would go on from its position. */
    /* With local steps: how many it has done since `state`, and whether it differs from that. */
    uint64_t ahead;
    bool is_unmerged;
};

static inline uint64_t progress_step(const struct progress *progress)
{
    return progress->state.step + progress->ahead;
}

/* The ranks of a node's workers among all that were started. The world size is 0 until settled. */
struct ranking {
    struct range ranks;
    uint32_t world_size;
    bool late; /* Workers have come to the step loop, so one that starts now cannot meet them. */
    /* Each rank has a stream, so a worker that was started with another rank must end. A node with
     * a world size of 0 is then a spare. */
    bool has_streams;
};

/* A generation is one start of all workers. Only a job of fixed ranks has more than one; see
 * coord/membership/generation.h. Brokers repeat these facts, so the coordinator need not store
 * them. */
struct generation_facts {
    uint32_t number;
    uint32_t failures;  /* Earlier generations that a worker's own error has ended. */
    bool fixed;         /* A worker has opened a group, or uses MASTER_PORT. */
    bool over;          /* Every worker is to end, and none to start. */
    const char *broken; /* Why groups can complete nothing more. */
};

/* The first death among a node's workers in a generation. */
struct first_failure {
    const char *text;
    uint64_t age_ms;
    bool external; /* It or another was killed from outside. */
    bool final;    /* It or another has been given up. */
    bool follows;  /* Its node had already heard of a failure elsewhere. */
};

struct rank_table_node {
    const char *name, *address;
    uint64_t incarnation;
    struct range ranks;
};

/* Which nodes have the ranks of a generation, ordered by first rank. There may be gaps and
 * overlaps. */
struct rank_table {
    uint32_t generation, world_size;
    uint32_t master_port; /* On the first node. */
    struct rank_table_node *nodes;
    uint32_t nodes_count;
};

/* A worker's oldest group operation in flight, once it has lasted a while. */
struct group_wait {
    const char *operation;
    const char *awaited; /* Workers' names. If there are none, the data is on its way. */
    uint64_t ms;
};

/* Where a worker is in its loop. */
struct position {
    bool in_step, in_slot;
    uint64_t step;
    struct range slots; /* Of its pass. */
};

/* Something that happened on a node. Heartbeats repeat it until it is acknowledged. */
struct node_event {
    uint64_t number;
    enum event_kind kind;
    const char *worker, *text;
    /* Where a worker failed by its own error, and that error. */
    struct position blamed;
    const char *error;
    /* For a death: the worker's end and last output, without what was done about it. */
    const char *cause;
};

/* What the coordinator needs to detect a straggler, and to know who can be given slots. */
struct liveness {
    bool away;         /* It has left the loop, and may come back. */
    bool resting;      /* It lost its slots too recently to get new ones. */
    bool retiring;     /* It is about to be ended, and waits until no work would go with it. */
    bool departing;    /* Like `retiring`, but its loop is over: it can save, but not replay. */
    bool dry;          /* Its stream has no more batches. */
    bool awaited;      /* The node lacks its contribution, or its share of the last state. */
    bool has_grace;    /* It is at its first slots, copying a state, or aborting NCCL. */
    bool reducing;     /* It is in NCCL, where it may be waiting for another. */
    uint64_t quiet_ms; /* How long it has had work to do and sent nothing. */
    uint64_t done_ms;  /* How long it has been since it was last awaited. */
    uint64_t pace_ms;  /* How long it has lately taken to deliver. 0 until it has. */
    uint64_t slot_ns;  /* How long a slot has lately taken it. 0 until that is known. */
};

/* An error of a worker's own, in its first start and before it had done a step. */
struct startup_error {
    uint64_t digest; /* Equal for workers that have hit the same error. 0 for none. */
    struct position where;
};

/* A rank whose stream has run dry, or whose program has left for good. */
struct stream_end {
    bool is_reached;
    struct state_version at; /* The first state that holds its last batch, or a later one. */
};

struct worker_heartbeat {
    uint32_t start; /* Counts the times that it has come to the step loop. */
    uint32_t pid, restarts;
    bool on_gpu;
    uint32_t gpu; /* The GPU's number, if `on_gpu`. */
    enum worker_state state;
    bool gone;     /* Its process has ended and will not be started again. */
    bool admitted; /* It is in the step loop, with the job's spec. */
    bool ready;    /* It has caught up, or never will unless the job waits for it. */
    bool led;      /* It has been told that the job is complete, as the leader. */
    bool attached; /* Its channel for the step loop is open. */
    struct liveness liveness;
    uint64_t securing; /* The serial of its open request; see struct secure. */
    /* The version of a copy that is saved only if the worker exits with status 0. */
    struct state_version withheld;
    /* It is leaving the loop, and has yet to send its state's fingerprint. */
    bool owes_fingerprint;
    bool awaits_servers;        /* It is leaving the loop, and needs their state to save it. */
    struct state_version holds; /* Its state, once it has applied what it has been given. */
    struct state_version applied;
    uint64_t step;
    uint64_t length; /* As in its LENGTH, or 0. */
    struct stream_end stream_end;
    bool seeks;             /* As in struct progress. */
    bool thaws;             /* It has a gradient for a frozen segment. */
    uint64_t commits;       /* In async mode, over all its starts. */
    bool has_failed;        /* It has failed by its own error. */
    uint64_t failed_in;     /* The step of its last such failure. */
    const char *error;      /* Its first error of its own. */
    const char *late_error; /* An error of its own after it was given the final state. */
    bool must_finish;       /* It has said so, and has yet to exit with status 0. */
    struct startup_error startup_error;
    struct group_wait wait;
    struct workload workload;
    struct local_progress local;
    bool needs_snapshot; /* No result log leads on from the state that it holds. */
};

/* A broker of the plan from which this one has heard nothing lately, or nothing yet. */
struct silent_peer {
    uint64_t incarnation, silent_ms;
};

enum download_kind {
    DOWNLOAD_STATE, /* For a worker that waits for it. */
    DOWNLOAD_COPY,  /* Of a share, for the node's disk. */
};

extern const char *const download_kind_names[];

/* A large transfer that a node is receiving, or trying to. */
struct download {
    enum download_kind kind;
    uint64_t from;           /* An incarnation, or 0. */
    uint64_t received, size; /* The size is 0 until it is known. */
    uint64_t stalled_ms;     /* Since it last made progress. */
    const char *problem;
};

/* A result in a node's log. */
struct logged {
    struct state_version version;
    uint64_t parent_step;
};

struct heartbeat {
    uint64_t number; /* Rises with each heartbeat. */
    const char *name, *address;
    uint64_t token; /* What its bulk listener asks for in place of the key, or 0. */
    uint32_t pid, checkpoint_pid;
    uint32_t fenced;        /* It completes nothing more under plans below this. */
    uint32_t plan;          /* The last plan that it took up. */
    enum job_state outcome; /* The outcome that this plan stated. */
    const char *reason;
    uint64_t head;        /* The most steps that it knows to be complete. */
    uint64_t head_age_ms; /* The time since `head` last rose. */
    uint64_t clock_ms;    /* The node's own clock. */
    struct progress progress;
    bool wants_stop, draining, exiting;
    uint64_t stop_at;    /* Where a worker has first asked for the job to stop, or 0. */
    bool stop_is_final;  /* As in struct stop. */
    const char *failure; /* Why a worker has failed the job. */
    bool deaf;           /* It has long heard nothing from the coordinator. */
    enum sum_kind sum;
    struct ranking ranking;
    struct generation_facts generation;
    struct first_failure first_failure;
    bool idle;           /* No worker's process is running. */
    bool grouped;        /* Groups are in use, and so need links. */
    uint64_t rank_table; /* The digest of the rank table that it has. */
    uint32_t master_port;
    struct silent_peer *silent_peers;
    uint32_t silent_peers_count;
    struct worker_heartbeat *workers;
    uint32_t workers_count;
    /* Its result log, sent only while it is fenced. */
    struct logged *logged;
    uint32_t logged_count;
    /* Indexed by storage kind. Only the shared dir's writer sends that one. */
    struct inventory *storages;
    uint32_t storages_count;
    uint64_t writer_choice; /* Under which it has scanned the shared dir; see the reply. */
    uint32_t skipped_save;  /* The last plan under which it skipped a save. */
    uint32_t lagged_save;   /* The last plan under which it did so because saves come too often. */
    struct node_event *node_events;
    uint32_t node_events_count;
    struct server_heartbeat server;
    struct metric_batch metric_batch;
    struct traffic traffic;
    struct download *downloads;
    uint32_t downloads_count;
    struct fingerprint *fingerprints; /* Those that the coordinator has yet to answer. */
    uint32_t fingerprints_count;
    const char *save_problem; /* Why its last share could not be copied. */
    /* What it sees of the marks with `mark_token`. */
    enum shared_dir_visibility shared_dir_visibility;
    uint64_t mark_token, mark_age_ms;
    uint64_t round_trip_ms; /* To the coordinator. */
    uint64_t saver_step;    /* The last `saver_step` of a heartbeat reply that it has acted on. */
};

/* What a program is told of the job's first start, before it has made its own job. */
struct job_beginning {
    struct first_start first_start; /* It has no workers until the coordinator can tell. */
    bool is_fixed;                  /* It is from the job's spec, and no longer a proposal. */
    bool has_begun;                 /* The job is under way, or has a checkpoint. */
};

extern const struct schema job_beginning_schema;

/* The coordinator's answer to a heartbeat: all that this broker should know. */
struct heartbeat_reply {
    uint64_t answers; /* The number of that heartbeat. */
    uint32_t fence;
    uint64_t spec_digest; /* Workers with this spec are admitted. */
    uint64_t events_acked, metrics_acked;
    uint32_t max_restarts;
    uint32_t threads; /* For each worker, in exact mode. */
    struct ranking ranking;
    struct generation_facts generation;
    struct rank_table rank_table; /* It has no nodes unless the heartbeat's digest differed. */
    uint64_t patience_ms, hang_timeout_ms;
    bool async;
    struct job_beginning beginning;
    bool may_merge; /* Whether a worker's `merge_slots` takes effect. */
    bool wire_bf16; /* Gradients travel as bfloat16. */
    bool nccl_bf16; /* NCCL adds them as bfloat16. */
    uint64_t staleness;
    struct keep keep;
    struct copy_task *copy_tasks; /* Most urgent first. */
    uint32_t copy_tasks_count;
    const char *shared_dir; /* Its path, sent only to the node that is to be its writer. */
    const char *bucket;     /* The same for every node, if it is in a bucket. */
    uint64_t writer_choice; /* Changes whenever a writer is chosen. 0 until then. */
    uint64_t verification;  /* Every copy is checked again when this changes. */
    bool is_verifying;      /* A client waits for that. */
    bool drain, dismissed;
    bool name_taken, full;
    uint64_t rejected_job_id;    /* The heartbeat's job id, if that is not the coordinator's. */
    uint64_t coordinator;        /* Changes with each start of the coordinator. */
    uint64_t resumed_from;       /* As in struct manifest_info. */
    struct shared_dir_mark mark; /* No path unless the node is to leave one. */
    uint64_t head;               /* The job's head, if this node has the latest plan. */
    uint64_t archive;            /* The incarnation of the ARCHIVE_NAME node, or 0. */
    uint64_t saver_step; /* If not 0, a worker is to be started only to save the servers' state. */
    bool has_settings;   /* The job's description is not empty. */
    bool led_elsewhere;  /* For rank 0's node: the job is under way on another node's worker. */
    struct origin origin;
    bool save_is_near;   /* The time for a checkpoint is about to come. */
    uint64_t silence_ms; /* If this coordinator is silent for so long, another may take over. */
    bool cannot_store;   /* It cannot write the record. */
    uint32_t local_steps;
    uint32_t holders_ready; /* A plan that `awaits_holders`, if they all have its base. */
};

struct refusal {
    uint64_t digest; /* Of a struct applicant. */
    const char *reason;
};

struct plan_worker {
    uint32_t start;
    struct range slots;
    uint32_t share;   /* Its share of each checkpoint, if below the plan's `shares`. */
    bool init_source; /* Its initial state becomes the job's. */
    bool leader;
    bool benched;  /* It lost its slots to this plan for being late. */
    bool released; /* It asked to retire, and may go. */
    bool reloads;  /* Its state is not quite the job's, so it is to take a copy. */
    bool given_up; /* Its state has differed too often. */
};

struct plan_node {
    const char *name, *address;
    uint64_t incarnation;
    bool owner;     /* It owns some chunks of each step's allreduce, and sums them. */
    bool has_state; /* A joiner can ask it for a copy of the state. */
    bool excluded;  /* It takes no part in steps, and only tests its links. */
    struct plan_worker *workers;
    uint32_t workers_count;
    struct plan_shard shard;
    uint64_t token; /* As in its heartbeat. */
};

struct source_share {
    struct share_file file;
    uint64_t holder;   /* An incarnation, or 0. */
    bool is_in_bucket; /* The only copy is there, so each node downloads it itself. */
};

/* The checkpoint to load, when the plan's base is one. */
struct source {
    struct save_id id;
    struct source_share *shares;
    uint32_t shares_count;
};

/* Extra replica checks after a rollback, to see whether the fault comes again. */
struct recheck {
    uint64_t compare_at;  /* The whole state is compared here, unless it is 0. */
    uint64_t watch_until; /* The weights are checked after each step up to here. */
    struct range focus;   /* As in struct check_order. */
};

struct plan {
    uint32_t number;
    struct state_version base; /* The recovery point. There is no state if its plan is 0. */
    struct lineage lineage;
    struct source source;
    uint64_t run_id;     /* The run id for saves under this plan. */
    uint64_t stop_at;    /* No step starts from this state, which is saved. */
    uint64_t save_at;    /* This state is saved too. */
    uint64_t save_every; /* 0 for never. */
    uint32_t slots, shares;
    uint64_t asked_stop_at; /* Brokers keep these two for a coordinator that restarts. */
    bool stop_is_final;
    bool exact, stopping;
    bool accepts_changes; /* This start may differ from the one that made the base. */
    struct table table;
    struct plan_node *nodes;
    uint32_t nodes_count;
    enum job_state outcome;
    const char *reason;
    struct servers_plan servers_plan;
    struct recheck recheck;
    uint32_t holders; /* The number of workers with slots. */
    struct passes passes;
    bool thawed; /* `table` has room for the frozen segments too. */
    struct local_plan local;
};

static inline bool plan_has_local_steps(const struct plan *plan)
{
    return plan->local.steps > 0;
}

static inline bool plan_has_servers(const struct plan *plan)
{
    return plan->servers_plan.sequencer != 0;
}

/* Whether the plan's servers start empty, and wait for the init source to give them the base. */
static inline bool plan_initializes_servers(const struct plan *plan)
{
    return plan_has_servers(plan) && plan->servers_plan.commit_log.init_plan == plan->number;
}

extern const struct schema range_schema, table_schema, progress_schema, position_schema,
    heartbeat_schema, rank_table_schema, heartbeat_reply_schema, refusal_schema, plan_schema;

/* A node's name may be a folder's and is shown in logs: letters, digits, '.', '_' and '-'. */
bool node_name_is_valid(const char *name);

/* The slots of all the node's workers, which are consecutive. */
struct range plan_node_slots(const struct plan_node *node);

/* NULL if the node is not in the plan. */
const struct plan_node *plan_find_node(const struct plan *plan, uint64_t incarnation);

/* Whether the slots and counts of an untrusted plan add up. */
bool plan_is_valid(const struct plan *plan);

#endif
