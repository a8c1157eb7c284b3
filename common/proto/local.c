#include "common/proto/local.h"

#include "common/proto/control.h"
#include "common/tensor/merge.h"

#define SELF struct outer_settings
SCHEMA(outer_settings, PLAIN(lr), PLAIN(momentum));
#undef SELF
#define SELF struct local_plan
SCHEMA(local_plan, PLAIN(steps), PLAIN(total_steps), PLAIN(steps_per_epoch), PLAIN(first_step),
       STRUCT(outer, outer_settings), ENUM(wire, wire_type_names), STRUCT(table, table),
       PLAIN(header_offset), PLAIN(footer_offset), PLAIN(unmerged_plan), PLAIN(unmerged_to),
       PLAIN(awaits_holders));
#undef SELF
#define SELF struct local_progress
SCHEMA(local_progress, PLAIN(plan), PLAIN(done), PLAIN(entered), PLAIN(is_unmerged));
#undef SELF
#define SELF struct ask_merge
SCHEMA(ask_merge, PLAIN(step), PLAIN(asks));
#undef SELF
#define SELF struct merge_begun
SCHEMA(merge_begun, PLAIN(sequence), PLAIN(step));
#undef SELF
#define SELF struct merge_order
SCHEMA(merge_order, PLAIN(number), PLAIN(asks), PLAIN(sends), PLAIN(overlaps), PLAIN(node_overlaps),
       STRUCT(slots, range), STRUCT(passes, passes), STRUCT(outer, outer_settings));
#undef SELF
#define SELF struct delta
SCHEMA(delta, PLAIN(number));
#undef SELF

bool local_plan_is_valid(const struct local_plan *plan)
{
    if (plan->steps == 0)
        return true;
    uint64_t size = table_is_valid(&plan->table) ? table_size(&plan->table) : 0;
    return plan->steps_per_epoch > 0 && plan->header_offset < size && plan->footer_offset < size &&
           size - plan->header_offset >= MERGE_DONE * sizeof(int64_t) &&
           size - plan->footer_offset >= FOOTER_SEGMENTS * sizeof(double);
}
