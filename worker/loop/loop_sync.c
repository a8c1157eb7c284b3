/* The worker's side of sync mode. It obeys its broker's commands in order: slots, results, states.
 */
#include <utlist.h>

#include "worker/loop/mode.h"
#include "worker/loop/node_sum.h"
#include "worker/loop/positions.h"
#include "worker/loop/sharded.h"

void loop_preview_assignment(struct loop *loop, const struct assign *assign)
{
    loop->assign.leader = assign->leader;
    loop->assign.shares = assign->shares;
    loop->assign.donates = assign->donates;
    loop->assign.save_is_near = assign->save_is_near;
    loop->assign.accepts_changes = assign->accepts_changes;
}

/* A worker that was held up may have slots in a step that the others have since completed. */
static enum loop_action begin_step(struct loop *loop)
{
    const struct message *message;
    loop->replaying = loop->totals.data.buffer != NULL;
    DL_FOREACH (loop->inbox, message) {
        loop->replaying |= message->type == MSG_RESULT;
        if (message->type == MSG_ASSIGN)
            loop_preview_assignment(loop, &message->assign);
    }
    loop->assign.leader &= !loop->replaying;
    loop->phase = PHASE_INNER;
    loop->unfinished = false;
    return LOOP_STEP;
}

/* The answer to an abandoned request can still come, and is dropped. */
const struct message *loop_next_command(struct loop *loop)
{
    while (loop->inbox != NULL &&
           (loop->inbox->type == MSG_MAP_ANSWER || loop->inbox->type == MSG_OBJECT ||
            loop->inbox->type == MSG_SECURE))
        loop_consume(loop);
    return loop->inbox;
}

/* SAVE, DONATE, CHECK, END and NCCL's commands are obeyed both between and inside steps. END stays
 * in the inbox, to be the answer from now on. */
enum loop_action loop_obey_common(struct loop *loop, const struct message *message)
{
    if (message->type == MSG_END)
        return loop_take_end(loop, &message->end);
    if (nccl_comm_knows(message))
        return nccl_comm_obey(loop);
    if (message->type != MSG_CHECK && message->type != MSG_SAVE && message->type != MSG_DONATE)
        return loop_broken(loop, "a message that is not for workers");
    return loop_owes_copy(loop, message)
               ? LOOP_SAVE
               : loop_broken(loop, "an order about a state that this worker does not have");
}

static enum loop_action take_result(struct loop *loop, const struct message *message)
{
    const struct node_sum *sum = message->result.on_gpu ? &sum_with_nccl : &sum_in_shared_memory;
    if (!versions_equal(message->result.parent, loop->progress.state) ||
        !rows_fit(&loop->layout, message->rows))
        return loop_broken(loop, "a result that does not follow this worker's state");
    /* Dropping the contributions makes room for the result on a GPU. */
    if (!message->result.on_gpu)
        loop_forget_step(loop);
    if (!message->result.on_gpu && message->data.size != loop->layout.size &&
        !loop_set_thawed(loop, !loop_is_thawed(loop)))
        return loop_out_of_memory(loop);
    if (!sum->take(loop, message) || !sharded_take_result(loop))
        return LOOP_BROKEN;
    positions_take_result(loop);
    loop->arriving = message->result.version;
    loop_note_loss(loop);
    loop_consume(loop);
    return LOOP_RESULT;
}

/* Whether keeping the part would leave a pass of one slot beside it. */
static bool leaves_single(const struct assign *assign, const struct contribution *part)
{
    return passes_avoid_single(assign->passes) && (assign->slots.begin + 1 == part->slots.begin ||
                                                   part->slots.end + 1 == assign->slots.end);
}

static bool is_usable(const struct loop *loop, const struct assign *assign,
                      const struct contribution *part)
{
    /* A GPU then has one buffer, and so no room for other slots beside the part. */
    bool must_cover_all = loop->gpu.device != NULL && !assign->exact;
    return !part->is_spent && !leaves_single(assign, part) &&
           passes_equal(assign->passes, loop->assign.passes) &&
           (!must_cover_all || ranges_equal(part->slots, assign->slots));
}

/* Whether the passes so far begin the new slots too, so that the rest can be added to them. */
static bool goes_on(const struct loop *loop, const struct assign *assign)
{
    const struct contribution *open = loop->accumulator.open;
    return open != NULL && loop->parts == NULL && loop->gpu.device != NULL && !assign->exact &&
           !loop->spec->stream && open->slots.begin == assign->slots.begin &&
           open->slots.end < assign->slots.end && !leaves_single(assign, open) &&
           passes_equal(assign->passes, loop->assign.passes);
}

/* A contribution is reused under a new plan only whole, and only if its slots are all still ours.
 */
static bool take_assignment(struct loop *loop, const struct assign *assign)
{
    struct contribution *part;
    struct contribution *following;
    /* A slot counts only together with its owed passes. */
    if (range_length(loop->owed_left) > 0)
        accumulator_discard(&loop->accumulator);
    if (!loop_set_thawed(loop, assign->thawed) ||
        (!goes_on(loop, assign) && !loop_close_open(loop)))
        return false;
    DL_FOREACH_SAFE (loop->parts, part, following) {
        part->early_send = 0;
        if (loop->layout.spec->stream)
            part->slots = assign->slots;
        if (!range_contains(assign->slots, part->slots) || !is_usable(loop, assign, part))
            loop_drop_part(loop, part);
    }
    reduction_clear(&loop->nccl_comm.reduction);
    loop->assign = *assign;
    return loop->gpu.device == NULL ||
           (gpu_reserve(&loop->gpu,
                        nccl_buffers(spec_slots(loop->spec), assign->exact) + loop->spec->stream) &&
            gpu_reserve_rounded(&loop->gpu,
                                assign->nccl_bf16 ? loop->layout.table.roundable_bytes / 2 : 0));
}

