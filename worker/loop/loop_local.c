/* The worker's side of local steps; see common/proto/local.h. Inside a step it works as in sync
 * mode. */
#include <math.h>
#include <utlist.h>

#include "worker/loop/local.h"
#include "worker/loop/mode.h"
#include "worker/loop/node_sum.h"
#include "worker/loop/sharded.h"

static void tell_progress(struct loop *loop, struct state_version state)
{
    const struct loop_local *local = &loop->local;
    loop->progress.ahead = local->done - state.step;
    loop->progress.is_unmerged = loop->progress.ahead > 0 || local->owes_correction;
    loop_arrive(loop, state);
}

static void forget_round(struct loop_local *local)
{
    message_unref(local->merge);
    local->merge = NULL;
    local->sums = (struct round_sums){0};
    local->written_at = local->kept_at = 0;
    local->has_asked = local->owes_correction = false;
}

void local_restart(struct loop *loop, uint64_t step)
{
    forget_round(&loop->local);
    loop->local.step = loop->local.done = step;
    loop->local.may_be_edited = loop->local.has_shared;
    loop->local.edited_in = 0;
    loop->progress.ahead = 0;
    loop->progress.is_unmerged = false;
}

/* The program's values now have the open step. */
static void count_step(struct loop *loop)
{
    struct loop_local *local = &loop->local;
    if (loop->phase != PHASE_APPLY || loop_step_is_discarded(loop) || local->done > local->step)
        return;
    local->done++;
    sharded_apply_result(loop);
    local->sums.loss += totals_footer(loop->totals, FOOTER_LOSS);
    local->sums.weight += totals_footer(loop->totals, FOOTER_WEIGHT);
    tell_progress(loop, loop->progress.state);
}

static void on_step_end(struct loop *loop)
{
    count_step(loop);
    loop->local.step = loop->local.done;
}

static enum loop_action use_values(struct loop *loop, enum use_of_values use)
{
    loop->local.use = use;
    return LOOP_VALUES;
}

/* Does what is due to the program's values while no step is changing them. LOOP_WAIT if nothing
 * is. */
static enum loop_action settle(struct loop *loop)
{
    struct loop_local *local = &loop->local;
    if (!local->has_shared && loop->progress.state.plan != 0)
        return use_values(loop, VALUES_ADOPTED);
    if (local->owes_correction)
        return use_values(loop, VALUES_CORRECTED);
    if (loop->progress.is_unmerged && local->done == loop->progress.state.step) {
        forget_round(local);
        tell_progress(loop, loop->progress.state);
    }
    if (local->merge == NULL || local->done < local->merge->result.version.step)
        return LOOP_WAIT;
    if (local->written_at != local->done)
        return use_values(loop, VALUES_REPLACED);
    struct state_version merged = local->merge->result.version;
    forget_round(local);
    tell_progress(loop, merged);
    return LOOP_WAIT;
}

static enum loop_action take_overlapped_merge(struct loop *loop, const struct message *message)
{
    struct loop_local *local = &loop->local;
    if (!local_apply_merge(loop, message))
        return loop_out_of_memory(loop);
    local->owes_correction = true;
    local->kept_at = 0;
    local->sums.loss -= local->kept_sums.loss;
    local->sums.weight -= local->kept_sums.weight;
    tell_progress(loop, message->result.version);
    loop_consume(loop);
    return LOOP_WAIT;
}

static enum loop_action take_merge(struct loop *loop)
{
    struct loop_local *local = &loop->local;
    struct message *message = loop->inbox;
    uint64_t step = message->result.version.step;
    bool is_beyond = local->done + (loop->phase == PHASE_INNER) > step;
    if (!local_merge_fits(loop, message) ||
        (is_beyond && !(message->result.is_overlapped && local->kept_at == step)))
        return loop_broken(loop, "a merge that does not follow this worker's state");
    if (!sharded_take_merge(loop, message->data))
        return LOOP_BROKEN;
    if (is_beyond)
        return take_overlapped_merge(loop, message);
    local->owes_correction = false;
    local->merge = message_ref(message);
    loop_consume(loop);
    return LOOP_WAIT;
}

static bool is_void(const struct loop *loop, const struct message *message)
{
    uint32_t asks = loop->local.asks;
    return (message->type == MSG_ASSIGN && message->assign.asks != asks) ||
           (message->type == MSG_MERGE && message->merge.asks != asks) ||
           (message->type == MSG_RESULT && message->result.is_local &&
            message->result.asks != asks);
}

