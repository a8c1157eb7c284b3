/* A server's side of the protocol: it stages gradients, applies them in the order of their commits,
 * answers pulls, and trades stripes when the plan changes. */
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "broker/core.h"
#include "common/book.h"
#include "common/must.h"

/* For a commit of which this server has yet to hear. */
struct waiting_pull {
    struct errand pull;
    struct waiting_pull *prev, *next;
};

void staged_free(struct staged *staged)
{
    if (staged == NULL)
        return;
    for (enum gradient_lane lane = 0; lane < GRADIENT_LANES; lane++)
        assembly_clear(&staged->lanes[lane]);
    arena_free(staged->arena);
    free(staged);
}

static struct staged *find_staged(const struct server *server, struct attempt attempt)
{
    struct staged *staged;
    DL_FOREACH (server->staged, staged)
        if (attempts_equal(staged->header.attempt, attempt))
            return staged;
    return NULL;
}

static void unstage(struct server *server, struct staged *staged)
{
    DL_DELETE(server->staged, staged);
    staged_free(staged);
}

static void end_wait(struct server *server, struct waiting_pull *waiting)
{
    DL_DELETE(server->pulls, waiting);
    free(waiting);
}

void server_on_freeze(struct server *server)
{
    shard_forget_sending(&server->shard);
    while (server->pulls != NULL)
        end_wait(server, server->pulls);
    for (uint32_t stripe = 0; stripe < STRIPES; stripe++)
        assembly_clear(&server->arriving[stripe]);
    server->ready = server->open = false;
}

void server_clear(struct server *server)
{
    server_on_freeze(server);
    shard_keep_only(&server->shard, 0);
    while (server->staged != NULL)
        unstage(server, server->staged);
    book_clear(&server->book);
    server->assigned = 0;
}

struct server_report server_describe(const struct broker *broker)
{
    const struct server *server = &broker->async.server;
    const struct staged *staged;
    struct server_report report = {
        {server->book.state, server->book.era, .ages = server->book.ages},
        shard_held(&server->shard),
        server->assigned,
        .open = server->open,
        .recomputed = broker->async.recomputed};
    if (!broker_is_frozen(broker))
        return report;
    report.book = server->book;
    DL_FOREACH (server->staged, staged)
        if (staged->complete)
            *APPEND(&report, staged) = staged->header.attempt;
    return report;
}

/* False if the gradient is not here. */
static bool apply(struct server *server, struct attempt attempt, uint64_t number)
{
    struct staged *staged = find_staged(server, attempt);
    if (staged == NULL || !staged->complete)
        return false;
    DL_DELETE(server->staged, staged);
    shard_apply(&server->shard, staged, number);
    return true;
}

static void fail(struct broker *broker)
{
    broker_fail(broker, "this node lacks what the job takes it to have of the parameters; this is "
                        "a fault in Paceline");
}

/* The last sequencer may have told others of commits that never reached us. */
static bool catch_up_with(struct server *server, const struct book *book)
{
    if (server->book.state.step > book->state.step ||
        book->state.step - server->book.state.step > book->latest_count)
        return false;
    for (uint64_t behind = book->state.step - server->book.state.step; behind > 0; behind--)
        if (!apply(server, book->latest[book->latest_count - behind].attempt,
                   book->state.step + 1 - behind))
            return false;
    return true;
}

/* Every node works out alike who gives which stripe to whom, so nobody has to ask. */
static const struct plan_node *donor_of(const struct plan *plan, uint32_t stripe)
{
    for (uint32_t i = 0; i < plan->nodes_count; i++) {
        const struct plan_node *node = &plan->nodes[(stripe + i) % plan->nodes_count];
        if ((node->shard.held & stripe_bit(stripe)) != 0)
            return node;
    }
    return NULL;
}

static void donate(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    uint64_t ours = 0;
    for (uint32_t stripe = 0; stripe < STRIPES; stripe++)
        ours |= donor_of(plan, stripe) == broker->async.self ? stripe_bit(stripe) : 0;
    EACH (node, plan, nodes) {
        uint64_t stripes = ours & shard_stripes(&node->shard) & ~node->shard.held;
        if (stripes != 0)
            shard_ship(&broker->async.server.shard, (uint32_t)(node - plan->nodes), stripes,
                       &(struct errand){ERRAND_STRIPE, .depth = DEPTH_ALL});
    }
}

