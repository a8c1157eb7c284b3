/* Any requests for a checkpoint store. Between them it may restart, its disk may fill, and byte
 * `detail` of file `who` may rot. In the end it restarts, and is asked for all that it holds. */
#include "checkpoint/store/store.h"
#include "tests/fuzz/scene.h"
#include "tests/support/memory_disk.h"

struct service {
    struct memory_disk disk;
    struct pool pool;
    struct outbox outbox;
    struct store *store;
};

static void restart(struct service *service)
{
    if (service->store != NULL)
        store_free(service->store);
    static char *const folders[] = {"store", NULL};
    service->store =
        store_new(&service->disk.disk, STORAGE_SHARED, folders, &service->pool, &service->outbox);
    store_handle(service->store, &(struct message){.type = MSG_STAT_CHECK});
}

/* The place stays in its first term, and cannot be read while the disk is full. */
static bool read_term(struct disk *disk, const char *place, uint64_t *term, struct error *error)
{
    *term = 1;
    return !((struct memory_disk *)disk)->full || FAIL(error, "cannot read %s", place);
}

static void rot(const struct memory_disk *disk, const struct cue *cue)
{
    if (disk->files_count == 0)
        return;
    const struct bytes *contents = &disk->files[cue->who % disk->files_count].contents;
    if (contents->size > 0)
        contents->data[cue->detail % contents->size] ^= 1;
}

static void take_cue(struct service *service, const struct cue *cue)
{
    struct message *request = cue->kind % STORE_CUES == STORE_REQUEST ? cue_message(cue) : NULL;
    if (request != NULL)
        store_handle(service->store, request);
    if (cue->kind % STORE_CUES == STORE_RESTART)
        restart(service);
    if (cue->kind % STORE_CUES == STORE_FILL)
        service->disk.full = !service->disk.full;
    if (cue->kind % STORE_CUES == STORE_ROT)
        rot(&service->disk, cue);
    message_unref(request);
    expect_all_readable(&service->outbox);
}

static void read_everything(struct service *service)
{
    struct error error;
    restart(service);
    struct message *last = or_abort(action_message(service->outbox.actions->prev->prev, &error));
    EACH (stored_copy, &last->inventory, stored_copies)
        store_handle(service->store, &(struct message){MSG_READ, .read = stored_copy->id});
    message_unref(last);
    expect_all_readable(&service->outbox);
}

static void play(const struct scene *scene)
{
    struct service service = {.disk = memory_disk_new()};
    service.disk.disk.read_term = read_term;
    restart(&service);
    EACH (cue, scene, cues)
        take_cue(&service, cue);
    read_everything(&service);
    store_free(service.store);
    pool_clear(&service.pool);
    memory_disk_clear(&service.disk);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return scene_play(data, size, play);
}
