/* Lends out batches, and puts the pushes in order. It has no timer: a worker's own broker says when
 * a batch is overdue. A lease only saves work, since any push for an open batch may be committed.
 */
#include <stdlib.h>
#include <string.h>

#include "broker/core.h"
#include "common/book.h"
#include "common/must.h"

/* A request for a batch, a lease or a push. */
struct claim {
    struct attempt attempt;
    uint64_t batch, since;
    bool idle, leaving;
    uint32_t staged; /* On so many servers. */
};

/* Oldest first. */
struct claims {
    struct claim *items;
    uint32_t items_count;
};

struct peer {
    bool ready;
    uint64_t heard;
};

struct sequencer {
    struct peer *peers; /* For each node of the plan. */
    bool open;
    struct book book;
    struct claims wants, leases, pushes;
    uint64_t save_from; /* A state of at least this step is to be saved, or NEVER. */
    uint64_t parted_at; /* The last that was saved for a node that leaves. */
    struct attempt saver;
};

enum { MAX_CLAIMS = MAX_ARREARS };

struct sequencer *sequencer_new(const struct plan *plan)
{
    struct sequencer *sequencer = must_alloc(1, sizeof *sequencer);
    sequencer->peers = must_alloc(plan->nodes_count, sizeof *sequencer->peers);
    for (uint32_t i = 0; i < plan->nodes_count; i++)
        sequencer->peers[i] = (struct peer){plan->nodes[i].excluded, plan->base.step};
    /* A state that is due by its step alone was ordered when it was committed. */
    bool due = plan->base.step == plan->stop_at || plan->base.step == plan->save_at;
    sequencer->save_from = due && saves_are_due(plan, plan->base.step) ? plan->base.step : NEVER;
    return sequencer;
}

void sequencer_free(struct sequencer *sequencer)
{
    if (sequencer == NULL)
        return;
    book_clear(&sequencer->book);
    free(sequencer->peers);
    free(sequencer->wants.items);
    free(sequencer->leases.items);
    free(sequencer->pushes.items);
    free(sequencer);
}

static struct claim *find(const struct claims *claims, struct attempt attempt)
{
    EACH (claim, claims, items)
        if (attempts_equal(claim->attempt, attempt))
            return claim;
    return NULL;
}

static void strike(struct claims *claims, struct attempt attempt)
{
    struct claim *claim = find(claims, attempt);
    if (claim != NULL)
        memmove(claim, claim + 1,
                (size_t)(claims->items + --claims->items_count - claim) * sizeof *claim);
}

static void enter(struct claims *claims, const struct errand *errand)
{
    if (find(claims, errand->attempt) == NULL && claims->items_count < MAX_CLAIMS)
        *APPEND(claims, items) = (struct claim){errand->attempt, errand->batch, errand->since,
                                                errand->idle, errand->leaving};
}

static void release(struct sequencer *sequencer, struct attempt attempt)
{
    strike(&sequencer->wants, attempt);
    strike(&sequencer->leases, attempt);
    if (attempts_equal(sequencer->saver, attempt))
        sequencer->saver = (struct attempt){0};
}

void sequencer_take(struct broker *broker, const struct delivery *delivery)
{
    struct sequencer *sequencer = broker->async.sequencer;
    struct peer *peer = &sequencer->peers[delivery->box];
    const struct errand *errand = delivery->errand;
    peer->ready |= errand->kind == ERRAND_READY;
    if (errand->kind == ERRAND_WANT || errand->kind == ERRAND_CLAIM)
        enter(errand->kind == ERRAND_WANT ? &sequencer->wants : &sequencer->leases, errand);
    if (errand->kind == ERRAND_PARTING && sequencer->book.state.step > sequencer->parted_at)
        sequencer->save_from = sequencer->parted_at = sequencer->book.state.step;
    if (errand->kind == ERRAND_SAVED && errand->step >= sequencer->save_from)
        sequencer->save_from = NEVER;
    if (errand->kind == ERRAND_RELEASE || errand->kind == ERRAND_SAVED)
        release(sequencer, errand->attempt);
    if (errand->kind == ERRAND_STAGED || errand->kind == ERRAND_HEARD)
        peer->heard = max_u64(peer->heard, errand->step);
    if (errand->kind != ERRAND_STAGED)
        return;
    enter(&sequencer->pushes, errand);
    struct claim *push = find(&sequencer->pushes, errand->attempt);
    if (push != NULL)
        push->staged++;
}

static void open_if_ready(struct broker *broker)
{
    struct sequencer *sequencer = broker->async.sequencer;
    const struct plan *plan = broker->plan;
    for (uint32_t i = 0; i < plan->nodes_count; i++)
        if (!sequencer->peers[i].ready)
            return;
    sequencer->open = true;
    book_assign(&sequencer->book, &broker->async.server.book);
    for (uint32_t i = 0; i < plan->nodes_count; i++)
        if (!plan->nodes[i].excluded)
            errands_send(broker, i, (struct errand){ERRAND_OPEN});
}

static void order_save(struct broker *broker, struct attempt attempt, uint64_t age)
{
    struct sequencer *sequencer = broker->async.sequencer;
    sequencer->saver = attempt;
    errands_send_to_servers(broker, (struct errand){ERRAND_PULL, attempt,
                                                    .step = sequencer->book.state.step, .age = age,
                                                    .depth = DEPTH_STATE,
                                                    .arrears = sequencer->book.arrears});
}

