/* The coordinator, driven by hand, with one node of one worker. It starts from a record in which
 * plan 1 ran on that node and saved step 20. */
#include <stdio.h>

#include "common/util/xalloc.h"
#include "coord/coord.h"
#include "coord/integrity/drift.h"
#include "coord/policy/balance.h"
#include "tests/unit/suites.h"

enum { JOB_ID = 9, NODE_ID = 1 << INCARNATION_START_BITS, SHARE_HASH = 5 };

static struct save_id saved = {JOB_ID, 1, {20, 1}};
static struct outbox outbox;
static struct coord *coord;
static struct message *stored, *plan;
static uint32_t fence, heartbeats;
static uint64_t now_ms;
static bool storing, told_full;
static const struct save_id *also_held;

static void keep(struct message **place, struct message *message)
{
    message_unref(*place);
    *place = message_ref(message);
}

static void step(struct coord_event event)
{
    struct error error;
    event.now_ms = now_ms;
    coord_step(coord, &event);
    for (struct action *action; (action = outbox_take(&outbox)) != NULL; action_free(action)) {
        struct message *message = or_abort(action_message(action, &error));
        if (message->type == MSG_RECORD)
            keep(&stored, message);
        if (message->type == MSG_PLAN)
            keep(&plan, message);
        if (message->type == MSG_HEARTBEAT_REPLY) {
            fence = message->heartbeat_reply.fence;
            told_full = message->heartbeat_reply.full;
        }
        storing |= message->type == MSG_RECORD;
        message_unref(message);
    }
}

static void finish_storing(void)
{
    while (storing) {
        storing = false;
        step((struct coord_event){.kind = COORD_STORED});
    }
}

static void hear(const struct message *sent)
{
    struct outbox wire = {0};
    struct error error;
    outbox_send(&wire, TO_COORD, 0, sent);
    struct message *message = or_abort(action_message(or_abort(wire.actions), &error));
    step((struct coord_event){COORD_MESSAGE, .message = message});
    message_unref(message);
    outbox_clear(&wire);
}

/* The node answers the last fence that it has heard of. */
static void send_heartbeat(uint64_t holds_step, bool share_is_damaged)
{
    struct worker_heartbeat worker = {.start = 1, .admitted = true, .holds = {holds_step, 1}};
    struct stored_copy share = {{saved, 0, 1},
                                {.hash = SHARE_HASH},
                                .condition = share_is_damaged ? COPY_DAMAGED : COPY_DURABLE};
    struct stored_copy shares[] = {share, share};
    if (also_held != NULL)
        shares[1].id.save = *also_held;
    struct inventory storage = {&(struct storage_folder){"a"}, 1, shares, 1 + (also_held != NULL),
                                .scanned = true};
    struct fingerprint fingerprint = {{saved.state, CHECK_WHOLE, saved.plan, .holders = 1}};
    hear(&(struct message){MSG_HEARTBEAT,
                           .heartbeat = {++heartbeats, "a", .fenced = fence, .plan = 1,
                                         .workers = &worker, 1, .storages = &storage, 1,
                                         .fingerprints = &fingerprint, 1},
                           .envelope = {JOB_ID, NODE_ID}});
}

/* The coordinator before this one reserved the number 2, and died before it chose a base. */
static void restart_with(uint64_t base_step, uint32_t members)
{
    struct record record = {
        .job_id = JOB_ID,
        .plan = 2,
        .lineage = {(struct state_version[]){{0, 1}, {base_step + 1, 1}}, 2},
        .spec = {.samples = 10, .total_steps = 99, .batch_size = 1, .micro_batch = 1},
        &(struct checkpoint){saved, &(struct share_file){.hash = SHARE_HASH}, 1},
        1,
        (struct member[]){{"a", NODE_ID, true}, {"b", 2 * (uint64_t)NODE_ID}},
        members};
    coord = coord_new(&(struct coord_config){{.min_nodes = 1, .keep = 3}, &record}, &outbox, 0);
    step((struct coord_event){.kind = COORD_TIME});
    send_heartbeat(25, false);
}

static void restart(void)
{
    restart_with(0, 1);
}

static void leave(void)
{
    coord_free(coord);
}

