#include "broker/checkpoint/save.h"

#include <utlist.h>

#include "broker/checkpoint/exit_save.h"
#include "broker/checkpoint/fingerprints.h"
#include "broker/checkpoint/share_cache.h"
#include "broker/checkpoint/storage.h"
#include "broker/workers/session.h"
#include "common/tensor/snapshot.h"
#include "common/util/xalloc.h"

bool saves_are_due(const struct plan *plan, uint64_t step)
{
    if (step < plan->base.step || (step == plan->base.step && plan->source.shares_count > 0))
        return false;
    return step == plan->stop_at || step == plan->save_at ||
           (plan->save_every > 0 && step > 0 && step % plan->save_every == 0);
}

bool saves_are_near(const struct broker *broker, const struct worker *worker)
{
    const struct plan *plan = broker->plan;
    uint64_t step = worker->session.replica.holds.step;
    uint64_t next = plan->save_at > step ? min_u64(plan->stop_at, plan->save_at) : plan->stop_at;
    if (plan->save_every > 0)
        next = min_u64(next, step - step % plan->save_every + plan->save_every);
    uint64_t pace_ms = worker->session.sync.pace.pace_ms;
    return broker->last_reply->save_is_near ||
           next - step <= 1 + (pace_ms == 0 ? 0 : SAVE_WARNING_MS / pace_ms);
}

uint64_t saves_committed_step(const struct broker *broker)
{
    const struct keep *keep = &broker->last_reply->keep;
    return keep->saves_count == 0 ? 0 : keep->saves[keep->saves_count - 1].state.step;
}

static struct backlog uncommitted_backlog(const struct broker *broker)
{
    struct backlog backlog = {0};
    const struct open_share *share;
    DL_FOREACH (broker->saves.pending, share)
        backlog = (struct backlog){backlog.count + 1, backlog.bytes + share->data.size};
    return backlog;
}

bool saves_decide_to_skip(struct broker *broker, struct save_id id)
{
    struct saves *saves = &broker->saves;
    const struct storage *storage = &broker->storages[STORAGE_NODE];
    if (saves_equal(id, saves->decided))
        return saves->skipping;
    /* Nothing follows the last state, so its save can wait for the disk. */
    bool last = id.state.step == broker->plan->stop_at;
    if (last && backlog_is_full(storage_backlog(storage)))
        return true;
    saves->decided = id;
    saves->skipping = !last && backlog_is_full(uncommitted_backlog(broker));
    if (!saves->skipping)
        return false;
    saves->skipped = broker->plan->number;
    /* A new plan saves its base again, which does not show that the disk is too slow. */
    if (storage->problem == NULL && id.state.step > broker->plan->base.step)
        saves->lagged = broker->plan->number;
    heartbeat_soon(broker);
    return true;
}

bool saves_is_skipping(const struct broker *broker, uint64_t step)
{
    const struct saves *saves = &broker->saves;
    return saves->skipping && saves->decided.plan == broker->plan->number &&
           saves->decided.state.step == step;
}

void saves_ask_if_due(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct session *session = &worker->session;
    if (!saves_are_due(plan, session->replica.holds.step) || session->replica.local.is_unmerged)
        return;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct save_id id = {plan->run_id, plan->number, session->replica.holds};
    if (planned == NULL || planned->share >= plan->shares ||
        saves_equal(id, session->saves.saved) || saves_decide_to_skip(broker, id))
        return;
    session->saves.saved = id;
    session->saves.snapshots++;
    fingerprints_ask(broker, worker, CHECK_WHOLE);
    broker_tell(
        broker, worker, CHANNEL_JOB,
        &(struct message){MSG_SAVE,
                          .save = {{id, planned->share, plan->shares},
                                   storage_has_frozen(broker, &broker->storages[STORAGE_NODE])}});
}

bool saves_await(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    const struct plan_worker *planned = broker_planned(broker, worker);
    bool asked = session->saves.saved.plan == broker->plan->number &&
                 session->saves.saved.state.step == broker->head;
    return planned->share < broker->plan->shares ? !asked || session->saves.snapshots > 0
                                                 : session->progress.state.step < broker->head;
}

void saves_write(struct broker *broker, const struct message *message)
{
    struct storage *storage = &broker->storages[STORAGE_NODE];
    if (message->data.buffer == NULL ||
        shares_find(broker->saves.pending, message->snapshot) != NULL)
        return;
    /* Another worker's share of the same save does not make up for the one that failed. */
    if (save_is_older(broker->saves.failed, message->snapshot.save)) {
        free(broker->saves.problem);
        broker->saves.problem = NULL;
    }
    shares_open(&broker->saves.pending, message->snapshot, message->data);
    if (storage_may_write(broker, storage) && storage_can_take(broker, storage, message->data))
        storage_write(broker, storage, message->snapshot, message->data);
    heartbeat_soon(broker);
}

