#include "worker/loop/loop.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "common/tensor/sampler.h"
#include "worker/loop/local.h"
#include "worker/loop/mode.h"
#include "worker/loop/node_sum.h"
#include "worker/loop/positions.h"
#include "worker/loop/sharded.h"

bool loop_init(struct loop *loop, const struct spec *spec, bool shared_memory,
               struct device *device)
{
    loop->pool.shared = loop->share_pool.shared = loop->copy_pool.shared = shared_memory;

    loop->mode = spec->async             ? &loop_ps_mode
                 : spec->local_steps > 0 ? &loop_local_mode
                                         : &loop_sync_mode;
    loop->progress.loss = NAN;
    loop->spec = spec;
    if (!pool_take(&loop->pool, sizeof(struct progress_word), &loop->progress_word, &loop->error))
        return false;
    memset(span_bytes(loop->progress_word), 0, sizeof(struct progress_word));
    if (!layout_init(&loop->layout, spec))
        return false;
    loop->layout.gpu = device == NULL ? NULL : &loop->gpu;
    return accumulator_init(&loop->accumulator, &loop->layout) &&
           early_sender_init(&loop->early_sender, &loop->layout) &&
           parameters_start(&loop->parameters, spec, device) && sharded_init(loop) &&
           positions_init(loop) &&
           (spec->local_steps == 0 || outer_init(&loop->local.outer, spec, &loop->parameters)) &&
           (device == NULL ||
            gpu_init(&loop->gpu, device, loop->layout.size, buckets_for(spec, loop->layout.offsets),
                     spec->segments_count));
}

static uint64_t step_of_pass(const struct loop *loop)
{
    bool is_owed = loop->pass_batch != loop_batch(loop, loop_step(loop));
    return is_owed ? loop->pass_batch : loop_step(loop);
}

/* Writes to the progress word what the caller is about to do, so that a crash can be traced to
 * it. */
static enum loop_action record_position(const struct loop *loop, enum loop_action next_action)
{
    struct progress_word *progress_word = (void *)span_bytes(loop->progress_word);
    /* A stream's slot has no samples that a crash could be blamed on. */
    bool in_slot = next_action == LOOP_SLOT && !loop->layout.spec->stream;
    atomic_store_explicit(&progress_word->step, in_slot ? step_of_pass(loop) : loop_step(loop),
                          memory_order_relaxed);
    atomic_store_explicit(&progress_word->first_slot, loop->pass.begin, memory_order_relaxed);
    atomic_store_explicit(&progress_word->end_slot, loop->pass.end, memory_order_relaxed);
    atomic_store_explicit(&progress_word->in_step, loop->phase != PHASE_BETWEEN,
                          memory_order_relaxed);
    atomic_store_explicit(&progress_word->in_slot, in_slot, memory_order_relaxed);
    return next_action;
}

void loop_tell(struct loop *loop, struct message message)
{
    outbox_send(&loop->outbox, TO_BROKER, 0, &message);
}

void loop_drop_part(struct loop *loop, struct contribution *part)
{
    DL_DELETE(loop->parts, part);
    contribution_free(part);
}

/* A contribution is reused only on the state that it was computed on. */
void loop_forget_step(struct loop *loop)
{
    accumulator_discard(&loop->accumulator);
    reduction_clear(&loop->nccl_comm.reduction);
    gpu_await(&loop->gpu);
    while (loop->parts != NULL)
        loop_drop_part(loop, loop->parts);
    loop->assign.slots = (struct range){0};
}

void loop_clear(struct loop *loop)
{
    loop_forget_step(loop);
    totals_drop(&loop->totals);
    loop_close_map(loop);
    message_unref(loop->objects.answer);
    span_drop(&loop->progress_word);
    span_drop(&loop->nccl_comm.on_host);
    messages_clear(&loop->inbox);
    outbox_clear(&loop->outbox);
    incoming_clear(&loop->incoming);
    accumulator_clear(&loop->accumulator);
    kept_buffers_clear(&loop->kept_buffers);
    early_sender_clear(&loop->early_sender);
    parameters_clear(&loop->parameters);
    free(loop->pending_batches.batches);
    message_unref(loop->local.merge);
    outer_clear(&loop->local.outer);
    owed_clear(&loop->owed);
    sharded_clear(&loop->sharded);
    positions_clear(&loop->positions);
    layout_clear(&loop->layout);
    gpu_clear(&loop->gpu);
    pool_clear(&loop->pool);
    pool_clear(&loop->share_pool);
    pool_clear(&loop->copy_pool);
    free(loop->never_finite.data);
    free(loop->thawed_spec.segments);
}

