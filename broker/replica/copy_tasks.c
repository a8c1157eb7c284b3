#include "broker/replica/copy_tasks.h"

#include "broker/checkpoint/share_cache.h"
#include "broker/checkpoint/storage.h"
#include "broker/replica/catch_up.h"
#include "broker/replica/transfer_routing.h"
#include "broker/transport/transfer.h"
#include "common/tensor/snapshot.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    RETRY_MS = 50,
    NO_MEMORY_RETRY_MS = 2000,
    /* After failing for this long the storage reports a problem, so that no commit waits for it. */
    GIVE_UP_MS = 10000,
};

static bool is_outstanding(struct broker *broker, const struct copy_task *task)
{
    const struct storage *storage = &broker->storages[task->storage];
    bool flawed = false;
    return !storage->only_moves && storage_may_write(broker, storage) &&
           storage_inventory(storage)->folders_count > 0 &&
           (storage_copy(storage, task->id, &flawed) == NULL || flawed) &&
           !storage_is_writing(storage, task->id);
}

/* A flawed copy is written anew in full, since the fault may lie in the frozen tensors' file. */
static uint64_t has_frozen(const struct broker *broker, const struct copy_task *task)
{
    const struct storage *storage = &broker->storages[task->storage];
    bool flawed = false;
    storage_copy(storage, task->id, &flawed);
    return flawed ? 0 : storage_has_frozen(broker, storage);
}

static bool has_room(const struct broker *broker, const struct copy_task *task)
{
    struct backlog backlog = storage_backlog(&broker->storages[task->storage]);
    struct open_share *own = broker->saves.pending;
    uint32_t allowed = 2;
    for (; own != NULL; own = own->next)
        allowed += storage_is_writing(&broker->storages[task->storage], own->id);
    return backlog.count < allowed || !backlog_is_full(backlog);
}

static void write_share(struct broker *broker, struct share_id id, struct span data)
{
    EACH (task, broker->last_reply, copy_tasks) {
        struct span fitting = snapshot_for(data, has_frozen(broker, task));
        if (shares_equal(task->id, id) && is_outstanding(broker, task) && fitting.buffer != NULL)
            storage_write(broker, &broker->storages[task->storage], id, fitting);
    }
    broker->copy_tasks.failing_since_ms = 0;
}

bool copy_tasks_on_fragment(struct broker *broker, const struct message *message)
{
    return transfer_receive(&broker->copy_tasks.transfer, message, &broker->states, broker->now_ms);
}

bool copy_tasks_are_fetching(const struct broker *broker, struct share_id id)
{
    const struct transfer *transfer = &broker->copy_tasks.transfer;
    return transfer->state != TRANSFER_IDLE && shares_equal(transfer->fetch.share, id);
}

void copy_tasks_describe(const struct broker *broker, struct heartbeat *heartbeat)
{
    const struct transfer *transfer = &broker->copy_tasks.transfer;
    if (transfer->state == TRANSFER_RUNNING)
        *APPEND(heartbeat, downloads) = (struct download){DOWNLOAD_COPY,
                                                          transfer->peer,
                                                          transfer->fetch.offset,
                                                          transfer->blob.whole.size,
                                                          broker->now_ms - transfer->moved_at_ms,
                                                          transfer->problem.text};
}

/* Moves on to the next task, so that an unavailable share does not hold up the rest. */
static void fail_task(struct broker *broker, const struct copy_task *task, const char *reason)
{
    struct copy_tasks *copy_tasks = &broker->copy_tasks;
    const struct plan_node *source = plan_find_node(broker->plan, task->source);
    struct strbuf text;
    copy_tasks->turn++;
    copy_tasks->resume_at_ms = broker->now_ms + RETRY_MS;
    if (copy_tasks->failing_since_ms == 0)
        copy_tasks->failing_since_ms = broker->now_ms;
    strbuf_set(&text, "cannot get a share of the checkpoint of step %" PRIu64 " from %s: %s",
               task->id.save.state.step, source == NULL ? "another node" : source->name, reason);
    if (broker->now_ms - copy_tasks->failing_since_ms >= GIVE_UP_MS)
        storage_fail(broker, &broker->storages[task->storage], MSG_FETCH, text.text);
}

