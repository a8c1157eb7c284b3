/* Which spec the job has, when it may start, and when it has nobody left to go on with. */
#include <stdlib.h>

#include "common/must.h"
#include "common/text.h"
#include "coord/core.h"

void admission_adopt(struct coord *coord, const struct spec *spec)
{
    struct arena *arena = must(arena_new());
    coord->record.spec = *spec;
    if (!schema_own(&spec_schema, &coord->record.spec, arena))
        out_of_memory();
    arena_free(coord->spec_arena);
    coord->spec_arena = arena;
}

static bool fits(const struct coord *coord, const struct spec *spec, struct error *error)
{
    const struct spec *job = &coord->record.spec;
    const struct checkpoint *newest = publish_newest(coord);
    if (!spec_check(spec, error))
        return false;
    if (coord->spec_digest != 0) {
        if (spec_matches(job, spec, error))
            error_set(error, "it has %" PRIu64 " steps, but the job has %" PRIu64,
                      spec->total_steps, job->total_steps);
        return FAIL(error, "%s; run the same program with the same settings everywhere",
                    error->text);
    }
    /* Until something has been saved, there is nothing to differ from. */
    if (newest == NULL)
        return true;
    if (!spec_matches(job, spec, error))
        return FAIL(error,
                    "%s; resume with the job's own settings, or start anew with another --dir",
                    error->text);
    return spec->total_steps >= newest->id.state.step ||
           FAIL(error,
                "it has %" PRIu64 " steps, but the job has done %" PRIu64
                "; ask for more, or start anew with another --dir",
                spec->total_steps, newest->id.state.step);
}

void admission_on_spec(struct coord *coord, const struct message *message)
{
    struct error error;
    uint64_t digest = codec_digest(&spec_schema, &message->spec);
    if (digest == coord->spec_digest || !members_have_all_reported(coord) ||
        members_find(coord, message->envelope.sender) == NULL)
        return;
    if (!fits(coord, &message->spec, &error)) {
        coord_send(coord, TO_NODE, message->envelope.sender,
                   (struct message){MSG_REFUSAL, .refusal = {digest, error.text}});
        return;
    }
    admission_adopt(coord, &message->spec);
    coord->spec_digest = digest;
    coord_revise(coord);
}

bool admission_may_start(struct coord *coord, struct error *why_not)
{
    uint32_t up = members_up(coord);
    uint32_t wanted = (uint32_t)max_u64(coord->options.min_nodes, 1);
    const struct node *late = NULL;
    uint32_t late_index = 0;
    bool any = false;
    if (up < wanted)
        return FAIL(why_not, "waiting for %u more node%s to join", wanted - up,
                    plural(wanted - up));
    EACH (node, coord, nodes) {
        if (!node_is_up(node))
            continue;
        if (!node->report->scanned)
            return FAIL(why_not, "waiting for %s to say which checkpoints it holds", node->name);
        EACH (worker, node->report, workers) {
            any |= worker->admitted;
            if (late == NULL && !worker->admitted && !worker->gone) {
                late = node;
                late_index = (uint32_t)(worker - node->report->workers);
            }
        }
    }
    if (any)
        coord->first_admitted_ms = min_u64(coord->first_admitted_ms, coord->now_ms);
    if (any && (late == NULL || coord_is_due(coord, coord->first_admitted_ms + LONG_DEADLINE_MS)))
        return true;
    if (late == NULL)
        return FAIL(why_not, "waiting for a node that has workers");
    return FAIL(why_not, "waiting for %s.%u to reach its first step", late->name, late_index);
}

/* Starting from nothing beside another database's checkpoints would look like a resume. */
static void refuse_foreign_checkpoints(struct coord *coord)
{
    struct error error;
    EACH (node, coord, nodes) {
        EACH (holding, node->report, holdings) {
            if (holding->id.save.epoch == coord->record.epoch || publish_newest(coord) != NULL)
                continue;
            error_set(&error,
                      "the folder of %s holds a checkpoint of step %" PRIu64
                      " that this job's database does not know; restore job.db, or start anew with "
                      "another --dir",
                      node->name, holding->id.save.state.step);
            coord_conclude(coord, JOB_FAILED, false, error.text);
        }
    }
}

static void end_if_deserted(struct coord *coord)
{
    bool any = false;
    bool any_dead = false;
    EACH (node, coord, nodes) {
        bool may_return =
            node->state == NODE_DOWN && coord->now_ms < node->heard_at_ms + LONG_DEADLINE_MS;
        EACH (worker, node->report, workers) {
            if (!worker->gone && (node_is_member(node) || may_return))
                return;
            any |= node->state == NODE_UP;
            any_dead |= node->state == NODE_UP && worker->state == WORKER_DEAD;
        }
    }
    char *blamed = any_dead ? blame_describe(coord) : NULL;
    if (any_dead)
        coord_conclude(coord, JOB_FAILED, false, blamed != NULL ? blamed : coord->first_error);
    else if (any)
        coord_conclude(coord, JOB_STOPPED, false, "every worker has left");
    free(blamed);
}

void admission_advance(struct coord *coord)
{
    struct error why_not;
    if (job_has_ended(coord->outcome) || !members_have_all_reported(coord))
        return;
    if (!coord->started && admission_may_start(coord, &why_not)) {
        refuse_foreign_checkpoints(coord);
        coord->started = true;
        coord->must_change = true;
    }
    if (coord->started || members_up(coord) >= coord->options.min_nodes)
        end_if_deserted(coord);
}
