/* The commands that concern the worker's state: to fingerprint it, to copy it, and to save it on
 * leaving. */
#include <utlist.h>

#include "worker/loop/local.h"
#include "worker/loop/mode.h"
#include "worker/loop/positions.h"
#include "worker/loop/sharded.h"
#include "worker/state/fingerprint.h"
#include "worker/state/frozen.h"

/* What one loop_save() does: a fingerprint, a copy of a share, or both. */
struct request {
    const struct check_order *check;
    const struct share_id *share;
    uint64_t has_frozen;
    struct pending_batches pending_batches;
    uint32_t messages; /* How many messages of the inbox it answers. */
    bool for_joiner, is_frozen;
};

static bool is_save_of(const struct message *message, const struct check_order *order)
{
    return message != NULL && message->type == MSG_SAVE && order->kind != CHECK_SAMPLE &&
           versions_equal(message->save.id.save.state, order->state) &&
           share_id_is_valid(message->save.id);
}

/* `own` has room for an order that the message only implies. */
static struct request read_request(struct loop *loop, struct check_order *own)
{
    const struct message *message = loop->inbox;
    struct request request = {
        .pending_batches = pending_batches_after(&loop->pending_batches, loop->progress.state.step),
        .messages = 1};
    const struct share_order *order = message->type == MSG_SAVE ? &message->save : NULL;
    request.for_joiner = message->type == MSG_DONATE;
    if (request.for_joiner)
        order = &message->donate;
    if (message->type == MSG_CHECK) {
        request.check = &message->check;
        order = is_save_of(message->next, request.check) ? &message->next->save : NULL;
        request.messages += order != NULL;
    }
    if (order != NULL) {
        request.share = &order->id;
        request.has_frozen = order->has_frozen;
    }
    if (message->type == MSG_SECURE) {
        request.check = &message->secure.check;
        request.share = share_id_is_valid(message->secure.share) ? &message->secure.share : NULL;
        loop->securing = 0;
    }
    if (message->type == MSG_GATHERED) {
        struct save_id id = message->gathered.id.save;
        *own = (struct check_order){id.state, CHECK_WHOLE, id.plan, .alone = true, .holders = 1};
        request =
            (struct request){own, &message->gathered.id, 0, message->gathered.pending_batches, 1};
        loop->async.unpacked = false;
    }
    return request;
}

bool loop_is_about_to_copy(const struct loop *loop)
{
    const struct message *message = loop->inbox;
    return message->type != MSG_CHECK || is_save_of(message->next, &message->check);
}

/* A failure is tried again without the idle buffers of other sizes, which may be what is in the
 * way. */
static bool take_buffer(struct loop *loop, struct state *state, const struct request *request,
                        struct snapshot *share, struct span *whole, struct error *error)
{
    struct share_id id = *request->share;
    struct pool *pool = request->for_joiner || is_exit_save(id.save) || request->is_frozen
                            ? &loop->copy_pool
                            : &loop->share_pool;
    if (state_begin_snapshot(state, id.share, id.shares, request->has_frozen, pool, share, whole,
                             error))
        return true;
    pool_clear(&loop->share_pool);
    pool_clear(&loop->copy_pool);
    return state_begin_snapshot(state, id.share, id.shares, request->has_frozen, pool, share, whole,
                                error);
}

/* With local steps the rest of a state differs from node to node. */
static bool check_shared(struct loop *loop, struct check *check)
{
    struct state shared = {0};
    bool ok = local_describe_shared(loop, &shared) &&
              check_state(&shared, &(struct spec){0}, NULL, check, &loop->error);
    state_clear(&shared);
    return ok;
}

static bool tell_fingerprint(struct loop *loop, struct state *state,
                             const struct check_order *order, const struct snapshot *share)
{
    struct check check = {.fingerprint.order = *order, .exemptions = &loop->never_finite};
    bool compares_shared = loop->spec->local_steps > 0 && !order->alone;
    check.fingerprint.order.alone |= compares_shared;
    bool ok = check_state(state, loop->layout.spec, share, &check, &loop->error);
    struct check shared = {.fingerprint.order = *order};
    if (ok && compares_shared) {
        ok = check_shared(loop, &shared);
        shared.fingerprint.not_finite = check.fingerprint.not_finite;
        check.fingerprint = shared.fingerprint;
    }
    if (ok && !gpu_has_failed(&loop->gpu))
        loop_tell(loop, (struct message){MSG_FINGERPRINT, .fingerprint = check.fingerprint});
    arena_free(shared.arena);
    arena_free(check.arena);
    return ok;
}

/* A copy for which there is no memory is not made, and the worker goes on. */
static bool begin_copy(struct loop *loop, struct state *state, const struct request *request,
                       struct snapshot *share, struct span *whole)
{
    struct error problem;
    if (take_buffer(loop, state, request, share, whole, &problem))
        return true;
    loop_tell(loop, (struct message){MSG_NO_SNAPSHOT, .no_snapshot = {*request->share, problem.text,
                                                                      request->for_joiner}});
    return false;
}

