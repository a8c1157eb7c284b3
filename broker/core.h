/* core.h: the broker's state, and what the files of its state machine offer each other. */
#ifndef PACE_BROKER_CORE_H
#define PACE_BROKER_CORE_H

#include "broker/allreduce/allreduce.h"
#include "broker/broker.h"
#include "broker/ps/state.h"
#include "broker/replica/result_log.h"
#include "broker/transport/transfer.h"
#include "common/proto/time_series.h"

/* A worker's process, over all its starts. */
struct process {
    uint32_t pid, starts, failures;
    uint32_t starts_in_generation;
    uint32_t idle_deaths;           /* In a row, each before it had applied a step. */
    uint64_t step;                  /* The last that it applied. */
    uint64_t commits, failed_in;    /* As in the report. */
    uint64_t lowest_head;           /* Since its last start. Steps up to it are only replayed. */
    bool has_stepped, was_admitted; /* Since its last start. */
    bool running, gone, failed, refused;
    bool told_to_end;
    bool released;             /* It was preempted, and has been let go. */
    bool hung;                 /* It has been killed for that. */
    bool stuck_in_abort;       /* Likewise, or for keeping others there. */
    bool starts_over;          /* It has been killed because the job goes back to step 0. */
    bool only_saves;           /* It had gone, and has been started to save the servers' state. */
    struct position last_seen; /* When its link closed. */
    uint64_t started_at_ms, start_at_ms, signal_at_ms;
    uint64_t startup_ms; /* From its start to its admission, the last time. */
    char *error, *late_error;
};

/* How a follower's catching up goes. */
struct lag_tracker {
    uint64_t since_ms, lag; /* When the lag was last measured, and what it was. */
    bool copied;            /* It has had a copy of the state. */
};

enum { SLOT_TIMES = 7 };

/* The times from which liveness is judged. */
struct timers {
    bool busy; /* It has had something to do since `quiet_since_ms`. */
    uint64_t quiet_since_ms, assigned_at_ms, done_at_ms, pace_ms;
    struct assign done;           /* What it had last delivered in full, at `done_at_ms`. */
    uint64_t slot_us[SLOT_TIMES]; /* Of its last steps with slots, in a ring. */
    uint64_t timed_steps;
};

/* A worker's question about a map, until it has its answer. */
struct map_request {
    struct message *ask;
    bool heard; /* The coordinator has the value in it. */
    uint64_t repeat_at_ms, pause_ms;
};

/* A worker's place in the node's NCCL communicator. */
struct nccl_rank {
    uint32_t nccl_comm, rank;
    bool joined, reducing, aborting;
    bool fatal;
    uint32_t offered; /* Of the slots that it has delivered, those that the NCCL communicator may
                         yet lose. */
    uint32_t host_chunks; /* That it has yet to give. */
    uint32_t
        communicator; /* The NCCL communicator whose communicator it has, which may be disbanded. */
    uint32_t unfinished; /* What its peers had yet to do of the abort at `aborting_since_ms`. */
    uint64_t aborting_since_ms;
};

/* A worker's place in the step loop. Zeroed whenever its link closes. */
struct session {
    struct message *hello;
    uint64_t digest;
    bool admitted, ended;
    bool away, dry, retiring, departing;
    struct stop stop;
    bool has_had_state;
    /* Its state once it has obeyed what it has been sent. */
    struct state_version given;
    /* The same while that stands. Otherwise its plan is 0. */
    struct state_version holds;
    struct progress progress;
    bool loading;
    /* While it needs a copy of the state: the step from which results are being kept for it. */
    uint64_t needs_from;
    bool needs_snapshot; /* It has a state, but no log reaches back to it. */
    bool ready;
    struct lag_tracker lag_tracker;
    struct assign assigned;
    uint32_t delivered; /* Slots of that assignment. */
    struct save_id saved;
    uint32_t snapshots;               /* That it has been asked for, and has not given. */
    bool copying;                     /* One of them is for a joiner. */
    uint64_t warm_by_ms;              /* Until then it makes room for such a copy. */
    struct check_order check_ordered; /* The last. */
    uint64_t suspect_step;           /* Whose state follows a gradient that was not finite, or 0. */
    struct state_version not_finite; /* The last state whose weights were not. */
    uint64_t securing, securing_since_ms; /* As in the report. */
    bool withholds;                       /* As in struct secure. */
    bool has_verdict, must_save;          /* From the coordinator, on that. */
    uint64_t fingerprint_until_ms; /* While it owes one on leaving: how long that is awaited. */
    uint64_t
        exit_save_until_ms; /* While it owes a parting save: until when that holds others up. */
    struct timers timers;
    struct map_request map_request;
    struct nccl_rank nccl_rank;
    /* In async mode it gets its weights from the servers, except as a init source and at the end.
     */
    bool served;
    uint32_t initialized_under; /* The last plan whose base it has been asked for. */
    struct ps_client ps_client;
};

