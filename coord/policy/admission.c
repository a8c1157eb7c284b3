#include "coord/policy/admission.h"

#include <stdlib.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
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
#include "coord/membership/stream_ranks.h"

enum {
    /* A worker's error has less room than an event. */
    LISTED_BYTES = 400,
    SEARCH_MS = 10000,
};

static bool is_sound(const struct coord *coord, const struct applicant *applicant,
                     struct error *error)
{
    return spec_check(&applicant->spec, error) &&
           description_check(&applicant->description, error) &&
           (applicant->spec.async == kind_of_job(coord)->async ||
            FAIL(error, "it is in %s mode, and the job is not; leave " ENV_MODE " as it is set",
                 applicant->spec.async ? "async" : "sync")) &&
           (applicant->spec.local_steps == kind_local_steps(coord) ||
            FAIL(error,
                 "it has %u local steps, and the job has %u; leave " ENV_LOCAL_STEPS
                 " as it is set",
                 applicant->spec.local_steps, kind_local_steps(coord)));
}

static void refuse_start(struct coord *coord, const char *what, const struct report *report)
{
    char *reason = xformat("%s: %s", what, report->text);
    lifecycle_conclude(coord, JOB_FAILED, false, reason);
    free(reason);
}

/* A job that has trained may have left an exit save that the record lacks. The worker asks again.
 */
static bool awaits_search(struct coord *coord)
{
    if (coord->replication.searched || checkpoints_newest(coord) != NULL ||
        coord->job.record.lineage.starts_count == 0 || coord->job.record.description.steps == 0)
        return false;
    if (coord->admission.search_until_ms == 0)
        coord->admission.search_until_ms = coord->now_ms + SEARCH_MS;
    return !context_is_due(coord, coord->admission.search_until_ms);
}

/* Format 1 has such checkpoints. */
static bool lacks_positions(const struct spec *spec)
{
    return spec->stream && spec->ranks == 0;
}

/* Streams that begin again train some batches twice, so that needs the user's consent. */
static bool may_begin_again(struct coord *coord)
{
    if (!resume_accepts_changes(coord)) {
        lifecycle_conclude(coord, JOB_FAILED, false,
                           "this start was refused, as the checkpoint is from before streams had "
                           "positions, so some batches would be trained on twice. Leave the "
                           "batches that are done out of the data, or accept that, and give "
                           "--accept-changes once");
        return false;
    }
    events_emit(coord, EVENT_WARNING, NULL, NULL,
                "the checkpoint is from before streams had positions, so each stream begins again");
    return true;
}

/* The first worker of a start says what the job is, if that can go on from the checkpoints. Until
 * something has been saved, there is nothing to differ from. */
static bool take_first(struct coord *coord, const struct applicant *applicant)
{
    const struct record *record = &coord->job.record;
    const struct checkpoint *newest = checkpoints_newest(coord);
    struct report why_not;
    if (awaits_search(coord))
        return false;
    if (newest == NULL) {
        record_set_description(coord, &applicant->description);
        if (!applicant->spec.merges || applicant->spec.batch_size != record->spec.batch_size ||
            applicant->spec.micro_batch != record->spec.micro_batch)
            record_set_passes(coord, (struct passes){0});
    } else {
        struct earlier_job earlier = {record->spec,      record->description,   record->origin,
                                      record->early_end, newest->id.state.step, record->passes};
        if (!resume_is_possible(coord, &earlier, applicant, &why_not)) {
            refuse_start(coord, "this start was refused, as it differs from the job in its folder",
                         &why_not);
            return false;
        }
        if (lacks_positions(&earlier.spec) && !may_begin_again(coord))
            return false;
        resume_take_over(coord, &earlier, applicant);
    }
    record_adopt_spec(coord, &applicant->spec);
    record_settle_spec(coord);
    if (applicant->spec.stream && coord->options.exact)
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "--exact has no effect, since each worker brings its own batches; exactness "
                    "needs indexable data");
    return true;
}

