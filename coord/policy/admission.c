#include "coord/policy/admission.h"

#include "common/util/text.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/import.h"
#include "coord/checkpoint/shared_dir.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/kind.h"
#include "coord/job/lifecycle.h"
#include "coord/job/record.h"
#include "coord/job/resume.h"
#include "coord/membership/nodes.h"

static bool fits(const struct coord *coord, const struct spec *spec, struct error *error)
{
    const struct spec *job = &coord->job.record.spec;
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (!spec_check(spec, error))
        return false;
    if (spec->async != kind_of_job(coord)->async)
        return FAIL(error, "it is in %s mode, and the job is not; leave " ENV_MODE " as it is set",
                    spec->async ? "async" : "sync");
    if (coord->job.spec_digest != 0) {
        bool matches = spec_matches(job, spec, error);
        if (matches && spec->total_steps == job->total_steps)
            error_set(error, "its optimizer or its frozen tensors are not the job's");
        else if (matches)
            error_set(error, "it has %" PRIu64 " steps, but the job has %" PRIu64,
                      spec->total_steps, job->total_steps);
        return FAIL(error, "%s; run the same program with the same settings everywhere",
                    error->text);
    }
    /* Until something has been saved, there is nothing to differ from. */
    return newest == NULL || resume_is_possible(coord, job, spec, newest->id.state.step, error);
}

void admission_on_spec(struct coord *coord, const struct message *message)
{
    struct error error;
    uint64_t digest = codec_digest(&spec_schema, &message->spec);
    if (digest == coord->job.spec_digest || !nodes_have_all_reported(coord) ||
        nodes_find(coord, message->envelope.sender) == NULL)
        return;
    if (!fits(coord, &message->spec, &error)) {
        context_send(coord, TO_NODE, message->envelope.sender,
                     (struct message){MSG_REFUSAL, .refusal = {digest, error.text}});
        return;
    }
    record_adopt_spec(coord, &message->spec);
    record_settle_spec(coord);
    if (message->spec.stream && coord->options.exact)
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "--exact has no effect, since each worker brings its own batches; exactness "
                    "needs indexable data");
}

static bool nodes_are_ready(const struct coord *coord, struct error *why_not)
{
    uint32_t up = nodes_count_up(coord);
    uint32_t wanted = (uint32_t)max_u64(coord->options.min_nodes, 1);
    if (up < wanted)
        return FAIL(why_not, "waiting for %u more node%s to join", wanted - up,
                    plural(wanted - up));
    return copy_index_is_complete(coord, checkpoints_newest(coord) != NULL, why_not) &&
           shared_dir_is_checked(coord, why_not);
}

struct worker_survey {
    bool any_admitted;
    const struct node *late; /* The node of the first worker that is still starting, or NULL. */
    uint32_t late_index;
};

static struct worker_survey survey_workers(const struct coord *coord)
{
    struct worker_survey found = {0};
    EACH (node, &coord->membership, nodes) {
        if (!node_is_up(node))
            continue;
        EACH (worker, node->heartbeat, workers) {
            found.any_admitted |= worker->admitted;
            if (found.late == NULL && !worker->admitted && !worker->gone) {
                found.late = node;
                found.late_index = (uint32_t)(worker - node->heartbeat->workers);
            }
        }
    }
    return found;
}

static bool wait_has_begun(const struct coord *coord)
{
    return coord->admission.any_admitted && coord->admission.rollbacks == coord->rollback.count;
}

bool admission_is_ready(const struct coord *coord, struct error *why_not)
{
    if (!nodes_are_ready(coord, why_not))
        return false;
    struct worker_survey found = survey_workers(coord);
    bool overdue = wait_has_begun(coord) &&
                   coord->now_ms >= coord->admission.first_admitted_ms + LONG_DEADLINE_MS;
    if (found.any_admitted && (found.late == NULL || overdue))
        return true;
    if (found.late == NULL)
        return FAIL(why_not, "waiting for a node that has workers");
    return FAIL(why_not, "waiting for %s.%u to start", found.late->name, found.late_index);
}

bool admission_await_workers(struct coord *coord, struct error *why_not)
{
    if (!nodes_are_ready(coord, why_not))
        return false;
    struct worker_survey found = survey_workers(coord);
    if (found.any_admitted && !wait_has_begun(coord))
        coord->admission = (struct admission){true, coord->now_ms, coord->rollback.count};
    if (found.any_admitted && found.late != NULL)
        context_is_due(coord, coord->admission.first_admitted_ms + LONG_DEADLINE_MS);
    return admission_is_ready(coord, why_not);
}

static void take_up_resume_from(struct coord *coord)
{
    uint64_t step = resume_pending_step(coord);
    struct strbuf choices = {""};
    bool found = false;
    if (step == 0 && coord->options.resume_from != 0)
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "--resume-from %" PRIu64
                    " has been applied already; to go back there again, start once without it",
                    coord->options.resume_from);
    if (step == 0)
        return;
    EACH (checkpoint, &coord->job.record, checkpoints) {
        found |= checkpoint->id.state.step == step;
        if (copy_index_has_whole(coord, checkpoint))
            strbuf_set(&choices, "%s%s%" PRIu64, choices.text, choices.text[0] == '\0' ? "" : ", ",
                       checkpoint->id.state.step);
    }
    strbuf_set(&choices,
               "there is no checkpoint of step %" PRIu64 " for --resume-from; the job has %s%s",
               step, choices.text[0] == '\0' ? "none" : "those of step ", choices.text);
    if (found)
        resume_begin(coord, step);
    else
        lifecycle_conclude(coord, JOB_FAILED, false, choices.text);
}

void admission_advance(struct coord *coord)
{
    struct error why_not;
    if (coord->job.started || job_has_ended(coord->job.outcome) ||
        !nodes_have_all_reported(coord) || !admission_await_workers(coord, &why_not) ||
        !import_settle(coord))
        return;
    take_up_resume_from(coord);
    lifecycle_start(coord);
}