static void tell_copy(struct loop *loop, const struct request *request, struct span whole)
{
    if (!gpu_has_failed(&loop->gpu))
        loop_tell(loop,
                  request->for_joiner
                      ? (struct message){MSG_DONATION, .donation = *request->share, .data = whole}
                      : (struct message){MSG_SNAPSHOT, .snapshot = *request->share, .data = whole});
}

static bool copy_if_possible(struct loop *loop, struct state *state, const struct request *request)
{
    struct snapshot share;
    struct span whole;
    if (!begin_copy(loop, state, request, &share, &whole))
        return false;
    state_fill_snapshot(state, &share);
    tell_copy(loop, request, whole);
    span_drop(&whole);
    return true;
}

static bool check_and_copy(struct loop *loop, struct state *state, const struct request *request)
{
    struct snapshot share;
    struct span whole = {0};
    if (request->check == NULL && request->share != NULL)
        copy_if_possible(loop, state, request);
    if (request->check == NULL ||
        (request->share != NULL && !begin_copy(loop, state, request, &share, &whole)))
        return true;
    bool ok = tell_fingerprint(loop, state, request->check, request->share == NULL ? NULL : &share);
    if (ok && request->share != NULL)
        tell_copy(loop, request, whole);
    span_drop(&whole);
    return ok;
}

/* Frozen tensors get a share of their own, after those that the plan has. The worker with the first
 * copies that too. An exit save has to do without other files, and so keeps them with the rest. */
static bool save_with_frozen(struct loop *loop, struct state *state, struct request request)
{
    struct share_id id = request.share == NULL ? (struct share_id){0} : *request.share;
    bool is_save = request.share != NULL && !request.for_joiner;
    bool fits = !is_save || (!is_exit_save(id.save) && id.shares < MAX_SHARES);
    bool has_frozen = state_set_frozen_apart(state, fits && !loop->mode->has_servers);
    if (fits)
        loop->state_size = state_measure(state);
    if (!has_frozen || !is_save)
        return check_and_copy(loop, state, &request);
    id.shares++;
    request.share = &id;
    if (id.share == 0) {
        struct share_id last = {id.save, id.shares - 1, id.shares};
        struct request frozen = {
            .share = &last, .has_frozen = request.has_frozen, .is_frozen = true};
        if (!copy_if_possible(loop, state, &frozen))
            return true;
    }
    return check_and_copy(loop, state, &request);
}

bool loop_save(struct loop *loop, struct state *state)
{
    struct check_order own;
    struct request request = read_request(loop, &own);
    /* An empty state gets its root with the first entry. */
    uint64_t own_entries = max_u64(1, state->tree.entries_count);
    bool ok = sharded_put_in(loop, state) && positions_put_in(loop, state) &&
              (request.pending_batches.batches_count == 0 ||
               pending_batches_put_in(request.pending_batches, state, &loop->error)) &&
              local_put_in(loop, state) && save_with_frozen(loop, state, request);
    while (state->tree.entries_count > own_entries)
        state_remove_last(state);
    for (uint32_t i = 0; ok && i < request.messages; i++)
        loop_consume(loop);
    return ok;
}

uint64_t loop_offer_frozen(struct loop *loop, struct state *state)
{
    state_set_frozen_apart(state, !loop->mode->has_servers);
    return loop->own_frozen = state_frozen_digest(state);
}

bool loop_note_initial_weights(struct loop *loop, struct state *state)
{
    state_set_frozen_apart(state, !loop->mode->has_servers);
    loop->state_size = state_measure(state);
    struct check check = {.fingerprint.order.kind = CHECK_WEIGHTS,
                          .exemptions = &loop->never_finite,
                          .exempts = true};
    bool ok = check_state(state, loop->layout.spec, NULL, &check, &loop->error);

    arena_free(check.arena);
    return ok;
}

void loop_secure(struct loop *loop)
{
    /* Even a worker without steps must ask in async mode: the servers may have commits of workers
     * that counted on it. */
    if ((!loop->mode->has_servers && loop->progress.state.step == 0) || loop->end != NULL)
        return;
    loop->securing = ++loop->securings;
    loop->leads_away &= loop->asked_away;
    loop->asked_away = true;
    loop_tell(loop, (struct message){MSG_SECURE,
                                     .secure = {loop->securing, .withhold = loop->withholds}});
}

bool loop_owes_copy(const struct loop *loop, const struct message *message)
{
    if (loop->progress.is_unmerged)
        return false;
    if (message != NULL && message->type == MSG_CHECK)
        return versions_equal(message->check.state, loop->progress.state);
    if (message == NULL || (message->type != MSG_SAVE && message->type != MSG_DONATE))
        return false;
    struct share_id id = message->type == MSG_SAVE ? message->save.id : message->donate.id;
    return share_id_is_valid(id) && versions_equal(id.save.state, loop->progress.state);
}

enum loop_action loop_next_securing(struct loop *loop)
{
    const struct message *message;
    DL_FOREACH (loop->inbox, message) {
        if (loop->securing != 0 && message->type == MSG_END)
            loop->leads_away = message->end.leader;
        if (message->type == MSG_SECURE && message->secure.serial == loop->securing) {
            loop->leads_away = message->secure.leader;
            break;
        }
    }
    return loop->mode->next_securing(loop);
}
