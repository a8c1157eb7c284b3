#include "common/proto/description.h"

#include <string.h>

static const char *const topic_names[] = {"setting", "schedule", "data", "argument", NULL};
const char *const end_cause_names[] = {"none", "stop", "streams", "leaving", NULL};

#define SELF struct setting
SCHEMA(setting, ENUM(topic, topic_names, "topic"), PLAIN(name, "name"), PLAIN(value, "value"),
       PLAIN(varies, "varies"));
#undef SELF
#define SELF struct description
SCHEMA(description, PLAIN(steps, "steps"), LIST(settings, setting, "settings"));
#undef SELF
#define SELF struct origin
SCHEMA(origin, PLAIN(place, "place"), PLAIN(step, "step"));
#undef SELF
#define SELF struct early_end
SCHEMA(early_end, ENUM(cause, end_cause_names, "cause"), PLAIN(step, "step"));
#undef SELF

int settings_compare(const void *left, const void *right)
{
    const struct setting *a = left;
    const struct setting *b = right;
    if (a->topic != b->topic)
        return a->topic < b->topic ? -1 : 1;
    return strcmp(a->name, b->name);
}

bool description_add(struct description *description, struct setting setting, struct arena *arena)
{
    struct setting *all =
        room_for_one_more(description->settings, description->settings_count, sizeof *all);
    if (all == NULL)
        return false;
    description->settings = all;
    if (!schema_own(&setting_schema, &setting, arena))
        return false;
    all[description->settings_count++] = setting;
    return true;
}

bool description_check(const struct description *description, struct error *error)
{
    uint64_t bytes = 0;
    EACH (setting, description, settings) {
        if (setting != description->settings && settings_compare(setting - 1, setting) >= 0)
            return FAIL(error, "the description has %.100s twice; give each entry its own name",
                        setting->name);
        bytes += strlen(setting->name) + strlen(setting->value);
    }
    /* The arguments of other workers may have been added, as ones that vary. */
    return (description->settings_count <= MAX_SETTINGS + 2 * MAX_ARGUMENTS &&
            bytes <= MAX_SETTINGS_BYTES + 4 * MAX_ARGUMENTS * MAX_ARGUMENT_BYTES) ||
           FAIL(error, "the description is too large; describe less, or use digests");
}
