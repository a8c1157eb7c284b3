/* Getting what a worker that is behind needs and this node lacks. Missing results come from a
 * peer's log. If none reaches back far enough, a copy of the state comes from the base checkpoint,
 * from a worker here or from a peer, while the log keeps the results that follow it. */
#include "broker/core.h"

/* After every peer has refused. */
enum { SEARCH_PAUSE_MS = 100 };

void catch_up_clear(struct catch_up *catch_up)
{
    transfer_reset(&catch_up->result.transfer);
    transfer_reset(&catch_up->state.transfer);
    state_copy_clear(&catch_up->partial);
}

void catch_up_on_piece(struct broker *broker, const struct message *message)
{
    struct transfer *transfers[] = {&broker->catch_up.result.transfer,
                                    &broker->catch_up.state.transfer};
    if (message->piece.ticket == broker->catch_up.state.transfer.fetch.ticket)
        broker->catch_up.unanswered_since_ms = 0;
    for (size_t i = 0; i < COUNT_OF(transfers); i++) {
        transfer_receive(transfers[i], message, i == 0 ? &broker->results : &broker->states,
                         broker->now_ms);
        if (transfers[i]->state == TRANSFER_FAILED)
            broker_fail(broker, transfers[i]->error.text);
    }
    struct transfer *result = transfers[0];
    if (result->state == TRANSFER_DONE) {
        /* The answer to a freeze must stay true, so nothing is dropped here. */
        if (lineage_holds(&broker->plan->lineage, result->first.name))
            log_add(&broker->log, (struct result){result->first.name, result->first.parent},
                    transfer_data(result), transfer_rows(result));
        transfer_reset(result);
        broker->catch_up.result.refusals = 0;
    }
    struct transfer *state = transfers[1];
    if (state->state == TRANSFER_DONE && state->fetch.kind == BLOB_STATE) {
        donor_keep(broker, state->first.name, transfer_data(state));
        transfer_reset(state);
    }
}

static bool may_start(struct broker *broker, const struct search *search)
{
    return search->transfer.state == TRANSFER_IDLE && broker_is_due(broker, search->resume_at_ms);
}

static void pause_search(struct broker *broker, struct search *search)
{
    search->refusals = 0;
    search->resume_at_ms = broker->now_ms + SEARCH_PAUSE_MS;
    broker_is_due(broker, search->resume_at_ms);
}

/* Asks the next peer that may have it. False when each has refused. */
static bool ask_around(struct broker *broker, struct search *search, struct fetch fetch)
{
    const struct plan *plan = broker->plan;
    if (!may_start(broker, search))
        return true;
    for (; search->refusals < plan->nodes_count; search->refusals++, search->turn++) {
        const struct plan_node *node = &plan->nodes[search->turn % plan->nodes_count];
        if (node->incarnation != broker->config.incarnation && !node->excluded &&
            (fetch.kind == BLOB_RESULT ? node->workers_count > 0 : node->has_state)) {
            broker_fetch(broker, &search->transfer, node->incarnation, fetch);
            return true;
        }
    }
    pause_search(broker, search);
    return false;
}

static bool lacks_next_result(const struct broker *broker, const struct trainee *trainee)
{
    return trainee_is_active(trainee) && !trainee->away && trainee->holds.plan != 0 &&
           trainee->holds.step < trainee->progress.state.step + RESULT_WINDOW &&
           trainee->holds.step < broker->head &&
           log_find(&broker->log, trainee->holds.step + 1) == NULL;
}

static void seek_result(struct broker *broker)
{
    /* The most advanced goes first: it may be the only way to reach the base. */
    const struct trainee *best = NULL;
    EACH (worker, broker, workers)
        if (lacks_next_result(broker, &worker->trainee) &&
            (best == NULL || worker->trainee.holds.step > best->holds.step))
            best = &worker->trainee;
    if (best == NULL) {
        transfer_reset(&broker->catch_up.result.transfer);
        broker->catch_up.result.refusals = 0;
        return;
    }
    struct fetch fetch = {.kind = BLOB_RESULT};
    fetch.share.save.state = lineage_at(&broker->plan->lineage, best->holds.step + 1);
    if (ask_around(broker, &broker->catch_up.result, fetch))
        return;
    EACH (worker, broker, workers) {
        if (lacks_next_result(broker, &worker->trainee) && !worker->trainee.stranded) {
            worker->trainee.stranded = true;
            worker->trainee.needs_from = broker->head;
            broker->wake_at_ms = broker->now_ms;
        }
    }
}