/* Keeps a worker that has lost its slots from getting others too soon. */
struct backoff {
    uint64_t step;  /* In which it lost them, or NEVER. */
    uint32_t times; /* That it was late, without a long good spell between. */
    uint64_t until_ms, wait_ms;
};

/* How many groups of some ranks a worker has opened. */
struct open_count {
    uint64_t digest, count;
};

/* A worker's place in the groups of a round. */
struct group_session {
    uint32_t channel; /* Changes when its link closes. */
    bool connected;
    bool orphaned; /* The link has closed, and how the process has ended is not yet known. */
    uint64_t orphaned_at_ms;
    bool departed, missed; /* It has exited with status 0; an operation has done without it. */
    uint32_t groups, tasks;
    struct open_count *open_counts;
    uint32_t open_counts_count;
    uint64_t stuck_in, ask_at_ms; /* A task, or 0. */
    uint64_t accepts; /* Of others' sends, and its own calls: whatever may free a peer. */
};

struct worker {
    char *name;
    uint32_t index;
    uint32_t start;      /* Counts its job links. */
    bool completed, led; /* This process was told that the job is complete, and that it leads. */
    struct process process;
    struct session session;
    struct message *withheld; /* A SNAPSHOT that waits for the process's exit status. */
    struct backoff backoff;
    struct group_session group_session;
    struct usage usage;
};

/* A whole state, as one snapshot or as the shares of a checkpoint. */
struct state_copy {
    struct state_version version;
    struct span shares[MAX_SHARES]; /* These hold references. */
    uint32_t shares_count;
    uint64_t used_at_ms;
};

/* Asks peers in turn for one thing. */
struct peer_scan {
    struct transfer transfer;
    uint32_t turn, refusals;
    uint64_t resume_at_ms;
};

struct catch_up {
    struct peer_scan result, state;
    struct save_id loading; /* The checkpoint whose shares `partial` has so far. */
    struct state_copy partial;

    uint64_t unanswered_since_ms; /* When a share was first asked for in vain, or 0. */
    uint64_t moved_at_ms;         /* When a worker last got closer to a state. 0 if none waits. */
    struct error problem;         /* What has kept it from that since. May be empty. */
    uint64_t goal, goal_since_ms; /* The job's head at some moment, which results are to reach. */
    uint64_t outrun_until_ms;
    uint64_t refused_step; /* The last whose result no peer had, in this plan. */
};

/* A share in memory: one that a worker here has copied, or that has been asked of a storage. */
struct open_share {
    struct share_id id;
    struct span data; /* None until it has been read. */
    uint64_t used_at_ms;
    struct open_share *prev, *next;
};

/* What a checkpoint service has been asked, and has not answered. */
struct storage_request {
    enum message_type type;
    struct share_id id;
    uint64_t bytes;
    struct storage_request *prev, *next;
};

/* A checkpoint service, over all its starts. */
struct storage {
    enum storage_kind kind;
    char *path; /* Of the shared dir, while this node keeps it. */
    uint64_t term;
    uint32_t pid;
    bool started, dying; /* Until the news of its exit. */
    uint64_t start_at_ms, stat_check_at_ms, busy_since_ms;
    uint32_t hangs, deaths;
    struct message *inventory;
    struct storage_request *requests;
    uint64_t pruned_for, verification;
    char *problem, *last_told;
    enum message_type problem_with;
    uint64_t rest_ms, rest_until_ms; /* After a failure, it is given nothing to write. */
};

