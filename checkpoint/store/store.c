#include "checkpoint/store/store.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "checkpoint/store/mark.h"
#include "checkpoint/store/save.h"
#include "checkpoint/store/single_share.h"
#include "common/util/xalloc.h"

/* A save that never completes is pruned by the next that does. Until then, these limit the saves
 * without a manifest: in all, and for one step. */
enum { MAX_WITHOUT_MANIFEST = 128, MAX_ATTEMPTS = 2 };

/* A save reads so much of the frozen file, so that it stays quick whatever the model's size. */
#define FROZEN_CHECK_BYTES (64 * MIB)

struct store {
    struct disk *disk;
    enum storage_kind kind;
    struct pool *pool;
    struct outbox *outbox;
    struct inventory inventory; /* Without its stored copies, which are in `saves`. */
    struct save *saves;
    struct keep keep;
    struct share_checker frozen_checker;
    bool told_of_pruning; /* The broker has been told that pruning fails. */
};

static void send_to_broker(struct store *store, const struct message *message)
{
    outbox_send(store->outbox, TO_BROKER, 0, message);
}

static void send_problem(struct store *store, const char *text)
{
    send_to_broker(store, &(struct message){MSG_DISK_PROBLEM, .disk_problem = {text}});
}

static void spread_flaws(struct store *store)
{
    struct save *finder;
    struct save *save;
    DL_FOREACH (store->saves, finder) {
        const struct stored_copy *flawed =
            finder->frozen_is_flawed ? save_frozen_copy(finder) : NULL;
        finder->frozen_is_flawed = false;
        DL_FOREACH (store->saves, save)
            if (flawed != NULL && flawed->flaw != NULL && save->folder == finder->folder &&
                same_job(save->id.run_id, finder->id.run_id))
                save_share_flaw(save, flawed);
    }
}

static void send_inventory(struct store *store)
{
    struct message message = {MSG_INVENTORY, .inventory = store->inventory};
    struct save *save;
    DL_FOREACH (store->saves, save) {
        EACH (text, &save->new_flaws, items)
            send_problem(store, *text);
        strings_clear(&save->new_flaws);
        if (save_is_partial(save) && !save_is_older(save->id, message.inventory.partial))
            message.inventory.partial = save->id;
        EACH (stored_copy, save, stored_copies)
            *APPEND(&message.inventory, stored_copies) = *stored_copy;
    }
    send_to_broker(store, &message);
    free(message.inventory.stored_copies);
}

struct store *store_new(struct disk *disk, enum storage_kind kind, char *const *folders,
                        struct pool *pool, struct outbox *outbox)
{
    struct store *store = xcalloc(1, sizeof *store);
    *store = (struct store){disk, kind, pool, outbox};
    for (; *folders != NULL; folders++)
        APPEND(&store->inventory, folders)->path = *folders;
    return store;
}

static void forget(struct store *store, struct save *save)
{
    DL_DELETE(store->saves, save);
    save_free(save);
}

void store_free(struct store *store)
{
    while (store->saves != NULL)
        forget(store, store->saves);
    share_checker_clear(&store->frozen_checker);
    free(store->inventory.folders);
    free(store->keep.saves);
    free(store->keep.previous_runs);
    free(store);
}

/* Also syncs the folders, since the last service may have died before its manifests were
 * durable. */
static bool scan(struct store *store, struct error *error)
{
    struct error ignored;
    struct save *save;
    bool ok = true;
    for (uint32_t i = 0; i < store->inventory.folders_count; i++)
        ok &= saves_find(store->disk, store->inventory.folders[i].path, i, &store->saves, error);
    DL_FOREACH (store->saves, save)
        if (save_has_manifest(save))
            store->disk->sync_folder(store->disk, save->path, &ignored);
    return store->inventory.scanned = ok;
}

/* Only a request to verify looks for new files, because a folder that is being restored would look
 * damaged. */
static bool stat_check(struct store *store, struct stat_check request, struct error *error)
{
    uint64_t verification = request.verification;
    bool anew = verification != store->inventory.verification;
    struct save *save;
    DL_FOREACH (store->saves, save)
        anew ? (void)save_scan(save) : save_stat_check(save);
    store->inventory.verification = verification;
    bool ok = (store->inventory.scanned && !anew) || scan(store, error);
    /* Each new writer would download all that a bucket holds, so that is done only on request. */
    DL_FOREACH (store->saves, save)
        EACH (stored_copy, save, stored_copies)
            stored_copy->checked |= !request.is_awaited && path_is_in_bucket(save->path);
    return ok;
}

