#include "common/tensor/passes.h"

#define SELF struct passes
SCHEMA(passes, PLAIN(largest, "largest"), PLAIN(fixed, "fixed"));
#undef SELF

struct range passes_first(struct passes passes, struct range run)
{
    uint64_t length = range_length(run);
    uint64_t size = max_u64(passes.largest, 1);
    if (!passes.fixed && length > 0)
        size = divide_up(length, divide_up(length, size));
    return (struct range){run.begin, run.begin + (uint32_t)min_u64(size, length)};
}
