#include "checkpoint/store/save.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "common/util/path.h"
#include "common/util/xalloc.h"

struct save *save_new(struct disk *disk, const char *storage_folder, uint32_t folder,
                      struct save_id id)
{
    struct save *save = xcalloc(1, sizeof *save);
    *save = (struct save){
        disk, id, folder,
        xformat("%s/" CHECKPOINTS_FOLDER "/%s", storage_folder, save_folder_name(id).text)};
    return save;
}

static void forget_stored_copies(struct save *save, bool only_written)
{
    uint32_t kept = 0;
    EACH (stored_copy, save, stored_copies) {
        if (only_written && stored_copy->condition != COPY_WRITTEN)
            save->stored_copies[kept++] = *stored_copy;
        else
            free((char *)stored_copy->flaw);
    }
    save->stored_copies_count = kept;
    arena_free(save->arena);
    save->arena = NULL;
}

void save_free(struct save *save)
{
    forget_stored_copies(save, false);
    strings_clear(&save->new_flaws);
    free(save->stored_copies);
    free(save->path);
    free(save);
}

static void add_flaw(struct save *save, const char *text)
{
    EACH (known, &save->new_flaws, items)
        if (strcmp(*known, text) == 0)
            return;
    strings_add(&save->new_flaws, "%s", text);
}

static void set_condition(struct save *save, struct stored_copy *stored_copy,
                          enum condition condition, const struct error *error)
{
    if (condition == COPY_DURABLE && stored_copy_is_usable(stored_copy))
        return;
    if (condition != COPY_DURABLE && condition != stored_copy->condition)
        add_flaw(save, error->text);
    free((char *)stored_copy->flaw);
    stored_copy->flaw = condition == COPY_DURABLE ? NULL : xformat("%s", error->text);
    stored_copy->condition = condition;
    stored_copy->checked = condition != COPY_DURABLE;
}

/* For what was found in the share's own file, and not in the manifest. */
static void set_file_condition(struct save *save, struct stored_copy *stored_copy,
                               enum condition condition, const struct error *error)
{
    save->frozen_is_flawed |= stored_copy->file.frozen != 0 && condition > COPY_UNREADABLE;
    set_condition(save, stored_copy, condition, error);
}

struct stored_copy *save_frozen_copy(const struct save *save)
{
    EACH (stored_copy, save, stored_copies)
        if (stored_copy->file.frozen != 0)
            return stored_copy;
    return NULL;
}

void save_share_flaw(struct save *save, const struct stored_copy *flawed)
{
    struct stored_copy *own = save_frozen_copy(save);
    struct error error;
    error_set(&error, "%s", flawed->flaw);
    if (own != NULL && own != flawed && own->file.frozen == flawed->file.frozen)
        set_condition(save, own, flawed->condition, &error);
}

struct stored_copy *save_stored_copy(const struct save *save, struct share_id id)
{
    EACH (stored_copy, save, stored_copies)
        if (shares_equal(stored_copy->id, id))
            return stored_copy;
    return NULL;
}

static struct stored_copy *find_or_add(struct save *save, struct share_id id)
{
    struct stored_copy *stored_copy = save_stored_copy(save, id);
    if (stored_copy == NULL)
        *(stored_copy = APPEND(save, stored_copies)) =
            (struct stored_copy){id, .condition = COPY_DURABLE, .folder = save->folder};
    return stored_copy;
}

static enum condition read_manifest(const struct save *save, struct manifest *manifest,
                                    struct arena *arena, struct error *error)
{
    enum condition condition = manifest_read(save->disk, save->path, manifest, arena, error);
    if (condition != COPY_DURABLE || saves_equal(manifest->id, save->id))
        return condition;
    error_set(error, "%s/" MANIFEST_FILE " is damaged: it is that of another checkpoint",
              save->path);
    return COPY_DAMAGED;
}

static void invalidate_durable(struct save *save, enum condition condition,
                               const struct error *error)
{
    EACH (stored_copy, save, stored_copies)
        if (stored_copy->condition != COPY_WRITTEN)
            set_condition(save, stored_copy, condition, error);
}

bool save_read_manifest(struct save *save, struct manifest *manifest, struct arena *arena)
{
    struct error error;
    enum condition condition = read_manifest(save, manifest, arena, &error);
    if (condition != COPY_DURABLE)
        invalidate_durable(save, condition, &error);
    return condition == COPY_DURABLE;
}

static void take_from_manifest(struct save *save, struct stored_copy *stored_copy,
                               const struct manifest *manifest)
{
    struct error error;
    stored_copy->id.save = manifest->id;
    stored_copy->file = manifest_file(&manifest->shares[stored_copy->id.share]);
    stored_copy->layout = tree_layout_digest(&manifest->state);
    stored_copy->ends = manifest->early_end.cause;
    stored_copy->first_start = manifest->job.first_start;
    set_file_condition(save, stored_copy, share_stat(save->disk, save->path, stored_copy, &error),
                       &error);
}

