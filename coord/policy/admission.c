/* Which spec the job has, when it may start, and when it has nobody left to go on with. */
#include <stdlib.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/core.h"

void admission_adopt(struct coord *coord, const struct spec *spec)
{
    struct arena *arena = or_abort(arena_new());
    coord->record.spec = *spec;
    if (!schema_own(&spec_schema, &coord->record.spec, arena))
        out_of_memory();
    arena_free(coord->spec_arena);
    coord->spec_arena = arena;
}

uint64_t admission_resume_from(const struct coord *coord)
{
    return coord->options.resume_from == coord->record.resumed_from ? 0
                                                                    : coord->options.resume_from;
}

bool admission_can_resume(const struct coord *coord, const struct spec *job,
                          const struct spec *spec, uint64_t step, struct error *error)
{
    if (admission_resume_from(coord) != 0)
        step = min_u64(step, coord->options.resume_from);
    if (!spec_matches(job, spec, error))
        return FAIL(error,
                    "%s; resume with the job's own settings, or start anew with another --dir%s",
                    error->text, coord->record.shared_dir == NULL ? "" : " and " SHARED_DIR_NAME);
    return spec->total_steps >= step ||
           FAIL(error,
                "it has %" PRIu64 " steps, but the job has done %" PRIu64
                "; ask for more, or start anew with another --dir",
                spec->total_steps, step);
}

