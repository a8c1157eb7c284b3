/* Comms on a network that loses, repeats and reorders, with several allreduces in flight. */
#include <math.h>
#include <utlist.h>

#include "broker/allreduce/allreduce.h"
#include "broker/allreduce/retransmit.h"
#include "broker/transport/link.h"
#include "common/util/xalloc.h"
#include "tests/unit/suites.h"

enum { NODES = 4, RANKS = 2 * NODES, EXCHANGES = 6, MOST_TURNS = 100000 };

struct party {
    struct outbox outbox;
    struct links links;
    struct pool results, scratch;
    struct comm *comm;
    uint32_t started, done;
    bool last_heard_a_sum;
};

struct cluster {
    struct chance chance;
    struct party members[NODES];
    uint32_t members_count;
    uint32_t counts[EXCHANGES];
    struct message *network;
    uint32_t trouble;
};

static float value_of(uint32_t rank, uint64_t sequence, size_t index)
{
    return (float)((1U << rank) * (1 + (index + sequence) % 97));
}

static struct span contribution(struct cluster *cluster, uint32_t rank, uint32_t sequence)
{
    size_t size = cluster->counts[sequence] * sizeof(float);
    struct buffer *host = or_abort(buffer_new_private(size));
    for (size_t i = 0; i < cluster->counts[sequence]; i++)
        ((float *)(void *)host->bytes)[i] = value_of(rank, sequence, i);
    return (struct span){host, 0, size};
}

static void contribute(struct cluster *cluster, uint32_t node, struct range slots)
{
    uint32_t sequence = cluster->members[node].started++;
    struct table table = {&(struct region){cluster->counts[sequence] * sizeof(float)}, 1};
    for (uint32_t rank = slots.begin; rank < slots.end; rank++) {
        struct input input = {{rank, rank + 1}, contribution(cluster, rank, sequence)};
        ck_assert(comm_contribute(cluster->members[node].comm, sequence, &table, &input));
        ck_assert(!comm_contribute(cluster->members[node].comm, sequence, &table, &input));
        span_drop(&input.data);
    }
}

static void transmit(struct cluster *cluster, const struct action *action)
{
    struct error error;
    if (action->kind != TO_PEER || chance_percent(&cluster->chance, cluster->trouble))
        return;
    for (int copies = 1 + chance_percent(&cluster->chance, cluster->trouble); copies > 0;
         copies--) {
        struct message *message = or_abort(action_message(action, &error));
        /* The job id is of no use here, so it carries the address. */
        message->envelope.job_id = action->target;
        if (chance_percent(&cluster->chance, cluster->trouble))
            DL_PREPEND(cluster->network, message);
        else
            DL_APPEND(cluster->network, message);
    }
}

static void deliver_one(struct cluster *cluster)
{
    struct message *message = cluster->network;
    DL_DELETE(cluster->network, message);
    struct party *to = &cluster->members[message->envelope.job_id - 1];
    if (links_receive(&to->links, links_find(&to->links, message->envelope.sender), message))
        comm_rewind(to->comm, message->envelope.sender);
    if (message->type == MSG_PART || message->type == MSG_SUM)
        comm_receive(to->comm, message);
    to->last_heard_a_sum = message->type == MSG_SUM;
    message_unref(message);
}

static void advance(struct cluster *cluster, struct party *member, uint32_t ranks, uint64_t now_ms)
{
    comm_advance(member->comm);
    member->links.self.at_us = (int64_t)now_ms * 1000;
    links_advance(&member->links, now_ms);
    EACH (link, &member->links, items)
        ck_assert_uint_lt(capacity_in_flight(&link->capacity),
                          capacity_window(&link->capacity) + 2 * MIB);
    for (struct action *action; (action = outbox_take(&member->outbox)) != NULL;
         action_free(action))
        transmit(cluster, action);
    for (struct allreduce_result outcome; comm_take(member->comm, &outcome);
         span_drop(&outcome.data)) {
        const float *sum = (const void *)span_bytes(outcome.data);
        ck_assert_uint_eq(member->done & 1U << outcome.sequence, 0);
        ck_assert_uint_eq(outcome.data.size, cluster->counts[outcome.sequence] * sizeof *sum);
        for (size_t i = 0; i < cluster->counts[outcome.sequence]; i++)
            if (sum[i] != value_of(0, outcome.sequence, i) * (float)((1U << ranks) - 1))
                ck_abort_msg("element %zu of exchange %" PRIu64 " is wrong", i, outcome.sequence);
        member->done |= 1U << outcome.sequence;
    }
}

