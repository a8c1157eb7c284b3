/* state.h: all that the coordinator's state machine knows. */
#ifndef PACE_COORD_STATE_H
#define PACE_COORD_STATE_H

#include "common/proto/time_series.h"
#include "common/util/text.h"
#include "coord/coord.h"

/* How long to wait for what is probably coming: a starting worker, or a silent node with state. */
enum { LONG_DEADLINE_MS = 60000 };

/* A step that takes so much longer than twice the usual has stalled. */
enum { STALL_MS = 2000 };

enum { MAX_COPY_TASKS = 16 };

/* A node that has died is usually back this soon, with its copies. */
enum { ABSENCE_GRACE_MS = 10000 };

/* The status lists this many of the nodes that have gone. */
enum { DEPARTED_SHOWN = 8 };

/* What a node has been told to do about copies of shares. */
struct tasks {
    struct copy_task copy_tasks[MAX_COPY_TASKS];
    uint32_t copy_tasks_count;
    uint64_t told; /* A digest of those in its last heartbeat reply. */
    struct {
        struct save_id id;
        uint64_t at_ms;
        bool due; /* In the round that is under way. */
    } manifests[STORAGE_KINDS];
};

struct node {
    char name[MAX_NODE_NAME + 1];
    uint64_t incarnation;
    enum node_state state;
    struct message *message;
    const struct heartbeat *heartbeat; /* A zeroed one until it has reported to this coordinator. */
    uint64_t last_heartbeat_ms;
    uint64_t answered_ms, plan_sent_ms;
    uint64_t sent_at_ms;  /* That report may have waited for us. */
    uint64_t heard_at_ms; /* The last report that showed that it hears us too. */
    uint64_t hung_up_ms;  /* When its connection closed, or 0 if it has been heard since. */
    uint64_t events_acked, metrics_acked;
    bool had_slots; /* It had slots in the last plan with a base, and may still have that state. */
    struct range ranks;
    bool ranked; /* Until then, `ranks` are those of its last start. */
    bool drain, dismissed;
    bool handed_on; /* It is draining, and no share would go with it. */
    uint64_t stock; /* A digest of its storages. */
    bool warned_of_foreign;
    struct tasks tasks;
    bool excluded; /* For its broken links. */
    uint32_t exclusions;
    uint64_t excluded_until_ms;
    uint8_t outvoted[MAX_NODE_WORKERS]; /* How often each one's state has differed from most. */
    uint32_t outvoted_under[MAX_NODE_WORKERS]; /* The plan, when that was last found. */
    bool reloads[MAX_NODE_WORKERS];            /* With the next plan, since its state differs. */
    uint8_t agreements[MAX_NODE_WORKERS]; /* At how many steps all have had each one's very bits. */
    uint8_t shown[MAX_NODE_WORKERS];      /* One more than each one's last stored state. */
    uint16_t slowness[MAX_NODE_WORKERS], slowness_before[MAX_NODE_WORKERS]; /* 0 for the usual. */
};

/* Every change of plan goes through these in turn. */
enum phase {
    PHASE_STEADY,
    PHASE_PREPARING, /* A new number is being stored. */
    PHASE_FENCING,   /* The brokers are answering. */
    PHASE_STORING,   /* The plan is being stored. */
};

/* Why a plan stops short of the job's end, until that state has been saved. */
enum pause {
    NO_PAUSE,
    PAUSE_TO_LEAVE,      /* Those who have the state are about to go. */
    PAUSE_BEFORE_POISON, /* The next step may crash all who have it. */
};

struct owned_plan {
    struct plan plan;
    struct arena *arena;
    enum pause pause;
    bool exhausted; /* It stops because every stream has run dry. */
    uint64_t announced_at_ms;
};

/* The workers' own errors in one slot. */
struct failure_count {
    uint64_t step;
    uint32_t slot, count;
    uint64_t node; /* On which they all were, or 0. */
    char *first_error;
};

struct poison {
    struct failure_count *slots;
    uint32_t slots_count;
    uint64_t presave_step; /* To be saved before it is run again, or NEVER. */
    uint64_t lost_at;      /* The step at which every copy of the state was last lost. */
};

/* One worker's fingerprint in a comparison. */
struct vote {
    uint64_t node; /* An incarnation. */
    uint32_t worker, holder;
    uint32_t variant;
};

/* What some workers have, to the bit. */
struct variant {
    struct message *heartbeat; /* Holds the fingerprint. */
    const struct fingerprint *fingerprint;
};