static void follow_transfer(struct broker *broker)
{
    struct transfer *transfer = &broker->copy_tasks.transfer;
    const struct copy_task *current = NULL;
    /* A transfer that has begun goes on, even if another source has become the better one. */
    EACH (task, broker->last_reply, copy_tasks)
        if ((task->source == transfer->peer || transfer->fetch.offset > 0) &&
            shares_equal(task->id, transfer->fetch.share))
            current = task;
    if (transfer->fetch.offset > 0)
        broker->copy_tasks.failing_since_ms = 0;
    if (transfer->state == TRANSFER_DONE && catch_up_is_loading(broker, transfer->fetch.share.save))
        shares_on_read(broker, transfer->fetch.share, transfer_data(transfer));
    if (transfer->state == TRANSFER_DONE)
        write_share(broker, transfer->fetch.share, transfer_data(transfer));
    if (current != NULL && transfer->state >= TRANSFER_REFUSED)
        fail_task(broker, current,
                  text_is_set(transfer->problem.text) ? transfer->problem.text : "it is gone");
    if (transfer->state == TRANSFER_FAILED)
        broker->copy_tasks.resume_at_ms = broker->now_ms + NO_MEMORY_RETRY_MS;
    if (current == NULL || transfer->state != TRANSFER_RUNNING)
        transfer_reset(transfer);
}

/* Returns false if the task must be waited for before the next begins. */
static bool begin_task(struct broker *broker, const struct copy_task *task)
{
    if (task->uploaded.size > 0) {
        storage_adopt(broker, &broker->storages[task->storage], task);
        return true;
    }
    bool is_local = task->source == broker->config.incarnation ||
                    shares_in_memory(broker, task->id, has_frozen(broker, task)).buffer != NULL;
    if (!is_local) {
        /* Shares that are being loaded for a worker will reach the cache anyway. */
        if (broker->copy_tasks.transfer.state == TRANSFER_IDLE &&
            !catch_up_is_loading(broker, task->id.save))
            transfers_start(broker, &broker->copy_tasks.transfer, task->source,
                            (struct fetch){.kind = BLOB_SHARE,
                                           .share = task->id,
                                           .has_frozen = has_frozen(broker, task)});
        return true;
    }
    struct blob blob = shares_read(broker, task->id, has_frozen(broker, task));
    if (blob.status == FRAGMENT_DATA)
        write_share(broker, task->id, blob.data);
    if (blob.status == FRAGMENT_GONE)
        fail_task(broker, task, "it is gone");
    return blob.status == FRAGMENT_DATA;
}

void copy_tasks_advance(struct broker *broker)
{
    struct copy_tasks *copy_tasks = &broker->copy_tasks;
    const struct heartbeat_reply *reply = broker->last_reply;
    if (copy_tasks->transfer.state != TRANSFER_IDLE)
        follow_transfer(broker);
    if (reply->copy_tasks_count == 0) {
        copy_tasks->turn = 0;
        copy_tasks->failing_since_ms = 0;
        for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
            storage_recover(broker, &broker->storages[kind], MSG_FETCH);
    }
    for (uint32_t i = 0;
         i < reply->copy_tasks_count && broker_is_due(broker, copy_tasks->resume_at_ms); i++) {
        const struct copy_task *task =
            &reply->copy_tasks[(copy_tasks->turn + i) % reply->copy_tasks_count];
        if (is_outstanding(broker, task) && has_room(broker, task) && !begin_task(broker, task))
            break;
    }
    transfers_drive(broker, &copy_tasks->transfer);
}

void copy_tasks_discount_absence(struct broker *broker)
{
    broker->copy_tasks.failing_since_ms = 0;
}