/* The node's own copy spares the network. */
static bool is_here(const struct broker *broker, struct share_id id)
{
    const struct source_share *share = &broker->plan->source.shares[id.share];
    const struct depot *depot = &broker->depots[DEPOT_NODE];
    const struct holding *own = depot_copy(depot, id, NULL);
    return share->holder == broker->config.incarnation ||
           (own != NULL && depot->problem == NULL && files_equal(own->file, share->file));
}

/* The share if it is at hand. Otherwise sees to it that it is on its way. */
static struct span obtain_share(struct broker *broker, struct share_id id)
{
    struct search *search = &broker->catch_up.state;
    struct transfer *transfer = &search->transfer;
    uint64_t holder = broker->plan->source.shares[id.share].holder;
    if (is_here(broker, id))
        return span_ref(shares_read(broker, id).data);
    if (transfer->fetch.kind != BLOB_SHARE || !shares_equal(transfer->fetch.share, id))
        transfer_reset(transfer);
    if (transfer->state == TRANSFER_DONE) {
        struct span share = span_ref(transfer_data(transfer));
        transfer_reset(transfer);
        return share;
    }
    if (broker->catch_up.unanswered_since_ms == 0)
        broker->catch_up.unanswered_since_ms = broker->now_ms;
    if (search->refusals > 0)
        pause_search(broker, search);
    else if (may_start(broker, search))
        broker_fetch(broker, transfer, holder, (struct fetch){.kind = BLOB_SHARE, .share = id});
    return (struct span){0};
}

static void load_checkpoint(struct broker *broker)
{
    const struct source *source = &broker->plan->source;
    struct state_copy *partial = &broker->catch_up.partial;
    if (!saves_equal(broker->catch_up.loading, source->id))
        state_copy_clear(partial);
    broker->catch_up.loading = source->id;
    /* The disk works while the network does. */
    for (struct share_id id = {source->id, partial->shares_count, source->shares_count};
         id.share < id.shares; id.share++)
        if (is_here(broker, id))
            shares_read(broker, id);
    while (partial->shares_count < source->shares_count) {
        struct share_id id = {source->id, partial->shares_count, source->shares_count};
        struct span share = obtain_share(broker, id);
        if (share.buffer == NULL)
            return;
        partial->shares[partial->shares_count++] = share;
    }
    state_copy_clear(&broker->copy);
    broker->copy = *partial;
    broker->copy.name = source->id.state;
    broker->copy.used_at_ms = broker->now_ms;
    *partial = (struct state_copy){0};
    broker->wake_at_ms = broker->now_ms;
}

static void seek_state(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct search *search = &broker->catch_up.state;
    uint64_t from = NEVER;
    EACH (worker, broker, workers)
        if (trainee_awaits_state(&worker->trainee))
            from = min_u64(from, worker->trainee.needs_from);
    if (from != NEVER && plan->source.shares_count > 0 && broker->head == plan->base.step) {
        load_checkpoint(broker);
        return;
    }
    state_copy_clear(&broker->catch_up.partial);
    if (from == NEVER || search->transfer.fetch.kind == BLOB_SHARE)
        transfer_reset(&search->transfer);
    if (from == NEVER || donor_order_copy(broker, from))
        return;
    struct fetch fetch = {.kind = BLOB_STATE};
    fetch.share.save.state.step = from;
    ask_around(broker, search, fetch);
}

static void count_refusal(struct search *search)
{
    if (search->transfer.state != TRANSFER_REFUSED)
        return;
    transfer_reset(&search->transfer);
    search->turn++;
    search->refusals++;
}

void catch_up_advance(struct broker *broker)
{
    struct search *searches[] = {&broker->catch_up.result, &broker->catch_up.state};
    if (broker_is_frozen(broker) || broker_is_excluded(broker) || broker->plan->base.plan == 0)
        return;
    count_refusal(searches[0]);
    count_refusal(searches[1]);
    seek_result(broker);
    seek_state(broker);
    for (size_t i = 0; i < COUNT_OF(searches); i++)
        broker->wake_at_ms =
            min_u64(broker->wake_at_ms,
                    transfer_advance(&searches[i]->transfer, &broker->links, broker->now_ms));
}
