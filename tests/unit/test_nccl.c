/* One broker whose workers have GPUs, driven by hand. */
#include "broker/broker.h"
#include "broker/context.h"
#include "broker/monitor/heartbeat.h"
#include "broker/replica/donor.h"
#include "broker/replica/replica.h"
#include "broker/sync/nccl_comm.h"
#include "broker/sync/nccl_upload.h"
#include "common/util/xalloc.h"
#include "tests/unit/suites.h"

enum { SELF_ID = 1, PEER_ID = 2, EPOCH = 9, WORKERS = 3, PATIENCE_MS = 1000, TICK_MS = 100 };

/* What the broker has last told a worker, or done to it. */
struct seen {
    struct assign assign;
    uint32_t nccl_comm, reductions, saves;
    bool killed;
};

static struct outbox outbox;
static struct broker *broker;
static struct reducer reducer;
static struct spec spec = {.samples = 10, .total_steps = 999, .batch_size = 1, .micro_batch = 1};
static struct region region = {64, DTYPE_F32};
static struct seen seen[WORKERS];
static uint32_t plan_number;
static uint64_t now_ms;
static struct state_version starts[LINEAGE_MAX];
static struct lineage lineage;

static void look_at(struct action *action)
{
    struct error error;
    if (action->kind == DO_KILL_WORKER)
        seen[action->target].killed = true;
    for (uint32_t i = 0; action->kind == TO_WORKER && i < WORKERS; i++) {
        if (action->target != worker_channel(i, CHANNEL_JOB))
            continue;
        struct message *message = or_abort(action_message(action, &error));
        ck_assert_int_ne(message->type, MSG_END);
        if (message->type == MSG_ASSIGN)
            seen[i].assign = message->assign;
        if (message->type == MSG_NCCL_INIT)
            seen[i].nccl_comm = message->nccl_init.nccl_comm;
        seen[i].reductions += message->type == MSG_REDUCE;
        seen[i].saves += message->type == MSG_SAVE || message->type == MSG_DONATE;
        message_unref(message);
    }
}

static void step(struct broker_event event)
{
    event.now_ms = now_ms;
    broker_step(broker, &event);
    for (struct action *action; (action = outbox_take(&outbox)) != NULL; action_free(action))
        look_at(action);
}

static void tell(enum broker_event_kind kind, uint32_t worker, struct message message)
{
    struct outbox wire = {0};
    struct error error;
    message.envelope = (struct envelope){EPOCH, PEER_ID, plan_number};
    outbox_send(&wire, TO_PEER, 0, &message);
    struct message *decoded = or_abort(action_message(or_abort(wire.actions), &error));
    step((struct broker_event){kind, .worker = worker, .message = decoded});
    message_unref(decoded);
    outbox_clear(&wire);
}

static void wait_ms(uint64_t ms)
{
    for (uint64_t until_ms = now_ms + ms; now_ms < until_ms;) {
        now_ms += TICK_MS;
        step((struct broker_event){ON_TIME});
    }
}

static void say(uint32_t worker, enum nccl_event_kind kind)
{
    tell(ON_WORKER_MESSAGE, worker,
         (struct message){MSG_NCCL_EVENT,
                          .nccl_event = {seen[worker].nccl_comm, kind, "a problem"}});
}

