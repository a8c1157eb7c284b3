#include "broker/checkpoint/share_cache.h"

#include <stdlib.h>
#include <utlist.h>

#include "broker/checkpoint/storage.h"
#include "common/tensor/snapshot.h"
#include "common/util/xalloc.h"

enum { LIFETIME_MS = 2000, MAX_READ = 2 * MAX_SHARES };

struct open_share *shares_find(struct open_share *list, struct share_id id)
{
    struct open_share *share;
    DL_FOREACH (list, share)
        if (shares_equal(share->id, id))
            return share;
    return NULL;
}

struct open_share *shares_open(struct open_share **list, struct share_id id, struct span data)
{
    struct open_share *share = xcalloc(1, sizeof *share);
    *share = (struct open_share){id, span_ref(data)};
    DL_APPEND(*list, share);
    return share;
}

void shares_close(struct open_share **list, struct open_share *share)
{
    DL_DELETE(*list, share);
    span_drop(&share->data);
    free(share);
}

void shares_clear(struct saves *saves)
{
    while (saves->pending != NULL)
        shares_close(&saves->pending, saves->pending);
    while (saves->read != NULL)
        shares_close(&saves->read, saves->read);
}

/* NULL if it cannot be read from here. */
static struct storage *choose_storage(struct broker *broker, struct share_id id)
{
    struct storage *chosen = NULL;
    for (struct storage *storage = broker->storages; storage < broker->storages + STORAGE_KINDS;
         storage++)
        if (storage_copy(storage, id, NULL) != NULL &&
            (chosen == NULL || (chosen->problem != NULL && storage->problem == NULL)))
            chosen = storage;
    bool downloads = chosen == NULL || chosen->problem != NULL;
    return downloads && storage_can_download(broker, id) ? &broker->storages[STORAGE_SHARED]
                                                         : chosen;
}

static bool make_room(struct saves *saves)
{
    struct open_share *share;
    struct open_share *idlest = NULL;
    uint32_t count = 0;
    DL_FOREACH (saves->read, share) {
        count++;
        if (share->data.buffer != NULL &&
            (idlest == NULL || share->used_at_ms < idlest->used_at_ms))
            idlest = share;
    }
    if (count >= MAX_READ && idlest != NULL)
        shares_close(&saves->read, idlest);
    return count < MAX_READ || idlest != NULL;
}

static struct span find_in(struct broker *broker, struct open_share *list, struct share_id id,
                           uint64_t has_frozen)
{
    struct open_share *share = shares_find(list, id);
    if (share == NULL)
        return (struct span){0};
    share->used_at_ms = broker->now_ms;
    return snapshot_for(share->data, has_frozen);
}

struct span shares_in_memory(struct broker *broker, struct share_id id, uint64_t has_frozen)
{
    struct span data = find_in(broker, broker->saves.pending, id, has_frozen);
    return data.buffer != NULL ? data : find_in(broker, broker->saves.read, id, has_frozen);
}

struct blob shares_read(struct broker *broker, struct share_id id, uint64_t has_frozen)
{
    struct span data = shares_in_memory(broker, id, has_frozen);
    if (data.buffer != NULL)
        return (struct blob){FRAGMENT_DATA, .names.version = id.save.state, .data = data};
    const struct open_share *share = shares_find(broker->saves.read, id);
    struct storage *storage = share == NULL ? choose_storage(broker, id) : NULL;
    if (storage != NULL && storage_is_running(storage) && make_room(&broker->saves)) {
        shares_open(&broker->saves.read, id, (struct span){0});
        struct share_file file = storage->only_moves ? broker->plan->source.shares[id.share].file
                                                     : storage_copy(storage, id, NULL)->file;
        storage_ask(broker, storage,
                    storage->only_moves
                        ? &(struct message){MSG_DOWNLOAD_SHARE, .download_share = {id, file}}
                        : &(struct message){MSG_READ, .read = id},
                    file.size);
    }
    bool will_come =
        share != NULL || storage != NULL || storage_is_writing(&broker->storages[STORAGE_NODE], id);
    return (struct blob){.status = will_come ? FRAGMENT_LATER : FRAGMENT_GONE};
}

void shares_on_read(struct broker *broker, struct share_id id, struct span data)
{
    struct open_share *share = shares_find(broker->saves.read, id);
    if (share != NULL)
        shares_close(&broker->saves.read, share);
    if (snapshot_for(data, 0).buffer != NULL)
        shares_open(&broker->saves.read, id, data)->used_at_ms = broker->now_ms;
}

void shares_advance(struct broker *broker)
{
    struct open_share *share;
    struct open_share *following;
    DL_FOREACH_SAFE (broker->saves.read, share, following)
        if (share->data.buffer != NULL && broker->now_ms - share->used_at_ms > LIFETIME_MS)
            shares_close(&broker->saves.read, share);
}
