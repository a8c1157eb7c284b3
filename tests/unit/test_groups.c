/* Whole brokers, whose ranks make random calls in two groups, on a network that loses, repeats and
 * reorders. Plans change, rank tables come late, and ranks leave or disagree. */
#include <utlist.h>

#include "broker/broker.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "tests/unit/suites.h"

enum { NODES = 4, RANKS = 2 * NODES, GROUPS = 2, CALLS = 60, MOST_TURNS = 400000 };

/* What all members call. In a send, `peer` sends to the next member. */
struct line {
    uint32_t group;
    struct call call;
};

struct rank {
    uint32_t node, worker;
    uint32_t places[GROUPS]; /* Among the members, or RANKS. */
    bool started, exited;
    uint32_t next, end; /* Lines. */
    bool pending[CALLS];
    uint64_t called_at_ms[CALLS];
    uint32_t pending_count;
    uint32_t stuck_in; /* One more than a line that it waits for, or 0. */
};

static struct {
    struct chance chance;
    uint32_t trouble;
    uint64_t now_ms;
    struct broker *brokers[NODES];
    struct outbox outboxes[NODES];
    struct rank_table_node table_nodes[NODES];
    uint32_t nodes, plan;
    struct rank ranks[RANKS];
    uint32_t ranks_count;
    uint64_t members[GROUPS][RANKS];
    uint32_t sizes[GROUPS];
    struct line lines[CALLS];
    uint32_t odd_rank, odd_line; /* Has another type there, unless that is CALLS. */
    uint32_t disagreements;
    uint64_t differ_since_ms; /* When that line had been called in both ways. */
    bool called[2];
    struct message *network;
} job;

static uint32_t value_of(uint32_t line, uint32_t member, uint64_t index)
{
    return (uint32_t)(index * 2654435761U + (uint64_t)member * 40503 + line) * 2246822519U;
}

static uint64_t share(const struct line *line, uint32_t giver, uint32_t taker)
{
    return line->call.count * ((giver + 2 * taker) % 3);
}

static bool has_left_by(uint32_t number, uint32_t member)
{
    return job.ranks[job.members[job.lines[number].group][member]].end <= number;
}

static bool is_doomed(uint32_t number, uint32_t member)
{
    const struct call *call = &job.lines[number].call;
    uint32_t size = job.sizes[job.lines[number].group];
    bool doomed = false;
    if (call->verb == VERB_SEND)
        return has_left_by(number, member == call->peer ? (member + 1) % size : call->peer);
    bool rooted = call->verb != VERB_ALLREDUCE && call->verb != VERB_REDUCE_SCATTER &&
                  call->verb != VERB_BARRIER;
    bool needs_all = call->op == REDUCE_MAX || call->verb == VERB_ALLGATHER ||
                     call->verb == VERB_GATHER || call->verb == VERB_ALLTOALL;
    for (uint32_t other = 0; other < size; other++)
        doomed |= has_left_by(number, other) && (needs_all || (rooted && other == call->peer));
    return doomed;
}

static uint32_t wanted(uint32_t number, uint32_t member, uint64_t index)
{
    const struct line *line = &job.lines[number];
    const struct call *call = &line->call;
    uint32_t total = 0;
    if (call->verb == VERB_REDUCE_SCATTER || call->verb == VERB_SCATTER)
        index += member * call->count;
    if (call->verb == VERB_ALLGATHER || call->verb == VERB_GATHER)
        return value_of(number, (uint32_t)(index / call->count), index % call->count);
    if (call->verb == VERB_ALLTOALL) {
        uint32_t giver = 0;
        for (; index >= share(line, giver, member); giver++)
            index -= share(line, giver, member);
        for (uint32_t before = 0; before < member; before++)
            index += share(line, giver, before);
        return value_of(number, giver, index);
    }
    if (!call_is_reduction(call))
        return value_of(number, call->peer, index);
    for (uint32_t other = 0; other < job.sizes[line->group]; other++) {
        uint32_t one = has_left_by(number, other) ? 0 : value_of(number, other, index);
        total = call->op == REDUCE_MAX ? (uint32_t)max_u64(total, one) : total + one;
    }
    return total;
}