/* The workers' slots lie between the edges, and peers have the rest. */
static void change_plan(uint32_t slots, bool exact, const uint32_t edges[WORKERS + 1])
{
    struct state_version base = lineage_at(&lineage, broker->head);
    struct plan_worker workers[WORKERS];
    struct plan_worker others[] = {{.slots = {0, edges[0]}}, {.slots = {edges[WORKERS], slots}}};
    struct plan_node nodes[] = {{"b", "", PEER_ID, true, .workers = others, 1},
                                {"a", "", SELF_ID, true, true, .workers = workers, WORKERS},
                                {"c", "", PEER_ID + 1, true, .workers = others + 1, 1}};
    bool alone = edges[0] == 0;
    lineage_branch(&lineage, base, ++plan_number);
    for (uint32_t i = 0; i < WORKERS; i++)
        workers[i] = (struct plan_worker){1, {edges[i], edges[i + 1]}, .init_source = true};
    tell(ON_COORD_MESSAGE, 0,
         (struct message){MSG_HEARTBEAT_REPLY,
                          .heartbeat_reply = {.fence = plan_number,
                                              .patience_ms = PATIENCE_MS,
                                              .spec_digest = codec_digest(&spec_schema, &spec)}});
    tell(ON_COORD_MESSAGE, 0,
         (struct message){MSG_PLAN,
                          .plan = {plan_number, base, lineage, .stop_at = 999, .save_at = NEVER,
                                   .slots = slots, .exact = exact, .table = {&region, 1},
                                   .nodes = nodes + alone, .nodes_count = alone ? 1 : 3}});
    ck_assert_uint_eq(broker->plan->number, plan_number);
}

static void give_each_a_slot(void)
{
    change_plan(WORKERS, false, (uint32_t[]){0, 1, 2, 3});
}

static void arrive(uint32_t worker)
{
    tell(ON_WORKER_MESSAGE, worker,
         (struct message){MSG_PROGRESS,
                          .progress.state = broker->workers[worker].session.replica.given});
}

/* In the way that it was asked to. */
static void launch(uint32_t worker)
{
    const struct assign *assign = &seen[worker].assign;
    struct contribute what = {assign->state, assign->plan, assign->slots, assign->nccl_comm};
    struct span data = {or_abort(buffer_new_private(region.size)), 0, region.size};
    memset(span_bytes(data), 0, data.size);
    arrive(worker);
    tell(ON_WORKER_MESSAGE, worker,
         assign->nccl_comm != 0
             ? (struct message){MSG_NCCL_READY, .nccl_ready = what}
             : (struct message){MSG_CONTRIBUTE, .contribute = what, .data = data});
    span_drop(&data);
}

static void deliver(uint32_t worker)
{
    launch(worker);
    if (seen[worker].assign.nccl_comm != 0)
        say(worker, NCCL_COMM_COMPUTED);
}

static void take_step_in_shared_memory(uint64_t ms)
{
    uint64_t head = broker->head;
    wait_ms(ms);
    for (uint32_t i = 0; i < WORKERS; i++)
        deliver(i);
    ck_assert_uint_eq(broker->head, head + 1);
}

static void connect_all(void)
{
    say(0, NCCL_COMM_NAMED);
    for (uint32_t i = 0; i < WORKERS; i++)
        say(i, NCCL_COMM_JOINED);
    ck_assert_int_eq(nccl_comm_sum_kind(broker), SUM_NCCL);
}

static void start(void)
{
    reducer = reducer_inline();
    memset(seen, 0, sizeof seen);
    starts[0] = (struct state_version){0, plan_number = 1};
    lineage = (struct lineage){starts, 1};
    now_ms = 1;
    broker = broker_new(
        &(struct broker_config){"a", "", SELF_ID, .workers = WORKERS, .reducer = &reducer},
        &outbox);
    for (uint32_t i = 0; i < WORKERS; i++)
        tell(ON_WORKER_MESSAGE, i,
             (struct message){MSG_HELLO, .hello = {.spec = spec, .on_gpu = true}});
}

static void finish(void)
{
    broker_free(broker);
}

START_TEST(a_sum_that_would_not_fit_on_the_gpus_gets_no_nccl_comm)
{
    change_plan(128, true, (uint32_t[]){65, 86, 107, 107});
    ck_assert_uint_eq(seen[0].nccl_comm, 0);
    change_plan(128, true, (uint32_t[]){64, 80, 96, 96});
    ck_assert_uint_ne(seen[0].nccl_comm, 0);
}
END_TEST

