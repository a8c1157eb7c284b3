#include "checkpoint/save.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "common/folder.h"
#include "common/must.h"

struct save *save_new(struct disk *disk, const char *depot_folder, uint32_t folder,
                      struct save_id id)
{
    struct save *save = must_alloc(1, sizeof *save);
    *save = (struct save){
        disk, id, folder,
        must_format("%s/" CHECKPOINTS_FOLDER "/%s", depot_folder, save_folder_name(id).text)};
    return save;
}

static void forget_holdings(struct save *save, bool only_written)
{
    uint32_t kept = 0;
    EACH (holding, save, holdings) {
        if (only_written && holding->condition != COPY_WRITTEN)
            save->holdings[kept++] = *holding;
        else
            free((char *)holding->flaw);
    }
    save->holdings_count = kept;
    arena_free(save->arena);
    save->arena = NULL;
}

void save_free(struct save *save)
{
    forget_holdings(save, false);
    strings_clear(&save->news);
    free(save->holdings);
    free(save->path);
    free(save);
}

static void add_news(struct save *save, const char *text)
{
    EACH (known, &save->news, items)
        if (strcmp(*known, text) == 0)
            return;
    strings_add(&save->news, "%s", text);
}

static void note(struct save *save, struct holding *holding, enum condition condition,
                 const struct error *error)
{
    if (condition == COPY_SEALED && holding_is_usable(holding))
        return;
    if (condition != COPY_SEALED && condition != holding->condition)
        add_news(save, error->text);
    free((char *)holding->flaw);
    holding->flaw = condition == COPY_SEALED ? NULL : must_format("%s", error->text);
    holding->condition = condition;
    holding->checked = condition != COPY_SEALED;
}

struct holding *save_holding(const struct save *save, struct share_id id)
{
    EACH (holding, save, holdings)
        if (shares_equal(holding->id, id))
            return holding;
    return NULL;
}

static struct holding *find_or_add(struct save *save, struct share_id id)
{
    struct holding *holding = save_holding(save, id);
    if (holding == NULL)
        *(holding = APPEND(save, holdings)) =
            (struct holding){id, .condition = COPY_SEALED, .folder = save->folder};
    return holding;
}

static enum condition read_manifest(const struct save *save, struct manifest *manifest,
                                    struct arena *arena, struct error *error)
{
    enum condition condition = manifest_read(save->disk, save->path, manifest, arena, error);
    if (condition != COPY_SEALED || saves_equal(manifest->id, save->id))
        return condition;
    error_set(error, "%s/" MANIFEST_FILE " is damaged: it is that of another checkpoint",
              save->path);
    return COPY_DAMAGED;
}

static void spoil_sealed(struct save *save, enum condition condition, const struct error *error)
{
    EACH (holding, save, holdings)
        if (holding->condition != COPY_WRITTEN)
            note(save, holding, condition, error);
}

bool save_read_manifest(struct save *save, struct manifest *manifest, struct arena *arena)
{
    struct error error;
    enum condition condition = read_manifest(save, manifest, arena, &error);
    if (condition != COPY_SEALED)
        spoil_sealed(save, condition, &error);
    return condition == COPY_SEALED;
}

static void take_from_manifest(struct save *save, struct holding *holding,
                               const struct manifest *manifest)
{
    struct error error;
    holding->id.save = manifest->id;
    holding->file = manifest_file(&manifest->shares[holding->id.share]);
    holding->layout = tree_layout_digest(&manifest->state);
    note(save, holding, share_glance(save->disk, save->path, holding, &error), &error);
}

static bool is_ours(const char *name)
{
    struct path lasting = path_format("%.*s", (int)lasting_name_length(name), name);
    return strcmp(lasting.text, MANIFEST_FILE) == 0 ||
           share_file_parse(lasting.text, &(struct share_id){0});
}

void save_scan(struct save *save)
{
    struct arena *arena = must(arena_new());
    struct strings names = {0};
    struct manifest manifest;
    struct error error;
    enum condition condition = read_manifest(save, &manifest, arena, &error);
    if (!save->disk->list(save->disk, save->path, &names, &error)) {
        add_news(save, error.text);
        condition = COPY_UNREADABLE;
    }
    EACH (name, &names, items) {
        struct share_id id = {.save = save->id};
        save->had_files |= is_ours(*name);
        if (condition != COPY_MISSING && share_file_parse(*name, &id) &&
            (condition != COPY_SEALED || id.shares == manifest.shares_count))
            find_or_add(save, id);
    }
    if (condition != COPY_SEALED)
        spoil_sealed(save, condition, &error);
    EACH (holding, save, holdings) {
        if (condition != COPY_SEALED || holding->condition == COPY_WRITTEN ||
            holding->id.shares != manifest.shares_count)
            continue;
        holding->checked = false;
        take_from_manifest(save, holding, &manifest);
    }
    strings_clear(&names);
    arena_free(arena);
}

