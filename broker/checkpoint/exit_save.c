#include "broker/checkpoint/exit_save.h"

#include <utlist.h>

#include "broker/checkpoint/fingerprints.h"
#include "broker/checkpoint/save.h"
#include "broker/checkpoint/storage.h"
#include "broker/workers/leader.h"
#include "broker/workers/session.h"

enum {
    /* A worker that leaves the loop waits this long for the coordinator's verdict. */
    VERDICT_MS = 2000,
    /* A worker that has not made its copy by then may be stuck, and another is asked. */
    COPY_MS = 10000,
    /* Another worker's save waits this long for the fingerprint of a worker that leaves. */
    FINGERPRINT_MS = 60000,
    /* A node that has not been dismissed saves this long before it leaves regardless. */
    LAST_CHANCE_MS = 20000,
    /* An exit save is repeated after a lack of memory, and in async mode, where commits may go
     * on. */
    REPEAT_MS = 5000,
};

bool exit_save_is_forced(const struct broker *broker)
{
    uint64_t last_chance_ms = broker->config.grace_ms == 0
                                  ? LAST_CHANCE_MS
                                  : min_u64(LAST_CHANCE_MS, broker->config.grace_ms / 3);
    return broker->draining && !broker->last_reply->dismissed &&
           (broker_coord_is_silent(broker) ||
            broker->now_ms + last_chance_ms >= broker->leave_at_ms);
}

bool exit_save_holds_back(const struct broker *broker, const struct worker *worker)
{
    return exit_save_is_forced(broker) ||
           (worker->session.retiring && broker_coord_is_silent(broker));
}

uint64_t locally_saved_step(const struct broker *broker)
{
    struct state_version saved = broker->exit_save.state;
    return max_u64(saves_committed_step(broker),
                   lineage_contains(&broker->plan->lineage, saved) ? saved.step : 0);
}

static bool is_being_written(const struct broker *broker)
{
    const struct open_share *share;
    DL_FOREACH (broker->saves.pending, share)
        if (is_exit_save(share->id.save))
            return true;
    return false;
}

/* If the disk has failed, a newer save may replace the one that is being written. */
bool exit_save_may_begin(const struct broker *broker, const struct worker *asker)
{
    EACH (worker, broker, workers)
        if (worker != asker && broker->now_ms < worker->session.saves.exit_save_until_ms)
            return false;
    return !is_being_written(broker) || broker->storages[STORAGE_NODE].problem != NULL;
}

static struct share_id begin_save(struct broker *broker, struct worker *worker,
                                  struct state_version state)
{
    worker->session.saves.exit_save_until_ms = broker->now_ms + COPY_MS;
    return (struct share_id){exit_save_id(broker->plan->run_id, state), 0, 1};
}

struct state_version exit_save_withheld(const struct worker *worker)
{
    return worker->withheld.snapshot == NULL ? (struct state_version){0}
                                             : worker->withheld.snapshot->snapshot.save.state;
}

void exit_save_withhold(struct broker *broker, struct worker *worker, struct message *snapshot)
{
    worker->session.saves.exit_save_until_ms = 0;
    exit_save_settle_withheld(broker, worker, false);
    if (!versions_equal(worker->session.saves.not_finite, snapshot->snapshot.save.state))
        worker->withheld.snapshot = message_ref(snapshot);
    heartbeat_soon(broker);
}

static bool is_worth_saving(const struct broker *broker, struct state_version state)
{
    return state.step > locally_saved_step(broker) &&
           (broker->plan->base.plan == 0 || lineage_contains(&broker->plan->lineage, state));
}

void exit_save_settle_withheld(struct broker *broker, struct worker *worker, bool accepted)
{
    struct message *snapshot = worker->withheld.snapshot;
    if (accepted && is_worth_saving(broker, exit_save_withheld(worker)) &&
        exit_save_on_snapshot(broker, worker, snapshot->snapshot, true))
        saves_write(broker, snapshot);
    message_unref(snapshot);
    worker->withheld.snapshot = NULL;
}

/* One withheld copy of a state is enough for all of the node's workers. */
static bool is_withheld(const struct broker *broker, struct state_version state)
{
    EACH (worker, broker, workers)
        if (versions_equal(exit_save_withheld(worker), state))
            return true;
    return false;
}

