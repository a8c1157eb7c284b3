#include "worker/loop.h"

#include <math.h>
#include <string.h>
#include <utlist.h>

#include "common/sampler.h"

bool loop_init(struct loop *loop, const struct spec *spec, bool shared_memory)
{
    loop->pool.shared = loop->share_pool.shared = shared_memory;
    loop->progress.loss = NAN;
    if (!pool_take(&loop->pool, sizeof(struct beacon), &loop->beacon, &loop->error))
        return false;
    memset(span_bytes(loop->beacon), 0, sizeof(struct beacon));
    return layout_init(&loop->layout, spec) && accumulator_init(&loop->accumulator, &loop->layout);
}

/* Shows in the beacon what the caller is about to do. */
static enum loop_turn shine(const struct loop *loop, enum loop_turn turn)
{
    struct beacon *beacon = (void *)span_bytes(loop->beacon);
    atomic_store_explicit(&beacon->step,
                          loop->phase == PHASE_BETWEEN ? 0 : loop->progress.state.step + 1,
                          memory_order_relaxed);
    /* A stream's slot has no samples that a crash could be blamed on. */
    atomic_store_explicit(&beacon->slot,
                          turn == TURN_SLOT && !loop->layout.spec->stream ? loop->slot + 1 : 0,
                          memory_order_relaxed);
    return turn;
}

static void tell(struct loop *loop, struct message message)
{
    outbox_send(&loop->outbox, TO_BROKER, 0, &message);
}

static void drop_part(struct loop *loop, struct contribution *part)
{
    DL_DELETE(loop->parts, part);
    contribution_free(part);
}

/* A contribution is reused only on the state that it was computed on. */
static void forget_step(struct loop *loop)
{
    accumulator_discard(&loop->accumulator);
    while (loop->parts != NULL)
        drop_part(loop, loop->parts);
    loop->assign.slots = (struct cover){0};
}

static void drop_totals(struct loop *loop)
{
    span_drop(&loop->totals.data);
    span_drop(&loop->totals.rows);
}

void loop_clear(struct loop *loop)
{
    forget_step(loop);
    drop_totals(loop);
    loop_close_map(loop);
    span_drop(&loop->beacon);
    messages_clear(&loop->inbox);
    outbox_clear(&loop->outbox);
    incoming_clear(&loop->incoming);
    accumulator_clear(&loop->accumulator);
    layout_clear(&loop->layout);
    pool_clear(&loop->pool);
    pool_clear(&loop->share_pool);
}

static void consume(struct loop *loop)
{
    struct message *first = loop->inbox;
    DL_DELETE(loop->inbox, first);
    message_unref(first);
}

enum loop_turn loop_broken(struct loop *loop, const char *what)
{
    error_set(&loop->error, "the broker sent %s; this is a fault in Paceline", what);
    return TURN_BROKEN;
}

static enum loop_turn starved(struct loop *loop)
{
    loop->out_of_memory = true;
    return TURN_BROKEN;
}

static void arrive(struct loop *loop, struct state_name state)
{
    loop->progress.state = state;
    tell(loop, (struct message){MSG_PROGRESS, .progress = loop->progress});
}

bool loop_save(struct loop *loop, struct state *state)
{
    struct check_part parts[MAX_CHECK_PARTS];
    struct message answer = {MSG_CHECK, .check = {loop->progress.state, .parts = parts}};
    if (loop->inbox->type == MSG_SAVE)
        answer = (struct message){MSG_SNAPSHOT, .snapshot = loop->inbox->save};
    uint64_t step = loop->progress.state.step;
    uint64_t turn = step == loop->layout.spec->total_steps ? NEVER : step / CHECK_EVERY;
    struct pool *pool = answer.snapshot.save.attempt == 0 ? &loop->pool : &loop->share_pool;
    if (answer.type == MSG_CHECK
            ? !state_digest(state, turn, &answer.check, &loop->error)
            : !state_snapshot(state, answer.snapshot.share, answer.snapshot.shares, pool,
                              &answer.data, &loop->error))
        return false;
    tell(loop, answer);
    span_drop(&answer.data);
    consume(loop);
    return true;
}