/* Checks one copy at a time, newest first, so that other requests get their turn. */
static void scrub(struct store *store)
{
    struct save *save;
    struct save *chosen = NULL;
    struct stored_copy *next = NULL;
    DL_FOREACH (store->saves, save) {
        EACH (stored_copy, save, stored_copies) {
            if (!stored_copy->checked && (chosen == NULL || save_is_older(chosen->id, save->id))) {
                chosen = save;
                next = stored_copy;
            }
        }
    }
    if (chosen != NULL)
        save_check(chosen, next);
}

/* A folder that cannot be removed is tried again with the next pruning. */
static void remove_save(struct store *store, struct save *save)
{
    struct error error;
    bool ok = save_remove(save, &error);
    if (!ok && !store->told_of_pruning)
        send_problem(store, error.text);
    store->told_of_pruning = !ok;
    struct save *remains = ok ? NULL
                              : save_new(store->disk, store->inventory.folders[save->folder].path,
                                         save->folder, save->id);
    if (remains != NULL)
        DL_PREPEND(store->saves, remains);
    forget(store, save);
}

static bool is_obsolete(const struct keep *keep, struct save_id id)
{
    EACH (kept, keep, saves)
        if (saves_equal(*kept, id))
            return false;
    if (id.run_id == exit_save_run_id(keep->run_id) && save_is_corrupt(id, keep->corrupt))
        return true;
    if (keep->saves_count == 0 || !keep_knows(keep, id.run_id))
        return false;
    struct save_id newest = keep->saves[keep->saves_count - 1];
    return id.run_id == keep->run_id ? save_is_older(id, newest)
                                     : id.state.step <= newest.state.step;
}

/* The newest complete save in the shared dir is never pruned. That dir may lack the newer
 * checkpoints, and must still be enough to resume from. */
static const struct save *newest_complete_shared(const struct store *store)
{
    const struct save *newest = NULL;
    const struct save *save;
    DL_FOREACH (store->saves, save)
        if (store->kind == STORAGE_SHARED && keep_knows(&store->keep, save->id.run_id) &&
            save_is_complete(save) && (newest == NULL || save_is_older(newest->id, save->id)))
            newest = save;
    return newest;
}

static bool uses_frozen(const struct store *store, uint32_t folder, uint64_t frozen)
{
    const struct save *save;
    DL_FOREACH (store->saves, save)
        if (save->folder == folder && (save->frozen == frozen || save->frozen == NEVER) &&
            same_job(save->id.run_id, store->keep.run_id))
            return true;
    return false;
}

/* A writer that was frozen knows nothing of the saves that its successor has made meanwhile. */
static bool is_unused(struct store *store, uint32_t folder, uint64_t frozen)
{
    struct error ignored;
    return !uses_frozen(store, folder, frozen) &&
           (store->kind != STORAGE_SHARED ||
            (scan(store, &ignored) && !uses_frozen(store, folder, frozen)));
}

/* Removes this job's files of frozen tensors that no save uses. A failure is tried again later. */
static void prune_frozen(struct store *store, uint32_t folder)
{
    struct path path = path_format("%s/" CHECKPOINTS_FOLDER, store->inventory.folders[folder].path);
    struct strings names = {0};
    struct error ignored;
    store->disk->list(store->disk, path.text, &names, &ignored);
    EACH (name, &names, items) {
        uint64_t frozen = frozen_file_parse(*name, store->keep.run_id);
        bool is_temporary = lasting_name_length(*name) < strlen(*name);
        if (frozen != 0 && (is_temporary || is_unused(store, folder, frozen)))
            store->disk->remove(store->disk, path_format("%s/%s", path.text, *name).text, &ignored);
    }
    strings_clear(&names);
}

static void prune(struct store *store)
{
    const struct save *spared = newest_complete_shared(store);
    struct save *save;
    struct save *following;
    bool has_removed = false;
    DL_FOREACH_SAFE (store->saves, save, following) {
        if (save == spared || !is_obsolete(&store->keep, save->id))
            continue;
        remove_save(store, save);
        has_removed = true;
    }
    for (uint32_t i = 0;
         has_removed && store->inventory.scanned && i < store->inventory.folders_count; i++)
        prune_frozen(store, i);
}

/* Other nodes may have uploaded shares of a save that was given up before any came here. */
static void find_obsolete(struct store *store)
{
    const char *folder = store->inventory.folders->path;
    struct strings names = {0};
    struct error ignored;
    store->disk->list(store->disk, path_format("%s/" CHECKPOINTS_FOLDER, folder).text, &names,
                      &ignored);
    EACH (name, &names, items) {
        struct save_id id;
        if (save_folder_parse(*name, &id) && is_obsolete(&store->keep, id))
            saves_add(store->disk, folder, 0, id, &store->saves, &ignored);
    }
    strings_clear(&names);
}