struct saves {
    struct open_share *pending; /* From the workers. They stay until they are committed. */
    struct open_share *read;
    struct save_id failed;  /* The last for which there was no memory. */
    struct save_id decided; /* The last save that was due, and whether it was skipped. */
    bool skipping;
    uint32_t skipped, lagged; /* As in the report. */
    char *problem;            /* The same. */
};

/* A FINGERPRINT for the coordinator. */
struct kept_fingerprint {
    struct message *message;
    uint64_t first_heartbeat; /* That had it, or 0. */
    struct kept_fingerprint *prev, *next;
};

struct exit_save {
    struct state_version state,
        tried;   /* Of the last that was copied, and that was answered at all. */
    bool untold; /* The operator has yet to hear of it. */
    uint64_t ask_at_ms;
};

/* The node's mark in the --checkpoint-dir; see struct shared_dir_mark. */
struct own_mark {
    char *path; /* While the file may be there. */
    uint64_t token;
    enum shared_dir_visibility visibility;
    uint64_t look_at_ms, seen_at_ms;
};

struct copy_tasks {
    struct transfer transfer;
    uint32_t turn;
    uint64_t resume_at_ms, failing_since_ms;
};

struct ready_part {
    struct nccl_part part;
    struct span rows; /* Holds a reference. */
};

struct nccl_comm {
    uint32_t number, last_number; /* The first is 0 while there is none. */
    uint32_t size, joined;
    bool named, formed;
    uint64_t since_ms; /* When it began its round. Before it has formed, the step `seen_head`. */
    uint64_t seen_head, join_ms, waited_ms; /* The time that it has to form, and has had. */
    uint64_t form_at_ms, pause_ms;

    struct state_version chosen_for; /* The step and plan that `chosen` is to add up. */
    uint32_t chosen;
    struct ready_part *offers; /* Under the current plan. */
    uint32_t offers_count, offered;
    bool in_reduce;
    uint32_t reduce_plan, reduces, timeouts;
    uint64_t reduce_ms; /* That the last one took. */
};

/* As in struct generation_facts and struct first_failure. */
struct generation_state {
    uint32_t number, failures;
    bool fixed, over;
    char *broken, *first_failure;
    uint64_t first_failure_at_ms;
    bool external, final, follows;
    struct message *rank_table_reply; /* The last that had a rank table. */
    uint64_t rank_table_digest;
    bool missed_packets; /* Perhaps of a rank table that has yet to come. */
};

struct world;

enum { MAX_NODE_EVENTS = 64 };

/* One name too many gets through, so that the coordinator can warn of it. */
#define NO_METRICS ((struct series_list){.most_points = 32, .most_logged = MAX_METRICS + 1})

struct pending_metrics {
    struct series_list sent, gathered;
    uint64_t number; /* Of the first. */
};

/* To the coordinator. */
struct round_trip {
    uint64_t ms;                    /* 0 until it is known. */
    uint64_t heartbeat, sent_at_ms; /* The one that is being timed, or 0. */
};

struct broker {
    struct broker_config config;
    struct outbox *outbox;
    uint64_t now_ms, now_us, wake_at_ms;
    struct pool results, scratch, states;
    uint64_t trim_at_ms;
    struct worker *workers;
    uint32_t workers_count;

    struct message *reply_message, *plan_message;
    const struct heartbeat_reply *last_reply; /* Both are zeroed ones until the first arrives. */
    const struct plan *plan;
    struct ranking ranking; /* Workers are started once it is settled. */
    uint64_t keep_digest;   /* Of the heartbeat reply's. */
    uint32_t fenced;
    uint64_t heard_at_ms, redial_at_ms, heartbeat_at_ms, heartbeats;
    struct round_trip round_trip;
    bool said_waiting;
    uint64_t name_taken_since_ms;
    struct node_event node_events[MAX_NODE_EVENTS];
    uint32_t node_events_count;
    uint64_t node_events_made;

