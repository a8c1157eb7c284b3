/* Nodes that know more of the job than the database does, because that is new or from a backup.
 *
 * They have the state, so the coordinator takes up their job: its job id, its spec, and the lineage
 * of the latest plan that any of them has. Then it goes on as after a restart, and finds the
 * checkpoints in their folders. */
#include <string.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

enum {
    ANSWER_MS = 1000,
    /* The lost coordinator may have announced further plans, to nodes that we have yet to hear. */
    PLAN_MARGIN = 100,
};

/* Whether this database has no job that could be lost. */
static bool is_blank(const struct coord *coord)
{
    return !coord->recovery.closed && !coord->started && !ranks_are_fixed(coord) &&
           coord->record.lineage.starts_count == 0 && coord->record.checkpoints_count == 0 &&
           !job_has_ended(coord->outcome);
}

bool recovery_is_asking(const struct coord *coord)
{
    return coord->now_ms < coord->recovery.asked_until_ms;
}

static void outnumber(struct coord *coord, uint32_t plan)
{
    coord->record.plan =
        (uint32_t)min_u64(max_u64(coord->record.plan, plan) + PLAN_MARGIN, INT32_MAX);
    coord->must_change = true;
    coord_revise(coord);
    if (coord->phase != PHASE_STORING)
        coord->phase = PHASE_STEADY;
}

static bool has_spec_of_its_own(const struct coord *coord, const struct heartbeat *heartbeat)
{
    EACH (worker, heartbeat, workers)
        if (worker->admitted && coord->record.spec.total_steps == 0)
            return true;
    return heartbeat->server.commit_log.state.plan != 0 && coord->record.spec.total_steps == 0;
}

/* A backup may be from between a plan's freeze and its announcement. */
static bool is_later(const struct coord *coord, uint32_t plan, uint32_t plan_of_state)
{
    return plan > coord->recovery.known_plan ||
           (plan == coord->recovery.known_plan && plan_of_state == plan &&
            plan > lineage_at(&coord->record.lineage, NEVER).plan);
}

static uint32_t plan_of_newest_state(const struct heartbeat *heartbeat)
{
    uint32_t plan = heartbeat->server.commit_log.state.plan;
    EACH (worker, heartbeat, workers)
        plan = (uint32_t)max_u64(plan, worker->holds.plan);
    return plan;
}

static void disown(struct coord *coord, const struct envelope *envelope)
{
    coord_send(coord, TO_NODE, envelope->sender,
               (struct message){MSG_HEARTBEAT_REPLY,
                                .heartbeat_reply = {.other_job_than = envelope->job_id,
                                                    .dismissed = !is_blank(coord)}});
}

bool recovery_admits(struct coord *coord, const struct message *message)
{
    const struct heartbeat *heartbeat = &message->heartbeat;
    const struct envelope *envelope = &message->envelope;
    struct recovery *recovery = &coord->recovery;
    const struct node *node = find_node(coord, envelope->sender);
    bool foreign = envelope->job_id != 0 && envelope->job_id != coord->record.job_id;
    bool is_first = !recovery->closed && (node == NULL || node->message == NULL);
    if (foreign && !is_blank(coord)) {
        disown(coord, envelope);
        return false;
    }
    if (foreign ||
        (is_first && is_later(coord, heartbeat->plan, plan_of_newest_state(heartbeat))) ||
        (!recovery->closed && has_spec_of_its_own(coord, heartbeat))) {
        coord_send(coord, TO_NODE, envelope->sender, (struct message){.type = MSG_ASK_JOB});
        recovery->asked_until_ms = coord->now_ms + ANSWER_MS;
        return false;
    }
    if (heartbeat->fenced > coord->record.plan ||
        (is_first && heartbeat->fenced == coord->record.plan &&
         heartbeat->fenced > recovery->known_plan))
        outnumber(coord, heartbeat->fenced);
    return true;
}

static void take_lineage(struct coord *coord, const struct plan *plan)
{
    struct record *record = &coord->record;
    record->lineage.starts_count = (uint32_t)min_u64(plan->lineage.starts_count, LINEAGE_MAX);
    memcpy(coord->starts, plan->lineage.starts,
           record->lineage.starts_count * sizeof *coord->starts);
    record->corrupt_from = 0;
    for (uint32_t i = record->checkpoints_count; i > 0; i--) {
        struct state_version state = record->checkpoints[i - 1].id.state;
        uint32_t standing = lineage_at(&record->lineage, state.step).plan;
        if (standing != 0 && standing != state.plan)
            checkpoints_drop(coord, &record->checkpoints[i - 1]);
    }

    coord->head = plan->base.step;
    /* A node whose workers are all starting again does not know the spec. */
    coord->started |= record->spec.total_steps != 0;
}

static void take_job(struct coord *coord, const struct running_job *job)
{
    struct record *record = &coord->record;
    const struct plan *plan = &job->plan;
    if (same_job(record->run_id, plan->run_id))
        remember_run(coord, record->run_id);
    else
        record->previous_runs_count = 0;
    EACH (run_id, &job->keep, previous_runs)
        remember_run(coord, *run_id);
    record->run_id = plan->run_id;
    record->resumed_from = job->resumed_from;
    if (job->keep.corrupt.plan > record->corrupt.plan)
        record->corrupt = job->keep.corrupt;
    if (job->threads != 0)
        record->threads = job->threads;
    if (plan->base.plan != 0)
        take_lineage(coord, plan);
    EACH (node, coord, nodes)
        node->had_slots = false;
    EACH (node, plan, nodes)
        if (node_name_is_valid(node->name))
            membership_expect(coord,
                              (struct member){node->name, node->incarnation, node->has_state});
    coord->recovery.known_plan = plan->number;
    outnumber(coord, plan->number);
    coord_event(coord, EVENT_COORDINATOR_RESTARTED, NULL, NULL,
                "the coordinator's database is new or from an earlier time; going on with the job "
                "that the nodes are running");
}

void recovery_on_job(struct coord *coord, const struct message *message)
{
    const struct running_job *job = &message->job;
    struct error error;
    bool foreign = message->envelope.job_id != coord->record.job_id;
    if (coord->recovery.closed || message->envelope.job_id == 0 || !plan_is_valid(&job->plan) ||
        (foreign && !is_blank(coord)))
        return;
    coord->recovery.asked_until_ms = 0;
    if (foreign && !job->has_begun && job->plan.number == 0) {
        disown(coord, &message->envelope);
        return;
    }
    if (foreign) {
        membership_clear(coord);
        coord->record.job_id = message->envelope.job_id;
        coord->record.spec = (struct spec){0};
        coord->spec_digest = coord->recovery.known_plan = coord->recovery.recorded_plan = 0;
        coord_revise(coord);
    }
    if (job->spec.total_steps != 0 && spec_check(&job->spec, &error) && coord->spec_digest == 0) {
        admission_adopt(coord, &job->spec);
        coord->spec_digest = codec_digest(&spec_schema, &job->spec);
        coord_revise(coord);
    }
    if (is_later(coord, job->plan.number, lineage_at(&job->plan.lineage, NEVER).plan))
        take_job(coord, job);
    /* Without a spec, only their manifests can tell whether the checkpoints fit the workers. */
    if (coord->record.spec.total_steps != 0)
        coord->recovery.recorded_plan =
            (uint32_t)max_u64(coord->recovery.recorded_plan, last_plan_with_base(coord));
}