static void take_keep(struct store *store, const struct keep *keep)
{
    free(store->keep.saves);
    free(store->keep.previous_runs);
    store->keep = *keep;
    store->keep.saves = xmemdup(keep->saves, keep->saves_count, sizeof *keep->saves);
    store->keep.previous_runs =
        xmemdup(keep->previous_runs, keep->previous_runs_count, sizeof *keep->previous_runs);
    if (path_is_in_bucket(store->inventory.folders->path))
        find_obsolete(store);
    prune(store);
}

/* Makes room for `coming` among the saves without a manifest, of its step or of all steps. A worker
 * that was frozen brings shares of old saves, which must not push out newer ones. */
static void limit_without_manifest(struct store *store, struct save_id coming, bool same_step,
                                   unsigned most)
{
    struct save *oldest = NULL;
    struct save *save;
    unsigned count = 0;
    DL_FOREACH (store->saves, save) {
        if (save->arena == NULL || save_has_manifest(save) ||
            (same_step && save->id.state.step != coming.state.step))
            continue;
        count++;
        if (save_is_older(save->id, oldest == NULL ? coming : oldest->id))
            oldest = save;
    }
    if (oldest != NULL && count >= most)
        remove_save(store, oldest);
}

/* A share goes over a flawed copy of it if there is one, and else into the first folder. */
static struct save *choose_folder(struct store *store, struct share_id id)
{
    struct save *own = NULL;
    struct save *save;
    DL_FOREACH (store->saves, save) {
        const struct stored_copy *stored_copy = save_stored_copy(save, id);
        if (stored_copy != NULL && !stored_copy_is_usable(stored_copy))
            return save;
        if (save->folder == 0 && saves_equal(save->id, id.save))
            own = save;
    }
    if (own != NULL)
        return own;
    limit_without_manifest(store, id.save, true, MAX_ATTEMPTS);
    limit_without_manifest(store, id.save, false, MAX_WITHOUT_MANIFEST);
    own = save_new(store->disk, store->inventory.folders[0].path, 0, id.save);
    DL_APPEND(store->saves, own);
    return own;
}

/* An intact copy of those frozen tensors, in the folder of that save. NULL if there is none. Every
 * later checkpoint would be lost with the file, so it is read again while the workers still have
 * its bytes. */
static const struct stored_copy *find_same(struct store *store, const struct save *wanting,
                                           uint64_t frozen)
{
    struct save *save;
    DL_FOREACH (store->saves, save) {
        struct stored_copy *copy = save_frozen_copy(save);
        if (copy == NULL || copy->file.frozen != frozen || !stored_copy_is_usable(copy) ||
            save->folder != wanting->folder || !same_job(save->id.run_id, wanting->id.run_id))
            continue;
        save_check_part(save, copy, &store->frozen_checker, FROZEN_CHECK_BYTES);
        return stored_copy_is_usable(copy) ? copy : NULL;
    }
    return NULL;
}

static bool open_share(const struct message *request, struct share_id id, struct snapshot *snapshot,
                       struct arena *arena, struct error *error)
{
    if (request->unmapped != NULL)
        return FAIL(error, "%s", request->unmapped);
    if (!snapshot_open(request->data, snapshot, arena, error))
        return false;
    struct snapshot asked = *snapshot;
    return (share_id_is_valid(id) &&
            snapshot_choose_share(&asked, id.share, id.shares) == (snapshot->frozen != 0) &&
            snapshot->begin == asked.begin && snapshot->end == asked.end) ||
           FAIL(error, "a worker copied another share than the one asked of it");
}

static bool upload(struct store *store, const struct message *request, struct share_file *file,
                   struct arena *arena, struct error *error)
{
    struct snapshot snapshot;
    return open_share(request, request->upload_share, &snapshot, arena, error) &&
           (snapshot.frozen == 0 || FAIL(error, "only the writer may write frozen tensors")) &&
           single_share_write(store->disk, store->inventory.folders->path, request->upload_share,
                              &snapshot, file, error);
}

static void adopt(struct store *store, const struct stored_copy *uploaded)
{
    struct save *save;
    DL_FOREACH (store->saves, save)
        if (save->folder == 0 && saves_equal(save->id, uploaded->id.save) &&
            share_id_is_valid(uploaded->id) && uploaded->file.frozen == 0)
            save_adopt(save, uploaded->id, uploaded->file);
}