START_TEST(the_member_that_has_not_aborted_is_killed_before_those_that_wait_for_it)
{
    give_each_a_slot();
    connect_all();
    say(0, NCCL_COMM_ABORTING);
    say(2, NCCL_COMM_ABORTING);
    wait_ms(9900);
    ck_assert(!seen[0].killed && !seen[1].killed && !seen[2].killed);
    wait_ms(9900);
    ck_assert(!seen[0].killed && seen[1].killed && !seen[2].killed);
    wait_ms(9900);
    ck_assert(seen[0].killed != seen[2].killed);
    uint32_t last = seen[0].killed ? 2 : 0;
    say(last, NCCL_COMM_ABORTED);
    wait_ms(30000);
    ck_assert(!seen[last].killed);
}
END_TEST

START_TEST(a_member_that_aborts_late_gives_the_others_more_time)
{
    give_each_a_slot();
    connect_all();
    say(0, NCCL_COMM_ABORTING);
    say(2, NCCL_COMM_ABORTING);
    wait_ms(9900);
    say(1, NCCL_COMM_ABORTING);
    wait_ms(9900);
    ck_assert(!seen[0].killed && !seen[1].killed && !seen[2].killed);
}
END_TEST

START_TEST(a_member_that_has_not_begun_to_connect_holds_up_no_abort)
{
    give_each_a_slot();
    say(0, NCCL_COMM_NAMED);
    say(1, NCCL_COMM_JOINING);
    say(0, NCCL_COMM_ABORTING);
    wait_ms(30000);
    ck_assert(seen[0].killed && seen[1].killed && !seen[2].killed);
}
END_TEST

START_TEST(an_nccl_comm_that_forms_between_two_assignments_waits_for_the_next_step)
{
    give_each_a_slot();
    say(0, NCCL_COMM_FAILED);
    for (uint32_t i = 0; i < WORKERS; i++)
        arrive(i);
    /* Worker 2 is given no more results until it has applied some, and only then gets slots. */
    change_plan(WORKERS, false, (uint32_t[]){0, 2, 3, 3});
    for (uint32_t i = 0; i <= RESULT_WINDOW; i++) {
        deliver(0);
        deliver(1);
    }
    give_each_a_slot();
    ck_assert_uint_eq(seen[1].assign.plan, plan_number);
    ck_assert_uint_ne(seen[2].assign.plan, plan_number);
    wait_ms(1000);
    connect_all();
    arrive(2);
    ck_assert_uint_eq(seen[2].assign.plan, plan_number);
    take_step_in_shared_memory(0);
    for (uint32_t i = 0; i < WORKERS; i++)
        ck_assert_uint_eq(seen[i].assign.nccl_comm, seen[0].nccl_comm);
}
END_TEST

START_TEST(a_round_waits_for_a_member_that_is_copying_its_state)
{
    give_each_a_slot();
    connect_all();
    take_step_in_shared_memory(0);
    deliver(0);
    ck_assert(donor_order_copy(broker, 0, 0));
    deliver(1);
    deliver(2);
    ck_assert_uint_eq(seen[0].saves, 1);
    wait_ms(20 * (uint64_t)PATIENCE_MS);
    ck_assert_uint_eq(seen[1].reductions, 0);
    /* If it has frozen there, it must be the one that is benched. */
    ck_assert(heartbeat_liveness(broker, &broker->workers[0]).awaited);
    ck_assert(!heartbeat_liveness(broker, &broker->workers[1]).awaited);
    tell(ON_WORKER_MESSAGE, 0, (struct message){.type = MSG_DONATION});
    ck_assert_uint_eq(seen[1].reductions, 1);
}
END_TEST