/* False if the member has no part in it. The lists last until the next call. */
static bool call_for(uint32_t number, uint32_t member, struct call *call)
{
    static uint64_t lists[2][RANKS];
    const struct line *line = &job.lines[number];
    uint32_t size = job.sizes[line->group];
    *call = line->call;
    if (call->verb == VERB_ALLTOALL)
        *call = (struct call){VERB_ALLTOALL, call->dtype, .gives = lists[0], lists[1], size, size};
    for (uint32_t other = 0; other < size; other++) {
        lists[0][other] = share(line, member, other);
        lists[1][other] = share(line, other, member);
    }
    if (member == RANKS || call->verb != VERB_SEND)
        return member != RANKS;
    uint32_t taker = call->peer + 1 < size ? call->peer + 1 : 0;
    call->verb = member == taker ? VERB_RECEIVE : VERB_SEND;
    call->peer = member == taker ? call->peer : taker;
    return size > 1 && (member == taker || member == line->call.peer);
}

static void on_done(struct rank *rank, const struct message *message)
{
    uint32_t number = (uint32_t)message->done.task - 1;
    uint32_t group = job.lines[number].group;
    uint32_t member = rank->places[group];
    struct call call;
    ck_assert(rank->pending[number] && call_for(number, member, &call));
    rank->pending[number] = false;
    rank->pending_count--;
    rank->stuck_in *= rank->stuck_in != number + 1;
    if (strstr(message->done.error, "disagree") != NULL) {
        ck_assert_msg(job.odd_line < CALLS && group == 0, "%s", message->done.error);
        if (job.trouble == 0)
            ck_assert_uint_lt(job.now_ms - max_u64(job.differ_since_ms, rank->called_at_ms[number]),
                              1000);
        job.disagreements++;
        return;
    }
    ck_assert_msg(group != 0 || number < job.odd_line || call_is_for_pair(&call),
                  "operation %u has ended, though the calls differ", number);
    ck_assert_msg(text_is_set(message->done.error) == is_doomed(number, member), "line %u: \"%s\"",
                  number, message->done.error);
    if (text_is_set(message->done.error))
        return;
    const uint32_t *result = (const void *)span_bytes(message->data);
    ck_assert_uint_eq(message->data.size, call_result_size(&call, member, job.sizes[group]));
    for (uint64_t i = 0; i < message->data.size / sizeof *result; i++)
        if (result[i] != wanted(number, member, i))
            ck_abort_msg("element %" PRIu64 " of line %u is wrong", i, number);
}

static void transmit(const struct action *action)
{
    struct error error;
    if (chance_percent(&job.chance, job.trouble))
        return;
    for (int copies = 1 + chance_percent(&job.chance, job.trouble); copies > 0; copies--) {
        struct message *message = or_abort(action_message(action, &error));
        /* Until it is delivered, the job id carries the address. */
        message->envelope.job_id = action->target;
        if (chance_percent(&job.chance, job.trouble))
            DL_PREPEND(job.network, message);
        else
            DL_APPEND(job.network, message);
    }
}

static void step(uint32_t node, struct broker_event event)
{
    struct rank *first = &job.ranks[job.table_nodes[node].ranks.begin];
    struct error error;
    event.now_ms = job.now_ms;
    event.role = CHANNEL_GROUP;
    broker_step(job.brokers[node], &event);
    for (struct action *action; (action = outbox_take(&job.outboxes[node])) != NULL;
         action_free(action)) {
        if (action->kind == TO_PEER)
            transmit(action);
        if (action->kind == DO_START_WORKER)
            first[action->target].started = true;
        if (action->kind != TO_WORKER)
            continue;
        struct message *message = or_abort(action_message(action, &error));
        on_done(&first[action->target / CHANNEL_ROLES], message);
        message_unref(message);
    }
}

static void tell(uint32_t node, struct broker_event event, struct message message)
{
    struct outbox wire = {0};
    struct error error;
    message.envelope.job_id = 1;
    outbox_send(&wire, TO_BROKER, 0, &message);
    event.message = or_abort(action_message(or_abort(wire.actions), &error));
    step(node, event);
    message_unref(event.message);
    outbox_clear(&wire);
}

static void say(const struct rank *rank, struct message message)
{
    tell(rank->node, (struct broker_event){ON_WORKER_MESSAGE, .worker = rank->worker}, message);
}