enum loop_action loop_obey_assignment(struct loop *loop, bool is_for_open_step)
{
    const struct assign *assign = &loop->inbox->assign;
    if (!is_for_open_step || assign->slots.end > spec_slots(loop->layout.spec) ||
        (assign->nccl_comm != 0 && loop->gpu.device == NULL))
        return loop_broken(loop, "slots of a step that this worker is not in");
    if (!take_assignment(loop, assign))
        return loop_out_of_memory(loop);
    loop_consume(loop);
    return LOOP_WAIT;
}

bool loop_deliver(struct loop *loop)
{
    bool has_nccl_comm = loop->assign.nccl_comm != 0;
    const struct node_sum *sum = has_nccl_comm ? &sum_with_nccl : &sum_in_shared_memory;
    struct contribution *part;
    DL_FOREACH (loop->parts, part) {
        if (part->delivered == loop->assign.plan && (has_nccl_comm || !part->is_nccl_ready))
            continue;
        part->delivered = loop->assign.plan;
        if (gpu_has_failed(&loop->gpu) || !sum->hand_in(loop, part))
            return false;
    }
    return true;
}

static enum loop_action next_step(struct loop *loop)
{
    loop_come_back(loop);
    if (loop->unfinished)
        return begin_step(loop);
    for (const struct message *message;
         !loop->loading && (message = loop_next_command(loop)) != NULL;) {
        bool is_assignment = message->type == MSG_ASSIGN;
        if (message->type == MSG_RESULT ||
            (is_assignment && !loop->dry && !stop_forbids(loop->stop, &message->assign))) {
            enum loop_action admitted = sharded_admit_step(loop, loop->progress.state.step);
            if (admitted != LOOP_WAIT)
                return admitted == LOOP_STEP ? begin_step(loop) : admitted;
        }
        if (!is_assignment && message->type != MSG_LOAD)
            return loop_obey_common(loop, message);
        if (!is_assignment && !loop_take_share(loop, message))
            return LOOP_BROKEN;
        loop_consume(loop);
    }
    return loop->loading ? LOOP_LOAD : LOOP_WAIT;
}

static enum loop_action next_slot(struct loop *loop)
{
    if (loop->totals.data.buffer != NULL) {
        /* A step that is given again has the same maps. */
        loop->map.last_unnamed = (struct map_key){0};
        loop->phase = PHASE_APPLY;
        return LOOP_RESULT;
    }
    for (const struct message *message; (message = loop_next_command(loop)) != NULL;) {
        if (message->type == MSG_RESULT || message->type == MSG_LOAD ||
            (message->type == MSG_END && message->end.ending == END_COMPLETE)) {
            loop->counted = message->type == MSG_RESULT && loop->parts != NULL &&
                            loop->parts->delivered == message->result.version.plan;
            enum loop_action next_action =
                message->type == MSG_RESULT ? take_result(loop, message) : LOOP_RESULT;
            loop_forget_step(loop);
            loop->phase = PHASE_APPLY;
            return next_action;
        }
        if (message->type != MSG_ASSIGN)
            return loop_obey_common(loop, message);
        if (loop_obey_assignment(
                loop, versions_equal(message->assign.state, loop->progress.state)) != LOOP_WAIT)
            return LOOP_BROKEN;
    }
    return loop_work(loop);
}

enum loop_action loop_sync_on_slots_done(struct loop *loop)
{
    return loop_deliver(loop) ? LOOP_WAIT : LOOP_BROKEN;
}

static void on_step_end(struct loop *loop)
{
    if (loop->totals.data.buffer == NULL)
        return;
    sharded_apply_result(loop);
    positions_apply_result(loop);
    owed_clear(&loop->owed);
    loop_arrive(loop, loop->arriving);
}

/* The answer to SECURE overtakes the results that wait for the worker's return. */
enum loop_action loop_sync_next_securing(struct loop *loop)
{
    struct message *message;
    DL_FOREACH (loop->inbox, message) {
        /* The state is about to be replaced, and the program may have corrupted it already. */
        if (loop->loading || message->type == MSG_LOAD || message->type == MSG_END)
            loop->securing = 0;
        if (message->type == MSG_SECURE && message->secure.serial == loop->securing)
            break;
    }
    if (message != NULL && !versions_equal(message->secure.check.state, loop->progress.state))
        loop->securing = 0;
    if (loop->securing == 0)
        return LOOP_GONE;
    if (message == NULL)
        return !loop->withholds && loop_owes_copy(loop, loop->inbox) ? LOOP_SAVE : LOOP_WAIT;
    DL_DELETE(loop->inbox, message);
    DL_PREPEND(loop->inbox, message);
    return LOOP_SAVE;
}

/* The state stays as it is, so whatever was sent for a later one is ignored. */
enum loop_action loop_sync_next_departing(struct loop *loop)
{
    for (const struct message *message; (message = loop_next_command(loop)) != NULL;
         loop_consume(loop)) {
        if (loop_owes_copy(loop, message))
            return LOOP_SAVE;
        if (message->type == MSG_LOAD || message->type == MSG_END)
            return LOOP_GONE;
    }
    return LOOP_WAIT;
}

const struct loop_mode loop_sync_mode = {
    .next_step = next_step,
    .next_slot = next_slot,
    .next_securing = loop_sync_next_securing,
    .next_departing = loop_sync_next_departing,
    .on_slots_done = loop_sync_on_slots_done,
    .on_step_end = on_step_end,
};
