#include "cli/catalog.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "common/must.h"
#include "common/text.h"
#include "coord/database.h"

static const char *keep_text(struct survey *survey, const char *text)
{
    strings_add(&survey->texts, "%s", text);
    return survey->texts.items[survey->texts.items_count - 1];
}

static bool exists(const char *folder, const char *name)
{
    return access(path_format("%s/%s", folder, name).text, F_OK) == 0;
}

static bool add_site(struct survey *survey, const char *node, enum depot_kind kind,
                     const char *path)
{
    uint32_t index = survey->catalog.sites_count;
    struct depot_folder *folder = must(arena_alloc(survey->arena, 1, sizeof *folder));
    folder->path = keep_text(survey, path_absolute(path).text);
    EACH (site, &survey->catalog, sites)
        if (strcmp(site->inventory.folders->path, folder->path) == 0)
            return true;
    *APPEND(&survey->catalog, sites) =
        (struct site){keep_text(survey, node), 0, kind, {folder, 1, .scanned = true}};
    return saves_find(&survey->disk, folder->path, index, &survey->saves, &survey->client.error);
}

static bool add_sites(struct survey *survey, const char *dir, const char *volume)
{
    struct strings names = {0};
    bool ok =
        dir == NULL || survey->disk.list(&survey->disk, path_format("%s/" NODES_FOLDER, dir).text,
                                         &names, &survey->client.error);
    EACH (name, &names, items)
        ok = ok && add_site(survey, *name, DEPOT_NODE,
                            path_format("%s/" NODES_FOLDER "/%s", dir, *name).text);
    strings_clear(&names);
    survey->one_node =
        dir != NULL && exists(dir, IDENTITY_FILE) && !exists(dir, DATABASE_FILE) && volume == NULL;
    if (ok && dir != NULL && (exists(dir, IDENTITY_FILE) || exists(dir, CHECKPOINTS_FOLDER)))
        ok = add_site(survey, "this node", exists(dir, IDENTITY_FILE) ? DEPOT_NODE : DEPOT_VOLUME,
                      dir);
    return ok && (volume == NULL || volume[0] == '\0' || !exists(volume, ".") ||
                  add_site(survey, "", DEPOT_VOLUME, volume));
}

static struct checkpoint *find_checkpoint(const struct catalog *catalog, struct save_id id)
{
    EACH (checkpoint, catalog, checkpoints)
        if (saves_equal(checkpoint->id, id))
            return checkpoint;
    return NULL;
}

static int by_age(const void *left, const void *right)
{
    return shares_compare((struct share_id){((const struct checkpoint *)left)->id},
                          (struct share_id){((const struct checkpoint *)right)->id});
}

/* Without a database, each folder with a manifest counts. */
static void infer_checkpoints(struct survey *survey)
{
    struct catalog *catalog = &survey->catalog;
    const struct save *save;
    DL_FOREACH (survey->saves, save) {
        EACH (holding, save, holdings) {
            struct checkpoint *checkpoint = find_checkpoint(catalog, save->id);
            if (checkpoint == NULL)
                *(checkpoint = APPEND(catalog, checkpoints)) = (struct checkpoint){
                    save->id,
                    must(arena_alloc(survey->arena, MAX_SHARES, sizeof *checkpoint->files)),
                    holding->id.shares};
            if (holding->file.size != 0)
                checkpoint->files[holding->id.share] = holding->file;
        }
    }
    if (catalog->checkpoints_count > 0)
        qsort(catalog->checkpoints, catalog->checkpoints_count, sizeof *catalog->checkpoints,
              by_age);
}

static void take_holdings(struct survey *survey, bool check)
{
    struct save *save;
    DL_FOREACH (survey->saves, save) {
        EACH (holding, save, holdings) {
            if (find_checkpoint(&survey->catalog, save->id) == NULL)
                continue;
            if (check && !holding->checked)
                save_check(save, holding);
            struct holding *copy = APPEND(&survey->catalog.sites[save->folder].inventory, holdings);
            *copy = *holding;
            copy->folder = 0;
        }
    }
}

static bool read_record(struct survey *survey, const char *dir, struct record *record)
{
    struct error *error = &survey->client.error;
    struct database *database = database_open(dir, false, error);
    bool ok = database != NULL && database_read_record(database, record, survey->arena, error);
    database_close(database);
    EACH (checkpoint, record, checkpoints)
        if (ok)
            *APPEND(&survey->catalog, checkpoints) = *checkpoint;
    survey->all_here = ok && record->one_machine;
    return ok;
}

static bool look_in_folders(struct survey *survey, const char *dir, const char *volume, bool check)
{
    struct record record = {0};
    bool recorded = dir != NULL && exists(dir, DATABASE_FILE);
    if (recorded && !read_record(survey, dir, &record))
        return false;
    if (volume != NULL && !exists(volume, "."))
        return FAIL(&survey->client.error, "the " VOLUME_NAME " %s does not exist", volume);
    if (!add_sites(survey, dir, volume != NULL ? volume : record.volume))
        return false;
    if (!recorded && survey->catalog.sites_count == 0)
        return FAIL(
            &survey->client.error,
            "there is no job and no checkpoint in %s; name the folder with --dir, or use --coord",
            dir != NULL ? dir : volume);
    /* A database that has adopted nothing yet is as good as none. */
    if (record.checkpoints_count == 0 && record.lineage.starts_count == 0)
        infer_checkpoints(survey);
    const struct save *save;
    DL_FOREACH (survey->saves, save)
        if (record.lineage.starts_count == 0 && survey->catalog.checkpoints_count == 0 &&
            save_is_remnant(save))
            return FAIL(&survey->client.error,
                        "%s lacks its manifest or its shares, and there is no other checkpoint",
                        save->path);
    take_holdings(survey, check);
    return true;
}