static const struct message *next_command(struct loop *loop)
{
    const struct message *message;
    while ((message = loop_next_command(loop)) != NULL && is_void(loop, message))
        loop_consume(loop);
    return message;
}

/* For the commands that are obeyed at any point. LOOP_WAIT means that the next may follow. */
static enum loop_action obey(struct loop *loop, const struct message *message)
{
    if (message->type == MSG_RESULT && !message->result.is_local)
        return take_merge(loop);
    if (message->type != MSG_MERGE)
        return loop_obey_common(loop, message);
    if (loop->local.done <= loop->progress.state.step ||
        message->merge.slots.end > spec_slots(loop->spec))
        return loop_broken(loop, "an order to merge steps that this worker has not done");
    return use_values(loop, VALUES_MERGED);
}

static enum loop_action begin_step(struct loop *loop)
{
    const struct message *message;
    loop->replaying = loop->local.merge != NULL;
    DL_FOREACH (loop->inbox, message) {
        loop->replaying |= message->type == MSG_RESULT && !message->result.is_local &&
                           !message->result.is_overlapped;
        if (message->type == MSG_ASSIGN)
            loop_preview_assignment(loop, &message->assign);
    }
    loop->assign.leader &= !loop->replaying;
    loop->phase = PHASE_INNER;
    return LOOP_STEP;
}

/* Only an ask from a worker with unmerged steps is answered by a merge. */
static void ask(struct loop *loop)
{
    struct loop_local *local = &loop->local;
    local->has_asked = loop->progress.is_unmerged;
    loop_tell(loop, (struct message){MSG_ASK_MERGE, .ask_merge = {local->done, ++local->asks}});
}

/* Only workers know where a stream's epochs end, and so which of its steps follow a merge. */
static bool is_premature(struct loop *loop, const struct assign *assign)
{
    struct epoch_step place;
    if (loop->spec->shards == 0)
        return false;
    return !sharded_place_step(loop, loop->local.step, &place) ||
           (place.index == 0 && loop->progress.is_unmerged) ||
           (sharded_is_last_step(loop, loop->local.step) && !assign->ends_job);
}

/* LOOP_WAIT if the assignment has been made void instead. */
static enum loop_action take_assignment(struct loop *loop, const struct assign *assign)
{
    enum loop_action admitted = sharded_admit_step(loop, loop->local.step);
    if (admitted != LOOP_STEP && admitted != LOOP_WAIT)
        return admitted;
    if (!is_premature(loop, assign))
        return begin_step(loop);
    ask(loop);
    return LOOP_WAIT;
}

static enum loop_action skip_step(struct loop *loop)
{
    enum loop_action admitted = sharded_admit_step(loop, loop->local.step);
    if (admitted == LOOP_WAIT)
        return loop_broken(loop, "a merge of steps that the stream does not have");
    return admitted == LOOP_STEP ? begin_step(loop) : admitted;
}

static enum loop_action next_step(struct loop *loop)
{
    loop_come_back(loop);
    loop->local.has_stepped_out = false;
    while (!loop->loading) {
        enum loop_action action = settle(loop);
        if (action != LOOP_WAIT)
            return action;
        if (loop->local.merge != NULL)
            return skip_step(loop);
        if (loop->local.may_be_edited)
            return use_values(loop, VALUES_COMPARED);
        const struct message *message = next_command(loop);
        if (message == NULL)
            return LOOP_WAIT;
        if (message->type == MSG_ASSIGN && !stop_forbids(loop->stop, &message->assign) &&
            (action = take_assignment(loop, &message->assign)) != LOOP_WAIT)
            return action;
        if (message->type == MSG_LOAD && !loop_take_share(loop, message))
            return LOOP_BROKEN;
        if (message->type == MSG_LOAD || message->type == MSG_ASSIGN)
            loop_consume(loop);
        else if ((action = obey(loop, message)) != LOOP_WAIT)
            return action;
    }
    return LOOP_LOAD;
}

static enum loop_action end_passes(struct loop *loop, bool counted)
{
    loop_forget_step(loop);
    loop->counted = counted;
    loop->phase = PHASE_APPLY;
    return LOOP_RESULT;
}

