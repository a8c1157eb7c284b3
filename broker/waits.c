/* Who waits for whom: for the status, and to find two ranks that wait for each other, as when one
 * sends and the other sums.
 *
 * A stuck rank's broker asks the brokers of those that it waits for. Letters keep their order, so
 * each side judges with all of the other's calls in hand, and a slow link cannot mislead it. */
#include <string.h>
#include <utlist.h>

#include "broker/world.h"

enum {
    ASK_MS = 200,
    /* A peer that has not taken this many letters is asked nothing more. */
    MOST_UNANSWERED = 4096,
    /* Shorter waits are what any operation takes. */
    SHOWN_FROM_MS = HEARTBEAT_MS,
    NAMES_SHOWN = 4,
};

/* A task, with either its operation or its half. */
struct pending {
    struct team *team;
    const struct task *task;
    const struct call *call;
    const struct operation *operation;
    const struct half *half;
};

/* Whether it cannot end until that member makes a call, or leaves. */
static bool awaits(const struct pending *pending, uint32_t member)
{
    const struct half *half = pending->half;
    if (member == NO_MEMBER || pending->team->members[member].left)
        return false;
    if (half == NULL)
        return !pending->operation->parts[member].called;
    if (half->call.peer == ANY_RANK)
        return pending->team->members_count == 2 && member != half->member;
    return !half->matched && half->call.peer == member;
}

static bool awaits_rank(const struct pending *pending, uint32_t rank)
{
    return pending->team != NULL && awaits(pending, team_member_of(pending->team, rank));
}

/* Among a worker's tasks, for the one of this number, or with ANY_TASK for the oldest. */
struct query {
    const struct worker *worker;
    uint64_t id;
    uint32_t rank;
    struct pending found; /* It has no team if there is none. */
    uint32_t awaiting;    /* Of the tasks that fit, how many await that rank. */
};

static void consider(struct query *query, struct pending one)
{
    if (one.task->worker != query->worker || one.task->link != query->worker->ranked.link ||
        (query->id != ANY_TASK && one.task->id != query->id))
        return;
    query->awaiting += awaits_rank(&one, query->rank);
    if (query->found.task == NULL || one.task->id < query->found.task->id)
        query->found = one;
}

static struct query find(const struct broker *broker, struct query query)
{
    struct team *team;
    const struct operation *operation;
    const struct half *half;
    DL_FOREACH (broker->world->teams, team) {
        uint32_t member = team_member_of(team, world_rank_of(broker, query.worker));
        if (member == NO_MEMBER || team->failure != NULL)
            continue;
        DL_FOREACH (team->operations, operation) {
            const struct part *part = &operation->parts[member];
            consider(&query, (struct pending){team, &part->task, &part->call, operation});
        }
        DL_FOREACH (team->sends, half)
            consider(&query, (struct pending){team, &half->task, &half->call, NULL, half});
        DL_FOREACH (team->receives, half)
            consider(&query, (struct pending){team, &half->task, &half->call, NULL, half});
    }
    return query;
}

static struct pending find_task(const struct broker *broker, const struct worker *worker,
                                uint64_t id)
{
    return find(broker, (struct query){worker, id, ANY_RANK}).found;
}

/* The task that it is stuck in. It has no team unless only that rank can set the worker free. */
static struct pending find_stuck(const struct broker *broker, const struct worker *worker,
                                 uint32_t rank)
{
    uint64_t id = worker->ranked.stuck_in;
    if (id == 0)
        return (struct pending){0};
    struct query query = find(broker, (struct query){worker, id, rank});
    return query.awaiting == (id == ANY_TASK ? MAX_TASKS : 1) ? query.found : (struct pending){0};
}

static struct error describe_stuck(const struct worker *worker, const struct pending *pending)
{
    struct error text;
    error_set(&text, "%s", call_describe(pending->call, ANY_RANK).text);
    if (worker->ranked.stuck_in == ANY_TASK)
        error_set(&text, "%s and has the %d tasks in flight that a rank may have", text.text,
                  MAX_TASKS);
    return text;
}

static struct error name_awaited(const struct broker *broker, const struct pending *pending)
{
    struct error names = {""};
    uint32_t count = 0;
    for (uint32_t member = 0; member < pending->team->members_count; member++)
        if (awaits(pending, member) && count++ < NAMES_SHOWN)
            error_set(&names, "%s%s%s", names.text, count > 1 ? ", " : "",
                      world_name(broker->world, pending->team->members[member].rank).text);
    if (count > NAMES_SHOWN)
        error_set(&names, "%s and %u more", names.text, count - NAMES_SHOWN);
    if (count == 0 && pending->call->peer == ANY_RANK)
        error_set(&names, "any rank");
    return names;
}

