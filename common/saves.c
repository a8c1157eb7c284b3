#include "common/saves.h"

#include <string.h>

const char *const depot_kind_names[] = {"node", "volume", NULL};
const char *const volume_sight_names[] = {"unknown", "hung", "failed", "alone", "shared", NULL};
static const char *const condition_names[] = {"in memory", "written", "sealed", "unreadable",
                                              "missing",   "damaged", NULL};

static const struct field id_field = {.kind = FIELD_HEX};
const struct schema id_schema = {sizeof(uint64_t), &id_field, 1};

#define SELF struct save_id
SCHEMA(save_id, HEX(series, "series"), PLAIN(attempt, "attempt"),
       STRUCT(state, state_name, "state"));
#undef SELF
#define SELF struct share_id
SCHEMA(share_id, STRUCT(save, save_id), PLAIN(share), PLAIN(shares));
#undef SELF
#define SELF struct share_file
SCHEMA(share_file, PLAIN(size, "size"), HEX(hash, "hash"));
#undef SELF
#define SELF struct placement
SCHEMA(placement, PLAIN(name, "name"), HEX(shares, "shares"));
#undef SELF
#define SELF struct checkpoint
SCHEMA(checkpoint, STRUCT(id, save_id, "id"), LIST(files, share_file, "files"),
       LIST(placements, placement, "placements"));
#undef SELF
#define SELF struct holding
SCHEMA(holding, STRUCT(id, share_id), STRUCT(file, share_file), HEX(layout),
       ENUM(condition, condition_names), PLAIN(checked), PLAIN(folder), PLAIN(flaw));
#undef SELF
#define SELF struct depot_folder
SCHEMA(depot_folder, PLAIN(path));
#undef SELF
#define SELF struct inventory
SCHEMA(inventory, LIST(folders, depot_folder), LIST(holdings, holding), STRUCT(remnant, save_id),
       PLAIN(scanned), HEX(verification), PLAIN(problem));
#undef SELF
#define SELF struct chore
SCHEMA(chore, STRUCT(id, share_id), HEX(source), ENUM(depot, depot_kind_names));
#undef SELF
#define SELF struct keep
SCHEMA(keep, LIST(saves, save_id), HEX(series), LIST(earlier, id), STRUCT(spoilt, state_name));
#undef SELF
#define SELF struct seal
SCHEMA(seal, ENUM(depot, depot_kind_names), STRUCT(checkpoint, checkpoint), STRUCT(spec, spec),
       PLAIN(threads), PLAIN(resumed_from));
#undef SELF
#define SELF struct volume_mark
SCHEMA(volume_mark, PLAIN(path), HEX(token), HEX(node), PLAIN(remove));
#undef SELF
#define SELF struct site
SCHEMA(site, PLAIN(node), HEX(incarnation), ENUM(kind, depot_kind_names),
       STRUCT(inventory, inventory));
#undef SELF
#define SELF struct catalog
SCHEMA(catalog, LIST(checkpoints, checkpoint), LIST(sites, site), LIST(gone, save_id));
#undef SELF

int shares_compare(struct share_id a, struct share_id b)
{
    const uint64_t left[] = {a.save.attempt, a.save.state.step, a.save.series, a.shares, a.share};
    const uint64_t right[] = {b.save.attempt, b.save.state.step, b.save.series, b.shares, b.share};
    for (size_t i = 0; i < COUNT_OF(left); i++)
        if (left[i] != right[i])
            return left[i] < right[i] ? -1 : 1;
    return 0;
}

bool keep_knows(const struct keep *keep, uint64_t series)
{
    EACH (earlier, keep, earlier)
        if (*earlier == series || parting_series(*earlier) == series)
            return true;
    return series == keep->series || series == parting_series(keep->series);
}

const char *placement_name(const char *node, enum depot_kind kind,
                           const struct inventory *inventory, uint32_t folder)
{
    if (kind == DEPOT_VOLUME)
        return VOLUME_NAME;
    if (folder == 0 || folder >= inventory->folders_count)
        return node;
    const char *slash = strrchr(inventory->folders[folder].path, '/');
    return slash == NULL ? inventory->folders[folder].path : slash + 1;
}