static bool has_jobs_spec(const struct coord *coord, const struct spec *spec, struct error *error)
{
    const struct spec *job = &coord->job.record.spec;
    if (codec_digest(&spec_schema, spec) == coord->job.spec_digest)
        return true;
    if (!spec_matches(job, spec, error))
        return false;
    if (spec->epochs != job->epochs)
        return FAIL(error, "it has %" PRIu64 " epochs, but the job has %" PRIu64, spec->epochs,
                    job->epochs);
    if (spec->total_steps == job->total_steps)
        return FAIL(error, "its optimizer or its frozen tensors are not the job's");
    return FAIL(error, "it has %" PRIu64 " steps, but the job has %" PRIu64, spec->total_steps,
                job->total_steps);
}

/* Nodes may differ in a path or a rank. Such arguments say nothing about the job. */
static void mark_varying(struct coord *coord, const struct differences *arguments,
                         const struct node *node)
{
    struct description marks = {0};
    struct report report = {""};
    struct error error;
    EACH (difference, arguments, items)
        *APPEND(&marks, settings) = (struct setting){
            TOPIC_ARGUMENT, (difference->now != NULL ? difference->now : difference->was)->name, "",
            true};
    differences_list(arguments, "another worker's", LISTED_BYTES, &report);
    struct description marked = description_with_marks(&coord->job.record.description, &marks);
    if (description_check(&marked, &error)) {
        events_emit(coord, EVENT_WARNING, node->name, NULL,
                    "on %s, %s; a later start may differ in that too", node->name, report.text);
        record_set_description(coord, &marked);
    }
    free(marked.settings);
    free(marks.settings);
}

/* The arguments of a resume must be the job's on every node, so that it does not matter which comes
 * first. */
static bool is_like_the_others(struct coord *coord, const struct applicant *applicant,
                               const struct node *node, struct report *why_not)
{
    struct error error;
    if (!has_jobs_spec(coord, &applicant->spec, &error)) {
        report_add(why_not, "%s", error.text);
        return false;
    }
    /* A coordinator without its database may have the spec from a server. */
    if (coord->job.record.description.steps == 0 && applicant->description.steps != 0)
        record_set_description(coord, &applicant->description);
    struct differences differences =
        differences_find(&coord->job.record.description, &applicant->description);
    bool resumes = !coord->job.started && checkpoints_newest(coord) != NULL &&
                   coord->job.former.record.description.steps != 0 &&
                   !coord->options.accept_changes;
    struct differences local = {0};
    if (!resumes)
        differences_split_local(&differences, coord->options.accept_changes, &local);
    bool is_alike = differences.items_count == 0;
    if (!is_alike)
        differences_list(&differences, coord->job.started ? "the job's" : "another worker's",
                         LISTED_BYTES, why_not);
    else if (local.items_count > 0)
        mark_varying(coord, &local, node);
    free(local.items);
    free(differences.items);
    return is_alike;
}

static void refuse(struct coord *coord, const struct message *message, const char *reason)
{
    struct refusal refusal = {codec_digest(&applicant_schema, &message->applicant), reason};
    context_send(coord, TO_NODE, message->envelope.sender,
                 (struct message){MSG_REFUSAL, .refusal = refusal});
}

/* Before the start nothing says which of two workers is the right one, so the job fails. */
static bool take_further(struct coord *coord, const struct message *message,
                         const struct node *node)
{
    struct report why_not = {""};
    struct strbuf what;
    if (is_like_the_others(coord, &message->applicant, node, &why_not))
        return true;
    report_add(&why_not, "; run the same program with the same settings everywhere");
    strbuf_set(&what, "the workers differ from each other, as one on %s shows", node->name);
    if (coord->job.started || job_has_ended(coord->job.outcome))
        refuse(coord, message, why_not.text);
    else
        refuse_start(coord, what.text, &why_not);
    return false;
}