START_TEST(each_slot_counts_once_in_each_exchange)
{
    struct cluster cluster = {.chance = {(uint64_t)_i}, .trouble = (uint32_t)_i % 3 * 5};
    struct reducer reducer = reducer_inline();
    struct comm_member seats[NODES];
    struct plan_node nodes[NODES];
    uint32_t count = cluster.members_count = chance_in(&cluster.chance, 1, NODES);
    uint32_t ranks = 0;
    for (uint32_t i = 0; i < EXCHANGES; i++)
        cluster.counts[i] = chance_in(&cluster.chance, 0, i % 3 == 0 ? 3000000 : 3);
    for (uint32_t i = 0; i < count; i++) {
        seats[i] = (struct comm_member){
            i + 1, {ranks, ranks + chance_in(&cluster.chance, 1, 2)}, true, true};
        nodes[i] = (struct plan_node){.incarnation = i + 1};
        ranks = seats[i].slots.end;
    }
    EACH (member, &cluster, members) {
        member->links =
            (struct links){&member->outbox, {.sender = (uint64_t)(member - cluster.members) + 1}};
        links_follow(&member->links, &(struct plan){.nodes = nodes, .nodes_count = count}, 0);
        member->comm = comm_new(&(struct comm_config){
            .members = seats,
            .members_count = count,
            .slots = ranks,
            .exact = _i % 2 == 0,
            .resources = {&member->links, &member->results, &member->scratch, &reducer}});
    }
    for (uint32_t turn = 1, finished = 0; finished < count; turn++) {
        uint32_t node = chance_in(&cluster.chance, 0, count - 1);
        struct party *member = &cluster.members[node];
        bool was_finished = member->done == (1U << EXCHANGES) - 1;
        ck_assert_uint_lt(turn, MOST_TURNS);
        if (member->started < EXCHANGES && chance_percent(&cluster.chance, 30))
            contribute(&cluster, node, seats[node].slots);
        for (int i = 0; i < 8 && cluster.network != NULL; i++)
            deliver_one(&cluster);
        advance(&cluster, member, ranks, turn);
        finished += !was_finished && member->done == (1U << EXCHANGES) - 1;
    }
    messages_clear(&cluster.network);
    EACH (member, &cluster, members) {
        comm_free(member->comm);
        links_clear(&member->links);
        pool_clear(&member->results);
        pool_clear(&member->scratch);
    }
}
END_TEST

static uint32_t parts_sent(struct party *member)
{
    struct error error;
    uint32_t count = 0;
    comm_advance(member->comm);
    for (struct action *action; (action = outbox_take(&member->outbox)) != NULL;
         action_free(action)) {
        struct message *message = action->kind == TO_PEER ? action_message(action, &error) : NULL;
        count += message != NULL && message->type == MSG_PART;
        message_unref(message);
    }
    return count;
}