/* The storage has a copy of the frozen share if it has that file, for whichever save it came. */
static void find_frozen(struct save *save, const struct manifest *manifest)
{
    struct error ignored;
    struct share_id id = {save->id, manifest->shares_count - 1, manifest->shares_count};
    uint64_t size = NEVER;
    save->frozen = manifest->shares[id.share].frozen;
    if (save->frozen != 0 &&
        (!save->disk->size(save->disk, share_path(save->path, id, save->frozen).text, &size,
                           &ignored) ||
         size != NEVER))
        find_or_add(save, id);
}

static bool is_ours(const char *name)
{
    struct path lasting = path_format("%.*s", (int)lasting_name_length(name), name);
    return strcmp(lasting.text, MANIFEST_FILE) == 0 ||
           share_file_parse(lasting.text, &(struct share_id){0});
}

bool save_scan(struct save *save)
{
    struct arena *arena = or_abort(arena_new());
    struct strings names = {0};
    struct manifest manifest;
    struct error error;
    enum condition condition = read_manifest(save, &manifest, arena, &error);
    bool is_listed = save->disk->list(save->disk, save->path, &names, &error);
    if (!is_listed) {
        add_flaw(save, error.text);
        condition = COPY_UNREADABLE;
    }
    EACH (name, &names, items) {
        struct share_id id = {.save = save->id};
        save->had_files |= is_ours(*name);
        if (condition != COPY_MISSING && share_file_parse(*name, &id) &&
            (condition != COPY_DURABLE || id.shares == manifest.shares_count))
            find_or_add(save, id);
    }
    if (condition == COPY_DURABLE)
        find_frozen(save, &manifest);
    else
        invalidate_durable(save, condition, &error);
    if (condition == COPY_UNREADABLE && save->frozen == 0)
        save->frozen = NEVER;
    EACH (stored_copy, save, stored_copies) {
        if (condition != COPY_DURABLE || stored_copy->condition == COPY_WRITTEN ||
            stored_copy->id.shares != manifest.shares_count)
            continue;
        stored_copy->checked = false;
        take_from_manifest(save, stored_copy, &manifest);
    }
    strings_clear(&names);
    arena_free(arena);
    return is_listed;
}

/* A folder that cannot be listed would look empty, and the job would go on without it. */
bool saves_add(struct disk *disk, const char *storage_folder, uint32_t folder, struct save_id id,
               struct save **list, struct error *error)
{
    struct save *save;
    DL_FOREACH (*list, save)
        if (save->folder == folder && saves_equal(save->id, id))
            return true;
    save = save_new(disk, storage_folder, folder, id);
    if (save_scan(save)) {
        DL_APPEND(*list, save);
        return true;
    }
    error_set(error, "%s", save->new_flaws.items[0]);
    save_free(save);
    return false;
}

bool saves_find(struct disk *disk, const char *storage_folder, uint32_t folder, struct save **list,
                struct error *error)
{
    struct strings names = {0};
    bool ok =
        disk->list(disk, path_format("%s/" CHECKPOINTS_FOLDER, storage_folder).text, &names, error);
    EACH (name, &names, items) {
        struct save_id id;
        if (save_folder_parse(*name, &id))
            ok &= saves_add(disk, storage_folder, folder, id, list, error);
    }
    strings_clear(&names);
    return ok;
}

void save_stat_check(struct save *save)
{
    struct error error;
    uint64_t size = NEVER;
    bool has_unreadable = false;
    EACH (stored_copy, save, stored_copies) {
        if (stored_copy->condition == COPY_DURABLE)
            set_file_condition(save, stored_copy,
                               share_stat(save->disk, save->path, stored_copy, &error), &error);
        has_unreadable |= stored_copy->condition == COPY_UNREADABLE;
    }
    if (save_has_manifest(save))
        save->disk->size(save->disk, path_format("%s/" MANIFEST_FILE, save->path).text, &size,
                         &error);
    if (has_unreadable || (save_has_manifest(save) && size == NEVER))
        save_scan(save);
}

bool save_has_manifest(const struct save *save)
{
    EACH (stored_copy, save, stored_copies)
        if (stored_copy->condition != COPY_WRITTEN)
            return true;
    return false;
}

bool save_is_complete(const struct save *save)
{
    uint32_t intact = 0;
    EACH (stored_copy, save, stored_copies)
        intact += stored_copy->condition == COPY_DURABLE;
    return intact > 0 && intact == save->stored_copies[0].id.shares;
}

