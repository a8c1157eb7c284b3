/* A checkpoint store on a disk that fails, or loses power, at each of its operations in turn. The
 * test stands in for the coordinator: it commits what the store reports as durable. */
#include "checkpoint/format/format.h"
#include "checkpoint/store/store.h"
#include "common/util/xalloc.h"
#include "tests/support/memory_disk.h"
#include "tests/support/snapshot.h"
#include "tests/unit/suites.h"
#include "worker/state/state.h"

enum { JOB = 5, SHARES = 2, VALUES = 9, POWER_CUTS = 3 };

static char *const folders[] = {"store", NULL};
static struct memory_disk disk;
static struct pool pool;
static struct outbox outbox;
static struct store *store;
static struct message *inventory, *store_reply;
static struct state state;
static int64_t values[VALUES];
static struct save_id committed;
static uint32_t attempts;
static struct error error;

/* Whether a live process said that it went well. */
static bool ask(struct message request)
{
    store_handle(store, &request);
    for (struct action *action; (action = outbox_take(&outbox)) != NULL; action_free(action)) {
        struct message *message = or_abort(action_message(action, &error));
        struct message **place = message->type == MSG_INVENTORY ? &inventory : &store_reply;
        message_unref(*place);
        *place = message;
    }
    return store_reply->store_reply.error[0] == '\0' &&
           !(disk.stays_dead && disk.fails_at != 0 && disk.operations >= disk.fails_at);
}

static bool restart(enum storage_kind kind)
{
    if (store != NULL)
        store_free(store);
    store = store_new(&disk.disk, kind, folders, &pool, &outbox);
    return ask((struct message){.type = MSG_STAT_CHECK});
}

static bool write_shares(struct save_id id, uint32_t count)
{
    bool ok = true;
    for (int i = 0; i < VALUES; i++)
        values[i] = (int64_t)id.state.step * 100 + i;
    for (uint32_t share = 0; ok && share < count; share++) {
        struct span data;
        ck_assert(state_snapshot(&state, share, SHARES, &pool, &data, &error));
        ok = ask((struct message){MSG_SNAPSHOT, .snapshot = {id, share, SHARES}, .data = data});
        span_drop(&data);
    }
    return ok;
}

static bool write_manifest(struct save_id id)
{
    struct share_file files[SHARES] = {0};
    EACH (stored_copy, &inventory->inventory, stored_copies)
        if (saves_equal(stored_copy->id.save, id))
            files[stored_copy->id.share] = stored_copy->file;
    return files[0].size != 0 && files[1].size != 0 &&
           ask((struct message){MSG_WRITE_MANIFEST,
                                .manifest_info.checkpoint = {id, files, SHARES}});
}

static bool prune(void)
{
    return ask((struct message){MSG_PRUNE, .prune = {&committed, 1, JOB}});
}

static void save(void)
{
    struct save_id id = {JOB, ++attempts, {committed.state.step + 1, 1}};
    if (!write_shares(id, SHARES) || !write_manifest(id))
        return;
    committed = id;
    prune();
}

/* What a job does after a crash: it looks, prunes, writes a copy again, and makes its next save. */
static void recover(enum storage_kind kind)
{
    if (restart(kind) && prune() && write_shares(committed, 1) && write_manifest(committed))
        save();
}

static bool loads(struct save_id id)
{
    struct incoming incoming = {0};
    bool ok = true;
    for (uint32_t share = 0; ok && share < SHARES; share++)
        ok = ask((struct message){MSG_READ, .read = {id, share, SHARES}}) &&
             store_reply->data.buffer != NULL &&
             incoming_add(&incoming, store_reply->data, share + 1 == SHARES, &error);
    memset(values, 0, sizeof values);
    ok = ok && state_load(&state, &incoming, &error);
    for (int i = 0; ok && i < VALUES; i++)
        ok = values[i] == (int64_t)id.state.step * 100 + i;
    incoming_clear(&incoming);
    return ok;
}