START_TEST(a_promised_chunk_leaves_before_the_next_has_come)
{
    struct party member = {.links = {&member.outbox, {.sender = 1}}};
    struct reducer reducer = reducer_inline();
    struct table table = {&(struct region){4 * MIB}, 1};
    struct plan_node nodes[] = {{.incarnation = 1}, {.incarnation = 2}};
    const struct comm_member seats[] = {{1, {0, 1}, true, true}, {2, {1, 2}, true, true}};
    struct range own = seats[0].slots;
    links_follow(&member.links, &(struct plan){.nodes = nodes, .nodes_count = 2}, 0);
    member.comm = comm_new(&(struct comm_config){
        .members = seats,
        .members_count = 2,
        .slots = 2,
        .table = &table,
        .resources = {&member.links, &member.results, &member.scratch, &reducer}});
    struct span chunk = {or_abort(buffer_new_private(MIB)), 0,
                         comm_chunk_size(member.comm, 4 * MIB)};
    ck_assert(!comm_add_input_chunk(member.comm, 0, own, 1, chunk));
    comm_announce_input(member.comm, 0, &(struct input){own});
    ck_assert_uint_eq(parts_sent(&member), 0);
    for (uint32_t index = 1; index < 4; index += 2) {
        ck_assert(!comm_add_input_chunk(member.comm, 0, own, index, span_slice(chunk, 0, 64)));
        ck_assert(comm_add_input_chunk(member.comm, 0, own, index, chunk));
        ck_assert(!comm_add_input_chunk(member.comm, 0, own, index, chunk));
        ck_assert_uint_eq(parts_sent(&member), 1);
    }
    ck_assert(!comm_add_input_chunk(member.comm, 0, own, 4, chunk));
    span_drop(&chunk);
    comm_free(member.comm);
    links_clear(&member.links);
    pool_clear(&member.results);
}
END_TEST

/* Two members with one slot each, in a comm with a table. */
static void pair_up(struct cluster *cluster, const struct table *table, struct reducer *reducer,
                    enum wire_type wire)
{
    static struct plan_node nodes[] = {{.incarnation = 1}, {.incarnation = 2}};
    const struct comm_member seats[] = {{1, {0, 1}, true, true}, {2, {1, 2}, true, true}};
    cluster->members_count = 2;
    EACH (member, cluster, members) {
        member->links =
            (struct links){&member->outbox, {.sender = (uint64_t)(member - cluster->members) + 1}};
        links_follow(&member->links, &(struct plan){.nodes = nodes, .nodes_count = 2}, 0);
        member->comm = comm_new(
            &(struct comm_config){.members = seats,
                                  .members_count = 2,
                                  .slots = 2,
                                  .table = table,
                                  .resources = {&member->links, &member->results, &member->scratch,
                                                reducer, wire, 64 * KIB}});
    }
}

/* Returns the bytes that were sent until nothing more could be. */
static uint64_t run_dry(struct cluster *cluster)
{
    uint64_t bytes = 0;
    for (int turn = 0; turn < 20; turn++) {
        EACH (member, cluster, members) {
            comm_advance(member->comm);
            for (struct action *action; (action = outbox_take(&member->outbox)) != NULL;
                 action_free(action)) {
                bytes += action->data.size;
                transmit(cluster, action);
            }
        }
        while (cluster->network != NULL)
            deliver_one(cluster);
    }
    return bytes;
}

/* Returns the result, which must be the same on both. */
static struct span part_ways(struct cluster *cluster)
{
    struct allreduce_result outcomes[2];
    for (int i = 0; i < 2; i++) {
        struct party *member = &cluster->members[i];
        ck_assert(comm_take(member->comm, &outcomes[i]));
        comm_free(member->comm);
        links_clear(&member->links);
        pool_clear(&member->results);
        pool_clear(&member->scratch);
    }
    ck_assert(memcmp(span_bytes(outcomes[0].data), span_bytes(outcomes[1].data),
                     outcomes[0].data.size) == 0);
    span_drop(&outcomes[1].data);
    return outcomes[0].data;
}

