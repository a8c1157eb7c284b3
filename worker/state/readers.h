/* readers.h: where the readers of a sharded stream are in any step.
 *
 * Each slot has a reader, which takes the same number of samples in every step. So its position
 * follows from the step's number and the lengths of the shards. Those are learned by reading. They
 * are facts, which any worker may tell the others at any time, and which never have to be undone.
 */
#ifndef PACE_WORKER_STATE_READERS_H
#define PACE_WORKER_STATE_READERS_H

#include "common/tensor/sampler.h"

/* What is known of a shard's length: twice the samples that have been seen, and 1 if there are no
 * more. Of two such values the larger says more. */
static inline int64_t length_fact(uint64_t samples, bool is_whole)
{
    return (int64_t)(2 * samples + is_whole);
}

struct reader_position {
    uint32_t reader, part;
    uint64_t offset; /* The samples that the reader has had in this epoch. */
    struct shard_part dealt;
    uint64_t sample; /* In the shard, which may prove to have fewer. */
};

/* A step's place among the epochs. */
struct epoch_step {
    uint64_t epoch, index;
    bool ends_epoch; /* False also while that is not known. */
};

/* Zeroed when empty. */
struct readers {
    const struct spec *spec;
    int64_t *facts;   /* For each shard. */
    uint32_t unended; /* The shards whose end nobody has seen. */
    /* These only save time: the epoch that was last asked for, and each reader's last part. */
    uint64_t epoch, first_step, steps;
    struct reader_cursor *cursors;
};

/* Borrows the spec. False without memory. */
bool readers_init(struct readers *readers, const struct spec *spec);
void readers_clear(struct readers *readers);

/* False if it contradicts what is known. */
bool readers_learn(struct readers *readers, uint32_t shard, int64_t fact, struct error *error);

uint64_t readers_seen(const struct readers *readers, uint32_t shard);

/* NEVER while the shard's end has not been seen. */
uint64_t readers_length(const struct readers *readers, uint32_t shard);

/* Finds the sample that the reader takes after `offset` others. False if it is known to have none.
 */
bool readers_locate(struct readers *readers, uint64_t epoch, uint32_t reader, uint64_t offset,
                    struct reader_position *position);

enum step_search {
    STEP_FOUND,
    STEP_UNKNOWN,    /* The first epoch may have ended. Reading at `wanted` will say more. */
    STEP_BEYOND_END, /* It would follow the last epoch. */
    STEP_NO_SAMPLES, /* Every shard is empty. */
};

enum step_search readers_find_step(struct readers *readers, uint64_t step, struct epoch_step *found,
                                   struct reader_position *wanted);

/* The steps of all epochs, once the last one has been asked for and its length is known. Else 0. */
uint64_t readers_total_steps(const struct readers *readers);

#endif