/* The fingerprints of one state. */
struct comparison {
    struct check_order order;
    struct vote *votes;
    uint32_t votes_count;
    struct variant *variants;
    uint32_t variants_count;
    uint64_t judge_at_ms; /* While its variants wait for a verdict. Otherwise 0. */
    bool strict;          /* Its voters are known to round alike. */
    bool corrupt;         /* They differ by more than rounding, or are not finite. */
    struct comparison *prev, *next;
};

struct drift {
    struct comparison *comparisons; /* Oldest first. */
    uint64_t together_at; /* A step since which the replicas may have rounded differently. */
    uint64_t copied_at, copied_at_ms; /* When they were last brought together. */
    bool mixed;                       /* That has been needed. */
    uint64_t agreed_at; /* The last step that counts among the workers' `agreements`. */
    bool told_of_modes;
};

/* Why the job has gone back to a checkpoint of its own accord, and what it then looks for. */
struct rollback {
    struct recheck recheck;
    uint64_t began_ms;
    uint32_t fruitless;          /* Since the last checkpoint. */
    uint32_t not_finite;         /* In this run. */
    uint64_t first_bad_gradient; /* One more than its step, since the last checkpoint. Or 0. */
};

/* See takeover.c. */
struct recovery {
    uint32_t known_plan;    /* The highest number that the record or a node has told of. */
    uint32_t recorded_plan; /* Up to this one, the lineage says which states stand. */
    uint64_t asked_until_ms;
    bool closed; /* This coordinator has chosen a base. */
};

/* What the database held when this run began. It is stored again until the run has trained. */
struct former {
    struct arena *arena; /* NULL once it is no longer needed. */
    struct record record;
};

struct open_map;

struct maps {
    struct open_map *open;
    struct message *kept; /* MAPPED, oldest first. */
    uint32_t kept_count;
    uint64_t kept_bytes;
};

/* What a record held, of the things that are told to brokers. */
struct stored {
    uint64_t revision;
    uint64_t spec_digest;
    struct keep keep; /* Without its earlier series. */
};

/* A holding, and whose it is. It has no flaw's text. */
struct copy {
    struct stored_copy stored_copy;
    uint64_t incarnation;
    enum storage_kind storage;
};

struct copies {
    struct copy *items;
    uint32_t items_count;
};

/* What the last round over all checkpoints found. */
struct replication {
    uint64_t due_ms;
    uint64_t
        saving;     /* The highest step whose shares are all on their way to the disks, or NEVER. */
    uint64_t stuck; /* The same, but no disk takes them. */
    bool repairing, closed;
    bool searched;         /* Every folder in reach has been. */
    bool lacks_shared_dir; /* The newest checkpoint does. */
};

struct schedule {
    uint64_t due_ms;
    uint64_t owed;    /* A checkpoint of at least this step is wanted, or NEVER. */
    uint64_t every;   /* A multiple of the option, while the disks cannot keep up with that. */
    uint32_t in_time; /* Checkpoints since it last changed. */
};

struct shared_dir {
    uint64_t writer; /* An incarnation, or 0. */
    uint64_t healthy_at_ms;
    uint64_t term;
};

/* What clients have asked for, and until when. */
struct leases {
    struct save_id pin;
    uint64_t pinned_until_ms;
    uint64_t verification, verifying_until_ms;
};

struct import {
    struct save_id asked, matched; /* The checkpoint whose manifest is compared with the workers. */
    uint64_t ask_at_ms, began_ms;
    char *waiting_for;
};

struct streams {
    bool idle; /* Every worker in the loop has run dry. */
    uint64_t idle_since_ms;
    struct error awaited; /* The name of one that has not. */
    bool exhausted;       /* And none is waited for. */
};

/* As in struct generation_facts. */
struct generation_state {
    uint32_t number, failures;
    bool fixed, over;
    uint64_t over_at_ms;
    char *broken;
    char *node_failure; /* What a node has done that ends the round, and is no worker's fault. */
};

enum { RATE_SAMPLES = 20, MAX_STOP_CLIENTS = 16, MAX_PREVIOUS_RUNS = 64 };

struct rate_sample {
    uint64_t at_ms, step;
};

/* See goodput.c. */
struct goodput {
    bool running, closed;
    bool resuming, stalled;   /* The stretch that is open, and the last. */
    uint64_t step, at_ms;     /* The last known end of a step. */
    double total_ms, lost_ms; /* Until then. */
    double usual_ms, usual_steps;
    uint64_t stretches;
};

