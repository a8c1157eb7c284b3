#include "broker/sync/pace.h"

#include "broker/checkpoint/save.h"
#include "broker/replica/replica.h"
#include "broker/sync/merge.h"
#include "broker/sync/nccl_step.h"
#include "broker/sync/round.h"

enum { MOST_DOUBLINGS = 10 };

/* A worker that has kept up for this much longer than its back-off has a clean record again. */
enum { FORGIVEN_MS = 5000 };

static uint32_t slots_of(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    return planned == NULL ? 0 : range_length(planned->slots);
}

bool pace_is_awaited(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    uint32_t slots = slots_of(broker, worker);
    if (slots == 0)
        return false;
    if (broker->head >= broker->plan->stop_at)
        return saves_await(broker, worker);
    bool owes_work = plan_has_local_steps(broker->plan)
                         ? round_awaits_slots(broker, worker) ||
                               merge_is_held_up_by(broker, worker) || session->away ||
                               replica_has_orders(session)
                         : session->sync.assigned.plan != broker->plan->number ||
                               session->sync.assigned.state.step != broker->head ||
                               session->sync.delivered < slots;
    return owes_work || session->sync.nccl_rank.computing || nccl_step_is_summing(broker, worker) ||
           session->sync.nccl_rank.host_chunks > 0 ||
           (session->sync.nccl_rank.ready_slots > 0 && session->saves.snapshots > 0);
}

/* Delivering the same slots again under a new plan does not shorten the wait for the others. */
static void record_delivery(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    struct pace *pace = &session->sync.pace;
    bool last = broker->head >= broker->plan->stop_at;
    struct assign done =
        last ? (struct assign){.state = session->replica.holds} : session->sync.assigned;
    if (versions_equal(done.state, pace->done.state) && ranges_equal(done.slots, pace->done.slots))
        return;
    pace->done = done;
    pace->done_at_ms = broker->now_ms;
    uint64_t took_ms = max_u64(1, broker->now_ms - pace->assigned_at_ms);
    if (!last)
        pace->pace_ms = pace->pace_ms == 0 ? took_ms : (3 * pace->pace_ms + took_ms) / 4;
    /* The last heartbeat may have shown the worker as late. */
    if (last || took_ms > HEARTBEAT_MS / 2)
        heartbeat_soon(broker);
}

void pace_on_delivery(struct broker *broker, struct worker *worker)
{
    if (slots_of(broker, worker) > 0 && !pace_is_awaited(broker, worker))
        record_delivery(broker, worker);
}

void pace_on_progress(struct worker *worker)
{
    struct pace *pace = &worker->session.sync.pace;
    if (worker->session.progress.slot_ns > 0)
        pace->slot_ns[pace->timed_steps++ % SLOT_TIMES] = worker->session.progress.slot_ns;
}

uint64_t pace_usual_slot_ns(const struct pace *pace)
{
    uint64_t median = NEVER;
    for (int i = 0; i < SLOT_TIMES; i++) {
        int not_longer = 0;
        for (int k = 0; k < SLOT_TIMES; k++)
            not_longer += pace->slot_ns[k] <= pace->slot_ns[i];
        if (not_longer > SLOT_TIMES / 2)
            median = min_u64(median, pace->slot_ns[i]);
    }
    return pace->timed_steps < SLOT_TIMES ? 0 : median;
}

void pace_on_lost_slots(const struct broker *broker, struct backoff *backoff)
{
    backoff->has_lost_slots = true;
    backoff->step = broker->head;
}

static void back_off(const struct broker *broker, struct backoff *backoff)
{
    if (broker->now_ms > backoff->until_ms + LENIENCE * backoff->wait_ms + FORGIVEN_MS)
        backoff->times = 0;
    backoff->wait_ms = broker->last_reply->patience_ms << min_u64(backoff->times++, MOST_DOUBLINGS);
    backoff->until_ms = broker->now_ms + backoff->wait_ms;
    pace_on_lost_slots(broker, backoff);
}

void pace_on_plan(const struct broker *broker, struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    if (planned != NULL && planned->benched)
        back_off(broker, &worker->backoff);
}
