/* Making the copies of shares that the coordinator orders: a second one, one on the volume, or one
 * in place of what is damaged or lost. One share is fetched at a time, while the last is written.
 */
#include "broker/core.h"

enum {
    RETRY_MS = 50,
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

void chores_on_piece(struct broker *broker, const struct message *message)
{
    transfer_receive(&broker->chores.transfer, message, &broker->states, broker->now_ms);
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
    EACH (chore, broker->guide, chores)
        if (chore->source == transfer->peer && shares_equal(chore->id, transfer->fetch.share))
            current = chore;
    if (transfer->state == TRANSFER_DONE)
        deliver(broker, transfer->fetch.share, transfer_data(transfer));
    if (current != NULL && transfer->state == TRANSFER_REFUSED)
        fail(broker, current, "it is not given; check the network");
    if (current != NULL && transfer->state == TRANSFER_FAILED)
        fail(broker, current, transfer->error.text);
    if (current == NULL || transfer->state != TRANSFER_RUNNING)
        transfer_reset(transfer);
}

/* False if it has to be waited for before the next is begun. */
static bool begin(struct broker *broker, const struct chore *chore)
{
    if (chore->source != broker->config.incarnation) {
        if (broker->chores.transfer.state == TRANSFER_IDLE)
            broker_fetch(broker, &broker->chores.transfer, chore->source,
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
    broker->wake_at_ms = min_u64(
        broker->wake_at_ms, transfer_advance(&chores->transfer, &broker->links, broker->now_ms));
}
