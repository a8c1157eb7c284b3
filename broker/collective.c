/* Operations of a whole team. None ends before all calls are known to agree. A reduction is one
 * exchange, which starts before that so that agreeing costs no time. A move is parcels. */
#include <stdlib.h>
#include <utlist.h>

#include "broker/world.h"
#include "common/must.h"

/* A node's calls of one operation travel together, unless they are further apart than this. */
enum { TELL_MS = 100 };

/* A smaller sum gains nothing from rounding, and is more likely of counts than of gradients. */
#define COARSE_FROM (64 * KIB)

static const struct call *call_of(const struct operation *operation)
{
    return &operation->parts[operation->first].call;
}

static struct operation *find(const struct team *team, uint64_t sequence)
{
    struct operation *operation;
    DL_SEARCH_SCALAR(team->operations, operation, sequence, sequence);
    return operation;
}

static struct operation *begin(struct team *team, uint32_t member, const struct call *call)
{
    struct operation *operation = must_alloc(1, sizeof *operation);
    bool sums = call_is_reduction(call) && call->count > 0;
    *operation =
        (struct operation){.sequence = team->operations_made++,
                           .exchange = sums ? team->exchanges_made++ : NEVER,
                           .first = member,
                           .parts = must_alloc(team->members_count, sizeof *operation->parts)};
    DL_APPEND(team->operations, operation);
    return operation;
}

/* Only an all-to-all can agree with one call and not with another. */
static void compare(struct broker *broker, struct team *team, const struct operation *operation,
                    uint32_t member)
{
    const struct call *call = &operation->parts[member].call;
    for (uint32_t other = 0; other < team->members_count; other++) {
        const struct part *part = &operation->parts[other];
        if (!part->called || (other != operation->first && call->verb != VERB_ALLTOALL) ||
            calls_agree(call, member, &part->call, other))
            continue;
        struct error what;
        error_set(&what, "operation %" PRIu64, operation->sequence);
        team_fail_on_disagreement(broker, team, what.text, &(struct member_call){member, *call},
                                  &(struct member_call){other, part->call});
        return;
    }
}

/* It is the member's next. NULL if it had left, so that the operation has gone on without it. */
static struct part *record(struct broker *broker, struct team *team, uint32_t member,
                           const struct call *call)
{
    if (team->members[member].left)
        return NULL;
    struct operation *operation = find(team, team->members[member].calls++);
    if (operation == NULL)
        operation = begin(team, member, call);
    struct part *part = &operation->parts[member];
    part->called = true;
    part->call = *call;
    part->call.gives = must_copy(call->gives, call->gives_count, sizeof *call->gives);
    part->call.takes = must_copy(call->takes, call->takes_count, sizeof *call->takes);
    compare(broker, team, operation, member);
    return part;
}

void collective_submit(struct broker *broker, struct team *team, uint32_t member,
                       const struct message *message, struct task task)
{
    struct part *part = record(broker, team, member, &message->submit.call);
    if (part == NULL) {
        task_fail(broker, &task, "this rank has left the group");
        return;
    }
    part->task = task;
    part->input = span_ref(message->data);
    team->tell_at_ms = min_u64(team->tell_at_ms, broker->now_ms + TELL_MS);
}

void collective_on_calls(struct broker *broker, struct team *team, uint32_t box,
                         const struct letter *letter)
{
    struct error ignored;
    group_hear_floor(team->exchange, broker->world->post.boxes[box].peer, letter->floor);
    EACH (one, letter, calls)
        if (one->member < team->members_count && team->members[one->member].box == box &&
            team->members[one->member].calls == letter->sequence && !call_is_for_pair(&one->call) &&
            call_check(&one->call, one->member, team->members_count, &ignored))
            record(broker, team, one->member, &one->call);
}

static void tell(struct broker *broker, const struct team *team, struct operation *operation)
{
    struct letter letter = {.kind = LETTER_CALLS,
                            .sequence = operation->sequence,
                            .floor = group_floor(team->exchange)};
    EACH (local, team, locals) {
        struct part *part = &operation->parts[*local];
        if (part->called && !part->told)
            *APPEND(&letter, calls) = (struct member_call){*local, part->call};
        part->told = part->called;
    }
    if (letter.calls_count > 0)
        team_tell(broker, team, letter, false);
    free(letter.calls);
}

