/* The worker's side of async mode. A step is a lease, all of its slots, a push and a verdict. The
 * weights change only while the program waits for a lease or a verdict, or is leaving the loop. */
#include <math.h>
#include <string.h>
#include <utlist.h>

#include "worker/loop/mode.h"
#include "worker/loop/positions.h"
#include "worker/loop/sharded.h"

static enum loop_action take_pulled(struct loop *loop, const struct message *message)
{
    const struct parameters *parameters = &loop->parameters;
    if (!message->pulled.whole
            ? !parameters_take_changes(parameters, message->pulled.stripes, message->data)
            : message->data.size != STRIPES * scope_size(&parameters->striping, SCOPE_VALUES))
        return loop_broken(loop, "weights that do not fit this worker's");
    if (message->pulled.whole)
        parameters_unpack(parameters, SCOPE_VALUES, span_bytes(message->data));
    loop_consume(loop);
    return sharded_take_pulled(loop) ? LOOP_WAIT : LOOP_BROKEN;
}

/* The message stays in the inbox until loop_save(). */
static enum loop_action take_gathered(struct loop *loop, const struct message *message)
{
    const struct whole_state *gathered = &message->gathered;
    if (message->data.size != STRIPES * scope_size(&loop->parameters.striping, SCOPE_STATE) ||
        gathered->id.share != 0 || gathered->id.shares > 1 ||
        !pending_batches_fit(&gathered->pending_batches, gathered->id.save.state.step))
        return loop_broken(loop, "a state that does not fit this worker's");
    if (!loop->async.unpacked)
        parameters_unpack(&loop->parameters, SCOPE_STATE, span_bytes(message->data));
    if (!sharded_take_pulled(loop))
        return LOOP_BROKEN;
    loop->async.unpacked = gathered->id.shares > 0;
    if (loop->async.unpacked)
        return LOOP_SAVE;
    loop_consume(loop);
    return LOOP_WAIT;
}

static enum loop_action send_init_state(struct loop *loop, struct share_id id)
{
    uint64_t step = loop->progress.state.step;
    struct pool once = {.shared = loop->pool.shared};
    struct message answer = {
        MSG_INIT_STATE, .init_state = {id, pending_batches_after(&loop->pending_batches, step)}};
    if (!pool_take(&once, STRIPES * scope_size(&loop->parameters.striping, SCOPE_STATE),
                   &answer.data, &loop->error))
        return loop_out_of_memory(loop);
    parameters_pack(&loop->parameters, step, span_bytes(answer.data));
    if (!gpu_has_failed(&loop->gpu))
        loop_tell(loop, answer);
    span_drop(&answer.data);
    pool_clear(&once);
    loop_consume(loop);
    return LOOP_WAIT;
}

/* Returns LOOP_WAIT once the message is handled. The answer to an abandoned request is ignored. */
static enum loop_action handle_command(struct loop *loop, const struct message *message)
{
    switch (message->type) {
    case MSG_PULLED:
        return take_pulled(loop, message);
    case MSG_GATHERED:
        return take_gathered(loop, message);
    case MSG_ASK_INIT_STATE:
        return send_init_state(loop, message->ask_init_state);
    case MSG_LOAD:
        if (!loop_take_share(loop, message))
            return LOOP_BROKEN;
        loop_consume(loop);
        return loop->loading ? LOOP_LOAD : LOOP_WAIT;
    case MSG_END:
        return loop_take_end(loop, &message->end);
    case MSG_LEASE:
    case MSG_VERDICT:
    case MSG_MAP_ANSWER:
    case MSG_SECURE:
        loop_consume(loop);
        return LOOP_WAIT;
    default:
        return loop_broken(loop, "a message that is not for async mode");
    }
}

static void request_batch(struct loop *loop)
{
    struct loop_async *async = &loop->async;
    bool idle = loop->dry || loop->departing;
    if (loop->end != NULL || (async->wants && async->idle == idle))
        return;
    async->wants = true;
    async->idle = idle;
    loop_tell(loop, (struct message){MSG_WANT, .want = {++async->serial, idle, async->beyond_end}});
}

static enum loop_action begin_step(struct loop *loop, struct step_lease lease)
{
    const struct spec *spec = loop->layout.spec;
    loop_consume(loop);
    loop->async =
        (struct loop_async){.serial = loop->async.serial, .batch = lease.batch, .begun = true};
    loop->assign =
        (struct assign){.slots = {0, spec_slots(spec)}, .leader = true, .passes = lease.passes};
    loop->counted = false;
    loop->phase = PHASE_INNER;
    return loop->gpu.device == NULL || gpu_reserve(&loop->gpu, 1) ? LOOP_STEP : LOOP_BROKEN;
}

/* The sequencer grants batches past a sharded stream's end until a plan says where that is. */
static enum loop_action take_lease(struct loop *loop, struct step_lease lease)
{
    if (lease.batch >= loop->layout.spec->total_steps)
        return loop_broken(loop, "a step beyond the job's last");
    enum loop_action admitted = sharded_admit_step(loop, lease.batch);
    if (admitted != LOOP_WAIT)
        return admitted == LOOP_STEP ? begin_step(loop, lease) : admitted;
    loop_consume(loop);
    loop->async.wants = false;
    loop->async.beyond_end = true;
    request_batch(loop);
    return LOOP_WAIT;
}

