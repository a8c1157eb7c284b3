/* chance.h: seeded random numbers, so that a failure can be replayed. */
#ifndef TEST_CHANCE_H
#define TEST_CHANCE_H

#include <xxhash.h>

#include "common/util/util.h"

struct chance {
    uint64_t seed, draws;
};

static inline uint64_t chance_next(struct chance *chance)
{
    chance->draws++;
    return XXH3_64bits(chance, sizeof *chance);
}

/* From `least` to `most`, both included. */
static inline uint32_t chance_in(struct chance *chance, uint32_t least, uint32_t most)
{
    return least + (uint32_t)(chance_next(chance) % ((uint64_t)most - least + 1));
}

static inline bool chance_percent(struct chance *chance, uint32_t percent)
{
    return chance_in(chance, 0, 99) < percent;
}

#endif