void collective_tell_calls(struct broker *broker, struct team *team)
{
    struct operation *operation;
    DL_FOREACH (team->operations, operation)
        tell(broker, team, operation);
    team->tell_at_ms = NEVER;
}

static bool is_awaited(const struct team *team, const struct operation *operation, uint32_t member)
{
    return !operation->parts[member].called && !team->members[member].left;
}

static bool awaits_locals(const struct team *team, const struct operation *operation)
{
    EACH (local, team, locals)
        if (is_awaited(team, operation, *local))
            return true;
    return false;
}

static bool awaits_anyone(const struct team *team, const struct operation *operation)
{
    for (uint32_t member = 0; member < team->members_count; member++)
        if (is_awaited(team, operation, member))
            return true;
    return false;
}

/* Also where zeros give a wrong result, which nobody then gets: the exchanges after it go on. */
static void contribute(struct broker *broker, struct team *team, struct operation *operation)
{
    const struct call *call = call_of(operation);
    struct lane lane = {call_input_size(call, 0, team->members_count), call->dtype, call->op};
    bool coarse = lane.dtype == DTYPE_F32 && lane.op == REDUCE_SUM && lane.size >= COARSE_FROM;
    struct table table = {&lane, 1, .coarse = coarse ? lane.size : 0};
    EACH (local, team, locals) {
        struct part *part = &operation->parts[*local];
        uint32_t slot = team->members[*local].slot;
        if (part->contributed || is_awaited(team, operation, *local))
            continue;
        if (!part->called)
            part->input = (struct span){buffer_new_zeros(lane.size), 0, lane.size};
        if (!group_contribute(team->exchange, operation->exchange, &table,
                              &(struct input){{slot, slot + 1}, part->input}))
            team_fail(broker, team, "a broker has no memory for a sum; free some");
        part->contributed = true;
        span_drop(&part->input);
    }
}

static void ship(struct broker *broker, const struct team *team, struct operation *operation,
                 uint32_t from)
{
    struct part *giver = &operation->parts[from];
    bool *served = must_alloc(broker->world->post.boxes_count, sizeof *served);
    for (uint32_t to = 0; to < team->members_count; to++) {
        uint32_t box = team->members[to].box;
        if (!operation->parts[to].called || served[box])
            continue;
        struct route route = call_route(&giver->call, from, &operation->parts[to].call, to);
        if (route.size == 0)
            continue;
        post_ship(&broker->world->post, box,
                  (struct letter){.kind = LETTER_DATA,
                                  .team = team->id,
                                  .sequence = operation->sequence,
                                  .from = from,
                                  .to = to,
                                  .offset = route.to_offset},
                  span_slice(giver->input, route.from_offset, route.size));
        giver->parcels++;
        served[box] = call_has_one_result(&giver->call);
    }
    free(served);
    span_drop(&giver->input);
}

/* Its own broker says so, and once, whatever the groups. */
static void warn_of_absence(struct broker *broker, const struct teammate *member)
{
    if (!member->worker->ranked.missed)
        report_note(broker, EVENT_WARNING, member->worker,
                    "rank %u (%s) has exited or closed its group, and the others go on without "
                    "it: it counts as zero in their sums",
                    member->rank, member->worker->name);
    member->worker->ranked.missed = true;
}

static void settle(struct broker *broker, const struct team *team, struct operation *operation)
{
    const struct call *call = call_of(operation);
    operation->settled = true;
    for (uint32_t member = 0; member < team->members_count; member++) {
        if (operation->parts[member].called || call_can_spare(call, member))
            continue;
        operation->error = must_format("%s", team_explain_absence(broker, team, call, member).text);
        return;
    }
    EACH (local, team, locals) {
        if (!operation->parts[*local].called)
            warn_of_absence(broker, &team->members[*local]);
        else if (!call_is_reduction(call))
            ship(broker, team, operation, *local);
    }
}

static struct inbox *inbox_of(struct operation *operation, uint32_t member)
{
    const struct call *call = call_of(operation);
    return call_is_reduction(call) || call_has_one_result(call) ? &operation->inbox
                                                                : &operation->parts[member].inbox;
}

