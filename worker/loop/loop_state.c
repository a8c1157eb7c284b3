/* The commands that concern the worker's state: to fingerprint it, to copy it, and to save it on
 * leaving. */
#include <utlist.h>

#include "worker/loop/mode.h"
#include "worker/loop/positions.h"
#include "worker/loop/sharded.h"
#include "worker/state/fingerprint.h"

/* What one loop_save() does: a fingerprint, a copy of a share, or both. */
struct request {
    const struct check_order *check;
    const struct share_id *share;
    struct pending_batches pending_batches;
    uint32_t messages; /* How many messages of the inbox it answers. */
    bool for_joiner;
};

static bool is_save_of(const struct message *message, const struct check_order *order)
{
    return message != NULL && message->type == MSG_SAVE && order->kind != CHECK_SAMPLE &&
           versions_equal(message->save.save.state, order->state) &&
           share_id_is_valid(message->save);
}

/* `own` has room for an order that the message only implies. */
static struct request read_request(struct loop *loop, struct check_order *own)
{
    const struct message *message = loop->inbox;
    struct request request = {
        .pending_batches = pending_batches_after(&loop->pending_batches, loop->progress.state.step),
        .messages = 1};
    if (message->type == MSG_SAVE)
        request.share = &message->save;
    request.for_joiner = message->type == MSG_DONATE;
    if (request.for_joiner)
        request.share = &message->donate;
    if (message->type == MSG_CHECK) {
        request.check = &message->check;
        request.share = is_save_of(message->next, request.check) ? &message->next->save : NULL;
        request.messages += request.share != NULL;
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
            (struct request){own, &message->gathered.id, message->gathered.pending_batches, 1};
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
    struct pool *pool =
        request->for_joiner || is_exit_save(id.save) ? &loop->copy_pool : &loop->share_pool;
    if (state_begin_snapshot(state, id.share, id.shares, pool, share, whole, error))
        return true;
    pool_clear(&loop->share_pool);
    pool_clear(&loop->copy_pool);
    return state_begin_snapshot(state, id.share, id.shares, pool, share, whole, error);
}

static bool tell_fingerprint(struct loop *loop, struct state *state,
                             const struct check_order *order, const struct snapshot *share)
{
    struct check check = {.fingerprint.order = *order, .exemptions = &loop->never_finite};
    bool ok = check_state(state, loop->layout.spec, share, &check, &loop->error);

    if (ok && !gpu_has_failed(&loop->gpu))
        loop_tell(loop, (struct message){MSG_FINGERPRINT, .fingerprint = check.fingerprint});
    arena_free(check.arena);
    return ok;
}

/* A copy for which there is no memory is not made, and the worker goes on. */
static bool check_and_copy(struct loop *loop, struct state *state, const struct request *request)
{
    struct snapshot share;
    struct span whole = {0};
    struct error problem;
    if (request->share != NULL && !take_buffer(loop, state, request, &share, &whole, &problem)) {
        loop_tell(loop,
                  (struct message){MSG_NO_SNAPSHOT, .no_snapshot = {*request->share, problem.text,
                                                                    request->for_joiner}});
        return true;
    }
    bool ok = request->check == NULL ||
              tell_fingerprint(loop, state, request->check, request->share == NULL ? NULL : &share);
    if (request->check == NULL)
        state_fill_snapshot(state, &share);
    if (ok && request->share != NULL && !gpu_has_failed(&loop->gpu))
        loop_tell(loop,
                  request->for_joiner
                      ? (struct message){MSG_DONATION, .donation = *request->share, .data = whole}
                      : (struct message){MSG_SNAPSHOT, .snapshot = *request->share, .data = whole});
    span_drop(&whole);
    return ok;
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
              check_and_copy(loop, state, &request);
    while (state->tree.entries_count > own_entries)
        state_remove_last(state);
    for (uint32_t i = 0; ok && i < request.messages; i++)
        loop_consume(loop);
    return ok;
}

bool loop_note_initial_weights(struct loop *loop, struct state *state)
{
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
    if (message != NULL && message->type == MSG_CHECK)
        return versions_equal(message->check.state, loop->progress.state);
    if (message == NULL || (message->type != MSG_SAVE && message->type != MSG_DONATE))
        return false;
    struct share_id id = message->type == MSG_SAVE ? message->save : message->donate;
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