/* Totals without a footer have touched no segment. */
static enum loop_action take_empty_result(struct loop *loop)
{
    loop->totals = (struct totals){span_ref(loop->local.merge->data)};
    loop->progress.loss = NAN;
    loop->replaying = true;
    return end_passes(loop, false);
}

static enum loop_action take_local_result(struct loop *loop, const struct message *message)
{
    const struct node_sum *sum = message->result.on_gpu ? &sum_with_nccl : &sum_in_shared_memory;
    if (message->result.parent.step != loop->local.step || !rows_fit(&loop->layout, message->rows))
        return loop_broken(loop, "a result that does not follow this worker's state");
    if (!message->result.on_gpu)
        loop_forget_step(loop);
    if (!sum->take(loop, message) || !sharded_take_result(loop))
        return LOOP_BROKEN;
    loop_note_loss(loop);
    loop_consume(loop);
    return end_passes(loop, true);
}

static enum loop_action next_slot(struct loop *loop)
{
    for (const struct message *message;
         loop->local.merge == NULL && (message = next_command(loop)) != NULL;) {
        enum loop_action action = LOOP_WAIT;
        if (message->type == MSG_LOAD ||
            (message->type == MSG_END && message->end.ending == END_COMPLETE))
            action = end_passes(loop, false);
        else if (message->type == MSG_RESULT && message->result.is_local)
            action = take_local_result(loop, message);
        else if (message->type == MSG_ASSIGN)
            action = loop_obey_assignment(loop, message->assign.state.step == loop->local.step);
        else
            action = obey(loop, message);
        if (action != LOOP_WAIT)
            return action;
    }
    return loop->local.merge != NULL ? take_empty_result(loop) : loop_work(loop);
}

/* A map's key has the state that the step leads to. */
static enum loop_action end_merging(struct loop *loop)
{
    struct loop_local *local = &loop->local;
    local->may_be_edited = local->has_shared;
    loop->arriving = local->merge == NULL
                         ? loop->progress.state
                         : (struct state_version){local->done, local->merge->result.version.plan};
    return LOOP_MERGED;
}

enum loop_action loop_local_next_merging(struct loop *loop)
{
    struct loop_local *local = &loop->local;
    if (loop->loading || loop->end != NULL || loop_step_is_discarded(loop))
        return LOOP_MERGED;
    count_step(loop);
    for (;;) {
        enum loop_action action = settle(loop);
        if (action != LOOP_WAIT)
            return action;
        if (local->merge != NULL && loop->progress.is_unmerged && local->written_at != local->done)
            return use_values(loop, VALUES_REPLACED);
        if (local->merge != NULL || !loop->progress.is_unmerged)
            return end_merging(loop);
        if (!local->has_asked)
            ask(loop);
        const struct message *message = next_command(loop);
        if (message == NULL)
            return LOOP_WAIT;
        /* No merge will come, so the rest of the step counts for nothing. */
        if (message->type == MSG_LOAD || message->type == MSG_END) {
            totals_drop(&loop->totals);
            return LOOP_MERGED;
        }
        if ((action = obey(loop, message)) != LOOP_WAIT)
            return action;
    }
}

void loop_step_out(struct loop *loop, bool applied)
{
    if (loop->spec->local_steps == 0)
        return;
    if (loop->phase == PHASE_APPLY && (applied || loop->updated))
        count_step(loop);
    loop_forget_step(loop);
    totals_drop(&loop->totals);
    loop_finish_step(loop);
    loop->local.has_stepped_out = true;
    ask(loop);
}

/* Other merges are not known beforehand, and a program must see the same on every node. */
bool loop_step_is_merged(struct loop *loop)
{
    uint64_t step = loop_step(loop);
    struct epoch_step place;
    if (loop->spec->local_steps == 0)
        return !loop->spec->async;
    return (step + 1) % loop->spec->local_steps == 0 || sharded_is_last_step(loop, step) ||
           (sharded_place_step(loop, step, &place) && place.ends_epoch);
}

const struct loop_mode loop_local_mode = {
    .next_step = next_step,
    .next_slot = next_slot,
    .next_securing = loop_sync_next_securing,
    .next_departing = loop_sync_next_departing,
    .on_slots_done = loop_sync_on_slots_done,
    .on_step_end = on_step_end,
};
