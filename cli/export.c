/* `paceline checkpoint export`. It holds one share at a time, read from a file if one is within
 * reach, and otherwise from a node. */
#include "checkpoint/export.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "cli/catalog.h"
#include "cli/commands.h"
#include "common/clock.h"
#include "common/must.h"
#include "common/text.h"

enum {
    PARTS_IN_FLIGHT = 8,
    REPEAT_MS = 500,
    READING_PAUSE_MS = 10,
    SILENT_NODE_MS = 10000,
};

struct download {
    struct excerpt request; /* Its offset is the next to ask for. */
    struct span whole;
    uint64_t received;
};

static bool take_part(struct download *download, const struct excerpt *part, struct pool *pool,
                      struct error *error)
{
    if (part->status == PIECE_GONE)
        return FAIL(error, "it no longer has a sound copy");
    if (download->whole.buffer == NULL && !pool_take(pool, part->size, &download->whole, error))
        return false;
    if (part->bytes_count != min_u64(EXCERPT_SIZE, download->whole.size - download->received))
        return FAIL(error, "it sent a part of the wrong size");
    if (part->bytes_count > 0)
        memcpy(span_bytes(download->whole) + download->received, part->bytes, part->bytes_count);
    download->received += part->bytes_count;
    download->request.offset = max_u64(download->request.offset, download->received);
    return true;
}

static bool download_share(struct client *client, struct download *download, struct pool *pool,
                           struct error *error)
{
    struct excerpt *request = &download->request;
    uint64_t heard_ms = clock_now_ms();
    bool ok = true;
    while (ok && (download->whole.buffer == NULL || download->received < download->whole.size)) {
        uint64_t end = max_u64(
            1, min_u64(download->whole.size, download->received + PARTS_IN_FLIGHT * EXCERPT_SIZE));
        for (; request->offset < end; request->offset += EXCERPT_SIZE)
            net_send_message(client->socket, 0,
                             &(struct message){MSG_ASK_EXCERPT, .ask_excerpt = *request});
        struct message *answer = client_listen(client, MSG_EXCERPT, clock_now_ms() + REPEAT_MS);
        const struct excerpt *part = answer == NULL ? NULL : &answer->excerpt;
        bool awaited = part != NULL && shares_equal(part->id, request->id) &&
                       part->holder == request->holder && part->offset == download->received;
        if (awaited)
            heard_ms = clock_now_ms();
        if (part == NULL || (awaited && part->status == PIECE_LATER)) {
            request->offset = download->received;
            poll(NULL, 0, READING_PAUSE_MS);
        } else if (awaited) {
            ok = take_part(download, part, pool, error);
        }
        ok =
            ok && (clock_now_ms() - heard_ms < SILENT_NODE_MS || FAIL(error, "it does not answer"));
        message_unref(answer);
    }
    return ok;
}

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
    struct download download = {{.holder = found.site->incarnation, .id = found.holding->id}};
    bool ok = download_share(&survey->client, &download, pool, error);
    loaded->whole = download.whole;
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
        if (step == 0 || checkpoint->id.state.step == step)
            chosen = checkpoint;
    if (step == 0)
        error_set(&survey->client.error,
                  "there is no checkpoint yet; `paceline checkpoint save` makes one");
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