static bool is_credible(const struct catalog *catalog)
{
    EACH (checkpoint, catalog, checkpoints)
        if (checkpoint->files_count > MAX_SHARES)
            return false;
    EACH (site, catalog, sites)
        EACH (holding, &site->inventory, holdings)
            if (holding->condition != COPY_IN_MEMORY &&
                holding->folder >= site->inventory.folders_count)
                return false;
    return true;
}

bool survey_refresh(struct survey *survey, struct ask_catalog request)
{
    struct message *answer = client_ask(
        &survey->client, &(struct message){MSG_ASK_CATALOG, .ask_catalog = request}, MSG_CATALOG);
    if (answer == NULL)
        return false;
    if (!is_credible(&answer->catalog)) {
        message_unref(answer);
        return FAIL(
            &survey->client.error,
            "the coordinator's list of checkpoints makes no sense; use one version of Paceline");
    }
    message_unref(survey->answer);
    survey->answer = answer;
    survey->catalog = answer->catalog;
    return true;
}

bool survey_open(struct survey *survey, const struct options *options, struct ask_catalog request)
{
    *survey = (struct survey){.disk = disk_real(), .arena = must(arena_new())};
    client_open(&survey->client, options);
    const char *dir = survey->client.dir;
    if (dir != NULL && options->dir == NULL && options->checkpoint_dir != NULL)
        dir = NULL;
    else if (client_is_live(&survey->client) && survey_refresh(survey, request) &&
             (dir == NULL || survey->catalog.sites_count > 0))
        return true;
    else if (dir == NULL)
        return false;
    message_unref(survey->answer);
    survey->answer = NULL;
    survey->catalog = (struct catalog){0};
    return look_in_folders(survey, dir, options->checkpoint_dir, request.verification != 0);
}

int survey_close(struct survey *survey, bool ok)
{
    if (survey->answer == NULL) {
        EACH (site, &survey->catalog, sites)
            free(site->inventory.holdings);
        free(survey->catalog.sites);
        free(survey->catalog.checkpoints);
    }
    while (survey->saves != NULL) {
        struct save *first = survey->saves;
        DL_DELETE(survey->saves, first);
        save_free(first);
    }
    message_unref(survey->answer);
    strings_clear(&survey->texts);
    arena_free(survey->arena);
    return client_close(&survey->client, ok);
}

struct founds survey_find(const struct survey *survey, const struct checkpoint *checkpoint,
                          uint32_t share)
{
    struct founds founds = {0};
    struct share_id id = {checkpoint->id, share, checkpoint->files_count};
    EACH (site, &survey->catalog, sites)
        EACH (holding, &site->inventory, holdings)
            if (shares_equal(holding->id, id) && holding->condition >= COPY_SEALED)
                *APPEND(&founds, items) = (struct found){site, holding};
    return founds;
}

bool found_is_sound(struct found found, const struct checkpoint *checkpoint)
{
    return found.holding->condition == COPY_SEALED &&
           files_equal(found.holding->file, checkpoint->files[found.holding->id.share]);
}

const char *found_place(struct found found)
{
    return placement_name(found.site->node, found.site->kind, &found.site->inventory,
                          found.holding->folder);
}

struct path found_folder(struct found found)
{
    return save_path(found.site->inventory.folders[found.holding->folder].path,
                     found.holding->id.save);
}

uint32_t survey_copies(const struct survey *survey, const struct checkpoint *checkpoint)
{
    uint32_t fewest = UINT32_MAX;
    for (uint32_t share = 0; share < checkpoint->files_count; share++) {
        struct founds founds = survey_find(survey, checkpoint, share);
        uint32_t sound = 0;
        EACH (found, &founds, items)
            sound += found_is_sound(*found, checkpoint);
        fewest = (uint32_t)min_u64(fewest, sound);
        free(founds.items);
    }
    return fewest;
}

bool survey_is_gone(const struct survey *survey, const struct checkpoint *checkpoint)
{
    EACH (id, &survey->catalog, gone)
        if (saves_equal(*id, checkpoint->id))
            return true;
    return false;
}

static bool holds_saves(const char *folder)
{
    struct disk disk = disk_real();
    struct strings names = {0};
    struct error error;
    bool found = false;
    disk.list(&disk, folder, &names, &error);
    EACH (name, &names, items)
        found |= save_folder_parse(*name, &(struct save_id){0});
    strings_clear(&names);
    return found;
}

bool folders_are_in_place(const struct options *options, struct error *error)
{
    const char *dir = options_dir(options);
    const char *volume = options->checkpoint_dir;
    if (volume != NULL && !text_is_utf8(path_absolute(volume).text))
        return FAIL(error, "the path of " VOLUME_NAME " must be UTF-8");
    if (volume != NULL && holds_saves(volume))
        return FAIL(error, "%s holds checkpoints itself; give the folder above it as " VOLUME_NAME,
                    volume);
    return exists(dir, DATABASE_FILE) || exists(dir, IDENTITY_FILE) || volume != NULL ||
           !holds_saves(path_format("%s/" CHECKPOINTS_FOLDER, dir).text) ||
           FAIL(error,
                "%s holds checkpoints but no job; give it as " VOLUME_NAME ", with a new --dir",
                dir);
}