void exit_save_on_secure(struct broker *broker, struct worker *worker, const struct secure *request)
{
    worker->session.saves.securing = request->serial;
    worker->session.saves.withholds = request->withhold;
    worker->session.saves.securing_since_ms = broker->now_ms;
    worker->session.saves.has_verdict = false;
    heartbeat_soon(broker);
}

void exit_save_on_verdict(struct broker *broker, const struct secure *verdict)
{
    struct session *session =
        verdict->worker < broker->workers_count ? &broker->workers[verdict->worker].session : NULL;
    if (session == NULL || session->saves.securing != verdict->serial || session->saves.has_verdict)
        return;
    session->saves.has_verdict = true;
    session->saves.must_save = verdict->must_save;
    session->saves.leads = verdict->leader;
}

void exit_save_release(struct broker *broker, struct worker *worker)
{
    broker_tell(
        broker, worker, CHANNEL_JOB,
        &(struct message){MSG_SECURE, .secure = {worker->session.saves.securing,
                                                 .leader = leader_after_leaving(broker, worker)}});
    worker->session.saves.securing = 0;
}

void exit_save_answer_replica(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    struct state_version state = session->progress.state;
    bool is_valid = session_is_active(session) && session->replica.holds.plan != 0 &&
                    !session->replica.loading && !session->progress.is_unmerged &&
                    lineage_contains(&broker->plan->lineage, state);
    bool saves = is_valid && (!session->saves.has_verdict || session->saves.must_save) &&
                 state.step > locally_saved_step(broker) &&
                 !(session->saves.withholds && is_withheld(broker, state));
    if (saves && !exit_save_may_begin(broker, worker))
        return;
    struct secure secure = {session->saves.securing,
                            .check = fingerprints_order(broker, worker, CHECK_EXIT_SAVE),
                            .leader = leader_after_leaving(broker, worker)};
    secure.check.state =
        is_valid && (saves || !secure.check.alone) ? state : (struct state_version){0};
    secure.check.every_step = false;
    if (secure.check.state.plan != 0)
        session->saves.fingerprint_until_ms = broker->now_ms + FINGERPRINT_MS;
    if (saves)
        secure.share = begin_save(broker, worker, state);
    broker_tell(broker, worker, CHANNEL_JOB, &(struct message){MSG_SECURE, .secure = secure});
    session->saves.securing = 0;
}

static bool awaits_verdict(struct broker *broker, const struct save_orders *orders)
{
    return !orders->has_verdict && !broker_coord_is_silent(broker) &&
           !broker_is_due(broker, orders->securing_since_ms + VERDICT_MS);
}

void exit_save_on_leave(struct broker *broker, struct worker *worker, struct leave leave)
{
    struct save_orders *orders = &worker->session.saves;
    orders->securing = 0;
    if (leave.away)
        return;
    orders->exit_save_until_ms = orders->fingerprint_until_ms = 0;
    orders->withholds = false;
    exit_save_settle_withheld(broker, worker, false);
}

bool exit_save_owes_fingerprint(const struct broker *broker, const struct session *session)
{
    return session_is_active(session) &&
           (session->saves.securing != 0 || broker->now_ms < session->saves.fingerprint_until_ms);
}

bool exit_save_on_snapshot(struct broker *broker, struct worker *worker, struct share_id id,
                           bool made)
{
    struct exit_save *exit_save = &broker->exit_save;
    worker->session.saves.exit_save_until_ms = 0;
    if (made)
        exit_save->tried = id.save.state;
    else
        exit_save->ask_at_ms = broker->now_ms + REPEAT_MS;
    if (!made || broker->failure != NULL ||
        versions_equal(worker->session.saves.not_finite, id.save.state))
        return false;
    exit_save->state = id.save.state;
    exit_save->unannounced = true;
    return !exit_save_is_done_with(broker, id);
}

bool exit_save_is_done_with(const struct broker *broker, struct share_id id)
{
    const struct stored_copy *copy = storage_copy(&broker->storages[STORAGE_NODE], id, NULL);
    /* A restarted coordinator's first plan may have no base, and then invalidates nothing. */
    bool is_void =
        broker->plan->base.plan != 0 && !lineage_contains(&broker->plan->lineage, id.save.state);
    return (copy != NULL && copy->condition == COPY_DURABLE) ||
           id.save.state.step <= saves_committed_step(broker) ||
           !versions_equal(id.save.state, broker->exit_save.state) || is_void;
}

