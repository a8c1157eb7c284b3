/* One broker with one follower, driven by hand. The other node of the plan has the slots. */
#include "broker/broker.h"
#include "broker/replica/result_log.h"
#include "common/util/xalloc.h"
#include "tests/unit/suites.h"

enum { SELF_ID = 1, PEER_ID = 2, EPOCH = 9 };

static struct outbox outbox;
static struct broker *broker;
static struct reducer reducer;
static struct message *last_sent;
static struct spec spec = {.samples = 10, .total_steps = 99, .batch_size = 1, .micro_batch = 1};
static uint32_t plan_number;

static void tell(enum broker_event_kind kind, struct message message)
{
    struct outbox wire = {0};
    struct error error;
    message.envelope = (struct envelope){EPOCH, PEER_ID, plan_number};
    outbox_send(&wire, TO_PEER, 0, &message);
    struct message *decoded = or_abort(action_message(or_abort(wire.actions), &error));
    broker_step(broker, &(struct broker_event){kind, .now_ms = 1, .message = decoded});
    broker_step(broker, &(struct broker_event){ON_TIME, .now_ms = 1});
    message_unref(decoded);
    outbox_clear(&wire);
}

static struct message *unless_routine(struct message *message)
{
    if (message->type != MSG_CREDIT && message->type != MSG_CHECK &&
        !(message->type == MSG_FETCH && message->fetch.done))
        return message;
    message_unref(message);
    return NULL;
}

/* The next message for the worker or the peer, which must be of this type. */
static const struct message *expect(enum message_type type)
{
    struct error error;
    message_unref(last_sent);
    last_sent = NULL;
    for (struct action *action; last_sent == NULL && (action = outbox_take(&outbox)) != NULL;
         action_free(action))
        if (action->kind == TO_WORKER || action->kind == TO_PEER)
            last_sent = unless_routine(action_message(action, &error));
    ck_assert_int_eq(last_sent == NULL ? MSG_COUNT : last_sent->type, type);
    return last_sent;
}

static void change_plan(struct state_version base)
{
    struct state_version starts[] = {{0, 1}, {base.step + 1, ++plan_number}};
    struct plan_node nodes[] = {
        {"a", "", SELF_ID, .workers = &(struct plan_worker){.start = 1}, 1},
        {"b", "", PEER_ID, true, true, .workers = &(struct plan_worker){.slots = {0, 1}}, 1}};
    tell(ON_COORD_MESSAGE,
         (struct message){MSG_HEARTBEAT_REPLY,
                          .heartbeat_reply = {.fence = plan_number,
                                              .ranking = {{0, 1}, 2},
                                              .spec_digest = codec_digest(&spec_schema, &spec)}});
    tell(ON_COORD_MESSAGE, (struct message){MSG_PLAN, .plan = {plan_number,
                                                               base,
                                                               {starts, 2},
                                                               .stop_at = 99,
                                                               .save_at = NEVER,
                                                               .slots = 1,
                                                               .nodes = nodes,
                                                               .nodes_count = 2}});
}

/* Expects a fetch for `step`, and answers it with that state or result, or with a refusal. */
static void answer_fetch(enum blob_kind kind, uint64_t step, enum fragment_status status)
{
    const struct fetch *fetch = &expect(MSG_FETCH)->fetch;
    ck_assert(fetch->kind == kind && fetch->share.save.state.step == step);
    struct span data = {or_abort(buffer_new_private(8)), 0, 8};
    tell(ON_PEER_MESSAGE,
         (struct message){MSG_FRAGMENT, .data = data,
                          .fragment = {fetch->ticket, status, {step, 1}, {step - 1, 1}, 8}});
    span_drop(&data);
}

