/* The public calls for the optimizers that the library runs, here or on async mode's servers. */
#include <stdlib.h>

#include "worker/api/job.h"

_Static_assert((int)PACE_SPARSE_ADAM == (int)METHOD_SPARSE_ADAM, "pace_method");

enum { MAX_OPTIMIZER_GROUPS = 65536 };

bool pace_job_is_async(const pace_job *job)
{
    return job != NULL && job->spec.async;
}

pace_status pace_optimizer_set(pace_job *job, uint32_t group, const pace_optimizer *optimizer)
{
    pace_optimizer given;
    pace_status status = job_check(job);
    if (status != PACE_OK ||
        (status = job_take_struct(job, &given, sizeof given, optimizer)) != PACE_OK)
        return status;
    struct optimizer settings = {(enum method)given.method,
                                 given.nesterov,
                                 given.maximize,
                                 given.lr,
                                 given.weight_decay,
                                 given.momentum,
                                 given.dampening,
                                 given.beta1,
                                 given.beta2,
                                 given.epsilon,
                                 given.lr_decay};
    if (group >= MAX_OPTIMIZER_GROUPS || group > job->loop.parameters.update.groups_count)
        return JOB_FAIL(job, PACE_INVALID,
                        "group %u follows no group; number them from 0, and below %d", group,
                        MAX_OPTIMIZER_GROUPS);
    if (!optimizer_check(&settings, &job->error))
        return job_settle(job, PACE_INVALID);
    struct optimizer *place = parameters_group(&job->loop.parameters, group);
    if (place == NULL)
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while adding an optimizer");
    *place = settings;
    if (group == 0)
        job->loop.progress.lr = settings.lr;
    return PACE_OK;
}

pace_status pace_parameter_set(pace_job *job, uint32_t segment, const pace_parameter *parameter)
{
    pace_parameter given;
    pace_status status = job_check(job);
    if (status != PACE_OK ||
        (status = job_take_struct(job, &given, sizeof given, parameter)) != PACE_OK ||
        (status = job_check_segment(job, segment, EITHER, given.values == NULL)) != PACE_OK)
        return status;
    struct segment *about = &job->spec.segments[segment];
    uint32_t moments = given.moments[0] == NULL ? 0 : given.moments[1] == NULL ? 1 : 2;
    if ((moments == 0 && given.moments[1] != NULL) || (moments > 0 && !segment_is_gradient(about)))
        return JOB_FAIL(job, PACE_INVALID,
                        "%s has moments out of place; give them from the first, and only for a "
                        "gradient's segment",
                        about->name);
    if (job->started && (!about->bound || about->moments != moments))
        return JOB_FAIL(
            job, PACE_INVALID,
            "%s is new, or has other moments; set every parameter before the first step",
            about->name);
    struct parameter *place = parameters_at(&job->loop.parameters, segment);
    if (place == NULL)
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while adding %s", about->name);
    *place = (struct parameter){
        given.group, given.values, {given.moments[0], given.moments[1]}, given.updates};
    about->bound = true;
    about->moments = moments;
    return PACE_OK;
}

static int by_address(const void *left, const void *right)
{
    uintptr_t one = *(const uintptr_t *)left;
    uintptr_t other = *(const uintptr_t *)right;
    return (one > other) - (one < other);
}

/* Sets `id` to the first entry that changes but is no parameter's, or to 0. False without memory.
 */
static bool find_unserved(const pace_job *job, uint32_t *id)
{
    const struct tree *tree = &job->state.tree;
    size_t count = 0;
    uintptr_t *served = calloc(4 * (size_t)job->loop.parameters.items_count + 1, sizeof *served);
    if (served == NULL)
        return false;
    EACH (parameter, &job->loop.parameters, items) {
        served[count++] = (uintptr_t)parameter->values;
        served[count++] = (uintptr_t)parameter->moments[0];
        served[count++] = (uintptr_t)parameter->moments[1];
        served[count++] = (uintptr_t)parameter->updates;
    }
    qsort(served, count, sizeof *served, by_address);
    *id = 0;
    for (uint32_t at = 1; *id == 0 && at < tree->entries_count; at++) {
        enum entry_kind kind = tree->entries[at].kind;
        uintptr_t data = (uintptr_t)job->state.data[at];
        bool changes = kind == ENTRY_TENSOR || (kind >= ENTRY_BOOL && kind <= ENTRY_FLOAT);
        if (changes && bsearch(&data, served, count, sizeof *served, by_address) == NULL)
            *id = at;
    }
    free(served);
    return true;
}

