#include "cli/fork.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "checkpoint/io/any_disk.h"
#include "cli/catalog_client.h"
#include "common/os/clock.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/database/database.h"

/* The copy is made here, where no scan looks, and then renamed. */
#define STAGING_FOLDER ".init-from"

struct source_place {
    struct path folder;
    uint64_t step; /* 0 for the newest checkpoint. */
    bool has_step;
};

static struct source_place parse_place(const char *text)
{
    const char *at = strrchr(text, '@');
    if (at == NULL || at[1] == '\0' || at[1 + strspn(at + 1, "0123456789")] != '\0')
        return (struct source_place){path_format("%s", text)};
    return (struct source_place){path_format("%.*s", (int)(at - text), text),
                                 strtoull(at + 1, NULL, 10), true};
}

bool fork_spares_source(const struct options *options, struct error *error)
{
    if (options->init_from == NULL)
        return true;
    struct source_place place = parse_place(options->init_from);
    if (!text_is_utf8(options->init_from) || place.folder.text[0] == '\0')
        return FAIL(error, "--init-from needs a folder's path, in UTF-8");
    return (!is_same_place(place.folder.text, options_dir(options)) &&
            !is_same_place(place.folder.text, options->checkpoint_dir)) ||
           FAIL(error,
                "--init-from begins a new job, and never writes to %s; give the new job a --dir "
                "and a " SHARED_DIR_NAME " of its own",
                place.folder.text);
}

static void free_saves(struct save *saves)
{
    while (saves != NULL) {
        struct save *first = saves;
        DL_DELETE(saves, first);
        save_free(first);
    }
}

/* What the new job's folders hold already. */
struct own_job {
    bool has_checkpoint;
    struct origin origin;
};

static bool read_record(const char *dir, struct own_job *own, struct arena *arena,
                        struct error *error)
{
    struct record record = {0};
    if (access(path_format("%s/" DATABASE_FILE, dir).text, F_OK) != 0)
        return true;
    struct database *database = database_open(dir, false, error);
    bool ok = database != NULL && database_read_record(database, &record, arena, error);
    database_close(database);
    *own = (struct own_job){record.checkpoints_count > 0, record.origin};
    return ok;
}

static bool read_manifests(const struct options *options, struct own_job *own, struct arena *arena,
                           struct error *error)
{
    struct disk disk = disk_any(NULL);
    struct strings names = {0};
    struct save *saves = NULL;
    struct save *save;
    struct path nodes = path_format("%s/" NODES_FOLDER, options_dir(options));
    bool ok = disk.list(&disk, nodes.text, &names, error);
    EACH (name, &names, items)
        ok = ok && saves_find(&disk, path_format("%s/%s", nodes.text, *name).text,
                              (uint32_t)(name - names.items), &saves, error);
    if (ok && options->checkpoint_dir != NULL)
        ok = saves_find(&disk, path_absolute(options->checkpoint_dir).text, names.items_count,
                        &saves, error);
    DL_FOREACH (saves, save) {
        struct manifest manifest;
        if (!own->has_checkpoint && save_read_manifest(save, &manifest, arena))
            *own = (struct own_job){true, manifest.origin};
        /* It may be a checkpoint of the new job, beside which no second copy may be made. */
        EACH (copy, save, stored_copies)
            if (copy->condition == COPY_UNREADABLE)
                ok = FAIL(error, "%s", copy->flaw);
    }
    free_saves(saves);
    strings_clear(&names);
    return ok || own->has_checkpoint;
}

static const struct checkpoint *choose(const struct catalog_client *source,
                                       const struct source_place *place, struct error *error)
{
    const struct checkpoint *chosen = NULL;
    struct strbuf steps = {""};
    EACH (checkpoint, &source->catalog, checkpoints) {
        if (catalog_client_is_gone(source, checkpoint))
            continue;
        strbuf_set(&steps, "%s%s%" PRIu64, steps.text, steps.text[0] == '\0' ? "" : ", ",
                   checkpoint->id.state.step);
        if (!place->has_step || checkpoint->id.state.step == place->step)
            chosen = checkpoint;
    }
    if (steps.text[0] == '\0')
        error_set(error, "it has no checkpoint; `paceline checkpoint save` makes one");
    else
        error_set(error, "it has no checkpoint of step %" PRIu64 ", only those of step %s",
                  place->step, steps.text);
    return chosen;
}

