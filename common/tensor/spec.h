/* spec.h: what every worker of a job must agree on: the data's schedule, and the segments (the
 * tensors that are summed).
 *
 * A contribution's dense part is each dense segment in its wide type, and then the footer. Segments
 * of one type lie together, so that NCCL takes them in one call, and the gradients come first among
 * them. Each starts at a multiple of REGION_ALIGNMENT. */
#ifndef PACE_COMMON_TENSOR_SPEC_H
#define PACE_COMMON_TENSOR_SPEC_H

#include "common/tensor/reduce.h"
#include "common/util/schema.h"

enum segment_role {
    ROLE_GRADIENT,
    ROLE_SPARSE_GRADIENT,
    ROLE_AVERAGE,
    ROLE_MAXIMUM,
    ROLE_CONSTANT, /* No step touches it. Async mode's servers keep it for joiners. */
    ROLE_TOTAL,
    ROLE_GATHERED, /* Each pass's bytes travel as a row of their own; see sparse_rows.h. */
};

struct segment {
    const char *name;
    enum segment_role role;
    enum dtype dtype;
    uint64_t *shape;
    uint32_t shape_count;
    bool bound; /* The library knows where its values are, and where its `moments` are. */
    uint32_t moments;
    /* A gradient that is not expected, as of a weight that may be trained later. It has no room in
     * a contribution until the job is thawed. */
    bool frozen;
};

static inline bool segment_is_gradient(const struct segment *segment)
{
    return segment->role == ROLE_GRADIENT || segment->role == ROLE_SPARSE_GRADIENT;
}

static inline bool segment_has_rows(const struct segment *segment)
{
    return segment->role == ROLE_SPARSE_GRADIENT || segment->role == ROLE_GATHERED;
}

/* Whether what a slot adds is multiplied by the slot's weight. */
static inline bool segment_is_weighted(const struct segment *segment)
{
    return segment_is_gradient(segment) || segment->role == ROLE_AVERAGE;
}

/* What a program has derived from the job's first start, and so must be told in each later one. */
struct first_start {
    uint32_t workers; /* 0 for a program that does not care. */
    uint64_t step;    /* Indexable data begins this many steps into its order. */
};

struct spec {
    uint64_t seed;
    uint64_t samples;
    uint64_t total_steps;
    uint32_t batch_size;
    uint32_t micro_batch; /* The samples in a slot. */
    bool merges;          /* One pass may compute several slots; see passes.h. */
    bool shuffle, drop_last;
    /* Each worker brings its own batches, so there are no samples. Its one batch of a step stands
     * for all the slots that it has. */
    bool stream;
    uint32_t ranks;  /* How many such streams there are. 0 in a job that keeps no positions. */
    bool every_rank; /* No step is done without a rank that has more batches. */
    bool async;
    /* The data is a sharded stream, with no `samples` and a reader for each slot. Its steps end at
     * `total_steps`, or after `epochs` unless that is 0. */
    uint32_t shards;
    uint64_t epochs;
    struct segment *segments;
    uint32_t segments_count;
    struct first_start first_start;
    uint32_t local_steps; /* 0 unless the job has them; see common/proto/local.h. */
};

/* A step has this many slots if the program gives no micro_batch, and they cannot be fine. */
enum { DEFAULT_SLOTS = 8 };

/* Every step carries 8 bytes for each shard of a stream. */
enum { MAX_STREAM_SHARDS = 1 << 20 };

/* The steps of a job that goes on until its streams end. */
#define OPEN_ENDED MAX_BYTES

extern const struct schema spec_schema, first_start_schema;

/* The footer is doubles: the weighted loss, the weight, then the weight of the slots that touched
 * each segment. For a segment that is not weighted, each slot weighs 1. A segment whose weight is
 * 0 is untouched. */
enum { FOOTER_LOSS, FOOTER_WEIGHT, FOOTER_SEGMENTS };

bool segment_check(const struct segment *segment, struct error *error);
bool spec_check(const struct spec *spec, struct error *error);

/* The functions below need a checked spec. */
uint32_t spec_slots(const struct spec *spec);

static inline bool spec_is_indexable(const struct spec *spec)
{
    return !spec->stream && spec->shards == 0;
}

/* NEVER unless the data is indexable. */
uint64_t spec_steps_per_epoch(const struct spec *spec);

/* The steps of the data's order that come before this one. */
static inline uint64_t spec_step_in_order(const struct spec *spec, uint64_t step)
{
    return step + (spec_is_indexable(spec) ? spec->first_start.step : 0);
}

/* Whether `spec` asks for more steps or epochs than `other`. */
bool spec_is_longer(const struct spec *spec, const struct spec *other);

/* The samples of indexable data that come before a step. */
uint64_t spec_samples_before(const struct spec *spec, uint64_t steps);

uint64_t segment_elements(const struct segment *segment);

/* Gives the spec a copy of its segments, in which none is frozen. The caller frees that. False
 * without memory. */
bool spec_thaw(struct spec *spec);

/* With its padding. 0 for a segment with rows, a constant and a frozen one. */
uint64_t segment_dense_size(const struct segment *segment);

/* Fills in where each segment starts, and returns where the footer does. */
uint64_t spec_offsets(const struct spec *spec, uint64_t *offsets);

/* The caller frees `table->regions`. False without memory. */
bool spec_table(const struct spec *spec, struct table *table);

/* The rest are false for specs that differ, and name the first difference. */

/* Whether a step's number means the same samples in both. */
bool spec_has_same_steps(const struct spec *job, const struct spec *worker, struct error *error);

/* A resume compares no other segments: the state says whether the buffers fit. */
bool spec_has_same_gradients(const struct spec *job, const struct spec *worker,
                             struct error *error);

/* All but the number of steps, and what only async mode needs. */
bool spec_matches(const struct spec *job, const struct spec *worker, struct error *error);

#endif