void loop_consume(struct loop *loop)
{
    struct message *first = loop->inbox;
    DL_DELETE(loop->inbox, first);
    message_unref(first);
}

enum loop_action loop_broken(struct loop *loop, const char *what)
{
    error_set(&loop->error, "the broker sent %s; this is a fault in Paceline", what);
    return LOOP_BROKEN;
}

enum loop_action loop_out_of_memory(struct loop *loop)
{
    loop->out_of_memory = true;
    return LOOP_BROKEN;
}

void loop_arrive(struct loop *loop, struct state_version state)
{
    loop->progress.state = state;
    loop_tell(loop, (struct message){MSG_PROGRESS, .progress = loop->progress});
    loop->progress.slot_ns = 0;
}

void loop_loaded(struct loop *loop)
{
    incoming_clear(&loop->incoming);
    loop->loading = false;
    loop->own_frozen = 0;
    loop->progress.loss = NAN;
    local_restart(loop, loop->arriving.step);
    loop_arrive(loop, loop->arriving);
}

enum loop_action loop_take_end(struct loop *loop, const struct end *end)
{
    if (loop->end == NULL)
        loop_tell(loop, (struct message){MSG_LEAVE, .leave.away = true});
    loop->end = end;
    return LOOP_END;
}

bool loop_take_share(struct loop *loop, const struct message *message)
{
    const struct load *load = &message->load;
    loop->arriving = load->version;
    free(loop->pending_batches.batches);
    loop->pending_batches = (struct pending_batches){0};
    if (load->shares == 0) {
        local_begin_anew(loop);
        loop_loaded(loop);
        return true;
    }
    loop->loading = load->share + 1 == load->shares;
    return incoming_add(&loop->incoming, message->data, loop->loading, &loop->error) &&
           (incoming_omits(&loop->incoming) == 0 ||
            incoming_omits(&loop->incoming) == loop->own_frozen ||
            FAIL(&loop->error, "the job's state came without the frozen tensors, which this worker "
                               "may have changed")) &&
           (!loop->loading ||
            (local_take_out(loop) &&
             pending_batches_take_out(incoming_tree(&loop->incoming), load->version.step,
                                      &loop->pending_batches, &loop->error) &&
             sharded_take_out(loop) && positions_take_out(loop)));
}

void loop_finish_step(struct loop *loop)
{
    loop->mode->on_step_end(loop);
    totals_drop(&loop->totals);
    parameters_forget_written(&loop->parameters);
    loop->updated = false;
    loop->phase = PHASE_BETWEEN;
}

void loop_come_back(struct loop *loop)
{
    if (loop->phase == PHASE_APPLY)
        loop_finish_step(loop);
    if (loop->away && loop->end == NULL)
        loop_tell(loop, (struct message){MSG_LEAVE, .leave.away = false});
    loop->away = loop->withholds = loop->asked_away = false;
    loop->securing = 0;
}

/* The progress word stays as it is: a program that fails in a slot may leave on its way out. */
void loop_leave(struct loop *loop, bool applied)
{
    if (loop->map.open)
        loop_close_map(loop);
    if (loop->mode->on_leave != NULL)
        loop->mode->on_leave(loop);
    loop_step_out(loop, applied);
    if (loop->phase == PHASE_APPLY &&
        (applied || loop->updated || loop->totals.data.buffer == NULL))
        loop_finish_step(loop);
    parameters_forget_written(&loop->parameters);
    accumulator_discard(&loop->accumulator);
    loop->unfinished |= loop->phase != PHASE_BETWEEN;
    loop->phase = PHASE_BETWEEN;
    loop->away = true;
    loop->own_frozen = 0;
    loop_tell(loop, (struct message){MSG_LEAVE, .leave.away = true});
}