void loop_loaded(struct loop *loop)
{
    incoming_clear(&loop->incoming);
    loop->loading = false;
    loop->progress.loss = NAN;
    arrive(loop, loop->arriving);
}

enum loop_turn loop_take_end(struct loop *loop, const struct end *end)
{
    if (loop->end == NULL)
        tell(loop, (struct message){MSG_LEAVE, .leave.away = true});
    loop->end = end;
    return TURN_END;
}

/* SAVE, CHECK and END are obeyed in either loop. END stays in the inbox, to be the answer from now
 * on. */
static enum loop_turn obey_in_place(struct loop *loop, const struct message *message)
{
    if (message->type == MSG_END)
        return loop_take_end(loop, &message->end);
    if (message->type == MSG_CHECK)
        return TURN_SAVE;
    if (message->type != MSG_SAVE)
        return loop_broken(loop, "a message that is not for workers");
    if (!names_equal(message->save.save.state, loop->progress.state) ||
        message->save.share >= message->save.shares || message->save.shares > MAX_SHARES)
        return loop_broken(loop, "an order to save a state that this worker does not have");
    return TURN_SAVE;
}

static bool take_share(struct loop *loop, const struct message *message)
{
    const struct load *load = &message->load;
    loop->arriving = load->name;
    if (load->shares == 0) {
        loop_loaded(loop);
        return true;
    }
    loop->loading = load->share + 1 == load->shares;
    return incoming_add(&loop->incoming, message->data, loop->loading, &loop->error);
}

static void finish_step(struct loop *loop)
{
    if (loop->totals.data.buffer != NULL)
        arrive(loop, loop->arriving);
    drop_totals(loop);
    loop->phase = PHASE_BETWEEN;
}

/* The beacon stays as it is: a program that fails in a slot may leave on its way out. */
void loop_leave(struct loop *loop, bool applied)
{
    if (loop->map.open)
        loop_close_map(loop);
    if (loop->phase == PHASE_APPLY && (applied || loop->totals.data.buffer == NULL))
        finish_step(loop);
    accumulator_discard(&loop->accumulator);
    loop->unfinished |= loop->phase != PHASE_BETWEEN;
    loop->phase = PHASE_BETWEEN;
    loop->away = true;
    tell(loop, (struct message){MSG_LEAVE, .leave.away = true});
}

/* A worker that was held up may have slots in a step that the others have since completed. */
static enum loop_turn begin_step(struct loop *loop)
{
    const struct message *message;
    loop->replaying = loop->totals.data.buffer != NULL;
    DL_FOREACH (loop->inbox, message) {
        loop->replaying |= message->type == MSG_RESULT;
        if (message->type == MSG_ASSIGN) {
            loop->assign.leader = message->assign.leader;
            loop->assign.shares = message->assign.shares;
        }
    }
    loop->assign.leader &= !loop->replaying;
    loop->phase = PHASE_INNER;
    loop->unfinished = false;
    return TURN_STEP;
}

/* The answer to a map that was given up can still come. */
static const struct message *next_command(struct loop *loop)
{
    while (loop->inbox != NULL && loop->inbox->type == MSG_MAP_ANSWER)
        consume(loop);
    return loop->inbox;
}

static enum loop_turn next_step(struct loop *loop)
{
    if (loop->phase == PHASE_APPLY)
        finish_step(loop);
    if (loop->away && loop->end == NULL)
        tell(loop, (struct message){MSG_LEAVE, .leave.away = false});
    loop->away = false;
    if (loop->unfinished)
        return begin_step(loop);
    for (const struct message *message; !loop->loading && (message = next_command(loop)) != NULL;) {
        bool is_assignment = message->type == MSG_ASSIGN;
        if (message->type == MSG_RESULT ||
            (is_assignment && !loop->dry && !stop_forbids(loop->stop, &message->assign)))
            return begin_step(loop);
        if (!is_assignment && message->type != MSG_LOAD)
            return obey_in_place(loop, message);
        if (!is_assignment && !take_share(loop, message))
            return TURN_BROKEN;
        consume(loop);
    }
    return loop->loading ? TURN_LOAD : TURN_WAIT;
}

