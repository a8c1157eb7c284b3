/* state.h: what a broker keeps for each worker: its process, and its session in the step loop. */
#ifndef PACE_BROKER_WORKERS_STATE_H
#define PACE_BROKER_WORKERS_STATE_H

#include "broker/checkpoint/state.h"
#include "broker/collective/state.h"
#include "broker/monitor/state.h"
#include "broker/ps/state.h"
#include "broker/replica/state.h"
#include "broker/sync/state.h"
#include "broker/transport/ack_queue.h"
#include "common/proto/time_series.h"

/* A worker's process, over all its starts. */
struct process {
    uint32_t pid, starts, failures;
    uint32_t starts_in_generation;
    uint32_t idle_deaths;        /* Deaths in a row, each before it had applied a step. */
    uint64_t step;               /* The last step that it applied. */
    bool has_had_error;          /* It has died of an error of its own, in the step `failed_in`. */
    uint64_t commits, failed_in; /* As in struct worker_heartbeat. */
    /* The lowest head since its last start. Steps up to it are only replayed. */
    uint64_t lowest_head;
    bool has_stepped, was_admitted; /* Since its last start. */
    bool running, gone, failed, refused;
    bool told_to_end;
    bool released; /* It was preempted, and has been let go. */
    bool hung;     /* It has been killed because it hung. */
    /* It has been killed because it was stuck in NCCL's abort, or held others there. */
    bool stuck_in_abort;
    bool starts_over;  /* It has been killed because the job goes back to step 0. */
    bool only_saves;   /* It had gone, and has been restarted only to save the servers' state. */
    bool has_old_rank; /* It has been killed because its rank or its world size has changed. */
    bool rereads; /* It has been killed because steps with its stream's last batches are undone. */
    uint32_t rank, world_size;       /* Of its last start. */
    struct stream_end stream_end;    /* As its last session left it. */
    struct state_version left_state; /* Its state when its channel closed. */
    struct position last_seen;       /* Where it was in the loop when its channel closed. */
    uint64_t started_at_ms, start_at_ms, signal_at_ms;
    uint64_t startup_ms; /* How long its last start took, up to admission. */
    char *error, *late_error;
    bool must_finish; /* As in struct worker_heartbeat. */
    struct startup_error startup_error;
    /* After such an error it is not restarted before this time, unless another worker gets on. */
    uint64_t held_until_ms;
};

/* A worker's request about a map, until it is answered. */
struct map_request {
    struct message *ask;
    bool heard; /* The coordinator has the request's value, so repeats leave that out. */
    uint64_t repeat_at_ms, pause_ms;
};

struct mode_ops;

/* A worker's session in the step loop. All of it is zeroed when the worker's channel closes. */
struct session {
    const struct mode_ops *mode; /* NULL until the HELLO. */
    struct message *hello;
    uint64_t digest;           /* Of the spec in the HELLO. */
    uint64_t applicant_digest; /* Of that with its description. */
    bool admitted, ended;
    uint64_t length;                     /* As in its LENGTH, or 0. */
    bool thaws;                          /* It has sent a THAW. */
    bool away, dry, retiring, departing; /* As in struct liveness. */
    struct state_version dry_at;         /* The state in which it ran dry. */
    struct stop stop;
    struct progress progress; /* As the worker last told it. */
    bool busy; /* The broker has been waiting for the worker since `quiet_since_ms`. */
    uint64_t quiet_since_ms;
    bool is_overdue; /* It has outlasted the patience, and has said nothing since. */
    struct map_request map_request;
    struct replica replica;
    struct object_wait object_wait;
    struct save_orders saves;
    struct sync_session sync;
    struct ps_client ps_client;
};

struct worker {
    char *name;
    uint32_t index;
    uint32_t start;      /* Counts its sessions. */
    bool completed, led; /* This process was told that the job is complete, and that it leads. */
    struct acceptance acceptance; /* It outlasts a restart, which then needs no coordinator. */
    struct process process;
    struct session session;
    struct withheld_copy withheld;
    struct backoff backoff;
    struct group_session group_session;
    struct usage usage;
};

/* As in struct generation_facts and struct first_failure. */
struct generation_state {
    uint32_t number, failures;
    bool fixed, over;
    char *first_failure;
    uint64_t first_failure_at_ms;
    bool external, final, follows;
    struct ranking ranking;           /* Workers are started once it is settled. */
    struct message *rank_table_reply; /* The last heartbeat reply that had a rank table. */
    uint64_t rank_table_digest;
};

struct pending_metrics {
    struct series_list gathered;
    struct ack_queue sent; /* At most one struct series_list, which is not yet acknowledged. */
};

/* What the node knows of all its workers together. */
struct workers_state {
    /* The last admitted HELLO, which keeps the spec while no worker runs. */
    struct message *admitted_hello;
    uint64_t saver_step; /* As in the heartbeat. */
    struct pending_metrics metrics;
};

#endif