static void say_if_ready(struct broker *broker)
{
    struct server *server = &broker->async.server;
    if (server->ready || (server->assigned & ~shard_held(&server->shard)) != 0)
        return;
    server->ready = true;
    errands_send(broker, broker->async.sequencer_box, (struct errand){ERRAND_READY});
}

void server_on_plan(struct broker *broker)
{
    struct server *server = &broker->async.server;
    const struct plan_shard *planned = &broker->async.self->shard;
    const struct book *book = &broker->plan->serving.book;
    shard_keep_only(&server->shard, planned->held);
    if (shard_held(&server->shard) != planned->held ||
        (planned->held != 0 && !catch_up_with(server, book))) {
        shard_keep_only(&server->shard, 0);
        fail(broker);
    }
    while (server->staged != NULL)
        unstage(server, server->staged);
    book_assign(&server->book, book);
    server->assigned = shard_stripes(planned);
    server->told = book->state.step;
    donate(broker);
    say_if_ready(broker);
}

static void on_stripe(struct broker *broker, const struct delivery *delivery)
{
    struct server *server = &broker->async.server;
    const struct striping *striping = &broker->async.striping;
    const struct errand *errand = delivery->errand;
    bool founding = plan_founds_servers(broker->plan);
    if (errand->index >= STRIPES || errand->depth != (founding ? DEPTH_STATE : DEPTH_ALL) ||
        errand->size != depth_size(striping, errand->depth) ||
        (server->assigned & ~shard_held(&server->shard) & stripe_bit(errand->index)) == 0 ||
        (founding && !arrears_fit(&errand->arrears, server->book.state.step)))
        return;
    struct assembly *arriving = &server->arriving[errand->index];
    if (arriving->whole.buffer == NULL)
        arriving->whole = (struct span){must(buffer_new_private(striping->size)), 0, errand->size};
    if (!assembly_add(broker, arriving, &broker->async.inbound, delivery))
        return;
    memset(span_bytes(arriving->whole) + errand->size, 0, striping->size - errand->size);
    server->shard.stripes[errand->index] = arriving->whole.buffer;
    *arriving = (struct assembly){0};
    if (founding)
        arrears_assign(&server->book.arrears, &errand->arrears);
    say_if_ready(broker);
}

static uint64_t lane_size(const struct async *async, const struct staged *staged,
                          enum gradient_lane lane)
{
    if (staged->header.update.actions_count == 0)
        return 0;
    if (lane == LANE_ROWS)
        return staged->header.size;
    return striping_extent(&async->striping,
                           lane == LANE_PRIMARY ? staged->shard.primary : staged->shard.backup)
        .size;
}

static void say_if_staged(struct broker *broker, struct staged *staged)
{
    struct server *server = &broker->async.server;
    for (enum gradient_lane lane = 0; lane < GRADIENT_LANES; lane++)
        if (staged->lanes[lane].received < lane_size(&broker->async, staged, lane))
            return;
    staged->complete = true;
    server->told = server->book.state.step;
    errands_send(broker, broker->async.sequencer_box,
                 (struct errand){ERRAND_STAGED, staged->header.attempt, staged->header.batch,
                                 server->told, staged->header.since});
}

static void on_push(struct broker *broker, const struct errand *push)
{
    struct async *async = &broker->async;
    struct error error;
    if (find_staged(&async->server, push->attempt) != NULL ||
        push->size > async->striping.all_rows_size ||
        !update_fits(&push->update, &async->spec, &error))
        return;
    struct staged *staged = must_alloc(1, sizeof *staged);
    *staged = (struct staged){*push, must(arena_new()), async->self->shard};
    if (!schema_own(&errand_schema, &staged->header, staged->arena))
        out_of_memory();
    DL_APPEND(async->server.staged, staged);
    say_if_staged(broker, staged);
}