static void join_at_step_10(void)
{
    reducer = reducer_inline();
    broker = broker_new(
        &(struct broker_config){"a", "", SELF_ID, .workers = 1, .reducer = &reducer}, &outbox);
    tell(ON_WORKER_MESSAGE, (struct message){MSG_HELLO, .hello.spec = spec});
    plan_number = 1;
    change_plan((struct state_version){10, 1});
    answer_fetch(BLOB_STATE, 10, FRAGMENT_DATA);
    ck_assert_uint_eq(expect(MSG_LOAD)->load.version.step, 10);
    tell(ON_WORKER_MESSAGE, (struct message){MSG_PROGRESS, .progress.state = {10, 1}});
}

static void leave(void)
{
    expect(MSG_COUNT);
    broker_free(broker);
}

START_TEST(a_gap_in_every_log_calls_for_a_newer_copy_not_the_old_one)
{
    change_plan((struct state_version){14, 1});
    answer_fetch(BLOB_RESULT, 11, FRAGMENT_DATA);
    ck_assert_uint_eq(expect(MSG_RESULT)->result.version.step, 11);
    tell(ON_WORKER_MESSAGE, (struct message){MSG_PROGRESS, .progress.state = {11, 1}});
    answer_fetch(BLOB_RESULT, 12, FRAGMENT_GONE);
    answer_fetch(BLOB_STATE, 14, FRAGMENT_DATA);
    ck_assert_uint_eq(expect(MSG_LOAD)->load.version.step, 14);
}
END_TEST

START_TEST(a_state_above_the_new_base_is_replaced)
{
    change_plan((struct state_version){9, 1});
    answer_fetch(BLOB_STATE, 9, FRAGMENT_DATA);
    ck_assert_uint_eq(expect(MSG_LOAD)->load.version.step, 9);
}
END_TEST

static uint32_t results_kept(size_t size, uint64_t wanted_after, enum log_readers readers)
{
    struct result_log log = {0};
    for (uint64_t step = 1; step <= 10; step++) {
        result_log_add(&log, (struct result){{step, 1}}, (struct span){.size = size},
                       (struct span){0});
        result_log_trim(&log, wanted_after, readers);
    }
    uint32_t count = log.count;
    ck_assert_ptr_nonnull(result_log_find(&log, 10));
    result_log_clear(&log);
    return count;
}

START_TEST(a_log_of_large_results_keeps_only_what_somebody_may_want)
{
    ck_assert_uint_eq(results_kept(MIB, NEVER, LOG_HOLDERS), 4);
    ck_assert_uint_eq(results_kept(100 * MIB, NEVER, LOG_HOLDERS), 1);
    ck_assert_uint_eq(results_kept(100 * MIB, NEVER, LOG_FOLLOWERS), 2);
    ck_assert_uint_eq(results_kept(100 * MIB, 0, LOG_FOLLOWERS), 4);
    ck_assert_uint_eq(results_kept(MIB, 0, LOG_FOLLOWERS), 10);
    ck_assert_uint_eq(results_kept(MIB, NEVER, LOG_JOINERS), 10);
    ck_assert_uint_eq(results_kept(100 * MIB, NEVER, LOG_JOINERS), 2);
}
END_TEST

/* The driver has reaped it before it tells of its start, and so has no pid to give. */
START_TEST(a_service_that_has_died_at_once_is_asked_nothing)
{
    expect(MSG_COUNT);
    broker_step(broker, &(struct broker_event){.kind = ON_SERVICE_STARTED, .pid = 0});
    for (struct action *action; (action = outbox_take(&outbox)) != NULL; action_free(action))
        ck_assert_int_ne(action->kind, TO_SERVICE);
}
END_TEST

void add_broker_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, join_at_step_10, leave);
    tcase_add_test(tests, a_gap_in_every_log_calls_for_a_newer_copy_not_the_old_one);
    tcase_add_test(tests, a_state_above_the_new_base_is_replaced);
    tcase_add_test(tests, a_service_that_has_died_at_once_is_asked_nothing);
    tcase_add_test(tests, a_log_of_large_results_keeps_only_what_somebody_may_want);
}
