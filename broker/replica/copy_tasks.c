#include "broker/replica/copy_tasks.h"

#include "broker/checkpoint/share_cache.h"
#include "broker/checkpoint/storage.h"
#include "broker/replica/catch_up.h"
#include "broker/replica/transfers.h"
#include "broker/transport/transfer.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    RETRY_MS = 50,
    NO_MEMORY_RETRY_MS = 2000,
    /* After this long without a share to be had, nobody is to wait for this node's copies. */
    GIVE_UP_MS = 10000,
};

static bool is_open(struct broker *broker, const struct copy_task *copy_task)
{
    const struct storage *storage = &broker->storages[copy_task->storage];
    bool flawed = false;
    return storage_may_write(broker, storage) && storage_inventory(storage)->folders_count > 0 &&
           (storage_copy(storage, copy_task->id, &flawed) == NULL || flawed) &&
           !storage_is_writing(storage, copy_task->id);
}

static bool has_room(const struct broker *broker, const struct copy_task *copy_task)
{
    struct backlog backlog = storage_backlog(&broker->storages[copy_task->storage]);
    struct open_share *own = broker->saves.pending;
    uint32_t allowed = 2;
    for (; own != NULL; own = own->next)
        allowed += storage_is_writing(&broker->storages[copy_task->storage], own->id);
    return backlog.count < allowed || !backlog_is_full(backlog);
}

static void deliver(struct broker *broker, struct share_id id, struct span data)
{
    EACH (copy_task, broker->last_reply, copy_tasks)
        if (shares_equal(copy_task->id, id) && is_open(broker, copy_task))
            storage_write(broker, &broker->storages[copy_task->storage], id, data);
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

/* The next one is tried, so that a share that cannot be had does not hold up the rest. */
static void fail(struct broker *broker, const struct copy_task *copy_task, const char *reason)
{
    struct copy_tasks *copy_tasks = &broker->copy_tasks;
    const struct plan_node *source = plan_find_node(broker->plan, copy_task->source);
    struct strbuf text;
    copy_tasks->turn++;
    copy_tasks->resume_at_ms = broker->now_ms + RETRY_MS;
    if (copy_tasks->failing_since_ms == 0)
        copy_tasks->failing_since_ms = broker->now_ms;
    strbuf_set(&text, "cannot get a share of the checkpoint of step %" PRIu64 " from %s: %s",
               copy_task->id.save.state.step, source == NULL ? "another node" : source->name,
               reason);
    if (broker->now_ms - copy_tasks->failing_since_ms >= GIVE_UP_MS)
        storage_fail(broker, &broker->storages[copy_task->storage], MSG_FETCH, text.text);
}

static void follow_transfer(struct broker *broker)
{
    struct transfer *transfer = &broker->copy_tasks.transfer;
    const struct copy_task *current = NULL;
    /* A transfer that has begun goes on, even if another source has become the better one. */
    EACH (copy_task, broker->last_reply, copy_tasks)
        if ((copy_task->source == transfer->peer || transfer->fetch.offset > 0) &&
            shares_equal(copy_task->id, transfer->fetch.share))
            current = copy_task;
    if (transfer->fetch.offset > 0)
        broker->copy_tasks.failing_since_ms = 0;
    if (transfer->state == TRANSFER_DONE && catch_up_is_loading(broker, transfer->fetch.share.save))
        shares_on_read(broker, transfer->fetch.share, transfer_data(transfer));
    if (transfer->state == TRANSFER_DONE)
        deliver(broker, transfer->fetch.share, transfer_data(transfer));
    if (current != NULL && transfer->state >= TRANSFER_REFUSED)
        fail(broker, current,
             text_is_set(transfer->problem.text) ? transfer->problem.text : "it is gone");
    if (transfer->state == TRANSFER_FAILED)
        broker->copy_tasks.resume_at_ms = broker->now_ms + NO_MEMORY_RETRY_MS;
    if (current == NULL || transfer->state != TRANSFER_RUNNING)
        transfer_reset(transfer);
}

/* False if it has to be waited for before the next is begun. */
static bool begin(struct broker *broker, const struct copy_task *copy_task)
{
    bool at_hand = copy_task->source == broker->config.incarnation ||
                   shares_in_memory(broker, copy_task->id).buffer != NULL;
    if (!at_hand) {
        /* The shares that are being loaded for a worker will be at hand. */
        if (broker->copy_tasks.transfer.state == TRANSFER_IDLE &&
            !catch_up_is_loading(broker, copy_task->id.save))
            transfers_start(broker, &broker->copy_tasks.transfer, copy_task->source,
                            (struct fetch){.kind = BLOB_SHARE, .share = copy_task->id});
        return true;
    }
    struct blob blob = shares_read(broker, copy_task->id);
    if (blob.status == FRAGMENT_DATA)
        deliver(broker, copy_task->id, blob.data);
    if (blob.status == FRAGMENT_GONE)
        fail(broker, copy_task, "it is gone");
    return blob.status == FRAGMENT_DATA;
}

void copy_tasks_advance(struct broker *broker)
{
    struct copy_tasks *copy_tasks = &broker->copy_tasks;
    const struct heartbeat_reply *heartbeat_reply = broker->last_reply;
    if (copy_tasks->transfer.state != TRANSFER_IDLE)
        follow_transfer(broker);
    if (heartbeat_reply->copy_tasks_count == 0) {
        copy_tasks->turn = 0;
        copy_tasks->failing_since_ms = 0;
        for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
            storage_recover(broker, &broker->storages[kind], MSG_FETCH);
    }
    for (uint32_t i = 0;
         i < heartbeat_reply->copy_tasks_count && broker_is_due(broker, copy_tasks->resume_at_ms);
         i++) {
        const struct copy_task *copy_task =
            &heartbeat_reply
                 ->copy_tasks[(copy_tasks->turn + i) % heartbeat_reply->copy_tasks_count];
        if (is_open(broker, copy_task) && has_room(broker, copy_task) && !begin(broker, copy_task))
            break;
    }
    transfers_drive(broker, &copy_tasks->transfer);
}

void copy_tasks_discount_absence(struct broker *broker)
{
    broker->copy_tasks.failing_since_ms = 0;
}