    struct links links, relayed;
    struct upload *uploads;
    struct message *from_newer_plans;
    uint64_t newer_bytes;
    struct comm *steps; /* NULL while frozen. */
    struct nccl_comm nccl_comm;
    struct log result_log;
    uint64_t head;
    uint64_t job_ended_at_ms;
    struct progress progress;
    struct state_copy copy;
    struct pending_metrics metric_batch;
    struct timeline timeline;
    uint64_t copy_ordered_at_ms;
    char *copy_problem; /* Why the last could not be made. */
    uint64_t copy_failed_at_ms;
    uint64_t tickets;
    struct catch_up catch_up;
    struct storage storages[STORAGE_KINDS];
    struct saves saves;
    struct kept_fingerprint *checks;
    struct exit_save exit_save;
    uint64_t saver_step;            /* As in the report. */
    struct message *admitted_hello; /* The last. It has the spec, also while no worker runs. */
    struct own_mark mark;
    struct copy_tasks copy_tasks;
    struct generation_state generation;
    struct async async;
    struct world *world; /* NULL until a group is opened. */

    bool wants_stop, draining;
    bool wrong_job;       /* The coordinator runs another job. */
    bool plan_is_foreign; /* Its plan, which has no base, is from before it took up this job. */
    uint64_t stop_at;
    uint64_t leave_at_ms; /* When it ends its workers, and then itself. */
    bool failed, exited;
};

/* Allreduces of steps are numbered by their plan. Those of groups have odd numbers. */
#define STEP_COMM(plan) (2 * (uint64_t)(plan))

/* broker.c */
bool broker_is_due(struct broker *broker, uint64_t at_ms); /* If not, wakes then. */
bool broker_is_fenced(const struct broker *broker);
bool broker_coord_is_silent(const struct broker *broker);
bool broker_is_excluded(const struct broker *broker);
void broker_fail(struct broker *broker, const char *reason);
void broker_tell(struct broker *broker, const struct worker *worker, enum channel_role role,
                 const struct message *message);
struct comm_resources broker_comm_resources(struct broker *broker);

/* NULL if the plan does not know the worker as it is now. */
const struct plan_worker *broker_planned(const struct broker *broker, const struct worker *worker);

/* heartbeat.c */
void heartbeat_soon(struct broker *broker);
/* The note may be added to, until the next call. NULL in a flood. */
struct node_event *broker_event_note(struct broker *broker, enum event_kind kind,
                                     const struct worker *worker, const char *format, ...)
    PRINTF_LIKE(4, 5);
void forget_acked_events(struct broker *broker, uint64_t taken);
void heartbeat_on_answer(struct broker *broker, uint64_t number);
void heartbeat_send(struct broker *broker);
void broker_tell_coord(struct broker *broker, struct message *message);

/* metrics.c */
void metrics_on_progress(struct broker *broker);
void metrics_add_logged(struct broker *broker, const struct metrics *metrics);
void metrics_on_plan(struct broker *broker); /* Before the head is set to its base. */
struct metric_batch metrics_next_batch(struct broker *broker);

/* supervisor.c: starting, restarting and ending workers. */
void supervisor_on_exit(struct broker *broker, struct worker *worker,
                        const struct broker_event *event);
void supervisor_restart(struct broker *broker, struct worker *worker);
void supervisor_begin_generation(struct worker *worker);
void supervisor_advance(struct broker *broker);
void supervisor_kill_as_hung(struct broker *broker, struct worker *worker);
enum worker_state supervisor_state(const struct broker *broker, const struct worker *worker);