struct no_snapshot snapshot_failure(const struct message *message)
{
    struct no_snapshot failure =
        message->type == MSG_NO_SNAPSHOT
            ? message->no_snapshot
            : (struct no_snapshot){message->type == MSG_DONATION ? message->donation
                                                                 : message->snapshot,
                                   message->unmapped};
    if (failure.problem == NULL)
        failure.problem = "it sent none";
    return failure;
}

void saves_on_failure(struct broker *broker, const struct worker *worker,
                      const struct no_snapshot *failure)
{
    struct saves *saves = &broker->saves;
    bool is_first = saves->problem == NULL;
    saves->failed = failure->id.save;
    xreplace(&saves->problem,
             "%s has no memory for a copy of its share, so the save is skipped: %s", worker->name,
             failure->problem);
    if (is_first)
        broker_add_event(broker, EVENT_CHECKPOINT_PROBLEM, worker, "%s", saves->problem);
    if (failure->id.save.plan == broker->plan->number)
        saves->skipped = broker->plan->number;
    heartbeat_soon(broker);
}

void saves_expect_snapshot(struct worker *worker)
{
    worker->session.saves.snapshots++;
}

void saves_count_snapshot(struct worker *worker)
{
    worker->session.saves.snapshots -= worker->session.saves.snapshots > 0;
}

void saves_cancel_orders(struct worker *worker)
{
    worker->session.saves.snapshots = 0;
    worker->session.saves.exit_save_until_ms = 0;
}

void saves_on_snapshot(struct broker *broker, struct worker *worker, struct message *message)
{
    const struct session *session = &worker->session;
    struct no_snapshot failure = snapshot_failure(message);
    bool made = message->data.buffer != NULL;
    bool on_exit = is_exit_save(failure.id.save);
    /* A replica's exit save is not counted, since no other worker waits for it. */
    /* The frozen share comes before the one that was asked for. */
    if ((!on_exit || session_uses_servers(session)) && snapshot_frozen(message->data) == 0)
        saves_count_snapshot(worker);
    if (on_exit && made && session->saves.withholds && !session_uses_servers(session)) {
        exit_save_withhold(broker, worker, message);
        return;
    }
    bool wanted = !on_exit || exit_save_on_snapshot(broker, worker, failure.id, made);
    if (!made)
        saves_on_failure(broker, worker, &failure);
    else if (wanted)
        saves_write(broker, message);
}

void saves_on_reply(struct broker *broker)
{
    broker->saves.keep_digest = codec_digest(&keep_schema, &broker->last_reply->keep);
}

void saves_clear(struct broker *broker)
{
    shares_clear(&broker->saves);
    fingerprints_clear(broker);
    free(broker->saves.problem);
    EACH (worker, broker, workers)
        exit_save_settle_withheld(broker, worker, false);
}

/* A save of an older plan may never be complete, so its share is kept only while it is being
 * written. */
static bool is_done_with(const struct broker *broker, struct share_id id)
{
    const struct keep *keep = &broker->last_reply->keep;
    if (is_exit_save(id.save))
        return exit_save_is_done_with(broker, id);
    return (keep->saves_count > 0 && !save_is_older(keep->saves[keep->saves_count - 1], id.save)) ||
           (id.save.plan != broker->plan->number &&
            !storage_is_writing(&broker->storages[STORAGE_NODE], id));
}

/* The share leaves out frozen tensors whose file has since been lost. A worker that still has that
 * state copies them after all. Otherwise the save is skipped. */
static void ask_again(struct broker *broker, struct open_share *share)
{
    EACH (worker, broker, workers)
        if (saves_equal(worker->session.saves.saved, share->id.save))
            worker->session.saves.saved = (struct save_id){0};
    if (share->id.save.plan == broker->plan->number)
        broker->saves.skipped = broker->plan->number;
    shares_close(&broker->saves.pending, share);
    heartbeat_soon(broker);
    broker_wake_now(broker);
}

void saves_advance(struct broker *broker)
{
    struct storage *storage = &broker->storages[STORAGE_NODE];
    struct open_share *share;
    struct open_share *following;
    DL_FOREACH_SAFE (broker->saves.pending, share, following) {
        if (is_done_with(broker, share->id))
            shares_close(&broker->saves.pending, share);
        else if (storage_is_writing(storage, share->id) ||
                 storage_copy(storage, share->id, NULL) != NULL)
            continue;
        else if (!storage_can_take(broker, storage, share->data))
            ask_again(broker, share);
        else if (storage_may_write(broker, storage))
            storage_write(broker, storage, share->id, share->data);
    }
}
