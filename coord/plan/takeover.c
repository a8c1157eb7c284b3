#include "coord/plan/takeover.h"

#include "coord/job/events.h"
#include "coord/job/kind.h"
#include "coord/job/record.h"
#include "coord/job/restore.h"
#include "coord/membership/nodes.h"
#include "coord/plan/change.h"

enum {
    ANSWER_MS = 1000,
    /* The lost coordinator may have announced further plans, to nodes that have yet to report. */
    PLAN_MARGIN = 100,
};

void takeover_init(struct coord *coord)
{
    coord->takeover.known_plan = coord->takeover.recorded_plan = coord->job.record.plan;
}

/* Whether this database has no job that could be lost. */
static bool is_blank(const struct coord *coord)
{
    return !coord->takeover.closed && !coord->job.started && !kind_has_fixed_ranks(coord) &&
           coord->job.record.lineage.starts_count == 0 &&
           coord->job.record.checkpoints_count == 0 && !job_has_ended(coord->job.outcome);
}

static void outnumber(struct coord *coord, uint32_t plan)
{
    record_skip_plans(coord, plan, PLAN_MARGIN);
    change_start_over(coord);
}

static bool has_spec_of_its_own(const struct coord *coord, const struct heartbeat *heartbeat)
{
    EACH (worker, heartbeat, workers)
        if (worker->admitted && coord->job.record.spec.total_steps == 0)
            return true;
    return heartbeat->server.commit_log.state.plan != 0 && coord->job.record.spec.total_steps == 0;
}

/* A backup may be from between a plan's fence and its announcement. */
static bool is_later(const struct coord *coord, uint32_t plan, uint32_t plan_of_state)
{
    return plan > coord->takeover.known_plan ||
           (plan == coord->takeover.known_plan && plan_of_state == plan &&
            plan > lineage_at(&coord->job.record.lineage, NEVER).plan);
}

static uint32_t plan_of_newest_state(const struct heartbeat *heartbeat)
{
    uint32_t plan = heartbeat->server.commit_log.state.plan;
    EACH (worker, heartbeat, workers)
        plan = (uint32_t)max_u64(plan, worker->holds.plan);
    return plan;
}

/* Tells a node that it belongs to another job. */
static void disown(struct coord *coord, const struct envelope *envelope)
{
    context_send(coord, TO_NODE, envelope->sender,
                 (struct message){MSG_HEARTBEAT_REPLY,
                                  .heartbeat_reply = {.rejected_job_id = envelope->job_id,
                                                      .dismissed = !is_blank(coord)}});
}

bool takeover_screen_heartbeat(struct coord *coord, const struct message *message)
{
    const struct heartbeat *heartbeat = &message->heartbeat;
    const struct envelope *envelope = &message->envelope;
    const struct takeover *takeover = &coord->takeover;
    const struct node *node = nodes_find(coord, envelope->sender);
    bool foreign = envelope->job_id != 0 && envelope->job_id != coord->job.record.job_id;
    bool is_first = !takeover->closed && (node == NULL || node->message == NULL);
    if (foreign && !is_blank(coord)) {
        disown(coord, envelope);
        return false;
    }
    if (foreign ||
        (is_first && is_later(coord, heartbeat->plan, plan_of_newest_state(heartbeat))) ||
        (!takeover->closed && has_spec_of_its_own(coord, heartbeat))) {
        context_send(coord, TO_NODE, envelope->sender, (struct message){.type = MSG_ASK_JOB});
        nodes_expect_job_answer(coord, coord->now_ms + ANSWER_MS);
        return false;
    }
    if (heartbeat->fenced > coord->job.record.plan ||
        (is_first && heartbeat->fenced == coord->job.record.plan &&
         heartbeat->fenced > takeover->known_plan))
        outnumber(coord, heartbeat->fenced);
    return true;
}

static void take_job(struct coord *coord, const struct running_job *job)
{
    const struct plan *plan = &job->plan;
    restore_from_running_job(coord, job);
    nodes_expect_plan(coord, plan);
    coord->takeover.known_plan = plan->number;
    coord->takeover.took_job = true;
    outnumber(coord, plan->number);
    events_emit(coord, EVENT_COORDINATOR_RESTARTED, NULL, NULL,
                "the coordinator's database is new or from an earlier time; going on with the job "
                "that the nodes are running");
}

void takeover_on_job(struct coord *coord, const struct message *message)
{
    const struct running_job *job = &message->job;
    struct error error;
    bool foreign = message->envelope.job_id != coord->job.record.job_id;
    if (coord->takeover.closed || message->envelope.job_id == 0 || !plan_is_valid(&job->plan) ||
        (foreign && !is_blank(coord)))
        return;
    nodes_expect_job_answer(coord, coord->now_ms);
    /* Two jobs that have not begun must not replace each other in turn. */
    if (foreign && !job->has_begun && (job->plan.number == 0 || coord->takeover.took_job)) {
        disown(coord, &message->envelope);
        return;
    }
    if (foreign) {
        nodes_clear(coord);
        restore_job_id(coord, message->envelope.job_id);
        coord->takeover.known_plan = coord->takeover.recorded_plan = 0;
    }
    if (job->spec.total_steps != 0 && spec_check(&job->spec, &error) &&
        coord->job.spec_digest == 0) {
        record_adopt_spec(coord, &job->spec);
        if (description_check(&job->description, &error))
            record_set_description(coord, &job->description);
        record_settle_spec(coord);
    }
    if (is_later(coord, job->plan.number, lineage_at(&job->plan.lineage, NEVER).plan))
        take_job(coord, job);
    /* Without a spec, only the manifests can tell whether the checkpoints fit the workers. */
    if (coord->job.record.spec.total_steps != 0)
        coord->takeover.recorded_plan =
            (uint32_t)max_u64(coord->takeover.recorded_plan, record_last_plan_with_base(coord));
}