/* step.c: what workers say in the step loop, and the results that come of it. */
void steps_on_message(struct broker *broker, struct worker *worker, struct message *message);
void steps_on_refusal(struct broker *broker, const struct refusal *refusal);
void steps_detach(struct broker *broker, struct worker *worker);
void steps_on_plan(struct broker *broker);
void steps_advance(struct broker *broker);
/* commands.c: the stream of commands to each worker. */
enum {
    RESULT_WINDOW = 4
}; /* Results that a worker may have on loan without having applied them. */
void send_commands(struct broker *broker, struct worker *worker);
void give_result(struct broker *broker, struct worker *worker, const struct logged_result *entry);
void session_end(struct broker *broker, struct worker *worker, enum ending ending,
                 const char *reason);

static inline bool session_is_active(const struct session *session)
{
    return session->admitted && !session->ended;
}

static inline bool session_needs_state(const struct session *session)
{
    return session_is_active(session) && !session->served &&
           (session->holds.plan == 0 || session->needs_snapshot);
}

/* A copy is a whole state of memory, so none is made for a worker that is not taking what it has.
 */
static inline bool session_awaits_state(const struct session *session)
{
    return session_needs_state(session) && !session->away &&
           versions_equal(session->progress.state, session->given);
}

/* Whether it takes its latest assignment, and so may be inside the step after that state. */
static inline bool session_enters_step_after(const struct session *session,
                                             struct state_version state)
{
    return versions_equal(session->assigned.state, state) && !session->dry &&
           !stop_forbids(session->stop, &session->assigned);
}

static inline bool session_was_assigned(const struct session *session,
                                        const struct contribute *what)
{
    return what->plan == session->assigned.plan &&
           versions_equal(what->state, session->assigned.state) &&
           range_contains(session->assigned.slots, what->slots);
}

/* nccl_comm.c: the communicator of the workers on GPUs. */
void nccl_comm_on_event(struct broker *broker, struct worker *worker,
                        const struct nccl_event *news);
void nccl_comm_give_up(struct broker *broker, const struct worker *culprit, const char *cause);
void nccl_comm_advance(struct broker *broker);
enum sum_kind nccl_comm_sum_kind(const struct broker *broker);

static inline bool nccl_comm_has(const struct nccl_comm *nccl_comm, const struct worker *worker)
{
    return nccl_comm->number != 0 && worker->session.nccl_rank.nccl_comm == nccl_comm->number;
}

/* nccl_step.c: its sums. A message that is not a possible one gives false. */
uint32_t nccl_step_choose(struct broker *broker, uint64_t step); /* 0 for shared memory. */
bool nccl_step_on_ready(struct broker *broker, struct worker *worker,
                        const struct message *message);
bool nccl_step_on_host_chunk(struct broker *broker, struct worker *worker,
                             const struct message *message);
void nccl_step_forget(struct nccl_comm *nccl_comm); /* The offers, since their plan is over. */
void nccl_step_withdraw(struct broker *broker);     /* The workers owe them again. */
void nccl_step_advance(struct broker *broker);

/* liveness.c: who keeps up, who is late, and who may have slots. */
void liveness_on_progress(struct worker *worker);
void liveness_on_plan(struct broker *broker, struct worker *worker);
void liveness_on_delivery(struct broker *broker, struct worker *worker); /* Of anything. */
void liveness_advance(struct broker *broker, struct worker *worker);
struct liveness liveness_of(const struct broker *broker, const struct worker *worker);

/* Whether the next move is the worker's. */
bool worker_is_busy(const struct broker *broker, const struct worker *worker);

/* Whether it is in the loop, and has not lately left a command unanswered. */
bool liveness_is_responsive(const struct broker *broker, const struct worker *worker);

/* fingerprints.c: fingerprints of the workers' states. */
struct check_order fingerprints_order(const struct broker *broker, const struct worker *worker,
                                      enum check_kind kind); /* For the state that it holds. */
void fingerprints_ask(struct broker *broker, struct worker *worker, enum check_kind kind);
void fingerprints_ask_if_due(struct broker *broker,
                             struct worker *worker); /* Asks for any that is due. */
void fingerprints_add(struct broker *broker, struct worker *worker, struct message *message);
void fingerprints_on_reply(struct broker *broker, bool new_coordinator);
void fingerprints_describe(struct broker *broker, struct heartbeat *heartbeat);
void fingerprints_clear(struct broker *broker);