static enum loop_action take_action(struct loop *loop, enum loop_action (*next)(struct loop *))
{
    nccl_comm_poll(loop);
    enum loop_action next_action = gpu_has_failed(&loop->gpu) ? LOOP_BROKEN : next(loop);
    if (gpu_has_failed(&loop->gpu)) {
        loop->error = loop->gpu.device->error;
        return LOOP_BROKEN;
    }
    bool polls = loop->nccl_comm.joining || loop->nccl_comm.computing;
    return record_position(loop, next_action == LOOP_WAIT && polls ? LOOP_POLL : next_action);
}

enum loop_action loop_next_step(struct loop *loop)
{
    return take_action(loop, loop->mode->next_step);
}

enum loop_action loop_next_verdict(struct loop *loop)
{
    return take_action(loop, loop_async_next_verdict);
}

enum loop_action loop_next_merging(struct loop *loop)
{
    return loop->spec->local_steps == 0 ? LOOP_MERGED : take_action(loop, loop_local_next_merging);
}

bool loop_run_dry(struct loop *loop)
{
    bool has_result = loop->totals.data.buffer != NULL;
    bool takes_back = !loop->dry && loop->phase == PHASE_INNER && !has_result;
    if (!loop->dry)
        loop_tell(loop, (struct message){MSG_DRY, .dry = has_result || loop->loading
                                                             ? loop->arriving
                                                             : loop->progress.state});
    loop->dry = true;
    loop->unfinished = loop->unfinished && has_result;
    if (takes_back && loop->mode->on_leave != NULL)
        loop->mode->on_leave(loop);
    if (takes_back)
        loop->phase = PHASE_BETWEEN;
    return takes_back;
}

bool loop_is_leader(const struct loop *loop)
{
    if (loop->end != NULL)
        return loop->end->leader;
    if (loop->asked_away)
        return loop->leads_away;
    return loop->assign.leader && !loop_step_is_discarded(loop);
}

void loop_stop(struct loop *loop, bool final)
{
    loop->stop.final |= final;
    bool in_step = loop->phase != PHASE_BETWEEN || loop->unfinished;
    if (loop->stop.at == 0 && !loop_step_is_discarded(loop))
        loop->stop.at = loop_step(loop) + in_step;
    loop_tell(loop, (struct message){MSG_STOP, .stop = loop->stop});
}

void loop_depart(struct loop *loop)
{
    loop_leave(loop, false);
    loop->departing = true;
    loop_tell(loop, (struct message){MSG_RETIRE, .retire.for_good = true});
    loop_tell(loop, (struct message){MSG_LEAVE, .leave.away = false});
}

enum loop_action loop_next_departing(struct loop *loop)
{
    return loop->loading ? LOOP_GONE : loop->mode->next_departing(loop);
}

static int by_slots(const struct contribution *a, const struct contribution *b)
{
    return a->slots.begin < b->slots.begin ? -1 : 1;
}

/* On the host, the broker may still be reading a delivered part, and it sums separate parts itself.
 * A GPU lends nothing, and has no room for separate parts. */
static bool may_join(const struct loop *loop, const struct contribution *left,
                     const struct contribution *right)
{
    bool on_gpu = loop->gpu.device != NULL;
    return loop->assign.exact && (on_gpu || (left->delivered == 0 && right->delivered == 0)) &&
           ranges_are_siblings(left->slots, right->slots, spec_slots(loop->layout.spec));
}

/* Adds parts up as soon as they fit together, so few contributions are held at once. */
static bool join_parts(struct loop *loop)
{
    for (struct contribution *left = loop->parts; left != NULL && left->next != NULL;) {
        struct contribution *right = left->next;
        if (!may_join(loop, left, right)) {
            left = right;
            continue;
        }
        if (!contribution_absorb(&loop->layout, left, right, &loop->pool, &loop->error))
            return false;
        loop_drop_part(loop, right);
        left = loop->parts;
    }
    return true;
}