pace_status job_check_async(pace_job *job)
{
    uint32_t id = 0;
    EACH (segment, &job->spec, segments)
        if (segment_is_gradient(segment) && !segment->bound)
            return JOB_FAIL(job, PACE_INVALID,
                            "in async mode the servers update %s, but the program has not said "
                            "how; call pace_parameter_set() and pace_update(), or use --mode sync",
                            segment->name);
    if (!job->options.manual_state && !find_unserved(job, &id))
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while checking the state");
    if (id == 0)
        return PACE_OK;
    char *path = tree_path(&job->state.tree, id);
    JOB_FAIL(job, PACE_INVALID,
             "in async mode the state is the servers', but %s is no parameter's; give it a "
             "segment and call pace_parameter_set(), or use --mode sync",
             path == NULL ? "an entry" : path);
    free(path);
    return job->failure;
}

pace_status job_check_updatable(pace_job *job)
{
    pace_status status = job_check_result(job);
    if (status == PACE_OK && job->loop.parameters.is_written == NULL)
        return JOB_FAIL(
            job, PACE_INVALID,
            "the job has no parameters; call pace_parameter_set() before the first step");
    if (status == PACE_OK && job->loop.updated)
        return JOB_FAIL(job, PACE_INVALID, "this step has had its update; make one in each step");
    if (status == PACE_OK && job->spec.local_steps > 0 &&
        job->loop.local.done > job->loop.local.step)
        return JOB_FAIL(job, PACE_INVALID,
                        "this step has been merged; update before a map or pace_merge()");
    return status;
}

static pace_status check_on_host(pace_job *job)
{
    EACH (parameter, &job->loop.parameters, items)
        if (is_on_gpu(job->device, parameter->values) ||
            is_on_gpu(job->device, parameter->moments[0]) ||
            is_on_gpu(job->device, parameter->moments[1]))
            return JOB_FAIL(job, PACE_INVALID,
                            "in sync mode pace_update() works only on the host's memory; read the "
                            "gradients, and update the weights on the GPU");
    return PACE_OK;
}

static pace_status begin_update(pace_job *job)
{
    struct loop *loop = &job->loop;
    pace_status status = job_check_updatable(job);
    if (status != PACE_OK || (!job->spec.async && (status = check_on_host(job)) != PACE_OK))
        return status;
    loop->updated = true;
    if (loop_step_is_discarded(loop))
        return PACE_OK;
    struct contribution *gradients = loop_close_gradients(loop);
    if (gradients == NULL)
        return JOB_FAIL(job, PACE_NO_MEMORY, "%s", loop->error.text);
    if (!update_fits(&loop->parameters.update, &job->spec, &job->error))
        job_settle(job, PACE_INVALID);
    else if (job->spec.async)
        loop_async_push(loop, gradients);
    else
        parameters_apply(&loop->parameters, gradients, loop_step(loop));
    contribution_free(gradients);
    return job_check(job);
}

pace_status pace_update(pace_job *job)
{
    enum loop_action next_action;
    pace_status status = job_check(job);
    bool repeated = status == PACE_OK && job->loop.phase == PHASE_APPLY && job->loop.async.pushed &&
                    !job->loop.async.settled;
    if (status != PACE_OK || (!repeated && (status = begin_update(job)) != PACE_OK))
        return status;
    return job->spec.async ? job_drive(job, loop_next_verdict, &next_action) : PACE_OK;
}

uint64_t pace_job_state_step(const pace_job *job)
{
    if (job == NULL)
        return 0;
    const struct message *order = job->loop.inbox;
    if (job->asked == PACE_SAVE_STATE && order != NULL && order->type == MSG_GATHERED)
        return order->gathered.id.save.state.step;
    return (job->asked == PACE_LOAD_STATE ? job->loop.arriving : job->loop.progress.state).step;
}