/* exit_save.c: saves of the whole state by those who leave. */
bool exit_save_holds_back(const struct broker *broker,
                          const struct worker *worker); /* From steps. */
bool exit_save_owes_fingerprint(const struct broker *broker, const struct session *session);
void exit_save_on_secure(struct broker *broker, struct worker *worker,
                         const struct secure *request);
void exit_save_withhold(struct broker *broker, struct worker *worker, struct message *snapshot);
void exit_save_settle_withheld(struct broker *broker, struct worker *worker, bool accepted);
struct state_version exit_save_withheld(const struct worker *worker); /* Its plan is 0 for none. */
void exit_save_on_verdict(struct broker *broker, const struct secure *verdict);
void exit_save_let_go(struct broker *broker, struct worker *worker); /* In async mode. */
uint64_t locally_saved_step(const struct broker *broker); /* Committed, or copied here. */
bool exit_save_is_done_with(const struct broker *broker, struct share_id id);
bool exit_save_is_safe(const struct broker *broker); /* No step would go with this node. */
bool exit_save_lacks_saver(
    const struct broker *broker); /* In async mode, with no coordinator to ask. */
void exit_save_advance(struct broker *broker);

/* Returns whether it is to be written. */
bool exit_save_on_snapshot(struct broker *broker, struct worker *worker, struct share_id id,
                           bool made);

/* map_proxy.c: between a worker's map and the coordinator. */
void map_proxy_on_ask(struct worker *worker, struct message *message);
void map_proxy_on_answer(struct broker *broker, const struct message *message);
void map_proxy_forget(struct worker *worker);
void map_proxy_advance(struct broker *broker, struct worker *worker);

/* transfers.c: results, states and shares on their way from and to this node. */
void transfers_start(struct broker *broker, struct transfer *transfer, uint64_t peer,
                     struct fetch fetch);
void transfers_drive(struct broker *broker, struct transfer *transfer);
void transfers_on_message(struct broker *broker, struct links *links, struct link *link,
                          const struct message *message);
void transfers_on_relayed(struct broker *broker, const struct message *message);
void transfers_advance(struct broker *broker); /* The uploads. */
void transfers_clear(struct broker *broker);

/* catch_up.c: getting results and states that this node lacks. */
bool catch_up_on_fragment(struct broker *broker, const struct message *message); /* Wants more. */
void catch_up_on_plan(struct broker *broker);
bool catch_up_is_outrun(const struct broker *broker); /* It can only succeed if the job waits. */
bool catch_up_is_loading(const struct broker *broker, struct save_id id);
void catch_up_describe(const struct broker *broker, struct heartbeat *heartbeat);
void catch_up_advance(struct broker *broker);
void catch_up_clear(struct catch_up *catch_up);

/* donor.c: giving them to others. */
void state_copy_clear(struct state_copy *copy);
void donor_keep(struct broker *broker, struct state_version name, struct span snapshot);
bool donor_order_copy(struct broker *broker, uint64_t from_step); /* False if nobody here can. */
struct blob donor_find(struct broker *broker, const struct fetch *fetch);
void donor_on_failure(struct broker *broker, const struct worker *worker, const char *problem);
const char *donor_problem(const struct broker *broker); /* Why it makes no copy, or NULL. */
void donor_advance(struct broker *broker);

/* save.c: when workers copy their shares, and getting those onto the node's disk. */
bool saves_are_due(const struct plan *plan, uint64_t step);
bool saves_decide_to_skip(struct broker *broker, struct save_id id);
void saves_ask_if_due(struct broker *broker, struct worker *worker);
bool saves_await(const struct broker *broker,
                 const struct worker *worker); /* For the last state. */
bool saves_is_skipping(const struct broker *broker, uint64_t step);
void saves_on_snapshot(struct broker *broker, const struct message *message);
uint64_t saves_committed_step(const struct broker *broker);
void saves_on_failure(struct broker *broker, const struct worker *worker,
                      const struct no_snapshot *failure);