void collective_on_data(struct broker *broker, struct team *team, const struct letter *letter,
                        struct span data)
{
    struct operation *operation = find(team, letter->sequence);
    if (operation != NULL && operation->parts[letter->to].called &&
        !call_is_reduction(call_of(operation)))
        team_fill(
            broker, team, inbox_of(operation, letter->to),
            call_result_size(&operation->parts[letter->to].call, letter->to, team->members_count),
            letter->offset, data);
}

void collective_on_confirmed(struct team *team, const struct letter *label)
{
    struct operation *operation = find(team, label->sequence);
    if (operation != NULL)
        operation->parts[label->from].parcels--;
}

static bool lacks_sum(const struct operation *operation)
{
    return operation->exchange != NEVER && operation->inbox.data.buffer == NULL;
}

/* False unless the member has nothing more to wait for. */
static bool answer(struct broker *broker, const struct team *team, struct operation *operation,
                   uint32_t member)
{
    struct part *part = &operation->parts[member];
    if (operation->error != NULL)
        task_fail(broker, &part->task, operation->error);
    if (part->task.worker == NULL)
        return true;
    const struct inbox *inbox = inbox_of(operation, member);
    uint64_t size = call_result_size(&part->call, member, team->members_count);
    if (lacks_sum(operation) || part->parcels > 0 || inbox->received < size)
        return false;
    uint64_t offset = part->call.verb == VERB_REDUCE_SCATTER ? member * size : 0;
    task_finish(broker, &part->task,
                size == 0 ? (struct span){0} : span_slice(inbox->data, offset, size), 0);
    return true;
}

static void drop(struct team *team, struct operation *operation)
{
    DL_DELETE(team->operations, operation);
    for (struct part *part = operation->parts; part < operation->parts + team->members_count;
         part++) {
        free(part->call.gives);
        free(part->call.takes);
        span_drop(&part->input);
        span_drop(&part->inbox.data);
    }
    span_drop(&operation->inbox.data);
    free(operation->parts);
    free(operation->error);
    free(operation);
}

void collective_clear(struct broker *broker, struct team *team, const char *reason)
{
    while (team->operations != NULL) {
        EACH (local, team, locals)
            task_fail(broker, &team->operations->parts[*local].task, reason);
        drop(team, team->operations);
    }
}

static void add_up(struct broker *broker, struct team *team)
{
    uint64_t floor = group_floor(team->exchange);
    struct operation *operation;
    DL_FOREACH (team->operations, operation)
        if (lacks_sum(operation) && operation->exchange < floor + EXCHANGES_IN_FLIGHT)
            contribute(broker, team, operation);
    bool more = group_advance(team->exchange);
    if (more ||
        (group_floor(team->exchange) > floor && team->exchanges_made > floor + EXCHANGES_IN_FLIGHT))
        broker->wake_at_ms = broker->now_ms;
    for (struct outcome outcome; group_take(team->exchange, &outcome); span_drop(&outcome.data)) {
        DL_SEARCH_SCALAR(team->operations, operation, exchange, outcome.sequence);
        if (operation != NULL)
            operation->inbox = (struct inbox){span_ref(outcome.data), outcome.data.size};
    }
    if (group_failure(team->exchange) != NULL)
        team_fail(broker, team, group_failure(team->exchange));
}

void collective_advance(struct broker *broker, struct team *team)
{
    struct operation *operation;
    struct operation *following;
    if (broker_is_due(broker, team->tell_at_ms))
        collective_tell_calls(broker, team);
    add_up(broker, team);
    /* Whoever is awaited in one operation is in all later ones. */
    DL_FOREACH_SAFE (team->operations, operation, following) {
        if (team->failure != NULL || awaits_locals(team, operation))
            return;
        tell(broker, team, operation);
        if (!operation->settled && !awaits_anyone(team, operation))
            settle(broker, team, operation);
        bool over = operation->settled && !lacks_sum(operation);
        EACH (local, team, locals)
            over &= operation->settled && answer(broker, team, operation, *local);
        if (over)
            drop(team, operation);
    }
}