static bool fits(const struct coord *coord, const struct spec *spec, struct error *error)
{
    const struct spec *job = &coord->record.spec;
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (!spec_check(spec, error))
        return false;
    if (spec->async != coord_is_async(coord))
        return FAIL(error, "it is in %s mode, and the job is not; leave " ENV_MODE " as it is set",
                    spec->async ? "async" : "sync");
    if (coord->spec_digest != 0) {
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
    return newest == NULL || admission_can_resume(coord, job, spec, newest->id.state.step, error);
}

void admission_on_spec(struct coord *coord, const struct message *message)
{
    struct error error;
    uint64_t digest = codec_digest(&spec_schema, &message->spec);
    if (digest == coord->spec_digest || !membership_has_heard_all(coord) ||
        find_node(coord, message->envelope.sender) == NULL)
        return;
    if (!fits(coord, &message->spec, &error)) {
        coord_send(coord, TO_NODE, message->envelope.sender,
                   (struct message){MSG_REFUSAL, .refusal = {digest, error.text}});
        return;
    }
    admission_adopt(coord, &message->spec);
    coord->spec_digest = digest;
    if (message->spec.stream && coord->options.exact)
        coord_event(coord, EVENT_WARNING, NULL, NULL,
                    "--exact has no effect, since each worker brings its own batches; exactness "
                    "needs indexable data");
    coord_revise(coord);
}

bool admission_may_start(struct coord *coord, struct error *why_not)
{
    uint32_t up = count_nodes_up(coord);
    uint32_t wanted = (uint32_t)max_u64(coord->options.min_nodes, 1);
    const struct node *late = NULL;
    uint32_t late_index = 0;
    bool any = false;
    if (up < wanted)
        return FAIL(why_not, "waiting for %u more node%s to join", wanted - up,
                    plural(wanted - up));
    if (!copy_index_is_complete(coord, checkpoints_newest(coord) != NULL, why_not) ||
        !shared_dir_is_checked(coord, why_not))
        return false;
    EACH (node, coord, nodes) {
        if (!node_is_up(node))
            continue;

        EACH (worker, node->heartbeat, workers) {
            any |= worker->admitted;
            if (late == NULL && !worker->admitted && !worker->gone) {
                late = node;
                late_index = (uint32_t)(worker - node->heartbeat->workers);
            }
        }
    }
    if (any)
        coord->first_admitted_ms = min_u64(coord->first_admitted_ms, coord->now_ms);
    if (any && (late == NULL || coord_is_due(coord, coord->first_admitted_ms + LONG_DEADLINE_MS)))
        return true;
    if (late == NULL)
        return FAIL(why_not, "waiting for a node that has workers");
    return FAIL(why_not, "waiting for %s.%u to start", late->name, late_index);
}

/* It is obeyed once, however often the command is repeated. */
static void take_up_resume_from(struct coord *coord)
{
    uint64_t step = admission_resume_from(coord);
    struct strbuf choices = {""};
    bool found = false;
    if (step == 0 && coord->options.resume_from != 0)
        coord_event(coord, EVENT_WARNING, NULL, NULL,
                    "--resume-from %" PRIu64
                    " has been applied already; to go back there again, start once without it",
                    coord->options.resume_from);
    if (step == 0)
        return;
    EACH (checkpoint, &coord->record, checkpoints) {
        found |= checkpoint->id.state.step == step;
        if (copy_index_has_whole(coord, checkpoint))
            strbuf_set(&choices, "%s%s%" PRIu64, choices.text, choices.text[0] == '\0' ? "" : ", ",
                       checkpoint->id.state.step);
    }
    strbuf_set(&choices,
               "there is no checkpoint of step %" PRIu64 " for --resume-from; the job has %s%s",
               step, choices.text[0] == '\0' ? "none" : "those of step ", choices.text);
    if (found)
        coord->resume_from = step;
    else
        coord_conclude(coord, JOB_FAILED, false, choices.text);
}

/* A stream's job has no length to fall short of, so it is enough that it outlived the dead. */
static bool has_outlived_its_dead(const struct coord *coord)
{
    bool any_survivor = false;
    EACH (node, coord, nodes) {
        EACH (worker, node->heartbeat, workers) {
            if (worker->state == WORKER_DEAD && worker->failed_in > coord->head)
                return false;
            any_survivor |= worker->state == WORKER_LEFT && worker->step == coord->head;
        }
    }
    return coord->record.spec.stream && coord->head > 0 && any_survivor;
}

static void end_if_deserted(struct coord *coord)
{
    bool any = false;
    bool any_dead = false;
    EACH (node, coord, nodes) {
        bool may_return =
            node->state == NODE_DOWN && coord->now_ms < node->heard_at_ms + LONG_DEADLINE_MS;
        if (ranks_are_fixed(coord) && !node->ranked)
            continue;
        /* A coordinator that has restarted has yet to hear of this node's workers. In async mode
         * any of them could save the servers' state. */
        if (may_return && (node->had_slots || coord_is_async(coord)) && node->message == NULL)
            return;
        /* The last worker's save may be on this node's disk, or be made again there. */
        if (may_return && node->heartbeat->workers_count > 0 &&
            coord->furthest_applied > checkpoints_saved_step(coord))
            return;
        EACH (worker, node->heartbeat, workers) {
            if (!worker->gone && (node_is_member(node) || may_return))
                return;
            any |= node->state == NODE_UP;
            any_dead |= node->state == NODE_UP && worker->state == WORKER_DEAD;
        }
    }
    coord->saver_node = shards_choose_saver(coord);
    if (coord->saver_node != 0)
        return;
    any_dead = any_dead && !has_outlived_its_dead(coord);
    char *blamed = any_dead ? poison_describe(coord) : NULL;
    if (any_dead)
        coord_conclude(coord, JOB_FAILED, false, blamed != NULL ? blamed : coord->first_error);
    else if (any && ranks_are_fixed(coord))
        coord_conclude(coord, JOB_FINISHED, false, "every worker has exited with status 0");
    else if (any)
        coord_conclude(coord, JOB_STOPPED, false, "every worker has exited");
    free(blamed);
}

void admission_advance(struct coord *coord)
{
    struct error why_not;
    coord->saver_node = 0;
    if (job_has_ended(coord->outcome) || !membership_has_heard_all(coord))
        return;
    if (!coord->started && admission_may_start(coord, &why_not) && import_settle(coord)) {
        take_up_resume_from(coord);
        if (!job_has_ended(coord->outcome))
            begin_run(coord);
        coord->started = true;
        coord->started_at_ms = coord->now_ms;
        coord->must_change = true;
    }
    /* Workers that have gone may have left all their shares behind. */
    if (!replication_may_find_more(coord) &&
        (coord->started || ranks_are_fixed(coord) ||
         count_nodes_up(coord) >= coord->options.min_nodes) &&
        coord->replication.saving == NEVER && coord->replication.due_ms != 0 &&
        !generation_is_changing(coord))
        end_if_deserted(coord);
}
