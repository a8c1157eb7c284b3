#include "cli/catalog_client.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "checkpoint/io/any_disk.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/database/database.h"

static const char *keep_text(struct catalog_client *catalog_client, const char *text)
{
    strings_add(&catalog_client->texts, "%s", text);
    return catalog_client->texts.items[catalog_client->texts.items_count - 1];
}

static bool exists(const char *folder, const char *name)
{
    return access(path_format("%s/%s", folder, name).text, F_OK) == 0;
}

static bool may_exist(const char *shared_dir)
{
    return path_is_in_bucket(shared_dir) || exists(shared_dir, ".");
}

static bool add_location(struct catalog_client *catalog_client, const char *node,
                         enum storage_kind kind, const char *path)
{
    uint32_t index = catalog_client->catalog.locations_count;
    struct storage_folder *folder = or_abort(arena_alloc(catalog_client->arena, 1, sizeof *folder));
    folder->path = keep_text(catalog_client, path_absolute(path).text);
    EACH (location, &catalog_client->catalog, locations)
        if (strcmp(location->inventory.folders->path, folder->path) == 0)
            return true;
    *APPEND(&catalog_client->catalog, locations) =
        (struct location){keep_text(catalog_client, node), 0, kind, {folder, 1, .scanned = true}};
    return saves_find(&catalog_client->disk, folder->path, index, &catalog_client->saves,
                      &catalog_client->client.error);
}

static void drop_last_location(struct catalog_client *catalog_client)
{
    uint32_t index = --catalog_client->catalog.locations_count;
    struct save *save;
    struct save *following;
    DL_FOREACH_SAFE (catalog_client->saves, save, following) {
        if (save->folder == index) {
            DL_DELETE(catalog_client->saves, save);
            save_free(save);
        }
    }
}

