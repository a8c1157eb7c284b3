/* Making a job and describing its segments. */
#include "worker/api/job.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "worker/api/sigterm.h"

#define SAME(public, private) _Static_assert((int)(public) == (int)(private), #public)
SAME(PACE_BF16, DTYPE_BF16);
SAME(PACE_C128, DTYPE_C128);
SAME(PACE_TOTAL, ROLE_TOTAL);
SAME(PACE_GATHERED, ROLE_GATHERED);
SAME(PACE_ALIAS, ENTRY_ALIAS);
SAME(PACE_DATA, TOPIC_DATA);

/* A field that is added later must change the size, which padding at the end would hide. */
#define ENDS_WITH(type, last)                                                                      \
    _Static_assert(offsetof(type, last) + sizeof(((type *)0)->last) == sizeof(type), #type)
ENDS_WITH(pace_options, first_step);
ENDS_WITH(pace_first_start, reserved);
ENDS_WITH(pace_entry, reserved);
ENDS_WITH(pace_step, oldest_epoch);
ENDS_WITH(pace_batch, step);
ENDS_WITH(pace_table, count);
ENDS_WITH(pace_position, seen);
ENDS_WITH(pace_result, staleness);
ENDS_WITH(pace_optimizer, lr_decay);
ENDS_WITH(pace_parameter, reserved);

enum { MAX_STRUCT_SIZE = 4096 };

const char *pace_version(void)
{
    return PACE_VERSION;
}

pace_status job_check(pace_job *job)
{
    if (job == NULL)
        return PACE_INVALID;
    if (job->failure == PACE_OK && broker_client_is_forked(&job->broker_client))
        return JOB_FAIL(job, PACE_INVALID, "a forked child cannot use its parent's job");
    if (job->failure == PACE_OK && job->device != NULL && job->device->failed)
        return JOB_FAIL(job, job->device->out_of_memory ? PACE_NO_MEMORY : PACE_GPU_FAILED, "%s",
                        job->device->error.text);
    return job->failure;
}

pace_status job_settle(pace_job *job, pace_status status)
{
    job->failure = status;
    if (status < 0)
        sigterm_release(job);
    return status;
}

static pace_status stated_size(pace_job *job, const void *theirs, size_t *size)
{
    *size = theirs == NULL ? 0 : *(const size_t *)theirs;
    if (*size <= sizeof(size_t) || *size > MAX_STRUCT_SIZE)
        return JOB_FAIL(job, PACE_INVALID,
                        "a struct is NULL or has no size; start it from its PACE_..._INIT macro");
    return PACE_OK;
}

pace_status job_take_struct(pace_job *job, void *ours, size_t size, const void *theirs)
{
    size_t their_size;
    memset(ours, 0, size);
    if (stated_size(job, theirs, &their_size) != PACE_OK)
        return job->failure;
    for (size_t at = size; at < their_size; at++)
        if (((const uint8_t *)theirs)[at] != 0)
            return JOB_FAIL(job, PACE_INVALID,
                            "the program sets a field that libpaceline " PACE_VERSION
                            " does not have; upgrade Paceline");
    memcpy(ours, theirs, min_u64(size, their_size));
    return PACE_OK;
}

pace_status job_give_struct(pace_job *job, const void *ours, size_t size, void *theirs)
{
    size_t their_size;
    if (stated_size(job, theirs, &their_size) != PACE_OK)
        return job->failure;
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, min_u64(size, their_size));
    *(size_t *)theirs = their_size;
    return PACE_OK;
}