enum loop_turn loop_next_step(struct loop *loop)
{
    return shine(loop, next_step(loop));
}

void loop_run_dry(struct loop *loop)
{
    if (!loop->dry)
        tell(loop, (struct message){.type = MSG_DRY});
    loop->dry = true;
    loop->unfinished = loop->unfinished && loop->totals.data.buffer != NULL;
}

void loop_stop(struct loop *loop)
{
    bool in_step = loop->phase != PHASE_BETWEEN || loop->unfinished;
    if (loop->stop.at == 0 && !loop_step_is_discarded(loop))
        loop->stop.at = loop->progress.state.step + in_step;
    tell(loop, (struct message){MSG_STOP, .stop = loop->stop});
}

void loop_depart(struct loop *loop)
{
    loop_leave(loop, false);
    loop->departing = true;
    tell(loop, (struct message){MSG_RETIRE, .retire.for_good = true});
    tell(loop, (struct message){MSG_LEAVE, .leave.away = false});
}

/* The state stays as it is, so whatever was sent for a later one is void. */
enum loop_turn loop_next_farewell(struct loop *loop)
{
    if (loop->loading)
        return TURN_GONE;
    for (const struct message *message; (message = next_command(loop)) != NULL; consume(loop)) {
        if (message->type == MSG_SAVE &&
            names_equal(message->save.save.state, loop->progress.state))
            return obey_in_place(loop, message);
        if (message->type == MSG_LOAD || message->type == MSG_END)
            return TURN_GONE;
    }
    return TURN_WAIT;
}

static int by_slots(const struct contribution *a, const struct contribution *b)
{
    return a->slots.begin < b->slots.begin ? -1 : 1;
}

/* Adds up whole subtrees as soon as they are complete, so few contributions are held at once. */
static bool join_subtrees(struct loop *loop)
{
    uint32_t slots = spec_slots(loop->layout.spec);
    for (struct contribution *left = loop->parts; left != NULL && left->next != NULL;) {
        struct contribution *right = left->next;
        if (left->delivered != 0 || right->delivered != 0 ||
            !covers_are_siblings(left->slots, right->slots, slots)) {
            left = right;
            continue;
        }
        if (!contribution_absorb(&loop->layout, left, right, &loop->pool, &loop->error))
            return false;
        drop_part(loop, right);
        left = loop->parts;
    }
    return true;
}

static bool close_open(struct loop *loop)
{
    if (loop->accumulator.open == NULL)
        return true;
    struct contribution *part = accumulator_close(&loop->accumulator, &loop->pool, &loop->error);
    if (part == NULL)
        return false;
    DL_INSERT_INORDER(loop->parts, part, by_slots);
    return !loop->assign.exact || join_subtrees(loop);
}

/* A contribution is reused under a new plan only whole, and only if its slots are all still ours.
 */
static bool take_assignment(struct loop *loop, const struct assign *assign)
{
    struct contribution *part;
    struct contribution *following;
    if (!close_open(loop))
        return false;
    DL_FOREACH_SAFE (loop->parts, part, following) {
        if (loop->layout.spec->stream)
            part->slots = assign->slots;
        if (!cover_contains(assign->slots, part->slots))
            drop_part(loop, part);
    }
    loop->assign = *assign;
    return true;
}

static enum loop_turn take_result(struct loop *loop, const struct message *message)
{
    struct totals totals = {message->data, message->rows};
    if (!names_equal(message->result.parent, loop->progress.state) ||
        !totals_fit(&loop->layout, totals))
        return loop_broken(loop, "a result that does not follow this worker's state");
    loop->totals = (struct totals){span_ref(totals.data), span_ref(totals.rows)};
    loop->arriving = message->result.name;
    double weight = totals_tally(&loop->layout, totals, TALLY_WEIGHT);
    loop->progress.loss =
        weight > 0 ? totals_tally(&loop->layout, totals, TALLY_LOSS) / weight : NAN;
    consume(loop);
    return TURN_RESULT;
}