START_TEST(a_restart_changes_the_plan_and_tells_only_what_is_stored)
{
    ck_assert(stored->record.plan == 3 && fence == 0);
    finish_storing();
    ck_assert_uint_eq(fence, 3);
    send_heartbeat(25, false);
    ck_assert_ptr_null(plan);
    finish_storing();
    ck_assert(plan->plan.number == 3 &&
              versions_equal(plan->plan.base, (struct state_version){25, 1}));
    ck_assert_uint_eq(plan->plan.source.shares_count, 0);
}
END_TEST

/* Node b has no slots, but its log may be what leads from step 25 to the last base. */
START_TEST(a_silent_node_is_waited_for_while_the_holder_is_behind_the_last_base)
{
    const uint64_t base_step = _i == 0 ? 25 : 30;
    leave();
    fence = heartbeats = 0;
    restart_with(base_step, 2);
    for (; plan == NULL; now_ms += HEARTBEAT_MS) {
        ck_assert_uint_lt(now_ms, 100000);
        send_heartbeat(25, false);
        finish_storing();
    }
    ck_assert((now_ms > 60000) == (base_step > 25));
}
END_TEST

START_TEST(a_stale_worker_does_not_beat_a_newer_checkpoint)
{
    finish_storing();
    send_heartbeat(15, false);
    finish_storing();
    ck_assert(versions_equal(plan->plan.base, saved.state) &&
              saves_equal(plan->plan.source.id, saved));
}
END_TEST

START_TEST(the_record_of_a_lower_base_withdraws_the_checkpoints_above_it)
{
    finish_storing();
    send_heartbeat(15, true);
    ck_assert_uint_eq(lineage_at(&stored->record.lineage, 16).plan, 3);
    ck_assert_uint_eq(stored->record.checkpoints_count, 0);
    finish_storing();
    ck_assert_uint_eq(plan->plan.base.step, 15);
}
END_TEST

START_TEST(the_plan_changes_when_a_later_save_replaces_the_checkpoint_that_is_being_loaded)
{
    finish_storing();
    send_heartbeat(15, false);
    finish_storing();
    struct save_id first = saved;
    also_held = &first;
    saved.plan = 2;
    send_heartbeat(15, false);
    finish_storing();
    send_heartbeat(15, false);
    finish_storing();
    ck_assert(plan->plan.number == 4 && plan->plan.source.id.plan == 2);
}
END_TEST

/* The outer two are too far apart, but each is within rounding of the middle one. */
START_TEST(replicas_that_all_round_like_the_winner_hold_up_no_save)
{
    struct worker_heartbeat worker = {.start = 1};
    struct fingerprint_part parts[3];
    struct fingerprint prints[3];
    for (uint32_t i = 0; i < 3; i++) {
        parts[i] =
            (struct fingerprint_part){"w", .digest = i, .projection = i * 1.2e-4, .squares = 1};
        prints[i] = (struct fingerprint){{{25, 1}, .holder = i, .holders = 3}, 0, i, &parts[i], 1};
    }
    hear(&(struct message){MSG_HEARTBEAT,
                           .heartbeat = {++heartbeats, "a", .plan = 1, .workers = &worker, 1,
                                         .fingerprints = prints, 3},
                           .envelope = {JOB_ID, NODE_ID}});
    ck_assert(coord->drift.mixed && !drift_doubts(coord, 30));
}
END_TEST

START_TEST(a_node_past_the_limit_is_told_so)
{
    for (uint64_t count = 2; count <= 1025; count++) {
        char name[16];
        snprintf(name, sizeof name, "n%d", (int)count);
        hear(&(struct message){MSG_HEARTBEAT, .heartbeat = {1, name},
                               .envelope = {JOB_ID, count * NODE_ID}});
        ck_assert(told_full == (count > 1024));
    }
}
END_TEST

static void train_until(uint64_t head, uint64_t step_ms)
{
    static uint64_t reached = 25;
    for (uint64_t began_ms = now_ms; reached < head;) {
        now_ms += 100;
        if (now_ms - began_ms >= step_ms) {
            began_ms = now_ms;
            reached++;
        }
        struct worker_heartbeat worker = {.start = 1,
                                          .state = WORKER_TRAINING,
                                          .admitted = true,
                                          .attached = true,
                                          .holds = {reached, 3}};
        hear(&(struct message){MSG_HEARTBEAT,
                               .heartbeat = {++heartbeats, "a", .fenced = fence, .plan = 3,
                                             .head = reached, .head_age_ms = now_ms - began_ms,
                                             .clock_ms = now_ms, .workers = &worker, 1},
                               .envelope = {JOB_ID, NODE_ID}});
        finish_storing();
    }
}

