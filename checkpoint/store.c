#include "checkpoint/store.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "checkpoint/format.h"
#include "common/folder.h"
#include "common/must.h"

/* Saves that never complete are pruned by the next that does. Until then, this many are kept,
 * and this many of one step. */
enum { MAX_UNSEALED = 128, MAX_ATTEMPTS = 2 };

/* One checkpoint's folder. */
struct save {
    struct save_id id;
    char *folder;
    struct holding *holdings;
    uint32_t holdings_count;
    /* From its first share until its manifest is written. */
    struct arena *arena;
    struct tree tree;
    uint64_t image_size;
    struct save *prev, *next;
};

struct store {
    struct disk *disk;
    struct pool *pool;
    struct outbox *outbox;
    char *own_folder;
    struct save *saves;
};

static void tell(struct store *store, const struct message *message)
{
    outbox_send(store->outbox, TO_BROKER, 0, message);
}

static void tell_problem(struct store *store, const struct error *error)
{
    tell(store, &(struct message){MSG_DISK_PROBLEM, .disk_problem = {error->text}});
}

static void tell_holdings(struct store *store)
{
    struct message message = {.type = MSG_HOLDINGS};
    const struct save *save;
    DL_FOREACH (store->saves, save)
        EACH (holding, save, holdings)
            *APPEND(&message.holdings, holdings) = *holding;
    tell(store, &message);
    free(message.holdings.holdings);
}

static struct save *add_save(struct store *store, const char *parent, struct save_id id)
{
    struct save *save = must_alloc(1, sizeof *save);
    save->id = id;
    save->folder = must_format("%s/%s", parent, save_folder_name(id).text);
    DL_APPEND(store->saves, save);
    return save;
}

static void forget(struct store *store, struct save *save)
{
    DL_DELETE(store->saves, save);
    arena_free(save->arena);
    free(save->holdings);
    free(save->folder);
    free(save);
}

/* Without a manifest a save was never published, and holds nothing. */
static void scan_save(struct store *store, struct save *save)
{
    struct arena *arena = must(arena_new());
    struct strings names = {0};
    struct manifest manifest;
    struct error error;
    bool sealed = false;
    bool listed = store->disk->list(store->disk, save->folder, &names, &error);
    EACH (name, &names, items)
        sealed |= strcmp(*name, MANIFEST_FILE) == 0;
    enum reading reading =
        sealed ? manifest_read(store->disk, save->folder, &manifest, arena, &error) : READ_FAILED;
    bool sound = reading == READ_SOUND &&
                 (saves_equal(manifest.id, save->id) ||
                  FAIL(&error, "%s holds the manifest of another checkpoint", save->folder));
    if (!listed || (sealed && !sound))
        tell_problem(store, &error);
    EACH (name, &names, items) {
        struct holding holding = {.id.save = save->id, .sealed = true, .damaged = true};
        if (reading == READ_FAILED || !share_file_parse(*name, &holding.id))
            continue;
        if (sound && holding.id.shares == manifest.shares_count) {
            const struct manifest_share *share = &manifest.shares[holding.id.share];
            holding.id.save = manifest.id;
            holding.file = (struct share_file){share->size, share->hash};
            holding.layout = tree_layout_digest(&manifest.state);
            holding.damaged = false;
        }
        *APPEND(save, holdings) = holding;
    }
    strings_clear(&names);
    arena_free(arena);
}

static void scan(struct store *store, const char *node_folder)
{
    struct path parent = path_format("%s/" CHECKPOINTS_FOLDER, node_folder);
    struct strings names = {0};
    struct error error;
    struct save_id id;
    if (!store->disk->list(store->disk, parent.text, &names, &error))
        tell_problem(store, &error);
    EACH (name, &names, items)
        if (save_folder_parse(*name, &id))
            scan_save(store, add_save(store, parent.text, id));
    strings_clear(&names);
}

struct store *store_new(struct disk *disk, char *const *node_folders, struct pool *pool,
                        struct outbox *outbox)
{
    struct store *store = must_alloc(1, sizeof *store);
    *store = (struct store){disk, pool, outbox,
                            .own_folder = must_format("%s/" CHECKPOINTS_FOLDER, node_folders[0])};
    for (char *const *folder = node_folders; *folder != NULL; folder++)
        scan(store, *folder);
    tell_holdings(store);
    return store;
}

void store_free(struct store *store)
{
    while (store->saves != NULL)
        forget(store, store->saves);
    free(store->own_folder);
    free(store);
}

static bool is_ours(const char *name)
{
    struct path plain = path_format("%s", name);
    struct share_id id;
    char *suffix = strrchr(plain.text, '.');
    if (suffix != NULL && strcmp(suffix, TEMPORARY_SUFFIX) == 0)
        *suffix = '\0';
    return strcmp(plain.text, MANIFEST_FILE) == 0 || share_file_parse(plain.text, &id);
}

/* A file that is not ours stays, and so does its folder. */
static void remove_save(struct store *store, struct save *save)
{
    struct disk *disk = store->disk;
    struct strings names = {0};
    struct error error;
    bool empty = true;
    bool ok = disk->list(disk, save->folder, &names, &error);
    EACH (name, &names, items) {
        if (is_ours(*name))
            ok = ok && disk->remove(disk, path_format("%s/%s", save->folder, *name).text, &error);
        else
            empty = false;
    }
    if (!ok || (empty && !disk->remove(disk, save->folder, &error)))
        tell_problem(store, &error);
    strings_clear(&names);
    forget(store, save);
}

