/* Making the copies of shares that the coordinator orders: a second one, one on the volume, or one
 * in place of what is damaged or lost. One share is fetched at a time, while the last is written.
 */
#include "broker/core.h"
#include "common/must.h"
#include "common/text.h"

enum {
    RETRY_MS = 50,
    NO_MEMORY_RETRY_MS = 2000,
    /* After this long without a share to be had, nobody is to wait for this node's copies. */
    GIVE_UP_MS = 10000,
};

static bool is_open(struct broker *broker, const struct chore *chore)
{
    const struct depot *depot = &broker->depots[chore->depot];
    bool flawed = false;
    return depot_may_write(broker, depot) && depot_inventory(depot)->folders_count > 0 &&
           (depot_copy(depot, chore->id, &flawed) == NULL || flawed) &&
           !depot_is_writing(depot, chore->id);
}

static bool has_room(const struct broker *broker, const struct chore *chore)
{
    struct backlog backlog = depot_backlog(&broker->depots[chore->depot]);
    struct open_share *own = broker->saves.fresh;
    uint32_t allowed = 2;
    for (; own != NULL; own = own->next)
        allowed += depot_is_writing(&broker->depots[chore->depot], own->id);
    return backlog.count < allowed || !backlog_is_full(backlog);
}

static void deliver(struct broker *broker, struct share_id id, struct span data)
{
    EACH (chore, broker->guide, chores)
        if (shares_equal(chore->id, id) && is_open(broker, chore))
            depot_write(broker, &broker->depots[chore->depot], id, data);
    broker->chores.failing_since_ms = 0;
}

bool chores_on_piece(struct broker *broker, const struct message *message)
{
    return transfer_receive(&broker->chores.transfer, message, &broker->states, broker->now_ms);
}

bool chores_are_fetching(const struct broker *broker, struct share_id id)
{
    const struct transfer *transfer = &broker->chores.transfer;
    return transfer->state != TRANSFER_IDLE && shares_equal(transfer->fetch.share, id);
}

void chores_report(const struct broker *broker, struct report *report)
{
    const struct transfer *transfer = &broker->chores.transfer;
    if (transfer->state == TRANSFER_RUNNING)
        *APPEND(report, downloads) = (struct download){DOWNLOAD_COPY,
                                                       transfer->peer,
                                                       transfer->fetch.offset,
                                                       transfer->blob.size,
                                                       broker->now_ms - transfer->moved_at_ms,
                                                       transfer->problem.text};
}

/* The next one is tried, so that a share that cannot be had does not hold up the rest. */
static void fail(struct broker *broker, const struct chore *chore, const char *reason)
{
    struct chores *chores = &broker->chores;
    const struct plan_node *source = plan_find_node(broker->plan, chore->source);
    struct error text;
    chores->turn++;
    chores->resume_at_ms = broker->now_ms + RETRY_MS;
    if (chores->failing_since_ms == 0)
        chores->failing_since_ms = broker->now_ms;
    error_set(&text, "cannot get a share of the checkpoint of step %" PRIu64 " from %s: %s",
              chore->id.save.state.step, source == NULL ? "another node" : source->name, reason);
    if (broker->now_ms - chores->failing_since_ms >= GIVE_UP_MS)
        depot_fail(broker, &broker->depots[chore->depot], MSG_FETCH, text.text);
}

static void follow_transfer(struct broker *broker)
{
    struct transfer *transfer = &broker->chores.transfer;
    const struct chore *current = NULL;
    /* A transfer that has begun goes on, even if another source has become the better one. */
    EACH (chore, broker->guide, chores)
        if ((chore->source == transfer->peer || transfer->fetch.offset > 0) &&
            shares_equal(chore->id, transfer->fetch.share))
            current = chore;
    if (transfer->fetch.offset > 0)
        broker->chores.failing_since_ms = 0;
    if (transfer->state == TRANSFER_DONE && catch_up_is_loading(broker, transfer->fetch.share.save))
        shares_on_read(broker, transfer->fetch.share, transfer_data(transfer));
    if (transfer->state == TRANSFER_DONE)
        deliver(broker, transfer->fetch.share, transfer_data(transfer));
    if (current != NULL && transfer->state >= TRANSFER_REFUSED)
        fail(broker, current,
             text_is_set(transfer->problem.text) ? transfer->problem.text : "it is gone");
    if (transfer->state == TRANSFER_FAILED)
        broker->chores.resume_at_ms = broker->now_ms + NO_MEMORY_RETRY_MS;
    if (current == NULL || transfer->state != TRANSFER_RUNNING)
        transfer_reset(transfer);
}

/* False if it has to be waited for before the next is begun. */
static bool begin(struct broker *broker, const struct chore *chore)
{
    bool at_hand = chore->source == broker->config.incarnation ||
                   shares_in_memory(broker, chore->id).buffer != NULL;
    if (!at_hand) {
        /* The shares that are being loaded for a worker will be at hand. */
        if (broker->chores.transfer.state == TRANSFER_IDLE &&
            !catch_up_is_loading(broker, chore->id.save))
            transfers_start(broker, &broker->chores.transfer, chore->source,
                            (struct fetch){.kind = BLOB_SHARE, .share = chore->id});
        return true;
    }
    struct blob blob = shares_read(broker, chore->id);
    if (blob.status == PIECE_DATA)
        deliver(broker, chore->id, blob.data);
    if (blob.status == PIECE_GONE)
        fail(broker, chore, "it is gone");
    return blob.status == PIECE_DATA;
}

void chores_advance(struct broker *broker)
{
    struct chores *chores = &broker->chores;
    const struct guide *guide = broker->guide;
    if (chores->transfer.state != TRANSFER_IDLE)
        follow_transfer(broker);
    if (guide->chores_count == 0) {
        chores->turn = 0;
        chores->failing_since_ms = 0;
        for (enum depot_kind kind = 0; kind < DEPOT_KINDS; kind++)
            depot_recover(broker, &broker->depots[kind], MSG_FETCH);
    }
    for (uint32_t i = 0; i < guide->chores_count && broker_is_due(broker, chores->resume_at_ms);
         i++) {
        const struct chore *chore = &guide->chores[(chores->turn + i) % guide->chores_count];
        if (is_open(broker, chore) && has_room(broker, chore) && !begin(broker, chore))
            break;
    }
    transfers_drive(broker, &chores->transfer);
}
