/* sampler.h: which samples a slot or a pass holds. These are pure functions.
 *
 * A resumed job must see the samples that it would have seen, so these values never change. */
#ifndef PACE_COMMON_TENSOR_SAMPLER_H
#define PACE_COMMON_TENSOR_SAMPLER_H

#include "common/tensor/passes.h"
#include "common/tensor/spec.h"

/* 0 for a slot past the end of an epoch's short last step, and in a worker's own stream. In a
 * sharded stream it is what the slot takes until its reader ends. */
uint32_t sampler_count(const struct spec *spec, uint64_t step, uint32_t slot);

/* The same for the slots of one pass. */
uint32_t sampler_pass_count(const struct spec *spec, struct passes passes, uint64_t step,
                            struct range slots);

/* Which of the step's samples those are, counted from its first. */
struct range sampler_pass_samples(const struct spec *spec, struct passes passes, uint64_t step,
                                  struct range slots);

/* These are for indexable data. */
void sampler_fill_samples(const struct spec *spec, uint64_t step, struct range samples,
                          uint64_t *indices);
void sampler_fill(const struct spec *spec, struct passes passes, uint64_t step, struct range slots,
                  uint64_t *indices);

/* As in "slot 3" or "the pass of slots 0 to 31". */
struct strbuf sampler_name_pass(struct range slots);

/* As in "samples 7, 12, 3". Those of a large pass end in "and 80 more". */
struct strbuf sampler_describe(const struct spec *spec, struct passes passes, uint64_t step,
                               struct range slots);

/* A reader's part of one shard: the samples `first`, `first + stride` and so on. */
struct shard_part {
    uint32_t shard, first, stride;
};

/* Each epoch's order of the shards is dealt to the readers, which all get this many parts. */
uint32_t sampler_parts(const struct spec *spec);
struct shard_part sampler_deal(const struct spec *spec, uint64_t epoch, uint32_t reader,
                               uint32_t part);

uint64_t sampler_slot_seed(const struct spec *spec, uint64_t step, uint32_t slot);
uint64_t sampler_step_seed(const struct spec *spec, uint64_t step);

#endif
