#include "common/proto/checkpoint.h"

#include <string.h>

const char *const storage_kind_names[] = {"node", "volume", NULL};
static const char *const upload_names[] = {"none", "under way", "done", NULL};
const char *const shared_dir_visibility_names[] = {"unknown", "hung",   "failed",
                                                   "alone",   "shared", NULL};
static const char *const condition_names[] = {"in memory", "written", "durable", "unreadable",
                                              "missing",   "damaged", NULL};

static const struct field id_field = {.kind = FIELD_HEX};
const struct schema id_schema = {sizeof(uint64_t), &id_field, 1};

#define SELF struct save_id
SCHEMA(save_id, HEX(run_id, "series"), PLAIN(plan, "attempt"),
       STRUCT(state, state_version, "state"));
#undef SELF
#define SELF struct share_id
SCHEMA(share_id, STRUCT(save, save_id), PLAIN(share), PLAIN(shares));
#undef SELF
#define SELF struct share_file
SCHEMA(share_file, PLAIN(size, "size"), HEX(hash, "hash"), HEX(frozen, "frozen"));
#undef SELF
#define SELF struct placement
SCHEMA(placement, PLAIN(name, "name"), HEX(shares, "shares"));
#undef SELF
#define SELF struct checkpoint
SCHEMA(checkpoint, STRUCT(id, save_id, "id"), LIST(files, share_file, "files"),
       LIST(placements, placement, "placements"));
#undef SELF
#define SELF struct stored_copy
SCHEMA(stored_copy, STRUCT(id, share_id), STRUCT(file, share_file), HEX(layout),
       ENUM(condition, condition_names), PLAIN(checked), PLAIN(folder), PLAIN(flaw),
       ENUM(ends, end_cause_names), STRUCT(first_start, first_start), ENUM(upload, upload_names));
#undef SELF
#define SELF struct storage_folder
SCHEMA(storage_folder, PLAIN(path));
#undef SELF
#define SELF struct inventory
SCHEMA(inventory, LIST(folders, storage_folder), LIST(stored_copies, stored_copy),
       STRUCT(partial, save_id), PLAIN(scanned), HEX(verification), PLAIN(problem));
#undef SELF
#define SELF struct copy_task
SCHEMA(copy_task, STRUCT(id, share_id), HEX(source), ENUM(storage, storage_kind_names),
       STRUCT(uploaded, share_file));
#undef SELF
#define SELF struct keep
SCHEMA(keep, LIST(saves, save_id), HEX(run_id), LIST(previous_runs, id),
       STRUCT(corrupt, state_version));
#undef SELF
#define SELF struct manifest_info
SCHEMA(manifest_info, ENUM(storage, storage_kind_names), STRUCT(checkpoint, checkpoint),
       STRUCT(spec, spec), PLAIN(threads), PLAIN(resumed_from), STRUCT(description, description),
       STRUCT(origin, origin), STRUCT(early_end, early_end), STRUCT(passes, passes));
#undef SELF
#define SELF struct shared_dir_mark
SCHEMA(shared_dir_mark, PLAIN(path), HEX(token), HEX(node), PLAIN(remove));
#undef SELF
#define SELF struct location
SCHEMA(location, PLAIN(node), HEX(incarnation), ENUM(kind, storage_kind_names),
       STRUCT(inventory, inventory));
#undef SELF
#define SELF struct catalog
SCHEMA(catalog, LIST(checkpoints, checkpoint), LIST(locations, location), LIST(gone, save_id));
#undef SELF

int shares_compare(struct share_id a, struct share_id b)
{
    const uint64_t left[] = {a.save.plan, a.save.state.step, a.save.run_id, a.shares, a.share};
    const uint64_t right[] = {b.save.plan, b.save.state.step, b.save.run_id, b.shares, b.share};
    for (size_t i = 0; i < COUNT_OF(left); i++)
        if (left[i] != right[i])
            return left[i] < right[i] ? -1 : 1;
    return 0;
}

bool keep_knows(const struct keep *keep, uint64_t run_id)
{
    EACH (previous, keep, previous_runs)
        if (*previous == run_id || exit_save_run_id(*previous) == run_id)
            return true;
    return run_id == keep->run_id || run_id == exit_save_run_id(keep->run_id);
}

const char *placement_name(const char *node, enum storage_kind kind,
                           const struct inventory *inventory, uint32_t folder)
{
    if (kind == STORAGE_SHARED)
        return SHARED_DIR_NAME;
    if (folder == 0 || folder >= inventory->folders_count)
        return node;
    const char *slash = strrchr(inventory->folders[folder].path, '/');
    return slash == NULL ? inventory->folders[folder].path : slash + 1;
}

bool checkpoint_is_on_shared_dir(const struct checkpoint *checkpoint)
{
    EACH (placement, checkpoint, placements)
        if (strcmp(placement->name, SHARED_DIR_NAME) == 0)
            return (uint32_t)__builtin_popcountll(placement->shares) == checkpoint->files_count;
    return false;
}