START_TEST(the_first_all_gather_has_time_to_connect_although_a_sum_has_finished)
{
    give_each_a_slot();
    connect_all();
    take_step_in_shared_memory(0);
    for (uint32_t i = 0; i < WORKERS; i++)
        deliver(i);
    for (uint32_t i = 0; i < WORKERS; i++)
        say(i, NCCL_COMM_REDUCED);
    ck_assert_uint_eq(broker->head, 2);
    struct result result = {{3, plan_number}, broker->workers[0].session.replica.holds};
    struct span data = {or_abort(buffer_new_private(4 * MIB)), 0, 4 * MIB};
    broker->nccl_comm.copied = result.version;
    nccl_upload_begin(broker, result, data);
    span_drop(&data);
    for (uint32_t i = 0; i < WORKERS; i++)
        say(i, NCCL_COMM_UPLOADED);
    uint32_t events = broker->node_events.items_count;
    wait_ms(9 * (uint64_t)PATIENCE_MS);
    ck_assert_uint_eq(broker->node_events.items_count, events);
    wait_ms(2 * (uint64_t)PATIENCE_MS);
    ck_assert_uint_gt(broker->node_events.items_count, events);
    assert_contains(((struct node_event *)broker->node_events.items[events])->text,
                    "in 10.0 seconds");
}
END_TEST

START_TEST(a_gpu_that_is_still_computing_is_awaited_alone_and_stops_the_sums_deadline)
{
    give_each_a_slot();
    connect_all();
    take_step_in_shared_memory(0);
    uint32_t events = broker->node_events.items_count;
    launch(0);
    deliver(1);
    deliver(2);
    ck_assert_uint_eq(seen[1].reductions, 1);
    wait_ms(20 * (uint64_t)PATIENCE_MS);
    ck_assert(heartbeat_liveness(broker, &broker->workers[0]).awaited);
    ck_assert(!heartbeat_liveness(broker, &broker->workers[1]).awaited);
    say(0, NCCL_COMM_COMPUTED);
    wait_ms(5 * (uint64_t)PATIENCE_MS);
    ck_assert_uint_eq(broker->node_events.items_count, events);
    wait_ms(6 * (uint64_t)PATIENCE_MS);
    assert_contains(((struct node_event *)broker->node_events.items[events])->text,
                    "NCCL has not finished");
}
END_TEST

START_TEST(a_long_step_does_not_use_up_the_time_to_connect)
{
    give_each_a_slot();
    take_step_in_shared_memory(600000);
    for (int i = 0; i < 50; i++)
        take_step_in_shared_memory(1000);
    ck_assert_uint_eq(broker->node_events.items_count, 0);
    connect_all();
}
END_TEST

START_TEST(an_nccl_comm_that_does_not_connect_is_given_up)
{
    give_each_a_slot();
    say(0, NCCL_COMM_NAMED);
    for (int i = 0; i < 59; i++)
        take_step_in_shared_memory(1000);
    ck_assert_uint_eq(broker->node_events.items_count, 0);
    take_step_in_shared_memory(1000);
    wait_ms(TICK_MS);
    ck_assert_uint_eq(broker->node_events.items_count, 1);
    assert_contains(((struct node_event *)broker->node_events.items[0])->text,
                    "NCCL does not connect");
}
END_TEST

void add_nccl_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, start, finish);
    tcase_add_test(tests, a_sum_that_would_not_fit_on_the_gpus_gets_no_nccl_comm);
    tcase_add_test(tests, the_member_that_has_not_aborted_is_killed_before_those_that_wait_for_it);
    tcase_add_test(tests, a_member_that_aborts_late_gives_the_others_more_time);
    tcase_add_test(tests, a_member_that_has_not_begun_to_connect_holds_up_no_abort);
    tcase_add_test(tests, an_nccl_comm_that_forms_between_two_assignments_waits_for_the_next_step);
    tcase_add_test(tests, a_round_waits_for_a_member_that_is_copying_its_state);
    tcase_add_test(tests, the_first_all_gather_has_time_to_connect_although_a_sum_has_finished);
    tcase_add_test(tests,
                   a_gpu_that_is_still_computing_is_awaited_alone_and_stops_the_sums_deadline);
    tcase_add_test(tests, a_long_step_does_not_use_up_the_time_to_connect);
    tcase_add_test(tests, an_nccl_comm_that_does_not_connect_is_given_up);
}