static pace_status make_spec(pace_job *job)
{
    const pace_options *options = &job->options;
    struct spec *spec = &job->spec;
    const char *mode = broker_client_has_broker() ? getenv(ENV_MODE) : NULL;
    const char *local_steps = broker_client_has_broker() ? getenv(ENV_LOCAL_STEPS) : NULL;
    const char *exact = getenv(ENV_EXACT);
    job->standalone.exact = exact != NULL && strcmp(exact, "1") == 0;
    *spec = (struct spec){
        .seed = options->seed,
        .samples = options->samples,
        .batch_size = options->batch_size,
        .micro_batch = options->micro_batch,
        .shuffle = !options->in_order,
        .drop_last = options->drop_last,
        .stream = options->stream,
        .every_rank = options->every_rank,
        .shards = (uint32_t)min_u64(options->shards, UINT32_MAX),
        .first_start = {(uint32_t)min_u64(options->first_workers, UINT32_MAX), options->first_step},
        .async = mode != NULL && strcmp(mode, "async") == 0,
        .local_steps = local_steps == NULL ? 0 : (uint32_t)strtoul(local_steps, NULL, 10)};
    if (spec->stream && options->epochs != 0)
        return JOB_FAIL(job, PACE_INVALID, "a stream has no epochs; leave them 0");
    if (spec->stream) {
        spec->total_steps = options->steps == 0 ? OPEN_ENDED : options->steps;
        if (!broker_client_read_rank(&job->loop.positions.rank, &spec->ranks, &job->error))
            return job_settle(job, PACE_INVALID);
        return spec_check(spec, &job->error) ? PACE_OK : job_settle(job, PACE_INVALID);
    }
    if (spec->micro_batch == 0) {
        /* Each slot of a sharded stream has a reader, with a shard open, so those stay few. */
        const char *allowed = getenv(ENV_MERGE_SLOTS);
        spec->merges =
            options->merge_slots && (allowed == NULL ? !job->standalone.exact : allowed[0] == '1');
        uint32_t slots = spec->merges && spec->shards == 0 ? MAX_SLOTS : DEFAULT_SLOTS;
        spec->micro_batch = (uint32_t)divide_up(spec->batch_size, slots);
    }
    if (!spec_check(spec, &job->error))
        return job_settle(job, PACE_INVALID);
    if (options->epochs == 0 && options->steps == 0)
        return JOB_FAIL(job, PACE_INVALID, "the job has no length; give epochs or steps");
    if (spec->shards > 0) {
        spec->epochs = options->epochs;
        spec->total_steps = OPEN_ENDED;
    } else if (options->epochs == 0 ||
               __builtin_mul_overflow(options->epochs, spec_steps_per_epoch(spec),
                                      &spec->total_steps)) {
        spec->total_steps = NEVER;
    } else if (spec->total_steps > options->first_step) {
        spec->total_steps -= options->first_step;
    } else {
        return JOB_FAIL(job, PACE_INVALID, "first_step is past the last epoch; give more epochs");
    }
    if (options->steps > 0)
        spec->total_steps = min_u64(spec->total_steps, options->steps);
    return spec_check(spec, &job->error) ? PACE_OK : job_settle(job, PACE_INVALID);
}

pace_status pace_job_new(const pace_options *options, pace_job **job)
{
    if (job == NULL)
        return PACE_INVALID;
    pace_job *made = *job = calloc(1, sizeof *made);
    if (made == NULL)
        return PACE_NO_MEMORY;
    made->loop.progress.lr = NAN;
    if (job_settle(made, broker_client_init(&made->broker_client, &made->error)) != PACE_OK)
        return made->failure;
    const char *leads = getenv(ENV_LEADER);
    made->loop.assign.leader =
        !broker_client_has_broker() || (leads != NULL && strcmp(leads, "1") == 0);
    const char *name = getenv(ENV_WORKER);
    if (!text_is_set(name))
        name = "solo";
    if ((made->arena = arena_new()) == NULL ||
        (made->name = arena_text(made->arena, name, strlen(name))) == NULL)
        return JOB_FAIL(made, PACE_NO_MEMORY, "out of memory");
    if (job_take_struct(made, &made->options, sizeof made->options, options) != PACE_OK)
        return made->failure;
    return make_spec(made);
}

void pace_job_free(pace_job *job)
{
    if (job == NULL || broker_client_is_forked(&job->broker_client))
        return;
    sigterm_release(job);
    prefault_finish(&job->prefault, &job->loop.share_pool);
    prefault_finish(&job->copy_prefault, &job->loop.copy_pool);
    job_quit_nccl_comm(job);
    loop_clear(&job->loop);
    device_close(job->device);
    broker_client_clear(&job->broker_client);
    state_clear(&job->state);
    text_set_clear(&job->segment_names);
    arena_free(job->arena);
    free(job->spec.segments);
    free(job->description.settings);
    free(job->indices);
    free(job->peeked);
    free(job->logbook);
    free(job);
}

