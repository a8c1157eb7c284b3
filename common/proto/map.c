#include "common/proto/map.h"

static const char *const map_place_names[] = {"in a step", "away", "after the end", NULL};
static const char *const map_verdict_names[] = {"wait",      "run",     "done",
                                                "forgotten", "refused", NULL};

#define SELF struct map_key
SCHEMA(map_key, STRUCT(state, state_version, "state"), ENUM(place, map_place_names, "place"),
       PLAIN(ordinal, "ordinal"), HEX(name, "name"));
#undef SELF
#define SELF struct map_value
SCHEMA(map_value, BYTES(bytes));
#undef SELF
#define SELF struct map_asker
SCHEMA(map_asker, PLAIN(worker), PLAIN(start), PLAIN(ticket));
#undef SELF
#define SELF struct map_ask
SCHEMA(map_ask, STRUCT(asker, map_asker), STRUCT(key, map_key), PLAIN(calls), PLAIN(on_leader),
       PLAIN(has_value), PLAIN(index), STRUCT(value, map_value));
#undef SELF
#define SELF struct mapped
SCHEMA(mapped, PLAIN(id), STRUCT(key, map_key), LIST(values, map_value));
#undef SELF
#define SELF struct map_answer
SCHEMA(map_answer, STRUCT(asker, map_asker), ENUM(verdict, map_verdict_names), PLAIN(index),
       STRUCT(done, mapped), PLAIN(refusal));
#undef SELF

int map_keys_compare(struct map_key a, struct map_key b)
{
    const uint64_t left[] = {a.state.plan, a.state.step, a.place, a.ordinal, a.name};
    const uint64_t right[] = {b.state.plan, b.state.step, b.place, b.ordinal, b.name};
    for (size_t i = 0; i < COUNT_OF(left); i++)
        if (left[i] != right[i])
            return left[i] < right[i] ? -1 : 1;
    return 0;
}