static void prune(struct store *store, const struct keep *keep)
{
    struct save *save;
    struct save *following;
    if (keep->saves_count == 0)
        return;
    struct save_id newest = keep->saves[keep->saves_count - 1];
    DL_FOREACH_SAFE (store->saves, save, following) {
        bool kept = save->id.epoch != newest.epoch || !save_is_older(save->id, newest);
        EACH (id, keep, saves)
            kept |= saves_equal(*id, save->id);
        if (!kept)
            remove_save(store, save);
    }
}

static struct save *find_unsealed(const struct store *store, struct save_id id)
{
    struct save *save;
    DL_FOREACH (store->saves, save)
        if (save->arena != NULL && saves_equal(save->id, id))
            return save;
    return NULL;
}

/* Makes room for `coming` among the unsealed saves of its step, or of all steps. A worker that was
 * frozen brings shares of old saves, which must not push out newer ones. */
static void limit_unsealed(struct store *store, struct save_id coming, bool same_step,
                           unsigned most)
{
    struct save *oldest = NULL;
    struct save *save;
    unsigned count = 0;
    DL_FOREACH (store->saves, save) {
        if (save->arena == NULL || (same_step && save->id.state.step != coming.state.step))
            continue;
        count++;
        if (save_is_older(save->id, oldest == NULL ? coming : oldest->id))
            oldest = save;
    }
    if (oldest != NULL && count >= most)
        remove_save(store, oldest);
}

static bool write_share(struct store *store, const struct message *request, struct arena **arena,
                        struct error *error)
{
    struct holding holding = {.id = request->snapshot};
    struct share_id id = holding.id;
    struct snapshot snapshot;
    if (!snapshot_open(request->data, &snapshot, *arena, error))
        return false;
    if (id.share >= id.shares || id.shares > MAX_SHARES ||
        snapshot.begin != share_begin(snapshot.image_size, id.share, id.shares) ||
        snapshot.end != share_begin(snapshot.image_size, id.share + 1, id.shares))
        return FAIL(error, "a worker copied another share than the one asked of it");
    struct save *save = find_unsealed(store, id.save);
    if (save == NULL) {
        limit_unsealed(store, id.save, true, MAX_ATTEMPTS);
        limit_unsealed(store, id.save, false, MAX_UNSEALED);
        save = add_save(store, store->own_folder, id.save);
        save->tree = snapshot.tree;
        save->image_size = snapshot.image_size;
        save->arena = *arena;
        *arena = NULL;
    }
    holding.layout = tree_layout_digest(&snapshot.tree);
    if (!store->disk->make_folder(store->disk, save->folder, error) ||
        !share_write(store->disk, save->folder, id, &snapshot, &holding.file, error))
        return false;
    *APPEND(save, holdings) = holding;
    return true;
}

static bool seal(struct store *store, const struct seal *seal, struct error *error)
{
    struct save *save = find_unsealed(store, seal->checkpoint.id);
    if (save == NULL)
        return true;
    EACH (holding, save, holdings)
        if (holding->id.shares != seal->checkpoint.files_count)
            return FAIL(error, "the coordinator named other shares than those in %s", save->folder);
    if (save->holdings_count == 0 ||
        !manifest_write(store->disk, save->folder, seal, &save->tree, save->image_size, error)) {
        /* After a failed sync nothing in the folder can be trusted. */
        remove_save(store, save);
        return false;
    }
    EACH (holding, save, holdings)
        holding->sealed = true;
    arena_free(save->arena);
    save->arena = NULL;
    return true;
}

static bool read_share(struct store *store, struct share_id id, struct arena *arena,
                       struct span *out, struct error *error)
{
    struct save *save;
    struct manifest manifest;
    error_set(error, "share %u of the checkpoint of step %" PRIu64 " is not here", id.share,
              id.save.state.step);
    DL_FOREACH (store->saves, save) {
        EACH (holding, save, holdings) {
            if (!shares_equal(holding->id, id) || holding->damaged)
                continue;
            enum reading reading =
                manifest_read(store->disk, save->folder, &manifest, arena, error);
            if (reading == READ_SOUND)
                reading = id.share >= manifest.shares_count
                              ? READ_DAMAGED
                              : share_read(store->disk, save->folder, &manifest, id.share,
                                           store->pool, out, error);
            holding->damaged = reading == READ_DAMAGED;
            if (reading == READ_SOUND)
                return true;
        }
    }
    return false;
}

void store_handle(struct store *store, const struct message *request)
{
    struct arena *arena = must(arena_new());
    struct message answer = {.type = MSG_COUNT};
    struct error error = {"the save was abandoned"};
    bool ok = true;
    if (request->type == MSG_SNAPSHOT) {
        answer = (struct message){MSG_WRITTEN, .written.id = request->snapshot};
        ok = write_share(store, request, &arena, &error);
    } else if (request->type == MSG_SEAL) {
        answer = (struct message){MSG_SEALED, .sealed.id.save = request->seal.checkpoint.id};
        ok = seal(store, &request->seal, &error);
    } else if (request->type == MSG_READ) {
        answer = (struct message){MSG_SHARE, .share.id = request->read};
        ok = read_share(store, request->read, arena, &answer.data, &error);
    } else if (request->type == MSG_PRUNE) {
        prune(store, &request->prune);
    }
    answer.written.error = ok ? NULL : error.text;
    if (answer.type != MSG_COUNT)
        tell(store, &answer);
    tell_holdings(store);
    span_drop(&answer.data);
    arena_free(arena);
}