static void send_heartbeat_reply(uint32_t node, bool with_rank_table)
{
    struct plan_node nodes[NODES];
    struct plan_worker workers[2] = {0};
    struct heartbeat_reply reply = {.fence = job.plan};
    if (with_rank_table) {
        reply.ranking = (struct ranking){job.table_nodes[node].ranks, job.ranks_count};
        reply.rank_table =
            (struct rank_table){0, job.ranks_count, .nodes = job.table_nodes, job.nodes};
    }
    for (uint32_t i = 0; i < job.nodes; i++)
        nodes[i] = (struct plan_node){
            .incarnation = i + 1, .workers = workers, range_length(job.table_nodes[i].ranks)};
    tell(node, (struct broker_event){ON_COORD_MESSAGE},
         (struct message){MSG_HEARTBEAT_REPLY, .heartbeat_reply = reply});
    tell(node, (struct broker_event){ON_COORD_MESSAGE},
         (struct message){MSG_PLAN, .plan = {job.plan, .nodes = nodes, job.nodes}});
}

static void submit(struct rank *rank, uint32_t number)
{
    uint32_t group = job.lines[number].group;
    uint32_t member = rank->places[group];
    struct call call;
    if (!call_for(number, member, &call))
        return;
    if (number == job.odd_line && rank == &job.ranks[job.odd_rank])
        call.dtype = DTYPE_I32;
    if (number == job.odd_line && !job.called[call.dtype == DTYPE_I32]) {
        job.called[call.dtype == DTYPE_I32] = true;
        job.differ_since_ms = job.now_ms;
    }
    rank->called_at_ms[number] = job.now_ms;
    size_t size = call_input_size(&call, member, job.sizes[group]);
    struct span input = {or_abort(buffer_new_private(size)), 0, size};
    for (size_t i = 0; i < size / sizeof(uint32_t); i++)
        ((uint32_t *)(void *)input.buffer->bytes)[i] = value_of(number, member, i);
    rank->pending[number] = true;
    rank->pending_count++;
    say(rank, (struct message){MSG_SUBMIT, .submit = {group + 1, number + 1, call}, .data = input});
    span_drop(&input);
    /* Waiting for a call as soon as it is made can never be a deadlock, as all keep one order. */
    if (rank->pending[number] && chance_percent(&job.chance, job.trouble * 4)) {
        rank->stuck_in = number + 1;
        say(rank, (struct message){MSG_STUCK, .stuck = {number + 1}});
    }
}

static void act(struct rank *rank)
{
    if (!rank->started || rank->exited || rank->stuck_in != 0)
        return;
    if (rank->next == 0 && rank->end > 0) {
        say(rank, (struct message){MSG_HELLO, .hello.role = CHANNEL_GROUP});
        for (uint32_t i = 0; i < GROUPS; i++)
            if (rank->places[i] != RANKS)
                say(rank, (struct message){MSG_OPEN, .open = {i + 1, job.ranks_count,
                                                              job.members[i], job.sizes[i]}});
    }
    if (rank->next < rank->end) {
        submit(rank, rank->next++);
    } else if (rank->pending_count == 0) {
        rank->exited = true;
        if (chance_percent(&job.chance, 50))
            say(rank, (struct message){MSG_CLOSE, .close = {1}});
        step(rank->node, (struct broker_event){ON_CHANNEL_CLOSED, .worker = rank->worker});
        step(rank->node, (struct broker_event){ON_WORKER_EXITED, .worker = rank->worker});
    }
}

static void draw_ranks(struct reducer *reducer)
{
    job.nodes = chance_in(&job.chance, 1, NODES);
    for (uint32_t node = 0; node < job.nodes; node++) {
        uint32_t workers = chance_in(&job.chance, 1, 2);
        job.table_nodes[node] = (struct rank_table_node){
            "n", "", node + 1, {job.ranks_count, job.ranks_count + workers}};
        job.brokers[node] = broker_new(
            &(struct broker_config){"n", "", node + 1, .workers = workers, .reducer = reducer},
            &job.outboxes[node]);
        for (uint32_t i = 0; i < workers; i++) {
            job.members[0][job.ranks_count] = job.ranks_count;
            job.ranks[job.ranks_count] =
                (struct rank){node, i, {job.ranks_count, RANKS}, .end = CALLS};
            job.ranks_count++;
        }
    }
    job.sizes[0] = job.ranks_count;
    for (uint32_t i = 0; i < job.ranks_count; i++) {
        struct rank *rank = &job.ranks[chance_in(&job.chance, 0, job.ranks_count - 1)];
        if (rank->places[1] == RANKS)
            job.members[1][rank->places[1] = job.sizes[1]++] = (uint64_t)(rank - job.ranks);
    }
}