START_TEST(early_sends_leave_early_and_again_only_if_withdrawn)
{
    const bool withdrawn = _i == 1;
    const uint64_t early = MIB / 2 - 128 * KIB;
    struct cluster cluster = {.counts = {MIB / sizeof(float)}};
    struct table table = {&(struct region){MIB}, 1};
    struct reducer reducer = reducer_inline();
    struct input inputs[2];
    pair_up(&cluster, &table, &reducer, false);
    for (uint32_t i = 0; i < 2; i++) {
        inputs[i] = (struct input){{i, i + 1}, contribution(&cluster, i, 0), .early_send = 7};
        const struct byte_range ranges[] = {{100, MIB / 2}, {0, 100}};
        ck_assert(!comm_send_early(cluster.members[i].comm, 0, &inputs[i],
                                   &(struct byte_range){MIB, 1}, 1));
        ck_assert(comm_send_early(cluster.members[i].comm, 0, &inputs[i], ranges, 2));
    }
    ck_assert_uint_eq(run_dry(&cluster), 2 * early);
    float *late = (float *)(void *)(span_bytes(inputs[1].data) + MIB / 4);
    *late += (float)withdrawn;
    inputs[1].early_send = withdrawn ? 0 : 7;
    for (uint32_t i = 0; i < 2; i++) {
        ck_assert(comm_contribute(cluster.members[i].comm, 0, &table, &inputs[i]));
        ck_assert(!comm_send_early(cluster.members[i].comm, 0, &inputs[i], NULL, 0));
    }
    uint64_t rest = run_dry(&cluster);
    ck_assert(withdrawn ? rest >= 2 * MIB : rest == 2 * (MIB - early));
    struct span result = part_ways(&cluster);
    const float *sum = (const void *)span_bytes(result);
    for (size_t i = 0; i < cluster.counts[0]; i++)
        if (sum[i] != 3 * value_of(0, 0, i) + (float)(withdrawn && i == MIB / 16))
            ck_abort_msg("element %zu is wrong", i);
    span_drop(&result);
    span_drop(&inputs[0].data);
    span_drop(&inputs[1].data);
}
END_TEST

START_TEST(rounding_halves_what_the_table_allows_and_leaves_the_rest_alone)
{
    struct cluster cluster = {.counts = {MIB / sizeof(float)}};
    struct table table = {&(struct region){MIB}, 1, .roundable_bytes = MIB / 2 + 192};
    struct reducer reducer = reducer_inline();
    pair_up(&cluster, &table, &reducer, true);
    for (uint32_t i = 0; i < 2; i++) {
        struct input input = {{i, i + 1}, contribution(&cluster, i, 0)};
        for (size_t k = 0; k < cluster.counts[0]; k++)
            ((float *)(void *)span_bytes(input.data))[k] += 0x1p-12F;
        ck_assert(comm_contribute(cluster.members[i].comm, 0, &table, &input));
        span_drop(&input.data);
    }
    ck_assert_uint_eq(run_dry(&cluster), 2 * MIB - table.roundable_bytes);
    struct span result = part_ways(&cluster);
    const float *sum = (const void *)span_bytes(result);
    for (size_t i = 0; i < cluster.counts[0]; i++) {
        float exact = 3 * value_of(0, 0, i) + 0x1p-11F;
        if (fabsf(sum[i] - exact) > (i < table.roundable_bytes / sizeof(float) ? exact / 128 : 0))
            ck_abort_msg("element %zu is %g, and should be %g", i, sum[i], exact);
    }
    span_drop(&result);
}
END_TEST

START_TEST(the_later_node_ends_with_sums_which_need_no_answer)
{
    struct cluster cluster = {.counts = {4 * MIB / sizeof(float)}};
    struct table table = {&(struct region){4 * MIB}, 1};
    struct reducer reducer = reducer_inline();
    pair_up(&cluster, &table, &reducer, false);
    for (uint32_t i = 0; i < 2; i++) {
        contribute(&cluster, i, (struct range){i, i + 1});
        run_dry(&cluster);
    }
    ck_assert(cluster.members[0].last_heard_a_sum);
    struct span result = part_ways(&cluster);
    span_drop(&result);
}
END_TEST

void add_allreduce_tests(TCase *tests)
{
    tcase_add_test(tests, the_later_node_ends_with_sums_which_need_no_answer);
    tcase_add_loop_test(tests, early_sends_leave_early_and_again_only_if_withdrawn, 0, 2);
    tcase_add_test(tests, rounding_halves_what_the_table_allows_and_leaves_the_rest_alone);
    tcase_add_test(tests, a_promised_chunk_leaves_before_the_next_has_come);
    tcase_add_loop_test(tests, each_slot_counts_once_in_each_exchange, 0, 24);
}
