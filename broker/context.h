/* context.h: the broker's whole state, and the few services that every module uses.
 *
 * Any module may read any of it. A struct's members are written only by the folder that declares
 * the struct. */
#ifndef PACE_BROKER_CONTEXT_H
#define PACE_BROKER_CONTEXT_H

#include "broker/mode.h"
#include "broker/workers/state.h"

struct broker {
    struct broker_config config;
    struct outbox *outbox;
    uint64_t now_ms, now_us, wake_at_ms;
    struct pool results, scratch, states;
    uint64_t trim_at_ms;

    /* What the coordinator has said. The plan and the reply are zeroed until the first arrives. */
    struct message *reply_message, *plan_message;
    const struct heartbeat_reply *last_reply;
    const struct plan *plan;
    /* The latest fence. The node completes no step under a plan below this number. */
    uint32_t fenced;
    /* The plan has no base, and dates from before the node joined this job. */
    bool plan_is_foreign;
    bool wrong_job; /* The coordinator runs another job. */
    uint64_t heard_at_ms, redial_at_ms, heartbeat_at_ms, name_taken_since_ms;
    bool said_waiting;
    struct term term; /* Whom the node follows. Zeroed unless the job lives in a place. */
    bool has_heard_term;
    /* Each struct node_event that the coordinator has yet to acknowledge. */
    struct ack_queue node_events;

    /* How far the job has come, and how the node ends. */
    uint64_t head;            /* The most steps that this node knows to be complete. */
    struct progress progress; /* That of the node's most advanced worker. */
    uint64_t job_ended_at_ms;
    bool wants_stop, stop_is_final, draining;
    uint64_t stop_at;
    char *failure;        /* Why a worker has failed the job, or NULL. */
    uint64_t leave_at_ms; /* When the node ends its workers and exits, or NEVER. */
    bool failed, exited;

    struct links links, relayed;
    struct message *from_newer_plans; /* Peers' messages whose plan has yet to arrive here. */
    uint64_t newer_bytes;

    /* workers/ */
    struct worker *workers;
    uint32_t workers_count;
    struct workers_state supervision;
    struct generation_state generation;
    /* checkpoint/ */
    struct storage storages[STORAGE_KINDS];
    struct own_mark mark;
    struct saves saves;
    struct exit_save exit_save;
    /* replica/ */
    struct result_log result_log;
    struct catch_up catch_up;
    struct donor donor;
    struct transfers transfers;
    struct copy_tasks copy_tasks;
    struct objects objects;
    /* sync/, ps/ and collective/ */
    struct sync_state sync;
    struct nccl_comm nccl_comm;
    struct ps_state ps;
    struct collective_state collective;
    /* monitor/ */
    struct heartbeats heartbeats;
    struct timeline timeline;
};

/* Returns whether `at_ms` has come. If not, schedules a wake-up for then. */
bool broker_is_due(struct broker *broker, uint64_t at_ms);

void broker_wake_at(struct broker *broker, uint64_t at_ms);

/* Asks for another event at once, because there is more to do. */
void broker_wake_now(struct broker *broker);

/* Whether a change of plan is under way. A fenced node completes no step, so that what it has told
 * the coordinator stays true until the new plan arrives. */
bool broker_is_fenced(const struct broker *broker);

bool broker_coord_is_silent(const struct broker *broker);
bool broker_is_excluded(const struct broker *broker);

/* Returns the plan's entry for the worker, or NULL if the plan does not know its current
 * session. */
const struct plan_worker *broker_planned(const struct broker *broker, const struct worker *worker);

/* The slots that the plan gives this node. */
struct range broker_planned_slots(const struct broker *broker);

void broker_raise_head(struct broker *broker, uint64_t step);
void broker_set_progress(struct broker *broker, struct progress progress);

/* Logs the reason, ends the node's workers, and exits with a failure. */
void broker_fail(struct broker *broker, const char *reason);

/* These send a message to a worker, and to the coordinator. */
void broker_tell(struct broker *broker, const struct worker *worker, enum channel_role role,
                 const struct message *message);
void broker_tell_coord(struct broker *broker, struct message *message);

/* These bring the next heartbeat forward: to the end of this event, or to `at_ms`. */
void heartbeat_soon(struct broker *broker);
void heartbeat_by(struct broker *broker, uint64_t at_ms);

/* Queues a node event for the job's log. The caller may fill in more of it until the next call.
 * Returns NULL if too many are waiting. `worker` may be NULL. */
struct node_event *broker_add_event(struct broker *broker, enum event_kind kind,
                                    const struct worker *worker, const char *format, ...)
    PRINTF_LIKE(4, 5);

void forget_acked_events(struct broker *broker, uint64_t acked);

struct comm_resources broker_comm_resources(struct broker *broker);

#endif