bool loop_close_open(struct loop *loop)
{
    if (loop->accumulator.open == NULL)
        return true;
    sharded_contribute(loop);
    positions_contribute(loop);
    struct contribution *part = accumulator_close(&loop->accumulator, &loop->pool, &loop->error);
    if (part == NULL)
        return false;
    DL_INSERT_INORDER(loop->parts, part, by_slots);
    return join_parts(loop);
}

struct contribution *loop_close_gradients(struct loop *loop)
{
    return sharded_write(loop) ? parameters_close(&loop->parameters, &loop->layout, loop->totals,
                                                  &loop->pool, &loop->error)
                               : NULL;
}

void loop_note_loss(struct loop *loop)
{
    double weight = totals_footer(loop->totals, FOOTER_WEIGHT);
    loop->progress.loss = weight > 0 ? totals_footer(loop->totals, FOOTER_LOSS) / weight : NAN;
}

void loop_take_totals(struct loop *loop, struct totals totals)
{
    loop->totals = totals;
    loop_note_loss(loop);
    loop_forget_step(loop);
    loop->phase = PHASE_APPLY;
}

/* The first run of our slots that no contribution covers. It is empty if there is none. */
static struct range first_missing_run(const struct loop *loop)
{
    const struct contribution *open = loop->accumulator.open;
    const struct contribution *part;
    struct range run = loop->assign.slots;
    if (open != NULL)
        run.begin = open->slots.end;
    DL_FOREACH (loop->parts, part) {
        if (part->slots.begin == run.begin)
            run.begin = part->slots.end;
        else if (part->slots.begin > run.begin && part->slots.begin < run.end)
            run.end = part->slots.begin;
    }
    return run;
}

/* Once the weights are corrupt, no slot is finite. So the message is sent ever more rarely. */
static void tell_not_finite(struct loop *loop, struct range pass, uint32_t segment)
{
    struct not_finite event = {{true, true, step_of_pass(loop), pass}, segment, ++loop->not_finite};
    event.is_overflow = loop->expects_overflows && segment < loop->spec->segments_count &&
                        segment_is_gradient(&loop->spec->segments[segment]);
    if (__builtin_popcountll(event.count) == 1)
        loop_tell(loop, (struct message){MSG_NOT_FINITE, .not_finite = event});
}

void loop_await_gradients(struct loop *loop)
{
    uint64_t word = gpu_await(&loop->gpu);
    if (word != NEVER)
        tell_not_finite(loop, not_finite_pass(word), not_finite_segment(word));
}

bool loop_add(struct loop *loop, uint32_t segment, const void *data)
{
    struct contribution *open = loop->accumulator.open;
    struct early_sender *sender = &loop->early_sender;
    if (!loop_has_room_for(loop, segment))
        return false;
    accumulator_add(&loop->accumulator, segment, data);
    if (loop->accumulator.added[segment])
        early_sender_note_addition(sender, &loop->layout, segment);
    if (sender->number == 0)
        open->early_send = 0;
    /* A node sends nothing until all its slots are accounted for. */
    if (sender->number == 0 || sender->bytes < loop->assign.early_size || !loop_deliver(loop))
        return false;
    open->early_send = sender->number;
    struct contribute of = {loop->assign.state, loop->assign.plan, open->slots,
                            .early_send = open->early_send};
    loop_tell(loop, (struct message){MSG_EARLY_SEND,
                                     .early_send = {of, sender->ranges, sender->ranges_count},
                                     .data = open->data});
    sender->bytes = sender->ranges_count = 0;
    return true;
}

void loop_add_changes(struct loop *loop, struct tensors tensors)
{
    kept_buffers_add_changes(&loop->kept_buffers, &loop->accumulator, tensors);
    /* These bytes never count as final, but pace_add() may have said that they were. */
    for (uint32_t i = 0; i < tensors.count; i++)
        if (early_sender_is_final(&loop->early_sender, tensors.segments[i]))
            loop->accumulator.open->early_send = loop->early_sender.number = 0;
}