/* The first of our slots that no contribution covers, or the end of them. */
static uint32_t first_missing_slot(const struct loop *loop)
{
    const struct contribution *open = loop->accumulator.open;
    const struct contribution *part;
    uint32_t slot = open == NULL ? loop->assign.slots.begin : open->slots.end;
    DL_FOREACH (loop->parts, part)
        if (part->slots.begin == slot)
            slot = part->slots.end;
    return slot;
}

static void deliver(struct loop *loop)
{
    struct contribution *part;
    DL_FOREACH (loop->parts, part) {
        if (part->delivered == loop->assign.plan)
            continue;
        part->delivered = loop->assign.plan;
        tell(loop, (struct message){
                       MSG_CONTRIBUTE,
                       .contribute = {loop->progress.state, loop->assign.plan, part->slots},
                       .data = part->data,
                       .rows = part->rows,
                   });
    }
}

static enum loop_turn work(struct loop *loop)
{
    while (!loop->dry) {
        const struct contribution *open = loop->accumulator.open;
        loop->slot = first_missing_slot(loop);
        bool done = loop->slot >= loop->assign.slots.end;
        bool extends = open != NULL && open->slots.end == loop->slot && !loop->assign.exact;
        if ((done || !extends) && !close_open(loop))
            return starved(loop);
        if (done) {
            deliver(loop);
            return TURN_WAIT;
        }
        if (!accumulator_begin_slot(&loop->accumulator, loop->slot, &loop->pool, &loop->error))
            return starved(loop);
        bool stream = loop->layout.spec->stream;
        if (stream)
            loop->accumulator.open->slots = loop->assign.slots;
        if (stream || sampler_count(loop->layout.spec, loop->progress.state.step, loop->slot) > 0)
            return TURN_SLOT;
    }
    return TURN_WAIT;
}

/* Once the weights are spoilt every slot is, so it is said ever more rarely. */
static void tell_if_not_finite(struct loop *loop)
{
    const struct segment *segment = loop->accumulator.not_finite;
    if (segment == NULL)
        return;
    loop->accumulator.not_finite = NULL;
    if (__builtin_popcountll(++loop->not_finite) == 1)
        tell(loop,
             (struct message){MSG_NOT_FINITE,
                              .not_finite = {{true, true, loop->progress.state.step, loop->slot},
                                             (uint32_t)(segment - loop->layout.spec->segments),
                                             loop->not_finite}});
}

static enum loop_turn next_slot(struct loop *loop)
{
    tell_if_not_finite(loop);
    if (loop->totals.data.buffer != NULL) {
        /* The maps of a step that is offered again are the same maps. */
        loop->map.key = (struct map_key){0};
        loop->phase = PHASE_APPLY;
        return TURN_RESULT;
    }
    for (const struct message *message; (message = next_command(loop)) != NULL;) {
        if (message->type == MSG_RESULT || message->type == MSG_LOAD ||
            (message->type == MSG_END && message->end.ending == END_COMPLETE)) {
            loop->counted = message->type == MSG_RESULT && loop->parts != NULL &&
                            loop->parts->delivered == message->result.name.plan;
            forget_step(loop);
            loop->phase = PHASE_APPLY;
            return message->type == MSG_RESULT ? take_result(loop, message) : TURN_RESULT;
        }
        if (message->type != MSG_ASSIGN)
            return obey_in_place(loop, message);
        if (!names_equal(message->assign.state, loop->progress.state) ||
            message->assign.slots.end > spec_slots(loop->layout.spec))
            return loop_broken(loop, "slots of a step that this worker is not in");
        if (!take_assignment(loop, &message->assign))
            return starved(loop);
        consume(loop);
    }
    return work(loop);
}

enum loop_turn loop_next_slot(struct loop *loop)
{
    return shine(loop, next_slot(loop));
}