static void draw_lines(bool mostly_sums)
{
    for (struct line *line = job.lines; line < job.lines + CALLS; line++) {
        enum verb verb = chance_in(&job.chance, 0, mostly_sums ? VERB_BROADCAST : VERB_SEND);
        bool rooted = verb == VERB_REDUCE || verb == VERB_BROADCAST || verb == VERB_GATHER ||
                      verb == VERB_SCATTER || verb == VERB_SEND;
        line->group = !mostly_sums && chance_percent(&job.chance, 40);
        line->call = (struct call){verb, DTYPE_U32};
        if (call_is_reduction(&line->call) && chance_percent(&job.chance, 30))
            line->call.op = REDUCE_MAX;
        if (verb != VERB_BARRIER)
            line->call.count =
                chance_in(&job.chance, 0, chance_percent(&job.chance, 3) ? 400000 : 4);
        line->call.peer = rooted ? chance_in(&job.chance, 0, job.sizes[line->group] - 1) : 0;
    }
}

static void draw_mishap(int kind)
{
    job.odd_line = CALLS;
    job.odd_rank = chance_in(&job.chance, 0, job.ranks_count - 1);
    for (uint32_t i = 0; kind == 1 && i < job.ranks_count; i++)
        if (chance_percent(&job.chance, 40))
            job.ranks[i].end = chance_in(&job.chance, 0, 3) * CALLS / 4;
    for (uint32_t i = CALLS / 2; kind == 2 && job.ranks_count > 1 && i < CALLS; i++)
        if (job.odd_line == CALLS && job.lines[i].group == 0 &&
            job.lines[i].call.verb < VERB_BARRIER)
            job.odd_line = i;
}

static void take_turn(void)
{
    uint32_t node = chance_in(&job.chance, 0, job.nodes - 1);
    job.plan += chance_in(&job.chance, 0, 2000) < job.trouble;
    if (chance_percent(&job.chance, 5))
        send_heartbeat_reply(node, chance_percent(&job.chance, 30));
    act(&job.ranks[chance_in(&job.chance, 0, job.ranks_count - 1)]);
    for (uint32_t i = chance_in(&job.chance, 0, 6); i > 0 && job.network != NULL; i--) {
        struct message *message = job.network;
        uint32_t to = (uint32_t)message->envelope.job_id - 1;
        DL_DELETE(job.network, message);
        message->envelope.job_id = 1;
        step(to, (struct broker_event){ON_PEER_MESSAGE, .message = message});
        message_unref(message);
    }
    step(node, (struct broker_event){ON_TIME});
}

START_TEST(each_call_ends_once_with_the_right_result_or_the_right_error)
{
    struct reducer reducer = reducer_inline();
    memset(&job, 0, sizeof job);
    job.chance = (struct chance){(uint64_t)_i};
    job.trouble = (uint32_t)_i / 3 % 3 * 5;
    job.plan = 1;
    draw_ranks(&reducer);
    draw_lines(_i % 4 == 0);
    draw_mishap(_i % 3);
    for (uint32_t exited = 0; exited < job.ranks_count; job.now_ms++) {
        if (job.now_ms == MOST_TURNS)
            ck_abort_msg("rank %u hangs", exited);
        take_turn();
        exited += job.ranks[exited].exited;
    }
    ck_assert(job.odd_line == CALLS || job.disagreements >= job.ranks_count);
    messages_clear(&job.network);
    for (uint32_t node = 0; node < job.nodes; node++) {
        broker_free(job.brokers[node]);
        outbox_clear(&job.outboxes[node]);
    }
}
END_TEST

void add_groups_tests(TCase *tests)
{
    const char *seeds = getenv("TEST_GROUP_SEEDS");
    tcase_add_loop_test(tests, each_call_ends_once_with_the_right_result_or_the_right_error, 0,
                        seeds == NULL ? 108 : (int)strtol(seeds, NULL, 10));
}