struct copying {
    struct catalog_client source;
    const struct checkpoint *checkpoint;
    struct save_id id; /* Of the copy. */
    struct path folder;
    struct share_file files[MAX_SHARES];
    struct manifest manifest;
    struct arena *arena;
};

/* Returns false if no copy of the share is intact, or it cannot be written. */
static bool copy_share(struct copying *copying, uint32_t share, struct error *error)
{
    struct disk *disk = &copying->source.disk;
    struct manifest *manifest = &copying->manifest;
    struct found_copies copies = catalog_client_find(&copying->source, copying->checkpoint, share);
    struct pool pool = {.shared = true};
    struct span whole = {0};
    struct snapshot snapshot;
    struct error flaw = {""};
    bool has_read = false;
    EACH (found, &copies, items) {
        struct path folder = found_folder(*found);
        has_read =
            has_read ||
            (found_is_intact(*found, copying->checkpoint) &&
             manifest_read(disk, folder.text, manifest, copying->arena, &flaw) == COPY_DURABLE &&
             share_read(disk, folder.text, found->stored_copy,
                        (struct snapshot){manifest->state, .flat_size = manifest->flat_size}, &pool,
                        &whole, &flaw) == COPY_DURABLE);
    }
    if (!has_read)
        error_set(error,
                  "no sound copy of share %u of its checkpoint of step %" PRIu64
                  " is on this machine%s%s; name that job's " SHARED_DIR_NAME
                  ", or another step as in PLACE@STEP",
                  share, copying->id.state.step, flaw.text[0] == '\0' ? "" : ": ", flaw.text);
    struct share_id id = {copying->id, share, copying->checkpoint->files_count};
    bool ok = has_read && snapshot_open(whole, &snapshot, copying->arena, error) &&
              share_write(disk, copying->folder.text, id, &snapshot, &copying->files[share], error);
    span_drop(&whole);
    pool_clear(&pool);
    free(copies.items);
    return ok;
}

/* Also removes what an attempt that was killed has left. */
static void clear_staging(struct disk *disk, const char *staging)
{
    struct save *saves = NULL;
    struct save *save;
    struct error ignored;
    saves_find(disk, staging, 0, &saves, &ignored);
    DL_FOREACH (saves, save)
        save_remove(save, &ignored);
    free_saves(saves);
    struct path checkpoints = path_format("%s/" CHECKPOINTS_FOLDER, staging);
    struct strings frozen = {0};
    disk->list(disk, checkpoints.text, &frozen, &ignored);
    EACH (name, &frozen, items)
        disk->remove(disk, path_format("%s/%s", checkpoints.text, *name).text, &ignored);
    strings_clear(&frozen);
    disk->remove(disk, checkpoints.text, &ignored);
    disk->remove(disk, staging, &ignored);
}

static uint64_t new_run_id(void)
{
    return random_id() & ~(uint64_t)EXIT_SAVE_MARK;
}

/* The manifest has no description and no end: those are the other job's. */
static bool write_copy(struct copying *copying, const char *storage, uint64_t run_id,
                       const char *place, struct error *error)
{
    struct disk *disk = &copying->source.disk;
    uint32_t shares = copying->checkpoint->files_count;
    copying->id = copying->checkpoint->id;
    copying->id.run_id = run_id;
    copying->folder = save_path(storage, copying->id);
    bool ok = disk->make_folder(disk, copying->folder.text, error);
    for (uint32_t share = 0; ok && share < shares; share++)
        ok = copy_share(copying, share, error);
    /* A folder's name does not hold the plan of its state. */
    copying->id.state = copying->manifest.id.state;
    struct manifest_info info = {.checkpoint = {copying->id, copying->files, shares},
                                 .spec = copying->manifest.job,
                                 .origin = {place, copying->id.state.step}};
    return ok &&
           manifest_write(disk, copying->folder.text, &info, &copying->manifest.state,
                          copying->manifest.flat_size, error) &&
           disk->sync_folder(disk, copying->folder.text, error);
}

static bool copy_to_folder(struct copying *copying, const char *storage, const char *place,
                           struct error *error)
{
    struct disk *disk = &copying->source.disk;
    struct path staging = path_format("%s/" STAGING_FOLDER, storage);
    struct path checkpoints = path_format("%s/" CHECKPOINTS_FOLDER, storage);
    uint32_t last = copying->checkpoint->files_count - 1;
    clear_staging(disk, staging.text);
    bool ok = folder_make(checkpoints.text, error) &&
              write_copy(copying, staging.text, new_run_id(), place, error);
    struct path folder = save_path(storage, copying->id);
    struct checkpoint copy = {copying->id, copying->files, last + 1};
    ok = ok &&
         (copying->files[last].frozen == 0 ||
          (disk->rename(disk, checkpoint_share_path(copying->folder.text, &copy, last).text,
                        checkpoint_share_path(folder.text, &copy, last).text, error) &&
           folder_sync(checkpoints.text, error))) &&
         disk->rename(disk, copying->folder.text, folder.text, error) &&
         folder_sync(checkpoints.text, error);
    clear_staging(disk, staging.text);
    return ok;
}