void admission_on_applicant(struct coord *coord, const struct message *message)
{
    struct error error;
    const struct applicant *applicant = &message->applicant;
    const struct node *node = nodes_find(coord, message->envelope.sender);
    if (node == NULL || !nodes_have_all_reported(coord) || coord->job.outcome == JOB_FAILED)
        return;
    if (!is_sound(coord, applicant, &error)) {
        refuse(coord, message, error.text);
        return;
    }
    /* A node has come since this worker was started, and its broker starts it again. */
    if (applicant->spec.stream && applicant->spec.ranks != coord->membership.world_size)
        return;
    if (!(coord->job.spec_digest == 0 ? take_first(coord, applicant)
                                      : take_further(coord, message, node)))
        return;
    struct acceptance acceptance = {codec_digest(&applicant_schema, applicant), coord->random};
    if (applicant->description.settings_count + coord->job.record.description.settings_count > 0)
        context_send(coord, TO_NODE, node->incarnation,
                     (struct message){MSG_ACCEPTANCE, .acceptance = acceptance});
}

/* A resume of streams needs a worker for each of them. */
static uint32_t count_missing_ranks(const struct coord *coord)
{
    uint32_t count = stream_ranks_count(coord);
    bool resumes = !coord->job.started && checkpoints_newest(coord) != NULL;
    return resumes ? count - (uint32_t)min_u64(count, stream_ranks_filled(coord)) : 0;
}

static void refuse_other_ranks(struct coord *coord)
{
    uint32_t count = stream_ranks_count(coord);
    uint32_t workers = 0;
    struct report why_not = {""};
    EACH (node, &coord->membership, nodes)
        workers += node_is_up(node) ? node->heartbeat->workers_count : 0;
    if (count == 0 || checkpoints_newest(coord) == NULL || workers == 0 ||
        nodes_count_up(coord) < coord->options.min_nodes)
        return;
    if (workers != coord->admission_ranks.workers)
        coord->admission_ranks = (struct admission_ranks){workers, coord->now_ms};
    if (coord->options.one_machine
            ? workers == count
            : count_missing_ranks(coord) == 0 ||
                  !context_is_due(coord, coord->admission_ranks.since_ms + LONG_DEADLINE_MS))
        return;
    report_add(
        &why_not,
        "it has %u worker%s, but the job has the streams of %u, whose positions fit no other "
        "number. Start %u, or start anew with another --dir; a ShardedStream resumes on any "
        "number",
        workers, plural(workers), count, count);
    refuse_start(coord, "this start was refused", &why_not);
}

static bool nodes_are_ready(const struct coord *coord, struct error *why_not)
{
    uint32_t up = nodes_count_up(coord);
    uint32_t wanted = (uint32_t)max_u64(coord->options.min_nodes, 1);
    if (up < wanted)
        return FAIL(why_not, "waiting for %u more node%s to join", wanted - up,
                    plural(wanted - up));
    if (count_missing_ranks(coord) > 0)
        return FAIL(why_not,
                    "waiting up to %d seconds for a worker for each of the job's %u streams",
                    LONG_DEADLINE_MS / 1000, stream_ranks_count(coord));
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
        if (!node_is_up(node) || stream_ranks_is_spare(coord, node))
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

struct job_beginning admission_job_beginning(const struct coord *coord)
{
    struct error why_not;
    struct job_beginning beginning = {coord->job.record.spec.first_start};
    beginning.has_begun = coord->job.started || checkpoints_newest(coord) != NULL;
    beginning.is_fixed = beginning.has_begun || coord->job.spec_digest != 0;
    if (!beginning.is_fixed)
        beginning.first_start = (struct first_start){0};
    /* Checkpoints that the database lacks are adopted some time after a worker has given a spec. */
    if (!beginning.has_begun) {
        if (!nodes_are_ready(coord, &why_not))
            return (struct job_beginning){0};
        EACH (copy, &coord->copy_index, items)
            if (copy->stored_copy.condition == COPY_DURABLE)
                beginning = (struct job_beginning){copy->stored_copy.first_start, true, true};
    }
    if (beginning.first_start.workers == 0)
        beginning.first_start.workers = coord->membership.first_world_size;
    if (beginning.first_start.workers == 0)
        beginning.first_start.workers = coord->membership.world_size;
    return beginning;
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
    if (coord->job.started || job_has_ended(coord->job.outcome) || !nodes_have_all_reported(coord))
        return;
    refuse_other_ranks(coord);
    if (job_has_ended(coord->job.outcome) || !admission_await_workers(coord, &why_not) ||
        !import_settle(coord))
        return;
    take_up_resume_from(coord);
    lifecycle_start(coord);
}
