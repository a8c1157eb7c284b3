/* `paceline checkpoint export`. It holds one share at a time, read from a file if one is within
 * reach, and otherwise from a node. */
#include "checkpoint/export.h"

#include <stdlib.h>

#include "cli/catalog.h"
#include "cli/commands.h"
#include "cli/download.h"
#include "common/must.h"
#include "common/text.h"

/* One share, with what holds it. */
struct loaded {
    struct arena *arena;
    struct span whole;
    struct snapshot snapshot;
};

static void unload(struct loaded *loaded)
{
    span_drop(&loaded->whole);
    arena_free(loaded->arena);
    *loaded = (struct loaded){0};
}

static bool load_copy(struct survey *survey, struct found found, struct pool *pool,
                      struct loaded *loaded, struct error *error)
{
    struct path folder = found_folder(found);
    struct manifest manifest;
    loaded->arena = must(arena_new());
    if (manifest_read(&survey->disk, folder.text, &manifest, loaded->arena, error) == COPY_SEALED &&
        share_read(&survey->disk, folder.text, found.holding,
                   (struct snapshot){manifest.state, .image_size = manifest.image_size}, pool,
                   &loaded->whole, error) == COPY_SEALED)
        return snapshot_open(loaded->whole, &loaded->snapshot, loaded->arena, error);
    if (survey->answer == NULL)
        return false;
    bool ok = download_share(&survey->client, found.site->incarnation, found.holding->id, pool,
                             &loaded->whole, error);
    return (ok && snapshot_open(loaded->whole, &loaded->snapshot, loaded->arena, error) &&
            (files_equal(share_measure(&loaded->snapshot), found.holding->file) ||
             FAIL(error, "it arrived damaged"))) ||
           FAIL(error, "cannot get share %u from %s: %s", found.holding->id.share, found.site->node,
                error->text);
}

static bool load_share(struct survey *survey, const struct checkpoint *checkpoint, uint32_t share,
                       struct pool *pool, struct loaded *loaded)
{
    struct founds founds = survey_find(survey, checkpoint, share);
    bool ok = false;
    for (uint32_t i = 0; !ok && i < founds.items_count; i++) {
        struct error error = {""};
        unload(loaded);
        if (found_is_sound(founds.items[i], checkpoint))
            ok = load_copy(survey, founds.items[i], pool, loaded, &error);
        else if (text_is_set(founds.items[i].holding->flaw))
            error_set(&error, "%s", founds.items[i].holding->flaw);
        if (!ok && error.text[0] != '\0')
            say("%s", error.text);
    }
    free(founds.items);
    return ok || FAIL(&survey->client.error,
                      "no sound copy of share %u of the checkpoint of step %" PRIu64
                      " is within reach; copy each node's --dir into nodes/ of the job's, "
                      "export from the job's --checkpoint-dir, or choose another with --step",
                      share, checkpoint->id.state.step);
}

static bool write_out(struct survey *survey, const struct checkpoint *checkpoint,
                      const struct options *options)
{
    struct error *error = &survey->client.error;
    const char *path = options->operands[0];
    struct pool pool = {.shared = true};
    struct loaded loaded = {0};
    struct export *export = NULL;
    bool ok = true;
    for (uint32_t share = 0; ok && share < checkpoint->files_count; share++) {
        if (survey->answer != NULL)
            net_send_message(survey->client.socket, 0,
                             &(struct message){MSG_ASK_CATALOG, .ask_catalog.pin = checkpoint->id});
        ok = load_share(survey, checkpoint, share, &pool, &loaded);
        if (ok && share == 0)
            ok = (export = export_begin(&loaded.snapshot.tree, options->state,
                                        checkpoint->id.state.step, path, error)) != NULL;
        ok = ok && export_add(export, &loaded.snapshot, error);
        unload(&loaded);
    }
    ok = ok && export != NULL && export_finish(export, error);
    if (ok)
        printf("wrote %u tensor%s of step %" PRIu64 " to %s\n", export_tensors(export),
               plural(export_tensors(export)), checkpoint->id.state.step, path);
    export_free(export);
    pool_clear(&pool);
    return ok;
}

static const struct checkpoint *choose(struct survey *survey, uint64_t step)
{
    const struct checkpoint *chosen = NULL;
    EACH (checkpoint, &survey->catalog, checkpoints)
        if (step == 0 ? !survey_is_gone(survey, checkpoint) : checkpoint->id.state.step == step)
            chosen = checkpoint;
    if (step == 0)
        error_set(&survey->client.error, "%s; `paceline checkpoint save` makes one",
                  survey->catalog.gone_count > 0 ? "every checkpoint is gone"
                                                 : "there is no checkpoint yet");
    else
        error_set(&survey->client.error,
                  "there is no checkpoint of step %" PRIu64
                  "; `paceline checkpoint list` shows them",
                  step);
    return chosen;
}

int command_export(const struct options *options)
{
    struct survey survey;
    bool ok = survey_open(&survey, options, (struct ask_catalog){.pin_newest = true});
    const struct checkpoint *checkpoint = ok ? choose(&survey, options->step) : NULL;
    return survey_close(&survey, checkpoint != NULL && write_out(&survey, checkpoint, options));
}