/* Nothing is renamed in a bucket. So a note keeps the copy's run id, and the next attempt removes
 * what one that was killed has left. */
static bool copy_to_bucket(struct copying *copying, const char *storage, const char *place,
                           struct error *error)
{
    struct disk *disk = &copying->source.disk;
    struct path note = path_format("%s/" STAGING_FOLDER, storage);
    struct save *saves = NULL;
    struct save *save;
    uint64_t run_id = new_run_id();
    uint64_t size;
    bool ok =
        disk->size(disk, note.text, &size, error) &&
        (size == sizeof run_id
             ? disk->read(disk, note.text, 0, &run_id, sizeof run_id, error)
             : disk->write(disk, note.text, &(struct iovec){&run_id, sizeof run_id}, 1, error)) &&
        saves_find(disk, storage, 0, &saves, error);
    DL_FOREACH (saves, save)
        ok =
            ok && (save->id.run_id != run_id || !save_is_partial(save) || save_remove(save, error));
    free_saves(saves);
    return ok && write_copy(copying, storage, run_id, place, error) &&
           disk->remove(disk, note.text, error);
}

/* A storage that is sure to be read at the start. */
static struct path choose_storage(const struct options *options)
{
    if (!options->supervised && options->checkpoint_dir != NULL)
        return path_absolute(options->checkpoint_dir);
    return path_format("%s/" NODES_FOLDER "/%s", options_dir(options),
                       options->supervised ? "n0" : ARCHIVE_NAME);
}

static bool fork_job(const struct options *options, struct arena *arena, struct error *error)
{
    struct source_place place = parse_place(options->init_from);
    struct path storage = choose_storage(options);
    struct copying copying = {.arena = arena};
    struct ask_catalog request = {.pin_newest = true};
    bool ok =
        catalog_client_open(&copying.source, &(struct options){.dir = place.folder.text}, request);
    *error = copying.source.client.error;
    if (!ok && copying.source.catalog.locations_count == 0 && !path_is_in_bucket(place.folder.text))
        error_set(error, "no job and no checkpoint can be read there; name a job's --dir or "
                         "its " SHARED_DIR_NAME);
    ok = ok && (copying.checkpoint = choose(&copying.source, &place, error)) != NULL &&
         (path_is_in_bucket(storage.text) ? copy_to_bucket : copy_to_folder)(
             &copying, storage.text, options->init_from, error);
    catalog_client_close(&copying.source, true);
    return ok || FAIL(error, "cannot begin from %s: %s", place.folder.text, error->text);
}

/* Going on with another job would pass for the fork that was asked for. */
static bool is_this_fork(const struct options *options, const struct origin *origin,
                         struct error *error)
{
    bool is_fork = origin->step != 0;
    return (is_fork && strcmp(origin->place, options->init_from) == 0) ||
           FAIL(error,
                "the folders hold a job that began from %s, not from %s; give the new job another "
                "--dir%s, or leave out --init-from to resume this one",
                is_fork ? origin->place : "initial weights", options->init_from,
                options->checkpoint_dir == NULL ? "" : " and " SHARED_DIR_NAME);
}

static bool fork_once(const struct options *options, bool has_database, struct error *error)
{
    struct arena *arena = or_abort(arena_new());
    struct own_job own = {0};
    bool ok = (!has_database || read_record(options_dir(options), &own, arena, error)) &&
              (own.has_checkpoint || read_manifests(options, &own, arena, error)) &&
              (own.has_checkpoint ? is_this_fork(options, &own.origin, error)
                                  : fork_job(options, arena, error));
    arena_free(arena);
    buckets_disconnect();
    return ok;
}

bool fork_prepare(const struct options *options, struct error *error)
{
    return options->init_from == NULL || (folder_lock(options_dir(options), COORD_LOCK, error) &&
                                          fork_once(options, true, error));
}

bool fork_prepare_in_place(const struct options *options, struct error *error)
{
    return fork_once(options, false, error);
}