static bool write_share(struct store *store, const struct message *request, struct arena **arena,
                        struct error *error)
{
    struct share_id id = request->snapshot;
    struct snapshot snapshot;
    if (is_obsolete(&store->keep, id.save))
        return true;
    if (!open_share(request, id, &snapshot, *arena, error))
        return false;
    struct save *save = choose_folder(store, id);
    const struct stored_copy *same =
        snapshot.omits_frozen ? find_same(store, save, snapshot.frozen) : NULL;
    /* The next inventory shows that the file is gone, and the whole share then comes. */
    if (snapshot.omits_frozen && same == NULL)
        return true;
    return save_write(save, id, &snapshot, same, arena, error);
}

static bool write_manifests(struct store *store, const struct manifest_info *manifest_info,
                            struct error *error)
{
    struct save *save;
    bool ok = true;
    DL_FOREACH (store->saves, save)
        if (saves_equal(save->id, manifest_info->checkpoint.id))
            ok &= save_write_manifest(save, manifest_info, error);
    if (store->kind == STORAGE_SHARED)
        prune(store);
    return ok;
}

static void read_share(struct store *store, struct share_id id, struct span *out)
{
    struct save *save;
    DL_FOREACH (store->saves, save) {
        struct stored_copy *stored_copy = save_stored_copy(save, id);
        if (stored_copy != NULL && stored_copy_is_usable(stored_copy) &&
            save_read(save, stored_copy, store->pool, out))
            return;
    }
}

static void send_manifest(struct store *store, struct save_id id, struct arena *arena)
{
    struct save *save;
    struct manifest manifest;
    DL_FOREACH (store->saves, save) {
        if (saves_equal(save->id, id) && save_read_manifest(save, &manifest, arena)) {
            struct share_file files[MAX_SHARES];
            EACH (share, &manifest, shares)
                files[share - manifest.shares] = manifest_file(share);
            struct manifest_info info = {
                store->kind,           {manifest.id, files, manifest.shares_count},
                manifest.job,          manifest.threads,
                manifest.resumed_from, manifest.description,
                manifest.origin,       manifest.early_end,
                manifest.passes};
            send_to_broker(store, &(struct message){MSG_MANIFEST, .manifest = info});
            return;
        }
    }
}

/* A deposed coordinator knows nothing of later checkpoints, so it may neither publish one in the
 * place nor prune there. Its order is dropped in silence, since its node soon follows the next. */
static bool is_of_current_term(struct store *store, const struct message *order, bool *ok,
                               struct error *error)
{
    uint64_t term;
    if (store->kind != STORAGE_SHARED || order->envelope.term == 0)
        return true;
    *ok = store->disk->read_term(store->disk, store->inventory.folders->path, &term, error);
    return *ok && term == order->envelope.term;
}

void store_handle(struct store *store, const struct message *request)
{
    struct arena *arena = or_abort(arena_new());
    struct message reply = {.type = MSG_STORE_REPLY};
    struct error error;
    bool ok = true;
    if (request->type == MSG_SNAPSHOT)
        ok = write_share(store, request, &arena, &error);
    if (request->type == MSG_UPLOAD_SHARE)
        ok = upload(store, request, &reply.store_reply.file, arena, &error);
    if (request->type == MSG_ADOPT_SHARE)
        adopt(store, &request->adopt_share);
    if (request->type == MSG_DOWNLOAD_SHARE)
        ok = single_share_read(store->disk, store->inventory.folders->path,
                               &request->download_share, store->pool, &reply.data, &error);
    if (request->type == MSG_WRITE_MANIFEST && is_of_current_term(store, request, &ok, &error))
        ok = write_manifests(store, &request->manifest_info, &error);
    if (request->type == MSG_STAT_CHECK)
        ok = stat_check(store, request->stat_check, &error);
    if (request->type == MSG_READ)
        read_share(store, request->read, &reply.data);
    if (request->type == MSG_PRUNE && is_of_current_term(store, request, &ok, &error))
        take_keep(store, &request->prune);
    if (request->type == MSG_MARK)
        ok = mark_place(store->disk, &request->mark, &reply.store_reply.sees_others, &error);
    if (request->type == MSG_SCRUB)
        scrub(store);
    if (request->type == MSG_ASK_MANIFEST)
        send_manifest(store, request->ask_manifest.id, arena);
    reply.store_reply.error = ok ? NULL : error.text;
    spread_flaws(store);
    send_inventory(store);
    send_to_broker(store, &reply);
    span_drop(&reply.data);
    arena_free(arena);
}