static void begin(enum storage_kind kind)
{
    memory_disk_clear(&disk);
    committed = (struct save_id){0};
    restart(kind);
    save();
}

static void arm(uint64_t operation, bool stays_dead)
{
    disk.fails_at = disk.operations + operation;
    disk.stays_dead = stays_dead;
}

/* Returns whether the operation was reached. */
static bool cut_power_and_check(enum storage_kind kind, struct chance *chance)
{
    bool reached = disk.operations >= disk.fails_at;
    memory_disk_cut_power(&disk, chance);
    restart(kind);
    if (!loads(committed))
        ck_abort_msg("the checkpoint of step %" PRIu64 " is lost", committed.state.step);
    EACH (stored_copy, &inventory->inventory, stored_copies)
        if (stored_copy->condition != COPY_DURABLE)
            ck_abort_msg("%s", stored_copy->flaw);
    return reached;
}

START_TEST(a_fault_at_any_operation_of_a_save_and_of_the_recovery_loses_nothing_committed)
{
    enum storage_kind kind = _i % STORAGE_KINDS;
    bool crashes = _i / STORAGE_KINDS % 2 == 0;
    struct chance chance = {(uint64_t)_i};
    uint64_t first = 0;
    for (bool in_save = true; in_save;) {
        uint64_t second = 0;
        first++;
        for (bool in_recovery = true; in_recovery;) {
            begin(kind);
            arm(first, crashes);
            save();
            in_save = cut_power_and_check(kind, &chance);
            arm(++second, crashes);
            recover(kind);
            in_recovery = cut_power_and_check(kind, &chance);
        }
        ck_assert_uint_gt(second, 30);
    }
    ck_assert_uint_gt(first, 15);
    ck_assert_uint_eq(committed.state.step, 3);
}
END_TEST

START_TEST(the_shared_dir_keeps_its_last_complete_checkpoint_until_it_has_another)
{
    begin(STORAGE_SHARED);
    struct save_id complete = committed;
    committed = (struct save_id){JOB, ++attempts, {7, 1}};
    ck_assert(write_shares(committed, 1) && prune() && loads(complete));
    ck_assert(write_shares(committed, SHARES) && write_manifest(committed) && loads(committed));
    ck_assert(!loads(complete));
}
END_TEST

START_TEST(another_run_is_pruned_only_if_it_is_known_and_has_been_passed)
{
    begin(STORAGE_NODE);
    uint64_t earlier = JOB;
    struct save_id newest = {JOB + 1, 99, {9, 1}};
    ck_assert(ask((struct message){MSG_PRUNE, .prune = {&newest, 1, JOB + 1}}) && loads(committed));
    struct message prune_earlier = {MSG_PRUNE, .prune = {&newest, 1, JOB + 1, &earlier, 1}};
    newest.state.step = 0;
    ck_assert(ask(prune_earlier) && loads(committed));
    newest.state.step = 1;
    ck_assert(ask(prune_earlier) && !loads(committed));
}
END_TEST

static void set_up(void)
{
    disk = memory_disk_new();
    state_add(&state,
              &(struct entry){ENTRY_TENSOR, .key = "values", .text = "", .dtype = DTYPE_I64,
                              (uint64_t[]){VALUES}, 1},
              values, &error);
}

static void tear_down(void)
{
    store_free(store);
    message_unref(inventory);
    message_unref(store_reply);
    state_clear(&state);
    pool_clear(&pool);
    memory_disk_clear(&disk);
}

void add_store_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(
        tests, a_fault_at_any_operation_of_a_save_and_of_the_recovery_loses_nothing_committed, 0,
        2 * STORAGE_KINDS * POWER_CUTS);
    tcase_add_test(tests, the_shared_dir_keeps_its_last_complete_checkpoint_until_it_has_another);
    tcase_add_test(tests, another_run_is_pruned_only_if_it_is_known_and_has_been_passed);
}