/* Frees a GPU buffer by dropping a later part from an older plan, which can be computed again. The
 * parts before this slot always fit. */
static void make_room(struct loop *loop)
{
    if (loop->accumulator.open == NULL && loop->parts != NULL && gpu_is_full(&loop->gpu) &&
        loop->parts->prev->slots.begin > loop->pass.begin)
        loop_drop_part(loop, loop->parts->prev);
}

static bool awaits_thaw(const struct loop *loop)
{
    return loop->wants_thaw && !loop_is_thawed(loop);
}

struct owing_round loop_round(struct loop *loop)
{
    uint64_t from = loop->progress.state.step;
    return (struct owing_round){loop->spec, from,
                                loop->owed.passes_count > 0 && sharded_is_last_step(loop, from)};
}

/* Begins the next owed pass that goes with the last slots, if there is one. It adds to their
 * contribution. */
static bool begin_owed_pass(struct loop *loop)
{
    struct range *left = &loop->owed_left;
    if (loop->accumulator.open == NULL)
        *left = (struct range){0};
    for (; left->begin < left->end; left->begin++) {
        uint32_t slot = owed_slot(loop->spec, left->begin);
        if (slot < loop->owed_with.begin || slot >= loop->owed_with.end)
            continue;
        const struct owed_pass *owed = &loop->owed.passes[left->begin];
        loop->pass = (struct range){(uint32_t)owed->first_slot, (uint32_t)owed->end_slot};
        loop->pass_batch = owed->batch;
        loop->pass_samples =
            (struct range){(uint32_t)owed->first_sample, (uint32_t)owed->end_sample};
        if (loop->spec->shards > 0 && !sharded_may_have_samples(loop, loop->pass))
            continue;
        accumulator_add_pass(&loop->accumulator, loop->pass,
                             spec_slots(loop->spec) + left->begin++);
        return true;
    }
    return false;
}

enum loop_action loop_work(struct loop *loop)
{
    while (!loop->dry && !awaits_thaw(loop)) {
        const struct contribution *open = loop->accumulator.open;
        if (begin_owed_pass(loop))
            return LOOP_SLOT;
        loop->pass_batch = loop_batch(loop, loop_step(loop));
        loop->pass = passes_first(loop->assign.passes, first_missing_run(loop));
        bool done = range_length(loop->pass) == 0;
        bool extends = open != NULL && open->slots.end == loop->pass.begin && !loop->assign.exact;
        if ((done || !extends) && !loop_close_open(loop))
            return loop_out_of_memory(loop);
        if (done)
            return loop->mode->on_slots_done(loop);
        loop->pass_samples =
            sampler_pass_samples(loop->spec, loop->assign.passes, loop->pass_batch, loop->pass);
        make_room(loop);
        if (!accumulator_begin_pass(&loop->accumulator, loop->pass, &loop->pool, &loop->error))
            return loop_out_of_memory(loop);
        loop->owed_with = loop->pass;
        loop->owed_left = owed_due(&loop->owed, loop_round(loop), loop_step(loop));
        bool stream = loop->layout.spec->stream;
        if (stream)
            loop->accumulator.open->slots = loop->assign.slots;
        early_sender_begin_slot(&loop->early_sender, &loop->layout,
                                loop->assign.early_size > 0 && loop->owed.passes_count == 0 &&
                                    loop->accumulator.open->slots.end == loop->assign.slots.end);
        if (stream || sharded_may_have_samples(loop, loop->pass))
            return LOOP_SLOT;
    }
    return LOOP_WAIT;
}

static enum loop_action next_slot(struct loop *loop)
{
    const struct segment *not_finite = loop->accumulator.not_finite;
    if (not_finite != NULL)
        tell_not_finite(loop, loop->pass, (uint32_t)(not_finite - loop->layout.spec->segments));
    loop->accumulator.not_finite = NULL;
    if (awaits_thaw(loop))
        accumulator_discard(&loop->accumulator);
    return loop->mode->next_slot(loop);
}

enum loop_action loop_next_slot(struct loop *loop)
{
    return take_action(loop, next_slot);
}