static double lost_seconds(void)
{
    struct arena *arena = or_abort(arena_new());
    struct status status = coord_status(coord, arena);
    ck_assert_double_eq_tol(status.goodput, 1 - status.lost_seconds / status.seconds, 1e-9);
    arena_free(arena);
    return status.lost_seconds;
}

START_TEST(goodput_loses_a_stall_but_not_jitter_or_a_new_pace)
{
    finish_storing();
    send_heartbeat(25, false);
    finish_storing();
    train_until(35, 200);
    double at_first = lost_seconds();
    train_until(36, 600);
    train_until(70, 200);
    ck_assert_double_eq(lost_seconds(), at_first);
    train_until(71, 10200);
    train_until(80, 200);
    ck_assert_double_eq_tol(lost_seconds(), at_first + 10, 0.02);
    train_until(90, 5000);
    double at_new_pace = lost_seconds();
    train_until(98, 5000);
    ck_assert_double_eq(lost_seconds(), at_new_pace);
}
END_TEST

START_TEST(no_slot_could_be_moved_to_end_a_step_sooner)
{
    struct chance chance = {(uint64_t)_i};
    struct allotment allotments[9];
    uint32_t count = chance_in(&chance, 1, COUNT_OF(allotments));
    uint32_t slots = chance_in(&chance, count, _i % 2 == 0 ? 40 : MAX_SLOTS);
    uint64_t dealt = 0;
    uint64_t longest = 0;
    for (uint32_t i = 0; i < count; i++)
        allotments[i].slowness =
            (uint16_t)(_i % 3 == 0 ? USUAL_SLOWNESS
                                   : chance_in(&chance, 1, _i % 3 == 1 ? 400 : UINT16_MAX));
    balance_assign(allotments, count, slots, (struct passes){0});
    for (uint32_t i = 0; i < count; i++) {
        ck_assert_uint_ge(allotments[i].slots, 1);
        ck_assert(_i % 3 != 0 || allotments[i].slots == slots / count + (i < slots % count));
        dealt += allotments[i].slots;
        if (allotments[i].slots > 1)
            longest = max_u64(longest, (uint64_t)allotments[i].slots * allotments[i].slowness);
    }
    ck_assert_uint_eq(dealt, slots);
    for (uint32_t i = 0; i < count; i++)
        ck_assert_uint_ge((uint64_t)(allotments[i].slots + 1) * allotments[i].slowness, longest);
}
END_TEST

START_TEST(a_slow_worker_keeps_two_fine_slots_and_fixed_passes_stay_whole)
{
    struct allotment allotments[] = {{USUAL_SLOWNESS}, {UINT16_MAX}, {USUAL_SLOWNESS}};
    balance_assign(allotments, 3, 30, (struct passes){10});
    ck_assert(allotments[0].slots == 14 && allotments[1].slots == 2 && allotments[2].slots == 14);
    allotments[1].slowness = USUAL_SLOWNESS;
    balance_assign(allotments, 3, 30, (struct passes){4, true});
    ck_assert(allotments[0].slots == 12 && allotments[1].slots == 12 && allotments[2].slots == 6);
}
END_TEST

void add_coord_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, restart, leave);
    tcase_add_test(tests, a_restart_changes_the_plan_and_tells_only_what_is_stored);
    tcase_add_test(tests,
                   the_plan_changes_when_a_later_save_replaces_the_checkpoint_that_is_being_loaded);
    tcase_add_loop_test(tests, a_silent_node_is_waited_for_while_the_holder_is_behind_the_last_base,
                        0, 2);
    tcase_add_test(tests, replicas_that_all_round_like_the_winner_hold_up_no_save);
    tcase_add_test(tests, a_node_past_the_limit_is_told_so);
    tcase_add_loop_test(tests, no_slot_could_be_moved_to_end_a_step_sooner, 0, 30);
    tcase_add_test(tests, a_slow_worker_keeps_two_fine_slots_and_fixed_passes_stay_whole);
    tcase_add_test(tests, goodput_loses_a_stall_but_not_jitter_or_a_new_pace);
    tcase_add_test(tests, a_stale_worker_does_not_beat_a_newer_checkpoint);
    tcase_add_test(tests, the_record_of_a_lower_base_withdraws_the_checkpoints_above_it);
}
