/* `paceline checkpoint export`. It holds one share at a time, read from a file if one is within
 * reach, and otherwise from a node. */
#include "checkpoint/io/export.h"

#include <stdlib.h>

#include "cli/catalog_client.h"
#include "cli/commands.h"
#include "cli/download.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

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

static bool load_copy(struct catalog_client *catalog_client, struct found found, struct pool *pool,
                      struct loaded *loaded, struct error *error)
{
    struct path folder = found_folder(found);
    struct manifest manifest;
    loaded->arena = or_abort(arena_new());
    if (manifest_read(&catalog_client->disk, folder.text, &manifest, loaded->arena, error) ==
            COPY_DURABLE &&
        share_read(&catalog_client->disk, folder.text, found.stored_copy,
                   (struct snapshot){manifest.state, .flat_size = manifest.flat_size}, pool,
                   &loaded->whole, error) == COPY_DURABLE)
        return snapshot_open(loaded->whole, &loaded->snapshot, loaded->arena, error);
    if (catalog_client->answer == NULL)
        return false;
    bool ok = download_share(&catalog_client->client, found.location->incarnation,
                             found.stored_copy->id, pool, &loaded->whole, error);
    return (ok && snapshot_open(loaded->whole, &loaded->snapshot, loaded->arena, error) &&
            (files_equal(share_measure(&loaded->snapshot), found.stored_copy->file) ||
             FAIL(error, "it arrived damaged"))) ||
           FAIL(error, "cannot get share %u from %s: %s", found.stored_copy->id.share,
                found.location->node, error->text);
}

static bool load_share(struct catalog_client *catalog_client, const struct checkpoint *checkpoint,
                       uint32_t share, struct pool *pool, struct loaded *loaded)
{
    struct found_copies found_copies = catalog_client_find(catalog_client, checkpoint, share);
    bool ok = false;
    for (uint32_t i = 0; !ok && i < found_copies.items_count; i++) {
        struct error error = {""};
        unload(loaded);
        if (found_is_intact(found_copies.items[i], checkpoint))
            ok = load_copy(catalog_client, found_copies.items[i], pool, loaded, &error);
        else if (text_is_set(found_copies.items[i].stored_copy->flaw))
            error_set(&error, "%s", found_copies.items[i].stored_copy->flaw);
        if (!ok && error.text[0] != '\0')
            log_error("%s", error.text);
    }
    free(found_copies.items);
    return ok || FAIL(&catalog_client->client.error,
                      "no sound copy of share %u%s of the checkpoint of step %" PRIu64
                      " is within reach; copy each node's --dir into nodes/ of the job's, "
                      "export from the job's --checkpoint-dir, or choose another with --step",
                      share, checkpoint->files[share].frozen != 0 ? " (the frozen-* file)" : "",
                      checkpoint->id.state.step);
}

static bool write_out(struct catalog_client *catalog_client, const struct checkpoint *checkpoint,
                      const struct options *options)
{
    struct error *error = &catalog_client->client.error;
    const char *path = options->operands[0];
    struct pool pool = {.shared = true};
    struct loaded loaded = {0};
    struct export *export = NULL;
    bool ok = true;
    for (uint32_t share = 0; ok && share < checkpoint->files_count; share++) {
        if (catalog_client->answer != NULL)
            net_send_message(catalog_client->client.socket, 0,
                             &(struct message){MSG_ASK_CATALOG, .ask_catalog.pin = checkpoint->id});
        ok = load_share(catalog_client, checkpoint, share, &pool, &loaded);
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

static const struct checkpoint *choose(struct catalog_client *catalog_client, uint64_t step)
{
    const struct checkpoint *chosen = NULL;
    EACH (checkpoint, &catalog_client->catalog, checkpoints)
        if (step == 0 ? !catalog_client_is_gone(catalog_client, checkpoint)
                      : checkpoint->id.state.step == step)
            chosen = checkpoint;
    if (step == 0)
        error_set(&catalog_client->client.error, "%s; `paceline checkpoint save` makes one",
                  catalog_client->catalog.gone_count > 0 ? "every checkpoint is gone"
                                                         : "there is no checkpoint yet");
    else
        error_set(&catalog_client->client.error,
                  "there is no checkpoint of step %" PRIu64
                  "; `paceline checkpoint list` shows them",
                  step);
    return chosen;
}

int command_export(const struct options *options)
{
    struct catalog_client catalog_client;
    bool ok =
        catalog_client_open(&catalog_client, options, (struct ask_catalog){.pin_newest = true});
    const struct checkpoint *checkpoint = ok ? choose(&catalog_client, options->step) : NULL;
    return catalog_client_close(
        &catalog_client, checkpoint != NULL && write_out(&catalog_client, checkpoint, options));
}
