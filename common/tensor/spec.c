#include "common/tensor/spec.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"

static const char *const role_names[] = {"gradient", "sparse gradient", "average",  "maximum",
                                         "constant", "total",           "gathered", NULL};

#define SELF struct segment
SCHEMA(segment, PLAIN(name, "name"), ENUM(role, role_names, "role"),
       ENUM(dtype, dtype_names, "dtype"), LIST(shape, u64, "shape"), PLAIN(bound, "bound"),
       PLAIN(moments, "moments"), PLAIN(frozen, "frozen"));
#undef SELF
#define SELF struct first_start
SCHEMA(first_start, PLAIN(workers, "workers"), PLAIN(step, "step"));
#undef SELF
#define SELF struct spec
SCHEMA(spec, HEX(seed, "seed"), PLAIN(samples, "samples"), PLAIN(total_steps, "total_steps"),
       PLAIN(batch_size, "batch_size"), PLAIN(micro_batch, "micro_batch"),
       PLAIN(shuffle, "shuffle"), PLAIN(drop_last, "drop_last"), PLAIN(stream, "stream"),
       PLAIN(async, "async"), PLAIN(shards, "shards"), PLAIN(epochs, "epochs"),
       PLAIN(ranks, "ranks"), PLAIN(every_rank, "every_rank"), PLAIN(merges, "merges"),
       LIST(segments, segment, "segments"), STRUCT(first_start, first_start, "first_start"),
       PLAIN(local_steps, "local_steps"));
#undef SELF

bool segment_check(const struct segment *segment, struct error *error)
{
    uint64_t elements;
    if (!text_is_set(segment->name) || !text_is_utf8(segment->name))
        return FAIL(error, "a segment needs a name, in UTF-8");
    if (strlen(segment->name) > MAX_SEGMENT_NAME)
        return FAIL(error, "the name of the tensor %.40s... is over %d bytes; shorten it",
                    segment->name, MAX_SEGMENT_NAME);
    if (segment->role > ROLE_GATHERED || segment->dtype >= DTYPE_COUNT ||
        segment->moments > MAX_MOMENTS)
        return FAIL(error, "segment %s has an unknown role or type", segment->name);
    if (!shape_elements(segment->shape, segment->shape_count, &elements))
        return FAIL(error, "segment %s is too large or has over %d dimensions; check its shape",
                    segment->name, MAX_DIMENSIONS);
    if (segment->frozen && (segment->role != ROLE_GRADIENT || segment->bound))
        return FAIL(error, "segment %s is no dense gradient, and so cannot be frozen",
                    segment->name);
    if (segment->role == ROLE_CONSTANT)
        return true;
    if (segment->role == ROLE_GATHERED)
        return (segment->dtype == DTYPE_U8 && segment->shape_count == 0 && !segment->bound) ||
               FAIL(error, "segment %s is gathered; give it the type U8, and no shape",
                    segment->name);
    bool integral = segment->role == ROLE_MAXIMUM;
    if (dtype_is_float(segment->dtype) == integral || kernels_best()->widen[segment->dtype] == NULL)
        return FAIL(error, "segment %s is %s, but the role '%s' needs %s", segment->name,
                    dtype_names[segment->dtype], role_names[segment->role],
                    integral ? "an integer type other than U64" : "F32, F64, F16 or BF16");
    if (segment->role == ROLE_SPARSE_GRADIENT && (segment->shape_count == 0 || elements == 0))
        return FAIL(error, "sparse segment %s has no rows; check its shape", segment->name);
    return true;
}

static bool check_sampling(const struct spec *spec, struct error *error)
{
    if (spec->ranks > (spec->stream ? MAX_SLOTS : 0))
        return FAIL(error,
                    "the job has %u workers with streams of their own, over %d; use a "
                    "sharded stream",
                    spec->ranks, MAX_SLOTS);
    if (spec->every_rank && (!spec->stream || spec->async))
        return FAIL(error, "every_rank needs a stream, and sync mode; leave it out");
    if (spec->local_steps > 0 && (spec->stream || spec->async))
        return FAIL(error, "--local-steps needs sync mode, and a job that deals the data out; give "
                           "a Job the whole dataset or a ShardedStream, or leave the flag out");
    if (spec->stream)
        return (spec->samples == 0 && spec->batch_size == 0 && spec->micro_batch == 0 &&
                spec->shards == 0) ||
               FAIL(error,
                    "a stream has no samples, shards, batch_size or micro_batch; leave them 0");
    if (spec->shards > MAX_STREAM_SHARDS)
        return FAIL(error, "the stream has %u shards, over %d; let each stand for several files",
                    spec->shards, MAX_STREAM_SHARDS);
    if (spec->shards > 0 && spec->samples > 0)
        return FAIL(error, "the data has both samples and shards; give one of them");
    if (spec->shards > 0 && spec->drop_last)
        return FAIL(error, "drop_last does not fit a sharded stream, whose readers end in "
                           "different steps; leave it out, and skip a batch that is too short");
    if (spec->shards == 0 && (spec->samples == 0 || spec->samples > MAX_BYTES))
        return FAIL(error, "the data has %" PRIu64 " samples; give its length, from 1 to 2^46",
                    spec->samples);
    if (spec->batch_size == 0)
        return FAIL(error, "batch_size is 0; give the number of samples in a step");
    if (spec->micro_batch == 0 || spec->micro_batch > spec->batch_size)
        return FAIL(error, "micro_batch is %u; it must be from 1 to batch_size, which is %u",
                    spec->micro_batch, spec->batch_size);
    if (spec_slots(spec) > MAX_SLOTS)
        return FAIL(error, "a step would have %u micro-batches, over %d; raise micro_batch",
                    spec_slots(spec), MAX_SLOTS);
    if (spec_steps_per_epoch(spec) == 0)
        return FAIL(error,
                    "drop_last leaves nothing of %" PRIu64 " samples in batches of %u; lower "
                    "batch_size",
                    spec->samples, spec->batch_size);
    return true;
}

