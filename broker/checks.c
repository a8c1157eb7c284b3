/* Ordering the workers' fingerprints, and keeping them until the coordinator has them. */
#include <utlist.h>

#include "broker/core.h"
#include "common/must.h"
#include "common/text.h"

/* Beyond one for each worker. The oldest then go, and their saves are never published. */
enum { MAX_KEPT = 128, MAX_PER_REPORT = 32 };

struct check_order checks_order(const struct broker *broker, const struct worker *worker,
                                enum check_kind kind)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    return (struct check_order){.state = worker->trainee.holds,
                                .kind = kind,
                                .plan = kind == CHECK_WHOLE ? plan->number : 0,
                                .focus = plan->retrial.focus,
                                .exact = plan->exact,
                                .alone = plan->nodes_count == 1 && broker->workers_count == 1,
                                .every_step =
                                    worker->trainee.holds.step <= plan->retrial.watch_until,
                                .holder = planned == NULL ? UINT32_MAX : planned->share,
                                .holders = plan->holders};
}

void checks_ask(struct broker *broker, struct worker *worker, enum check_kind kind)
{
    worker->trainee.check_ordered = checks_order(broker, worker, kind);
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_CHECK, .check = worker->trainee.check_ordered});
}

void checks_offer(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct trainee *trainee = &worker->trainee;
    const struct check_order *last = &trainee->check_ordered;
    uint64_t step = trainee->holds.step;
    bool checked = names_equal(last->state, trainee->holds);
    if (trainee->hello->hello.spec.async || job_has_ended(plan->outcome))
        return;
    /* A save waits for all who have slots, even if they copy no share. */
    bool whole = (saves_are_due(plan, step) && !saves_is_skipping(broker, step)) ||
                 (step > 0 && step == plan->retrial.compare_at);
    if (whole && !(checked && last->plan == plan->number))
        checks_ask(broker, worker, CHECK_WHOLE);
    if (whole || checked || step == 0)
        return;
    if (step <= plan->retrial.watch_until || step == trainee->suspect_step)
        checks_ask(broker, worker, CHECK_WEIGHTS);
    if (step < CHECK_EVERY ? __builtin_popcountll(step) == 1 : step % CHECK_EVERY == 0)
        checks_ask(broker, worker, CHECK_SAMPLE);
}

static void forget(struct broker *broker, struct kept_check *kept)
{
    DL_DELETE(broker->checks, kept);
    message_unref(kept->message);
    free(kept);
}

void checks_on_fingerprint(struct broker *broker, struct worker *worker, struct message *message)
{
    struct fingerprint *fingerprint = &message->fingerprint;
    struct kept_check *kept;
    struct kept_check *following;
    uint32_t count = 0;
    bool finite = !text_is_set(fingerprint->not_finite);
    if (fingerprint->order.kind == CHECK_PARTING)
        worker->trainee.fingerprint_until_ms = 0;
    if (!finite)
        worker->trainee.not_finite = fingerprint->order.state;
    if (fingerprint->parts_count > MAX_PARTS ||
        (finite && fingerprint->order.kind != CHECK_WHOLE && fingerprint->parts_count == 0))
        return;
    fingerprint->worker = worker->index;
    DL_FOREACH_SAFE (broker->checks, kept, following) {
        const struct fingerprint *old = &kept->message->fingerprint;
        bool spoilt = text_is_set(old->not_finite);
        /* The first state that is not finite says it all. */
        if (old->worker == worker->index && spoilt &&
            old->order.state.step < fingerprint->order.state.step &&
            fingerprint->order.kind != CHECK_WHOLE)
            return;
        if (old->worker == worker->index && old->order.kind != CHECK_WHOLE && !spoilt &&
            broker_coord_is_silent(broker))
            forget(broker, kept);
        else
            count++;
    }
    if (count >= MAX_KEPT + broker->workers_count)
        forget(broker, broker->checks);
    kept = must_alloc(1, sizeof *kept);
    kept->message = message_ref(message);
    DL_APPEND(broker->checks, kept);
    report_soon(broker);
}

/* That of a save is kept until it is published, in case the coordinator restarts. */
void checks_on_guide(struct broker *broker, bool new_coordinator)
{
    const struct keep *keep = &broker->guide->keep;
    uint64_t saved = saves_published_step(broker);
    struct kept_check *kept;
    struct kept_check *following;
    DL_FOREACH_SAFE (broker->checks, kept, following) {
        const struct check_order *order = &kept->message->fingerprint.order;
        if (new_coordinator)
            kept->first_report = 0;
        bool answered = kept->first_report != 0 && kept->first_report <= broker->guide->answers;
        bool superseded = order->state.step < saved || order->plan + 1 < broker->plan->number ||
                          (order->state.step == saved && keep->saves_count > 0 &&
                           keep->saves[keep->saves_count - 1].attempt >= order->plan);
        if (!lineage_holds(&broker->plan->lineage, order->state) ||
            (answered && (order->kind != CHECK_WHOLE || superseded)))
            forget(broker, kept);
    }
}

void checks_report(struct broker *broker, struct report *report)
{
    struct kept_check *kept;
    DL_FOREACH (broker->checks, kept) {
        if (kept->first_report != 0 && kept->first_report <= broker->guide->answers)
            continue;
        if (kept->first_report == 0 && report->fingerprints_count >= MAX_PER_REPORT)
            continue;
        if (kept->first_report == 0)
            kept->first_report = report->number;
        *APPEND(report, fingerprints) = kept->message->fingerprint;
    }
}

void checks_clear(struct broker *broker)
{
    while (broker->checks != NULL)
        forget(broker, broker->checks);
}