static void write_manifests(struct broker *broker)
{
    EACH (copy, storage_inventory(&broker->storages[STORAGE_NODE]), stored_copies) {
        if (!is_exit_save(copy->id.save) || copy->id.shares != 1 ||
            copy->condition != COPY_WRITTEN || broker->exit_save.state.plan == 0 ||
            broker->supervision.admitted_hello == NULL || broker->failure != NULL ||
            !lineage_contains(&broker->plan->lineage, copy->id.save.state))
            continue;
        struct share_file file = copy->file;
        const struct hello *hello = &broker->supervision.admitted_hello->hello;
        const struct heartbeat_reply *reply = broker->last_reply;
        struct manifest_info info = {STORAGE_NODE,        {copy->id.save, &file, 1},
                                     hello->spec,         reply->threads,
                                     reply->resumed_from, hello->description,
                                     reply->origin,       .passes = broker->plan->passes};
        if (broker->stop_is_final && copy->id.save.state.step + 1 >= broker->stop_at)
            info.early_end = (struct early_end){ENDED_BY_STOP, copy->id.save.state.step};
        storage_pass_on(broker, &(struct message){MSG_WRITE_MANIFEST, .manifest_info = info});
    }
}

/* The node goes on waiting for its coordinator, so its operator is told that it need not. */
static void log_save(struct broker *broker)
{
    struct exit_save *exit_save = &broker->exit_save;
    struct strbuf text;
    if (broker->term.id != 0 || !exit_save->unannounced || !exit_save_is_forced(broker) ||
        !exit_save_is_safe(broker))
        return;
    exit_save->unannounced = false;
    strbuf_set(&text,
               "this node has saved the state of step %" PRIu64
               ", so a second signal loses nothing",
               locally_saved_step(broker));
    outbox_do(broker->outbox, DO_LOG, LEVEL_INFO, text.text);
}

/* Returns the most advanced worker that is held back and can be asked to save, or NULL. */
static struct worker *choose_saver(struct broker *broker)
{
    struct worker *best = NULL;
    EACH (worker, broker, workers) {
        const struct session *session = &worker->session;
        if (exit_save_holds_back(broker, worker) && session_is_active(session) && !session->away &&
            session->saves.exit_save_until_ms == 0 &&
            (session_uses_servers(session) || session->replica.holds.plan != 0) &&
            (best == NULL || session->replica.holds.step > best->session.replica.holds.step))
            best = worker;
    }
    return best;
}

void exit_save_advance(struct broker *broker)
{
    EACH (worker, broker, workers) {
        if (!is_worth_saving(broker, exit_save_withheld(worker)))
            exit_save_settle_withheld(broker, worker, false);
        if (worker->session.saves.securing != 0 && !awaits_verdict(broker, &worker->session.saves))
            worker->session.mode->answer_leaver(broker, worker);
    }
    write_manifests(broker);
    log_save(broker);
    struct worker *worker = job_has_ended(broker->plan->outcome) ? NULL : choose_saver(broker);
    if (worker != NULL && exit_save_may_begin(broker, worker) &&
        worker->session.mode->order_exit_save(broker, worker))
        broker->exit_save.ask_at_ms = broker->now_ms + REPEAT_MS;
}

bool exit_save_order_replica(struct broker *broker, struct worker *worker)
{
    struct state_version state = worker->session.replica.holds;
    if (state.step <= locally_saved_step(broker) || worker->session.replica.local.is_unmerged ||
        versions_equal(state, broker->exit_save.tried) ||
        !broker_is_due(broker, broker->exit_save.ask_at_ms))
        return false;
    fingerprints_ask(broker, worker, CHECK_EXIT_SAVE);
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_SAVE, .save.id = begin_save(broker, worker, state)});
    return false;
}

bool exit_save_is_safe(const struct broker *broker)
{
    uint64_t furthest_step = broker->progress.state.step;
    EACH (worker, broker, workers)
        furthest_step = max_u64(furthest_step, worker->session.replica.holds.step);
    return !is_being_written(broker) && furthest_step <= locally_saved_step(broker);
}