bool spec_check(const struct spec *spec, struct error *error)
{
    if (!check_sampling(spec, error))
        return false;
    if (spec->total_steps > MAX_BYTES || spec->first_start.step > MAX_BYTES)
        return FAIL(error, "the job would have over 2^46 steps; lower epochs or steps");
    if (spec->segments_count > MAX_SEGMENTS)
        return FAIL(error, "the model has %u tensors, and the limit is %d; merge small ones",
                    spec->segments_count, MAX_SEGMENTS);
    uint64_t size = 0;
    EACH (segment, spec, segments) {
        if (!segment_check(segment, error))
            return false;
        if (segment->role == ROLE_GATHERED && (spec->async || spec->stream))
            return FAIL(
                error,
                "segment %s is gathered, which needs sync mode and data that the job deals out",
                segment->name);
        size += spec->async || segment->frozen ? segment_elements(segment) * sizeof(double)
                                               : segment_dense_size(segment);
        if (size > MAX_BYTES / 2)
            return FAIL(error, "the segments are too large together; check their shapes");
    }
    return true;
}

uint32_t spec_slots(const struct spec *spec)
{
    return spec->stream ? MAX_SLOTS : (uint32_t)divide_up(spec->batch_size, spec->micro_batch);
}

uint64_t spec_steps_per_epoch(const struct spec *spec)
{
    if (!spec_is_indexable(spec))
        return NEVER;
    return spec->drop_last ? spec->samples / spec->batch_size
                           : divide_up(spec->samples, spec->batch_size);
}

bool spec_is_longer(const struct spec *spec, const struct spec *other)
{
    return spec->total_steps > other->total_steps ||
           (other->epochs != 0 && (spec->epochs == 0 || spec->epochs > other->epochs));
}

uint64_t spec_samples_before(const struct spec *spec, uint64_t steps)
{
    uint64_t per_epoch = spec_steps_per_epoch(spec);
    uint64_t epoch_samples = min_u64(spec->samples, per_epoch * spec->batch_size);
    steps = spec_step_in_order(spec, steps);
    return steps / per_epoch * epoch_samples + steps % per_epoch * spec->batch_size;
}

uint64_t segment_elements(const struct segment *segment)
{
    uint64_t elements = 0;
    shape_elements(segment->shape, segment->shape_count, &elements);
    return elements;
}

bool spec_thaw(struct spec *spec)
{
    struct segment *thawed = calloc(spec->segments_count + 1, sizeof *thawed);
    for (uint32_t i = 0; thawed != NULL && i < spec->segments_count; i++) {
        thawed[i] = spec->segments[i];
        thawed[i].frozen = false;
    }
    if (thawed != NULL)
        spec->segments = thawed;
    return thawed != NULL;
}

uint64_t segment_dense_size(const struct segment *segment)
{
    if (segment_has_rows(segment) || segment->role == ROLE_CONSTANT || segment->frozen)
        return 0;
    return round_up(segment_elements(segment) * dtype_size(dtype_wide(segment->dtype)),
                    REGION_ALIGNMENT);
}

static const enum dtype wide_types[] = {DTYPE_F32, DTYPE_I64, DTYPE_F64};

uint64_t spec_offsets(const struct spec *spec, uint64_t *offsets)
{
    uint64_t size = 0;
    for (size_t pass = 0; pass < 2 * COUNT_OF(wide_types); pass++) {
        EACH (segment, spec, segments) {
            if (dtype_wide(segment->dtype) != wide_types[pass / 2] ||
                segment_is_gradient(segment) != (pass % 2 == 0))
                continue;
            offsets[segment - spec->segments] = size;
            size += segment_dense_size(segment);
        }
    }
    return size;
}