struct group_wait waits_describe(const struct broker *broker, const struct worker *worker,
                                 struct arena *arena)
{
    struct pending pending = worker->ranked.tasks == 0 || broker->world == NULL
                                 ? (struct pending){0}
                                 : find_task(broker, worker, ANY_TASK);
    if (pending.team == NULL || broker->now_ms - pending.task->since_ms < SHOWN_FROM_MS)
        return (struct group_wait){0};
    struct error names = name_awaited(broker, &pending);
    struct error operation;
    error_set(&operation, "%s", call_describe(pending.call, ANY_RANK).text);
    if (pending.operation != NULL)
        error_set(&operation, "operation %" PRIu64 ", %s", pending.operation->sequence,
                  operation.text);
    return (struct group_wait){arena_text(arena, operation.text, strlen(operation.text)),
                               arena_text(arena, names.text, strlen(names.text)),
                               broker->now_ms - pending.task->since_ms};
}

static void send_after_calls(struct broker *broker, uint32_t box, struct letter letter)
{
    struct team *team;
    DL_FOREACH (broker->world->teams, team)
        collective_tell_calls(broker, team);
    if (broker->world->post.boxes[box].letters_count < MOST_UNANSWERED)
        post_send(&broker->world->post, box, letter);
}

/* A broker accepts offers for a worker that is stuck, so the question says how many it had. */
void waits_advance(struct broker *broker, struct worker *worker)
{
    struct ranked *ranked = &worker->ranked;
    if (ranked->stuck_in == 0 || !broker_is_due(broker, ranked->ask_at_ms))
        return;
    ranked->ask_at_ms = broker->now_ms + ASK_MS;
    struct pending pending = find_task(broker, worker, ranked->stuck_in);
    if (pending.team == NULL) {
        ranked->stuck_in = 0;
        return;
    }
    EACH (node, pending.team, nodes) {
        bool awaited = false;
        for (uint32_t member = 0; member < pending.team->members_count; member++)
            awaited |= pending.team->members[member].box == node->box && awaits(&pending, member);
        if (awaited)
            send_after_calls(broker, node->box,
                             (struct letter){.kind = LETTER_STUCK,
                                             .sequence = ranked->stuck_in,
                                             .from = world_rank_of(broker, worker),
                                             .offset = ranked->accepts});
    }
}

static void on_question(struct broker *broker, uint32_t box, struct letter letter)
{
    EACH (worker, broker, workers) {
        struct pending pending = find_stuck(broker, worker, letter.from);
        if (pending.team == NULL)
            continue;
        struct error call = describe_stuck(worker, &pending);
        letter.kind = LETTER_STUCK_TOO;
        letter.team = pending.team->id;
        letter.to = world_rank_of(broker, worker);
        letter.text = call.text;
        send_after_calls(broker, box, letter);
    }
}

static void on_answer(struct broker *broker, const struct worker *worker,
                      const struct letter *letter)
{
    struct pending pending = find_stuck(broker, worker, letter->to);
    struct team *theirs = world_team(broker->world, letter->team);
    struct error reason;
    if (worker->ranked.stuck_in != letter->sequence || worker->ranked.accepts != letter->offset ||
        pending.team == NULL || theirs == NULL || theirs->failure != NULL)
        return;
    error_set(&reason,
              "the ranks disagree, and wait for each other: rank %u (%s) called %s, but rank %u "
              "(%s) called %s%s; make matching calls, in the same order on every rank",
              letter->from, worker->name, describe_stuck(worker, &pending).text, letter->to,
              world_name(broker->world, letter->to).text, letter->text,
              theirs == pending.team ? "" : " in another group");
    team_fail(broker, pending.team, reason.text);
    team_fail(broker, theirs, reason.text);
}

void waits_on_letter(struct broker *broker, uint32_t box, const struct letter *letter)
{
    if (letter->kind == LETTER_STUCK) {
        on_question(broker, box, *letter);
        return;
    }
    EACH (worker, broker, workers)
        if (world_rank_of(broker, worker) == letter->from)
            on_answer(broker, worker, letter);
}