void saves_advance(struct broker *broker);

/* share_cache.c: shares in memory, for whoever asks. */
struct open_share *shares_find(struct open_share *list, struct share_id id);
struct open_share *shares_open(struct open_share **list, struct share_id id, struct span data);
void shares_close(struct open_share **list, struct open_share *share);
struct blob shares_read(struct broker *broker, struct share_id id);
void shares_on_read(struct broker *broker, struct share_id id, struct span data); /* Or none. */
struct span shares_in_memory(struct broker *broker, struct share_id id);          /* Or none. */
void shares_advance(struct broker *broker);
void shares_clear(struct saves *saves);

/* replicate.c: making the copies that the coordinator orders. */
bool replicate_on_fragment(struct broker *broker, const struct message *message); /* Wants more. */
bool replicate_is_fetching(const struct broker *broker, struct share_id id);
void replicate_describe(const struct broker *broker, struct heartbeat *heartbeat);
void replicate_advance(struct broker *broker);

/* storage.c: the checkpoint services. */
void storage_on_event(struct broker *broker, const struct broker_event *event);
void storage_pass_on(struct broker *broker, const struct message *message); /* The coordinator's. */
void storage_advance(struct broker *broker, struct storage *storage);
void storage_clear(struct storage *storage);
const struct inventory *storage_inventory(const struct storage *storage);

/* A usable copy, or NULL. Sets `*flawed`, unless it is NULL, if there is one that is not. */
const struct stored_copy *storage_copy(const struct storage *storage, struct share_id id,
                                       bool *flawed);

static inline bool storage_is_running(const struct storage *storage)
{
    return storage->pid != 0 && !storage->dying;
}

/* Only while it is running. */
void storage_ask(struct broker *broker, struct storage *storage, const struct message *message,
                 uint64_t bytes);

bool storage_may_write(struct broker *broker, const struct storage *storage);
bool storage_is_writing(const struct storage *storage, struct share_id id);
void storage_write(struct broker *broker, struct storage *storage, struct share_id id,
                   struct span data);

/* So much of shares may wait in memory, or one share if that is more. */
struct backlog {
    uint32_t count;
    uint64_t bytes;
};

static inline bool backlog_is_full(struct backlog backlog)
{
    return backlog.count >= 64 || backlog.bytes >= 64 * MIB;
}

struct backlog storage_backlog(const struct storage *storage);

/* `with` is the kind of request whose success would show that the problem is over. */
void storage_fail(struct broker *broker, struct storage *storage, enum message_type with,
                  const char *problem);
void storage_recover(struct broker *broker, struct storage *storage, enum message_type with);

/* generation.c: starting all workers together. */
void generation_on_heartbeat_reply(struct broker *broker, struct message *message);
void generation_on_death(struct broker *broker, struct first_failure first_failure);
void generation_fix_ranks(struct broker *broker);
bool broker_has_fixed_ranks(const struct broker *broker);
bool generation_is_idle(const struct broker *broker);
const struct rank_table *generation_rank_table(const struct broker *broker);
void generation_describe(const struct broker *broker, struct heartbeat *heartbeat);
void generation_clear(struct broker *broker);

/* world.c: the workers' groups; see world.h. */
void world_on_worker_message(struct broker *broker, struct worker *worker,
                             const struct message *message);
void world_on_peer_message(struct broker *broker, struct message *message); /* Or a chunk. */
void world_detach(struct broker *broker, struct worker *worker);
void world_on_departure(struct broker *broker, struct worker *worker);
void world_on_death(struct broker *broker, const struct worker *worker, const char *how);
void world_on_new_rank_table(struct broker *broker);
void world_break(struct broker *broker, const char *reason); /* For the rest of the round. */
void world_rewind(struct broker *broker, uint64_t peer);
void world_advance(struct broker *broker);
void world_trim(struct broker *broker);
void world_clear(struct broker *broker);

/* deadlock.c. The texts are in `arena`. */
struct group_wait deadlock_describe_wait(const struct broker *broker, const struct worker *worker,
                                         struct arena *arena);

#endif