bool saves_find(struct disk *disk, const char *depot_folder, uint32_t folder, struct save **list,
                struct error *error)
{
    struct strings names = {0};
    bool ok =
        disk->list(disk, path_format("%s/" CHECKPOINTS_FOLDER, depot_folder).text, &names, error);
    EACH (name, &names, items) {
        struct save_id id;
        struct save *save;
        if (!save_folder_parse(*name, &id))
            continue;
        DL_FOREACH (*list, save)
            if (save->folder == folder && saves_equal(save->id, id))
                break;
        if (save != NULL)
            continue;
        save = save_new(disk, depot_folder, folder, id);
        save_scan(save);
        DL_APPEND(*list, save);
    }
    strings_clear(&names);
    return ok;
}

void save_patrol(struct save *save)
{
    struct error error;
    uint64_t size = NEVER;
    bool doubt = false;
    EACH (holding, save, holdings) {
        if (holding->condition == COPY_SEALED)
            note(save, holding, share_glance(save->disk, save->path, holding, &error), &error);
        doubt |= holding->condition == COPY_UNREADABLE;
    }
    if (save_is_sealed(save))
        save->disk->size(save->disk, path_format("%s/" MANIFEST_FILE, save->path).text, &size,
                         &error);
    if (doubt || (save_is_sealed(save) && size == NEVER))
        save_scan(save);
}

bool save_is_sealed(const struct save *save)
{
    EACH (holding, save, holdings)
        if (holding->condition != COPY_WRITTEN)
            return true;
    return false;
}

bool save_is_complete(const struct save *save)
{
    uint32_t sound = 0;
    EACH (holding, save, holdings)
        sound += holding->condition == COPY_SEALED;
    return sound > 0 && sound == save->holdings[0].id.shares;
}

bool save_write(struct save *save, struct share_id id, const struct snapshot *snapshot,
                struct arena **arena, struct error *error)
{
    struct share_file file;
    if (!save->disk->make_folder(save->disk, save->path, error) ||
        !share_write(save->disk, save->path, id, snapshot, &file, error))
        return false;
    if (save->arena == NULL) {
        save->state = (struct snapshot){snapshot->tree, .image_size = snapshot->image_size};
        save->arena = *arena;
        *arena = NULL;
    }
    struct holding *holding = find_or_add(save, id);
    free((char *)holding->flaw);
    *holding = (struct holding){id,
                                file,
                                tree_layout_digest(&snapshot->tree),
                                COPY_WRITTEN,
                                .checked = true,
                                .folder = save->folder};
    return true;
}

bool save_seal(struct save *save, const struct seal *seal, struct error *error)
{
    struct disk *disk = save->disk;
    const struct checkpoint *checkpoint = &seal->checkpoint;
    bool flawed = false;
    if (save->arena == NULL)
        return true;
    bool ok = (checkpoint->files_count > 0 && checkpoint->files_count <= MAX_SHARES) ||
              FAIL(error, "the coordinator named no shares for %s", save->path);
    EACH (holding, save, holdings) {
        flawed |= !holding_is_usable(holding);
        if (ok && holding->condition == COPY_WRITTEN &&
            (holding->id.shares != checkpoint->files_count ||
             !files_equal(holding->file, checkpoint->files[holding->id.share])))
            ok = FAIL(error,
                      "a share in %s differs from its other copy; check the memory and the network",
                      save->path);
        if (ok && holding->condition == COPY_WRITTEN)
            ok = share_glance(disk, save->path, holding, error) == COPY_SEALED;
    }
    /* The shares' names come first, so that a manifest never outlasts them. */
    ok = ok && disk->sync_folder(disk, save->path, error) &&
         disk->sync_folder(disk, dirname(path_format("%s", save->path).text), error) &&
         manifest_write(disk, save->path, seal, &save->state.tree, save->state.image_size, error) &&
         disk->sync_folder(disk, save->path, error);
    EACH (holding, save, holdings)
        if (ok && holding->condition == COPY_WRITTEN)
            holding->condition = COPY_SEALED;
    forget_holdings(save, true);
    /* Their only flaw may have been the old manifest. */
    if (ok && flawed)
        save_scan(save);
    return ok;
}

bool save_read(struct save *save, struct holding *holding, struct pool *pool, struct span *out)
{
    struct arena *arena = must(arena_new());
    struct manifest manifest = {.state = save->state.tree, .image_size = save->state.image_size};
    struct error error;
    if (holding->condition == COPY_WRITTEN || save_read_manifest(save, &manifest, arena)) {
        struct snapshot state = {manifest.state, .image_size = manifest.image_size};
        note(save, holding, share_read(save->disk, save->path, holding, state, pool, out, &error),
             &error);
        holding->checked = true;
    }
    arena_free(arena);
    return holding_is_usable(holding);
}

void save_check(struct save *save, struct holding *holding)
{
    struct error error;
    note(save, holding, share_check(save->disk, save->path, holding, &error), &error);
    holding->checked = true;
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