struct fault {
    bool open;
    uint64_t since_ms; /* When it was opened, or closed without a cause. */
    uint32_t causes, generation;
    struct error cause, node, worker;
    bool slots_moved, shards_moved;
    uint64_t back_to, lost_steps;
    double lost_ms;
};

struct balance {
    uint64_t look_at_ms, changed_at_ms;
    uint64_t uneven_since_ms, uneven_since_step; /* The first is 0 while no deal is much better. */
    uint32_t changes;
    uint32_t trial_holders;   /* At the last change, which is judged with as many. */
    uint64_t step_to_beat_us; /* 0 once it has been. */
};

/* What every heartbeat reply has, and takes a look at all nodes to work out. */
struct reply_cache {
    bool fresh;
    uint64_t patience_ms, staleness, rank_table_digest;
};

struct history_recorder {
    struct series_list series_list;
    uint64_t store_at_ms;
    bool warned;
};

struct coord {
    struct job_options options;
    uint32_t pid;
    struct outbox *outbox;
    uint64_t now_ms, wake_at_ms;
    uint64_t advanced_ms;
    struct reply_cache reply_cache;

    struct record record; /* Its members and status are filled in when it is stored. */
    struct state_version starts[LINEAGE_MAX];
    uint64_t previous_runs[MAX_PREVIOUS_RUNS];
    uint64_t random;
    struct arena *spec_arena;
    uint64_t spec_digest; /* 0 until this run has settled on a spec. */
    struct stored stored, storing;
    bool store_in_flight;

    struct node *nodes; /* By name. */
    uint32_t nodes_count;
    struct node archive;
    uint32_t world_size;
    struct generation_state generation;

    enum phase phase;
    uint64_t phase_revision, change_began_ms;
    uint32_t fence;
    struct owned_plan current, next;
    bool must_change;
    char *waiting_for;     /* What holds up the change. */
    uint32_t told_wait_of; /* The last change for which an event has said that. */

    bool started, trained;
    uint64_t first_admitted_ms;
    bool stopping, signalled;
    uint64_t stop_at; /* Where a worker has first asked for that, or 0. */
    uint64_t stop_clients[MAX_STOP_CLIENTS];
    uint32_t stop_clients_count;
    enum job_state outcome;
    bool ends_with_state; /* The newest checkpoint is the final state. */
    char *reason, *first_error;
    char *failure_after_stop; /* Why the job is to fail once it has saved. */
    bool closing, exited;

    struct copies copy_index; /* Sorted by shares_compare(). */
    struct replication replication;
    struct schedule schedule;
    struct shared_dir shared_dir;
    bool shared_dir_is_settled;     /* Whether nodes share it. */
    uint64_t shared_dir_doubted_ms; /* Since they seem not to, or 0. */

    struct leases leases;
    struct import import;
    uint64_t resume_from; /* The step that the next base is to have, or 0. */
    char *database_problem;

    struct drift drift;
    struct rollback rollback;
    struct recovery recovery;
    struct former former;
    struct poison poison;
    struct maps maps;
    struct streams streams;
    struct balance balance;
    uint64_t swap_step; /* In which a follower last took over from a sole holder, and how often. */
    uint32_t swaps;
    uint64_t connectivity_due_ms;
    uint64_t link_awaited_for, link_awaited_since_ms; /* A step whose results are beyond it. */
    uint64_t saver_seen_ms; /* When a stop in async mode last had a worker to save it. */
    uint64_t saver_node;    /* The incarnation that is to start a worker for that, or 0. */

    uint64_t started_at_ms, ended_at_ms;
    uint64_t departed_nodes;                  /* That have been forgotten. */
    uint64_t furthest_head, furthest_applied; /* Of the states that the job now rests on. */
    uint64_t redoing_from; /* The step that it has gone back to, until it has done one. Or NEVER. */
    uint64_t left_at;      /* The step whose state a worker last had as it left the loop. */
    uint64_t head, head_moved_ms;
    struct progress progress;
    struct commit_log staleness_log; /* Only its era, state and ages. It outlasts the servers. */
    uint64_t last_staleness;
    uint64_t progress_told, progress_told_ms;
    struct rate_sample samples[RATE_SAMPLES];
    uint32_t samples_count;
    struct history_recorder history;
    struct goodput goodput;
    struct fault fault;
    uint64_t faults;
    char *first_fault;
};

#endif
