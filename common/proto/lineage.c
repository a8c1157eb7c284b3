#include "common/proto/lineage.h"

#include <string.h>

#define SELF struct state_version
SCHEMA(state_version, PLAIN(step, "step"), PLAIN(plan, "plan"));
#undef SELF
#define SELF struct lineage
SCHEMA(lineage, LIST(starts, state_version, "starts"));
#undef SELF

struct state_version lineage_at(const struct lineage *lineage, uint64_t step)
{
    for (uint32_t i = lineage->starts_count; i > 0; i--)
        if (lineage->starts[i - 1].step <= step)
            return (struct state_version){step, lineage->starts[i - 1].plan};
    return (struct state_version){step, 0};
}

bool lineage_contains(const struct lineage *lineage, struct state_version version)
{
    return version.plan != 0 && lineage_at(lineage, version.step).plan == version.plan;
}

bool lineage_has_undone(const struct lineage *lineage, struct state_version version)
{
    return version.step > 0 && !lineage_contains(lineage, version) &&
           (lineage->starts_count == 0 || version.step >= lineage->starts[0].step);
}

void lineage_branch(struct lineage *lineage, struct state_version base, uint32_t plan)
{
    if (!lineage_contains(lineage, base)) {
        lineage->starts[0] = base;
        lineage->starts_count = 1;
    }
    while (lineage->starts[lineage->starts_count - 1].step > base.step)
        lineage->starts_count--;
    if (lineage->starts_count == LINEAGE_MAX)
        memmove(lineage->starts, lineage->starts + 1,
                --lineage->starts_count * sizeof *lineage->starts);
    lineage->starts[lineage->starts_count++] = (struct state_version){base.step + 1, plan};
}
