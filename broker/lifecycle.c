#include "broker/lifecycle.h"

#include "broker/checkpoint/exit_save.h"
#include "broker/monitor/heartbeat.h"
#include "broker/transport/link.h"
#include "broker/workers/generation.h"
#include "broker/workers/session.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    REDIAL_MS = 5000,
    /* How long a draining node waits to be dismissed, and how long the node of an ended job waits
     * for a silent coordinator. */
    DRAIN_MS = 60000,
    ABANDONED_MS = 10000,
};

static uint64_t grace_ms(const struct broker *broker)
{
    return broker->config.grace_ms != 0 ? broker->config.grace_ms : DRAIN_MS;
}

void lifecycle_drain(struct broker *broker)
{
    /* In a place the signal may come twice, since `paceline join` passes on its own. */
    if (broker->draining && broker->term.id != 0)
        return;
    struct strbuf text;
    bool nothing_to_hand_on =
        broker->draining || broker->plan->base.plan == 0 || job_has_ended(broker->plan->outcome);
    broker->leave_at_ms =
        min_u64(broker->leave_at_ms, nothing_to_hand_on ? 0 : broker->now_ms + grace_ms(broker));
    strbuf_set(
        &text,
        "leaving once its work has been handed on, or in %g seconds; a second %s does not wait",
        (double)grace_ms(broker) / 1000, broker->term.id != 0 ? "Ctrl-C" : "signal");
    if (!nothing_to_hand_on)
        outbox_do(broker->outbox, DO_LOG, LEVEL_INFO, text.text);
    broker->draining = true;
    heartbeat_soon(broker);
}

void lifecycle_fail_job(struct broker *broker, const char *reason)
{
    if (broker->failure == NULL)
        broker->failure = xformat("%s", text_sanitized(reason).text);
    heartbeat_soon(broker);
}

static void on_name_taken(struct broker *broker)
{
    /* The other node may have died a moment ago, which the coordinator will soon see. */
    broker->name_taken_since_ms = min_u64(broker->name_taken_since_ms, broker->now_ms);
    if (broker->now_ms - broker->name_taken_since_ms > SILENCE_MS + 10 * HEARTBEAT_MS)
        broker_fail(broker, "the job has another node of this name; choose one with --name, or "
                            "share one --pool");
}

bool lifecycle_is_refused(struct broker *broker, const struct heartbeat_reply *reply)
{
    struct strbuf text;
    if (reply->full) {
        strbuf_set(&text,
                   "the job has %d nodes, which is the most; put more workers on each instead",
                   MAX_NODES);
        broker_fail(broker, text.text);
    } else if (reply->name_taken) {
        on_name_taken(broker);
    }
    return reply->full || reply->name_taken;
}

void lifecycle_describe_job(struct broker *broker)
{
    struct running_job job = {*broker->plan,
                              broker->plan->servers_plan.spec,
                              broker->last_reply->keep,
                              broker->last_reply->threads,
                              broker->last_reply->resumed_from,
                              broker->plan->base.plan != 0 || broker_has_fixed_ranks(broker),
                              .origin = broker->last_reply->origin};
    if (broker->supervision.admitted_hello != NULL) {
        job.spec = broker->supervision.admitted_hello->hello.spec;
        job.description = broker->supervision.admitted_hello->hello.description;
    }
    broker_tell_coord(broker, &(struct message){MSG_JOB, .job = job});
}

/* A node that has had no part in a job yet joins the coordinator's. Any other saves and leaves,
 * unless the coordinator has no job and will take over this one. */
static void on_other_job(struct broker *broker, uint64_t job_id, bool dismissed)
{
    if (broker->plan->base.plan == 0 && broker->head == 0 && !broker_has_fixed_ranks(broker)) {
        broker->plan_is_foreign = true;
        links_set_job(&broker->links, job_id);
        sessions_forget_job(broker);
    } else if (dismissed && !broker->wrong_job) {
        outbox_do(
            broker->outbox, DO_LOG, LEVEL_ERROR,
            "the coordinator runs another job, so this node saves its state and leaves; start "
            "its own coordinator to go on from there, or give it another --dir to join this one");
        broker->wrong_job = broker->draining = broker->failed = true;
        broker->leave_at_ms = min_u64(broker->leave_at_ms, broker->now_ms + DRAIN_MS);
    }
}