static void on_gradient(struct broker *broker, const struct delivery *delivery)
{
    struct async *async = &broker->async;
    const struct errand *errand = delivery->errand;
    struct staged *staged = find_staged(&async->server, errand->attempt);
    if (staged != NULL && !staged->complete && errand->index < GRADIENT_LANES &&
        errand->size == lane_size(async, staged, errand->index) &&
        assembly_add(broker, &staged->lanes[errand->index], &async->inbound, delivery))
        say_if_staged(broker, staged);
}

/* A server that only keeps a backup answers too, which shows that it has the commit. */
static void answer(struct broker *broker, struct errand pull)
{
    struct server *server = &broker->async.server;
    struct cover primary = broker->async.self->shard.primary;
    uint32_t box;
    if (!errands_find_box(broker, pull.attempt.origin, &box))
        return;
    if (pull.depth != DEPTH_CHANGES)
        shard_ship(&server->shard, box, stripes_in(primary),
                   &(struct errand){ERRAND_STRIPE, pull.attempt, .depth = pull.depth});
    pull.kind = ERRAND_PULLED;
    pull.step = server->book.state.step;
    shard_answer(&server->shard, box, pull.depth == DEPTH_CHANGES ? primary : (struct cover){0},
                 &pull);
}

static void on_pull(struct broker *broker, const struct errand *pull)
{
    struct server *server = &broker->async.server;
    if (pull->step <= server->book.state.step) {
        answer(broker, *pull);
        return;
    }
    struct waiting_pull *waiting = must_alloc(1, sizeof *waiting);
    waiting->pull = (struct errand){ERRAND_PULL, pull->attempt, .step = pull->step,
                                    .since = pull->since, .depth = pull->depth};
    DL_APPEND(server->pulls, waiting);
}

static void on_commit(struct broker *broker, const struct errand *commit)
{
    struct server *server = &broker->async.server;
    struct waiting_pull *waiting;
    struct waiting_pull *following;
    if (commit->step != server->book.state.step + 1 ||
        !book_may_commit(&server->book, commit->batch) ||
        !apply(server, commit->attempt, commit->step)) {
        fail(broker);
        return;
    }
    book_commit(&server->book, (struct commit){commit->attempt, commit->batch, commit->age},
                broker->plan->number);
    DL_FOREACH_SAFE (server->pulls, waiting, following) {
        if (waiting->pull.step > commit->step)
            continue;
        answer(broker, waiting->pull);
        end_wait(server, waiting);
    }
    if (commit->step - server->told < COMMIT_WINDOW / 2)
        return;
    server->told = commit->step;
    errands_send(broker, broker->async.sequencer_box,
                 (struct errand){ERRAND_HEARD, .step = commit->step});
}

static void obey_sequencer(struct broker *broker, const struct errand *errand)
{
    struct server *server = &broker->async.server;
    if (errand->kind == ERRAND_OPEN) {
        server->open = true;
        shard_keep_only(&server->shard, server->assigned);
        report_soon(broker);
    }
    if (errand->kind == ERRAND_COMMIT && server->assigned != 0 && server->open)
        on_commit(broker, errand);
    struct staged *rejected =
        errand->kind == ERRAND_REJECT ? find_staged(server, errand->attempt) : NULL;
    if (rejected != NULL)
        unstage(server, rejected);
}

void server_take(struct broker *broker, const struct delivery *delivery)
{
    const struct errand *errand = delivery->errand;
    if (delivery->box == broker->async.sequencer_box)
        obey_sequencer(broker, errand);
    if (broker->async.server.assigned == 0)
        return;
    if (errand->kind == ERRAND_STRIPE && errand->attempt.ticket == 0)
        on_stripe(broker, delivery);
    if (errand->kind == ERRAND_PUSH)
        on_push(broker, errand);
    if (errand->kind == ERRAND_GRADIENT)
        on_gradient(broker, delivery);
    if (errand->kind == ERRAND_PULL && broker->async.server.ready && errand->depth != DEPTH_ALL)
        on_pull(broker, errand);
}