const char *pace_job_error(const pace_job *job)
{
    if (job == NULL)
        return "there is no job: memory ran out, or it is NULL";
    return job->failure == PACE_OK ? "" : job->error.text;
}

const char *pace_job_name(const pace_job *job)
{
    return job == NULL || job->name == NULL ? "" : job->name;
}

uint64_t pace_job_total_steps(const pace_job *job)
{
    return job == NULL || job->spec.total_steps == OPEN_ENDED ? 0 : job->spec.total_steps;
}

uint32_t pace_job_slots(const pace_job *job)
{
    return job == NULL || job->failure != PACE_OK ? 0 : spec_slots(&job->spec);
}

bool pace_job_merges_slots(const pace_job *job)
{
    return job != NULL && job->spec.merges;
}

bool pace_job_is_leader(const pace_job *job)
{
    return job != NULL && job->failure == PACE_OK && loop_is_leader(&job->loop);
}

bool pace_job_is_finished(const pace_job *job)
{
    return job != NULL && job->loop.end != NULL && job->loop.end->ending == END_COMPLETE &&
           job->loop.end->finished;
}

pace_status pace_job_set_lr(pace_job *job, double lr)
{
    pace_status status = job_check(job);
    if (status == PACE_OK)
        job->loop.progress.lr = lr;
    return status;
}

void pace_job_interrupt(pace_job *job)
{
    if (job != NULL && !broker_client_is_forked(&job->broker_client))
        broker_client_interrupt(&job->broker_client);
}

void pace_job_preempt(pace_job *job)
{
    if (job == NULL || broker_client_is_forked(&job->broker_client))
        return;
    job->preempted = true;
    broker_client_wake(&job->broker_client);
}

pace_status pace_segment_add(pace_job *job, const char *name, pace_role role, pace_dtype dtype,
                             uint32_t dimensions, const uint64_t *shape, uint32_t *segment)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (job->started)
        return JOB_FAIL(job, PACE_INVALID, "add every segment before the first step");
    if (dimensions > 0 && shape == NULL)
        return JOB_FAIL(job, PACE_INVALID, "a segment's shape is NULL");
    struct segment given = {name, (enum segment_role)role, (enum dtype)dtype, (uint64_t *)shape,
                            dimensions};
    if (!segment_check(&given, &job->error))
        return job_settle(job, PACE_INVALID);

    struct spec *spec = &job->spec;
    if (text_set_has(&job->segment_names, name))
        return JOB_FAIL(job, PACE_INVALID, "there is already a segment %s; give each its own name",
                        name);
    struct spec one = {.segments = &given, .segments_count = 1};
    struct segment *all = room_for_one_more(spec->segments, spec->segments_count, sizeof *all);
    if (all != NULL)
        spec->segments = all;
    if (all == NULL || !schema_own(&spec_schema, &one, job->arena) ||
        !text_set_add(&job->segment_names, one.segments[0].name))
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while adding segment %s", name);
    if (segment != NULL)
        *segment = spec->segments_count;
    all[spec->segments_count++] = one.segments[0];
    return PACE_OK;
}

pace_status pace_segment_freeze(pace_job *job, uint32_t segment)
{
    pace_status status = job_check(job);
    if (status != PACE_OK || (status = job_check_segment(job, segment, DENSE, false)) != PACE_OK)
        return status;
    if (job->started || job->spec.segments[segment].role != ROLE_GRADIENT)
        return JOB_FAIL(job, PACE_INVALID, "freeze only gradients, and before the first step");
    job->spec.segments[segment].frozen = true;
    return PACE_OK;
}

pace_status pace_job_thaw(pace_job *job)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (job->loop.phase != PHASE_INNER || job->in_batch)
        return JOB_FAIL(job, PACE_INVALID, "thaw after pace_next_step(), and outside any batch");
    EACH (segment, &job->spec, segments)
        if (segment->frozen)
            loop_thaw(&job->loop);
    return PACE_OK;
}