bool spec_table(const struct spec *spec, struct table *table)
{
    *table = (struct table){.regions = calloc(COUNT_OF(wide_types), sizeof *table->regions)};
    if (table->regions == NULL)
        return false;
    for (size_t type = 0; type < COUNT_OF(wide_types); type++) {
        enum dtype dtype = wide_types[type];
        struct region region = {0, dtype, dtype == DTYPE_I64 ? REDUCE_MAX : REDUCE_SUM};
        EACH (segment, spec, segments) {
            table->has_rows |= segment_has_rows(segment);
            if (dtype_wide(segment->dtype) != dtype)
                continue;
            region.size += segment_dense_size(segment);
            if (dtype == DTYPE_F32 && segment_is_gradient(segment))
                table->roundable_bytes += segment_dense_size(segment);
        }
        if (dtype == DTYPE_F64)
            region.size += (FOOTER_SEGMENTS + spec->segments_count) * sizeof(double);
        if (region.size > 0)
            table->regions[table->regions_count++] = region;
    }
    return true;
}

static bool same(const char *what, uint64_t job, uint64_t worker, struct error *error)
{
    return job == worker ||
           FAIL(error, "%s is %" PRIu64 ", but the job's is %" PRIu64, what, worker, job);
}

static bool segment_matches(const struct segment *job, const struct segment *worker,
                            struct error *error)
{
    if (strcmp(job->name, worker->name) != 0)
        return FAIL(error, "it has a tensor %s where the job has %s", worker->name, job->name);
    if (job->dtype != worker->dtype ||
        !shapes_equal(job->shape, job->shape_count, worker->shape, worker->shape_count))
        return FAIL(error, "the shape of %s is %s, but the job's is %s", job->name,
                    shape_describe(worker->dtype, worker->shape, worker->shape_count).text,
                    shape_describe(job->dtype, job->shape, job->shape_count).text);
    return job->role == worker->role ||
           FAIL(error, "the role of %s is '%s', but the job's is '%s'", job->name,
                role_names[worker->role], role_names[job->role]);
}

static bool is_variable(const struct segment *segment)
{
    return segment->role != ROLE_CONSTANT;
}

typedef bool segment_filter(const struct segment *segment);

/* The first segment from `at` on that counts. */
static uint32_t next_that(segment_filter *counts, const struct spec *spec, uint32_t at)
{
    while (at < spec->segments_count && !counts(&spec->segments[at]))
        at++;
    return at;
}

static uint32_t count_that(segment_filter *counts, const struct spec *spec)
{
    uint32_t count = 0;
    EACH (segment, spec, segments)
        count += counts(segment);
    return count;
}

static bool segments_match(segment_filter *counts, const struct spec *job,
                           const struct spec *worker, struct error *error)
{
    for (uint32_t i = next_that(counts, job, 0), k = next_that(counts, worker, 0);
         i < job->segments_count && k < worker->segments_count;
         i = next_that(counts, job, i + 1), k = next_that(counts, worker, k + 1))
        if (!segment_matches(&job->segments[i], &worker->segments[k], error))
            return false;
    return same("the number of tensors", count_that(counts, job), count_that(counts, worker),
                error);
}

static const char *describe_data(const struct spec *spec)
{
    return spec->stream ? "a stream" : spec->shards > 0 ? "a sharded stream" : "indexable";
}

bool spec_has_same_steps(const struct spec *job, const struct spec *worker, struct error *error)
{
    if (strcmp(describe_data(job), describe_data(worker)) != 0)
        return FAIL(error, "its data is %s, but the job's is not", describe_data(worker));
    if (job->ranks != 0 && job->ranks != worker->ranks)
        return FAIL(error,
                    "it has %u worker%s, but the job has the streams of %u, whose positions "
                    "fit no other number (a ShardedStream has no such limit)",
                    worker->ranks, plural(worker->ranks), job->ranks);
    return same("the seed", job->seed, worker->seed, error) &&
           same("the data length", job->samples, worker->samples, error) &&
           same("the batch size", job->batch_size, worker->batch_size, error) &&
           same("the step at which it first began", job->first_start.step, worker->first_start.step,
                error) &&
           same("the number of shards", job->shards, worker->shards, error) &&
           (job->shards == 0 || same("the number of readers, which micro_batch sets,",
                                     spec_slots(job), spec_slots(worker), error)) &&
           same("shuffle", job->shuffle, worker->shuffle, error) &&
           same("drop_last", job->drop_last, worker->drop_last, error);
}

bool spec_has_same_gradients(const struct spec *job, const struct spec *worker, struct error *error)
{
    return segments_match(segment_is_gradient, job, worker, error);
}

bool spec_matches(const struct spec *job, const struct spec *worker, struct error *error)
{
    return spec_has_same_steps(job, worker, error) &&
           (job->merges == worker->merges ||
            FAIL(error, "it %s micro_batch, and the job %s", worker->merges ? "has no" : "gives a",
                 job->merges ? "has none" : "has one")) &&
           same("micro_batch", job->micro_batch, worker->micro_batch, error) &&
           same("every_rank", job->every_rank, worker->every_rank, error) &&
           segments_match(is_variable, job, worker, error);
}