static void tell_origin_unless_server(struct broker *broker, struct errand errand)
{
    uint32_t box;
    if (errands_find_box(broker, errand.attempt.origin, &box) &&
        shard_stripes(&broker->plan->nodes[box].shard) == 0)
        errands_send(broker, box, errand);
}

static bool is_wanted(const struct broker *broker, uint64_t batch)
{
    const struct book *book = &broker->async.sequencer->book;
    return book->state.step < broker->plan->stop_at && batch < broker->plan->stop_at &&
           book_may_commit(book, batch);
}

/* The worker that has made a state that is to be saved pulls that one, instead of just weights. */
static void judge(struct broker *broker, struct claim push)
{
    struct sequencer *sequencer = broker->async.sequencer;
    struct book *book = &sequencer->book;
    struct errand verdict = {ERRAND_REJECT, push.attempt, push.batch, book->state.step,
                             .age = book->state.step - push.since};
    if (is_wanted(broker, push.batch) && push.since <= book->state.step &&
        verdict.age <= broker->guide->staleness) {
        book_commit(book, (struct commit){push.attempt, push.batch, verdict.age},
                    broker->plan->number);
        verdict.kind = ERRAND_COMMIT;
        verdict.step++;
        verdict.depth = saves_are_due(broker->plan, verdict.step) ? DEPTH_STATE : DEPTH_CHANGES;
    }
    errands_send_to_servers(broker, verdict);
    tell_origin_unless_server(broker, verdict);
    strike(&sequencer->pushes, push.attempt);
    strike(&sequencer->leases, push.attempt);
    if (verdict.depth == DEPTH_STATE) {
        sequencer->save_from = verdict.step;
        order_save(broker, push.attempt, verdict.age);
    }
}

/* A server that is behind needs the commits that it has missed, and a book keeps only so many. */
static bool has_room(const struct broker *broker)
{
    const struct sequencer *sequencer = broker->async.sequencer;
    for (uint32_t i = 0; i < broker->plan->nodes_count; i++)
        if (shard_stripes(&broker->plan->nodes[i].shard) != 0 &&
            sequencer->book.state.step >= sequencer->peers[i].heard + COMMIT_WINDOW)
            return false;
    return true;
}

static void judge_staged(struct broker *broker)
{
    struct claims *pushes = &broker->async.sequencer->pushes;
    for (uint32_t i = 0; i < pushes->items_count;) {
        if (pushes->items[i].staged >= broker->async.servers && has_room(broker))
            judge(broker, pushes->items[i]);
        else
            i++;
    }
}

static bool is_lent(const struct sequencer *sequencer, uint64_t batch)
{
    EACH (lease, &sequencer->leases, items)
        if (lease->batch == batch)
            return true;
    return false;
}

/* The lowest that is free, or NEVER. A worker that was too slow for one gets it again only if there
 * is no other, or it might hold that batch back to the end. */
static uint64_t choose_batch(const struct broker *broker, uint64_t rejected)
{
    const struct sequencer *sequencer = broker->async.sequencer;
    const struct arrears *arrears = &sequencer->book.arrears;
    uint64_t fallback = NEVER;
    for (uint64_t i = 0;; i++) {
        uint64_t batch = i < arrears->batches_count ? arrears->batches[i]
                                                    : arrears->next + i - arrears->batches_count;
        if (is_lent(sequencer, batch))
            continue;
        if (!is_wanted(broker, batch))
            return fallback;
        if (batch != rejected)
            return batch;
        fallback = batch;
    }
}

/* With more leases than the staleness allows for, some would be computed in vain. */
static void lend(struct broker *broker)
{
    struct sequencer *sequencer = broker->async.sequencer;
    for (uint32_t i = 0; i < sequencer->wants.items_count &&
                         sequencer->leases.items_count <= broker->guide->staleness;) {
        struct claim want = sequencer->wants.items[i];
        uint64_t batch = want.idle ? NEVER : choose_batch(broker, want.batch);
        uint32_t box;
        if (batch == NEVER || !errands_find_box(broker, want.attempt.origin, &box)) {
            i++;
            continue;
        }
        struct errand lease = {ERRAND_LEASE, want.attempt, batch, sequencer->book.state.step};
        errands_send(broker, box, lease);
        enter(&sequencer->leases, &lease);
        strike(&sequencer->wants, want.attempt);
    }
}

static const struct claim *choose_saver(const struct sequencer *sequencer)
{
    const struct claims *wants = &sequencer->wants;
    if (sequencer->saver.ticket != 0 || wants->items_count == 0)
        return NULL;
    EACH (want, wants, items)
        if (want->leaving)
            return want;
    return sequencer->save_from == NEVER ? NULL : wants->items;
}

void sequencer_advance(struct broker *broker)
{
    struct sequencer *sequencer = broker->async.sequencer;
    if (!sequencer->open)
        open_if_ready(broker);
    if (!sequencer->open)
        return;
    judge_staged(broker);
    const struct claim *saver = choose_saver(sequencer);
    if (saver != NULL) {
        order_save(broker, saver->attempt, 0);
        strike(&sequencer->wants, sequencer->saver);
    }
    lend(broker);
}