static enum loop_action serve_broker(struct loop *loop)
{
    if (loop->loading)
        return LOOP_LOAD;
    request_batch(loop);
    enum loop_action next_action = LOOP_WAIT;
    for (const struct message *message;
         next_action == LOOP_WAIT && (message = loop->inbox) != NULL;) {
        if (message->type == MSG_LEASE && message->lease.serial == loop->async.serial)
            next_action = take_lease(loop, message->lease);
        else if (loop->departing && (message->type == MSG_END || message->type == MSG_LOAD))
            return LOOP_GONE;
        else
            next_action = handle_command(loop, message);
    }
    return next_action;
}

static enum loop_action keep_result(struct loop *loop)
{
    const struct layout *layout = &loop->layout;
    const struct contribution *own = loop->parts;
    struct totals totals = {span_ref(own->data), span_ref(own->rows)};
    if (layout->gpu == NULL) {
        totals.footer =
            span_ref(span_slice(own->data, layout->footer_offset, layout_footer_size(layout)));
    } else if (!totals_download(layout, &totals, &loop->pool, &loop->error)) {
        totals_drop(&totals);
        return loop_out_of_memory(loop);
    }
    loop_take_totals(loop, totals);
    return LOOP_RESULT;
}

void loop_async_push(struct loop *loop, const struct contribution *gradients)
{
    struct loop_async *async = &loop->async;
    struct message push = {MSG_PUSH,
                           .push = {++async->serial, .loss = loop->progress.loss,
                                    .lr = loop->progress.lr, .epoch = loop->progress.epoch}};
    if (gradients != NULL) {
        push.push.update = loop->parameters.update;
        push.data = gradients->data;
        push.rows = gradients->rows;
    }
    if (!gpu_has_failed(&loop->gpu))
        loop_tell(loop, push);
    async->pushed = true;
}

static enum loop_action end_push(struct loop *loop, bool counted)
{
    loop->async.settled = true;
    loop->counted = counted;
    positions_take_result(loop);
    if (!counted)
        totals_drop(&loop->totals);
    return LOOP_RESULT;
}

/* A state to load, or the end of the job, means that the servers that had the push are gone. */
enum loop_action loop_async_next_verdict(struct loop *loop)
{
    enum loop_action next_action = loop->async.settled ? LOOP_RESULT : LOOP_WAIT;
    for (const struct message *message;
         next_action == LOOP_WAIT && (message = loop->inbox) != NULL;) {
        if (message->type == MSG_LOAD ||
            (message->type == MSG_END && message->end.ending == END_COMPLETE))
            return end_push(loop, false);
        if (message->type == MSG_VERDICT && message->verdict.serial == loop->async.serial) {
            loop->async.staleness = message->verdict.staleness;
            next_action = end_push(loop, message->verdict.counted);
            loop_consume(loop);
        } else {
            next_action = handle_command(loop, message);
        }
    }
    return next_action;
}

/* The last worker to leave is sent the servers' state to save, before the answer to its SECURE. */
static enum loop_action next_securing(struct loop *loop)
{
    enum loop_action next_action = LOOP_WAIT;
    for (const struct message *message;
         next_action == LOOP_WAIT && loop->securing != 0 && (message = loop->inbox) != NULL;) {
        if (loop->loading || message->type == MSG_LOAD || message->type == MSG_END ||
            (message->type == MSG_SECURE && message->secure.serial == loop->securing))
            loop->securing = 0;
        else
            next_action = handle_command(loop, message);
    }
    return loop->securing == 0 ? LOOP_GONE : next_action;
}

/* False without memory. */
static bool push_without_update(struct loop *loop)
{
    bool has_positions = loop->layout.spec->ranks > 0;
    struct contribution *position = has_positions ? positions_close_alone(loop) : NULL;
    if (has_positions && position == NULL)
        return false;
    loop_async_push(loop, position);
    contribution_free(position);
    return true;
}

static enum loop_action next_step(struct loop *loop)
{
    if (loop->phase == PHASE_APPLY) {
        if (!loop->async.pushed && !push_without_update(loop))
            return loop_out_of_memory(loop);
        enum loop_action next_action = loop_async_next_verdict(loop);
        if (next_action != LOOP_RESULT)
            return next_action;
    }
    loop_come_back(loop);
    return serve_broker(loop);
}

static enum loop_action on_slots_done(struct loop *loop)
{
    loop_await_gradients(loop);
    return keep_result(loop);
}

static void on_step_end(struct loop *loop)
{
    loop->assign.leader = false;
}

/* A batch that has not been pushed goes to whoever asks next. */
static void on_leave(struct loop *loop)
{
    loop_forget_step(loop);
    loop_finish_step(loop);
    loop->async.wants = loop->async.unpacked = false;
    loop->async.serial++;
}

const struct loop_mode loop_ps_mode = {
    .next_step = next_step,
    .next_slot = loop_work,
    .next_securing = next_securing,
    .next_departing = serve_broker,
    .on_slots_done = on_slots_done,
    .on_step_end = on_step_end,
    .on_leave = on_leave,
    .has_servers = true,
};