bool lifecycle_hear(struct broker *broker, const struct message *message)
{
    if (broker->links.self.job_id == 0)
        links_set_job(&broker->links, message->envelope.job_id);
    if (message->envelope.job_id != broker->links.self.job_id) {
        if (message->type == MSG_HEARTBEAT_REPLY &&
            message->heartbeat_reply.rejected_job_id == broker->links.self.job_id)
            on_other_job(broker, message->envelope.job_id, message->heartbeat_reply.dismissed);
        return false;
    }
    /* The coordinator does not count on a node that was deaf, so it must learn at once that this is
     * over. */
    if (broker->now_ms - broker->heard_at_ms >= SILENCE_MS)
        heartbeat_soon(broker);
    /* A coordinator that was held up waits anew for a lost node that had this name. */
    if (broker->now_ms - broker->heard_at_ms > 2 * (uint64_t)HEARTBEAT_MS)
        broker->name_taken_since_ms = NEVER;
    broker->heard_at_ms = broker->now_ms;
    broker->said_waiting = false;
    return true;
}

static void watch_coordinator(struct broker *broker)
{
    broker->heard_at_ms = min_u64(broker->heard_at_ms, broker->now_ms);
    if (broker->now_ms - broker->heard_at_ms < SILENCE_MS)
        return;
    if (!broker->said_waiting && !broker->config.archive)
        outbox_do(broker->outbox, DO_LOG, LEVEL_WARNING,
                  broker->reply_message == NULL ? "waiting for the coordinator to appear"
                  : broker->term.id != 0
                      ? "the coordinator is silent; steps go on, and faults wait until a node has "
                        "taken over"
                      : "the coordinator is silent; steps go on, and faults wait for its return");
    broker->said_waiting = true;
    if (broker->now_ms >= broker->redial_at_ms) {
        outbox_do(broker->outbox, DO_REDIAL, 0, NULL);
        broker->redial_at_ms = broker->now_ms + REDIAL_MS;
    }
}

/* Whether exiting now would lose steps. Unless it is dismissed, a node can count on the others'
 * state only while a coordinator watches them. In a place, they and its disk may all be going. */
static bool exit_loses_work(const struct broker *broker)
{
    bool others_have_state = false;
    EACH (node, broker->plan, nodes)
        others_have_state |= node->has_state && node->incarnation != broker->config.incarnation;
    if (!broker->draining || broker->last_reply->dismissed || job_has_ended(broker->plan->outcome))
        return false;
    return broker->term.id != 0 ? broker->head > 0
                                : !exit_save_is_safe(broker) &&
                                      (!others_have_state || broker_coord_is_silent(broker));
}

static void exit_when_done(struct broker *broker)
{
    if (broker->wrong_job && exit_save_is_safe(broker))
        broker->leave_at_ms = 0;
    if (!generation_is_idle(broker))
        return;
    bool abandoned =
        job_has_ended(broker->plan->outcome) && broker->now_ms - broker->heard_at_ms > ABANDONED_MS;
    if (!abandoned && broker->now_ms < broker->leave_at_ms)
        return;
    bool loses_work = exit_loses_work(broker);
    if (broker->draining && !broker->last_reply->dismissed && broker->head > 0 &&
        !job_has_ended(broker->plan->outcome))
        outbox_do(
            broker->outbox, DO_LOG, LEVEL_WARNING,
            exit_save_is_safe(broker)
                ? "left without handing its work on; its folder has a checkpoint of its last "
                  "step, which its job takes up when the node returns with the same --dir"
                : "left without handing its work on; if no other node has the state, the job goes "
                  "back to its last checkpoint");
    broker->exited = true;
    heartbeat_send(broker);
    bool job_failed = broker->plan->outcome == JOB_FAILED;
    outbox_do(broker->outbox, DO_EXIT, job_failed || broker->failed || loses_work ? EXIT_FAILED : 0,
              job_failed ? broker->plan->reason : NULL);
}

void lifecycle_advance(struct broker *broker)
{
    watch_coordinator(broker);
    exit_when_done(broker);
}