static bool add_locations(struct catalog_client *catalog_client, const char *dir,
                          const char *shared_dir)
{
    struct strings names = {0};
    bool ok = dir == NULL || catalog_client->disk.list(&catalog_client->disk,
                                                       path_format("%s/" NODES_FOLDER, dir).text,
                                                       &names, &catalog_client->client.error);
    EACH (name, &names, items)
        ok = ok && add_location(catalog_client, *name, STORAGE_NODE,
                                path_format("%s/" NODES_FOLDER "/%s", dir, *name).text);
    strings_clear(&names);
    catalog_client->one_node = dir != NULL && exists(dir, IDENTITY_FILE) &&
                               !exists(dir, DATABASE_FILE) && shared_dir == NULL;
    if (ok && dir != NULL && (exists(dir, IDENTITY_FILE) || exists(dir, CHECKPOINTS_FOLDER)))
        ok = add_location(catalog_client, "this node",
                          exists(dir, IDENTITY_FILE) ? STORAGE_NODE : STORAGE_SHARED, dir);
    if (!ok || !text_is_set(shared_dir) || !may_exist(shared_dir))
        return ok;
    if (add_location(catalog_client, "", STORAGE_SHARED, shared_dir))
        return true;
    /* Like a folder that is not mounted, a bucket out of reach leaves the job's other copies. */
    if (dir == NULL || !path_is_in_bucket(shared_dir))
        return false;
    log_warning("%s", catalog_client->client.error.text);
    drop_last_location(catalog_client);
    return true;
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

/* A place may hold a save that its job never committed, or has withdrawn. It may also hold those of
 * a later run that had it only as its shared dir, of which the record knows nothing. */
static bool is_given_up(const struct record *record, struct save_id id)
{
    EACH (checkpoint, record, checkpoints)
        if (saves_equal(checkpoint->id, id))
            return false;
    return record->run_id != 0 && keep_knows(&(struct keep){.run_id = record->run_id,
                                                            record->previous_runs,
                                                            record->previous_runs_count},
                                             id.run_id);
}

/* Without a database, each folder with a manifest counts. */
static void infer_checkpoints(struct catalog_client *catalog_client)
{
    struct catalog *catalog = &catalog_client->catalog;
    const struct save *save;
    DL_FOREACH (catalog_client->saves, save) {
        if (is_given_up(&catalog_client->places_record, save->id))
            continue;
        EACH (stored_copy, save, stored_copies) {
            struct checkpoint *checkpoint = find_checkpoint(catalog, save->id);
            if (checkpoint == NULL)
                *(checkpoint = APPEND(catalog, checkpoints)) =
                    (struct checkpoint){save->id,
                                        or_abort(arena_alloc(catalog_client->arena, MAX_SHARES,
                                                             sizeof *checkpoint->files)),
                                        stored_copy->id.shares};
            if (stored_copy->file.size != 0)
                checkpoint->files[stored_copy->id.share] = stored_copy->file;
        }
    }
    if (catalog->checkpoints_count > 0)
        qsort(catalog->checkpoints, catalog->checkpoints_count, sizeof *catalog->checkpoints,
              by_age);
}

static void take_stored_copies(struct catalog_client *catalog_client, bool check)
{
    struct save *save;
    DL_FOREACH (catalog_client->saves, save) {
        EACH (stored_copy, save, stored_copies) {
            if (find_checkpoint(&catalog_client->catalog, save->id) == NULL)
                continue;
            if (check && !stored_copy->checked)
                save_check(save, stored_copy);
            struct stored_copy *copy =
                APPEND(&catalog_client->catalog.locations[save->folder].inventory, stored_copies);
            *copy = *stored_copy;
            copy->folder = 0;
        }
    }
}

static bool read_record(struct catalog_client *catalog_client, const char *dir,
                        struct record *record)
{
    struct error *error = &catalog_client->client.error;
    struct database *database = database_open(dir, false, error);
    bool ok =
        database != NULL && database_read_record(database, record, catalog_client->arena, error);
    database_close(database);
    EACH (checkpoint, record, checkpoints)
        if (ok)
            *APPEND(&catalog_client->catalog, checkpoints) = *checkpoint;
    catalog_client->all_here = ok && record->one_machine;
    return ok;
}

static bool look_in_folders(struct catalog_client *catalog_client, const char *dir,
                            const char *shared_dir, bool check)
{
    struct record record = {0};
    bool recorded = dir != NULL && exists(dir, DATABASE_FILE);
    if (recorded && !read_record(catalog_client, dir, &record))
        return false;
    if (shared_dir != NULL && !may_exist(shared_dir))
        return FAIL(&catalog_client->client.error, "the " SHARED_DIR_NAME " %s does not exist",
                    shared_dir);
    if (!add_locations(catalog_client, dir, shared_dir != NULL ? shared_dir : record.shared_dir))
        return false;
    bool is_empty_bucket = path_is_in_bucket(shared_dir) && catalog_client->saves == NULL &&
                           catalog_client->places_record.job_id == 0;
    if (!recorded && (catalog_client->catalog.locations_count == 0 || is_empty_bucket))
        return FAIL(
            &catalog_client->client.error,
            "there is no job and no checkpoint in %s; name the folder with --dir, or use --coord",
            dir != NULL ? dir : shared_dir);
    /* A database that has imported no checkpoint yet is as good as none. */
    if (record.checkpoints_count == 0 && record.lineage.starts_count == 0)
        infer_checkpoints(catalog_client);
    const struct save *save;
    DL_FOREACH (catalog_client->saves, save)
        if (record.lineage.starts_count == 0 && catalog_client->catalog.checkpoints_count == 0 &&
            !is_given_up(&catalog_client->places_record, save->id) && save_is_partial(save))
            return FAIL(&catalog_client->client.error,
                        "%s lacks its manifest or its shares, and there is no other checkpoint",
                        save->path);
    take_stored_copies(catalog_client, check);
    return true;
}

static bool is_credible(const struct catalog *catalog)
{
    EACH (checkpoint, catalog, checkpoints)
        if (checkpoint->files_count > MAX_SHARES)
            return false;
    EACH (location, catalog, locations)
        EACH (stored_copy, &location->inventory, stored_copies)
            if (stored_copy->condition != COPY_IN_MEMORY &&
                stored_copy->folder >= location->inventory.folders_count)
                return false;
    return true;
}

bool catalog_client_refresh(struct catalog_client *catalog_client, struct ask_catalog request)
{
    struct message *answer =
        client_ask(&catalog_client->client,
                   &(struct message){MSG_ASK_CATALOG, .ask_catalog = request}, MSG_CATALOG);
    if (answer == NULL)
        return false;
    if (!is_credible(&answer->catalog)) {
        message_unref(answer);
        return FAIL(
            &catalog_client->client.error,
            "the coordinator's list of checkpoints makes no sense; use one version of Paceline");
    }
    message_unref(catalog_client->answer);
    catalog_client->answer = answer;
    catalog_client->catalog = answer->catalog;
    return true;
}

/* It has every checkpoint whole, so only a repair needs the running job. Only the record tells
 * which saves the job has withdrawn. */
static bool look_in_place(struct catalog_client *catalog_client, struct ask_catalog request)
{
    struct client *client = &catalog_client->client;
    if (request.verification != 0 && client_is_live(client) &&
        catalog_client_refresh(catalog_client, request))
        return true;
    return place_reader_decode(&client->reader, &catalog_client->places_record,
                               catalog_client->arena, &client->error) &&
           look_in_folders(catalog_client, NULL, client->dir, request.verification != 0);
}

bool catalog_client_open(struct catalog_client *catalog_client, const struct options *options,
                         struct ask_catalog request)
{
    *catalog_client =
        (struct catalog_client){.disk = disk_any(NULL), .arena = or_abort(arena_new())};
    client_open(&catalog_client->client, options);
    const char *dir = catalog_client->client.dir;
    if (client_has_place(&catalog_client->client))
        return look_in_place(catalog_client, request);
    if (dir != NULL && options->dir == NULL && options->checkpoint_dir != NULL)
        dir = NULL;
    else if (client_is_live(&catalog_client->client) &&
             catalog_client_refresh(catalog_client, request) &&
             (dir == NULL || catalog_client->catalog.locations_count > 0))
        return true;
    else if (dir == NULL)
        return false;
    message_unref(catalog_client->answer);
    catalog_client->answer = NULL;
    catalog_client->catalog = (struct catalog){0};
    return look_in_folders(catalog_client, dir, options->checkpoint_dir, request.verification != 0);
}

int catalog_client_close(struct catalog_client *catalog_client, bool ok)
{
    if (catalog_client->answer == NULL) {
        EACH (location, &catalog_client->catalog, locations)
            free(location->inventory.stored_copies);
        free(catalog_client->catalog.locations);
        free(catalog_client->catalog.checkpoints);
    }
    while (catalog_client->saves != NULL) {
        struct save *first = catalog_client->saves;
        DL_DELETE(catalog_client->saves, first);
        save_free(first);
    }
    message_unref(catalog_client->answer);
    strings_clear(&catalog_client->texts);
    arena_free(catalog_client->arena);
    return client_close(&catalog_client->client, ok);
}

struct found_copies catalog_client_find(const struct catalog_client *catalog_client,
                                        const struct checkpoint *checkpoint, uint32_t share)
{
    struct found_copies found_copies = {0};
    struct share_id id = {checkpoint->id, share, checkpoint->files_count};
    EACH (location, &catalog_client->catalog, locations)
        EACH (stored_copy, &location->inventory, stored_copies)
            if (shares_equal(stored_copy->id, id) && stored_copy->condition >= COPY_DURABLE)
                *APPEND(&found_copies, items) = (struct found){location, stored_copy};
    return found_copies;
}

bool found_is_intact(struct found found, const struct checkpoint *checkpoint)
{
    return found.stored_copy->condition == COPY_DURABLE &&
           files_equal(found.stored_copy->file, checkpoint->files[found.stored_copy->id.share]);
}

const char *found_place(struct found found)
{
    return placement_name(found.location->node, found.location->kind, &found.location->inventory,
                          found.stored_copy->folder);
}

struct path found_folder(struct found found)
{
    return save_path(found.location->inventory.folders[found.stored_copy->folder].path,
                     found.stored_copy->id.save);
}

uint32_t catalog_copies(const struct catalog_client *catalog_client,
                        const struct checkpoint *checkpoint)
{
    uint32_t fewest = UINT32_MAX;
    for (uint32_t share = 0; share < checkpoint->files_count; share++) {
        struct found_copies found_copies = catalog_client_find(catalog_client, checkpoint, share);
        uint32_t intact = 0;
        EACH (found, &found_copies, items)
            intact += found_is_intact(*found, checkpoint);
        fewest = (uint32_t)min_u64(fewest, intact);
        free(found_copies.items);
    }
    return fewest;
}

bool catalog_client_is_gone(const struct catalog_client *catalog_client,
                            const struct checkpoint *checkpoint)
{
    EACH (id, &catalog_client->catalog, gone)
        if (saves_equal(*id, checkpoint->id))
            return true;
    return false;
}

static bool holds_saves(const char *folder)
{
    struct disk disk = disk_any(NULL);
    struct strings names = {0};
    struct error error;
    bool found = false;
    disk.list(&disk, path_absolute(folder).text, &names, &error);
    EACH (name, &names, items)
        found |= save_folder_parse(*name, &(struct save_id){0});
    strings_clear(&names);
    return found;
}

bool is_above_saves(const char *shared_dir, struct error *error)
{
    return !holds_saves(shared_dir) ||
           FAIL(error, "%s holds checkpoints itself; give the folder above it as " SHARED_DIR_NAME,
                shared_dir);
}

bool folders_are_in_place(const struct options *options, struct error *error)
{
    const char *dir = options_dir(options);
    const char *shared_dir = options->checkpoint_dir;
    if (shared_dir != NULL && !text_is_utf8(path_absolute(shared_dir).text))
        return FAIL(error, "the path of " SHARED_DIR_NAME " must be UTF-8");
    if (shared_dir != NULL && !path_is_in_bucket(shared_dir) && !is_above_saves(shared_dir, error))
        return false;
    return exists(dir, DATABASE_FILE) || exists(dir, IDENTITY_FILE) || shared_dir != NULL ||
           !holds_saves(path_format("%s/" CHECKPOINTS_FOLDER, dir).text) ||
           FAIL(error,
                "%s holds checkpoints but no job; give it as " SHARED_DIR_NAME ", with a new --dir",
                dir);
}