bool save_write(struct save *save, struct share_id id, const struct snapshot *snapshot,
                const struct stored_copy *same, struct arena **arena, struct error *error)
{
    struct share_file file = same == NULL ? (struct share_file){0} : same->file;
    if (!save->disk->make_folder(save->disk, save->path, error) ||
        (same == NULL && !share_write(save->disk, save->path, id, snapshot, &file, error)))
        return false;
    if (file.frozen != 0)
        save->frozen = file.frozen;
    if (save->arena == NULL) {
        save->state = (struct snapshot){snapshot->tree, .flat_size = snapshot->flat_size};
        save->arena = *arena;
        *arena = NULL;
    }
    save_adopt(save, id, file);
    return true;
}

void save_adopt(struct save *save, struct share_id id, struct share_file file)
{
    if (save->arena == NULL)
        return;
    struct stored_copy *stored_copy = find_or_add(save, id);
    free((char *)stored_copy->flaw);
    *stored_copy = (struct stored_copy){id,
                                        file,
                                        tree_layout_digest(&save->state.tree),
                                        COPY_WRITTEN,
                                        .checked = true,
                                        .folder = save->folder};
}

bool save_write_manifest(struct save *save, const struct manifest_info *manifest_info,
                         struct error *error)
{
    struct disk *disk = save->disk;
    const struct checkpoint *checkpoint = &manifest_info->checkpoint;
    bool flawed = false;
    if (save->arena == NULL)
        return true;
    bool ok = (checkpoint->files_count > 0 && checkpoint->files_count <= MAX_SHARES) ||
              FAIL(error, "the coordinator named no shares for %s", save->path);
    EACH (stored_copy, save, stored_copies) {
        flawed |= !stored_copy_is_usable(stored_copy);
        if (ok && stored_copy->condition == COPY_WRITTEN &&
            (stored_copy->id.shares != checkpoint->files_count ||
             !files_equal(stored_copy->file, checkpoint->files[stored_copy->id.share])))
            ok = FAIL(error,
                      "a share in %s differs from its other copy; check the memory and the network",
                      save->path);
        if (ok && stored_copy->condition == COPY_WRITTEN) {
            enum condition condition = share_stat(disk, save->path, stored_copy, error);
            ok = condition == COPY_DURABLE;
            if (!ok && stored_copy->file.frozen != 0)
                set_file_condition(save, stored_copy, condition, error);
        }
    }
    /* The shares' names are synced first, so that a crash cannot leave a manifest without them. */
    ok = ok && disk->sync_folder(disk, save->path, error) &&
         disk->sync_folder(disk, checkpoints_path(save->path).text, error) &&
         manifest_write(disk, save->path, manifest_info, &save->state.tree, save->state.flat_size,
                        error) &&
         disk->sync_folder(disk, save->path, error);
    EACH (stored_copy, save, stored_copies) {
        if (!ok || stored_copy->condition != COPY_WRITTEN)
            continue;
        stored_copy->condition = COPY_DURABLE;
        stored_copy->ends = manifest_info->early_end.cause;
        stored_copy->first_start = manifest_info->spec.first_start;
    }
    forget_stored_copies(save, true);
    /* The copies' only flaw may have been the old manifest. */
    if (ok && flawed)
        save_scan(save);
    return ok;
}

bool save_read(struct save *save, struct stored_copy *stored_copy, struct pool *pool,
               struct span *out)
{
    struct arena *arena = or_abort(arena_new());
    struct manifest manifest = {.state = save->state.tree, .flat_size = save->state.flat_size};
    struct error error;
    if (stored_copy->condition == COPY_WRITTEN || save_read_manifest(save, &manifest, arena)) {
        struct snapshot state = {manifest.state, .flat_size = manifest.flat_size};
        set_file_condition(
            save, stored_copy,
            share_read(save->disk, save->path, stored_copy, state, pool, out, &error), &error);
        stored_copy->checked = true;
    }
    arena_free(arena);
    return stored_copy_is_usable(stored_copy);
}

void save_check(struct save *save, struct stored_copy *stored_copy)
{
    struct error error;
    set_file_condition(save, stored_copy, share_check(save->disk, save->path, stored_copy, &error),
                       &error);
    stored_copy->checked = true;
}

void save_check_part(struct save *save, struct stored_copy *stored_copy,
                     struct share_checker *checker, uint64_t most)
{
    struct error error;
    set_file_condition(save, stored_copy,
                       share_check_part(save->disk, save->path, stored_copy, checker, most, &error),
                       &error);
}

bool save_remove(struct save *save, struct error *error)
{
    struct disk *disk = save->disk;
    struct strings names = {0};
    bool empty = true;
    /* The manifest goes first, so that a crash leaves nothing that looks like a checkpoint. */
    bool ok = disk->list(disk, save->path, &names, error) &&
              (names.items_count == 0 ||
               disk->remove(disk, path_format("%s/" MANIFEST_FILE, save->path).text, error));
    EACH (name, &names, items) {
        if (is_ours(*name))
            ok = ok && disk->remove(disk, path_format("%s/%s", save->path, *name).text, error);
        else
            empty = false;
    }
    strings_clear(&names);
    return ok && (!empty || disk->remove(disk, save->path, error));
}
