#include "broker/checkpoint/fingerprints.h"

#include <utlist.h>

#include "broker/checkpoint/save.h"
#include "common/tensor/sampler.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

/* The limit is MAX_KEPT plus one for each worker. Beyond it the oldest are dropped, and their saves
 * are never committed. */
enum { MAX_KEPT = 128, MAX_PER_HEARTBEAT = 32 };

struct check_order fingerprints_order(const struct broker *broker, const struct worker *worker,
                                      enum check_kind kind)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    return (struct check_order){.state = worker->session.replica.holds,
                                .kind = kind,
                                .plan = kind == CHECK_WHOLE ? plan->number : 0,
                                .focus = plan->recheck.focus,
                                .exact = plan->exact,
                                .alone = plan->nodes_count == 1 && broker->workers_count == 1,
                                .every_step =
                                    worker->session.replica.holds.step <= plan->recheck.watch_until,
                                .holder = planned == NULL ? UINT32_MAX : planned->share,
                                .holders = plan->holders};
}

void fingerprints_ask(struct broker *broker, struct worker *worker, enum check_kind kind)
{
    worker->session.saves.check_ordered = fingerprints_order(broker, worker, kind);
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_CHECK, .check = worker->session.saves.check_ordered});
}

void fingerprints_ask_if_due(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct session *session = &worker->session;
    const struct check_order *last = &session->saves.check_ordered;
    uint64_t step = session->replica.holds.step;
    bool checked = versions_equal(last->state, session->replica.holds);
    if (session->mode->has_servers || job_has_ended(plan->outcome) ||
        session->replica.local.is_unmerged)
        return;
    /* A save waits for the fingerprint of every holder, even one that copies no share. */
    bool whole = (saves_are_due(plan, step) && !saves_is_skipping(broker, step)) ||
                 (step > 0 && step == plan->recheck.compare_at);
    if (whole && !(checked && last->plan == plan->number))
        fingerprints_ask(broker, worker, CHECK_WHOLE);
    if (whole || checked || step == 0)
        return;
    if (step <= plan->recheck.watch_until || step == session->saves.suspect_step)
        fingerprints_ask(broker, worker, CHECK_WEIGHTS);
    if (step < CHECK_EVERY ? __builtin_popcountll(step) == 1 : step % CHECK_EVERY == 0)
        fingerprints_ask(broker, worker, CHECK_SAMPLE);
}

static void forget(struct broker *broker, struct kept_fingerprint *kept)
{
    DL_DELETE(broker->saves.fingerprints, kept);
    message_unref(kept->message);
    free(kept);
}

void fingerprints_add(struct broker *broker, struct worker *worker, struct message *message)
{
    struct fingerprint *fingerprint = &message->fingerprint;
    struct kept_fingerprint *kept;
    struct kept_fingerprint *following;
    uint32_t count = 0;
    bool finite = !text_is_set(fingerprint->not_finite);
    if (fingerprint->order.kind == CHECK_EXIT_SAVE)
        worker->session.saves.fingerprint_until_ms = 0;
    if (!finite)
        worker->session.saves.not_finite = fingerprint->order.state;
    if (fingerprint->parts_count > MAX_PARTS ||
        (finite && fingerprint->order.kind != CHECK_WHOLE && fingerprint->parts_count == 0))
        return;
    fingerprint->worker = worker->index;
    DL_FOREACH_SAFE (broker->saves.fingerprints, kept, following) {
        const struct fingerprint *old = &kept->message->fingerprint;
        bool corrupt = text_is_set(old->not_finite);
        /* After a state that is not finite, later ones tell nothing new. */
        if (old->worker == worker->index && corrupt &&
            old->order.state.step < fingerprint->order.state.step &&
            fingerprint->order.kind != CHECK_WHOLE)
            return;
        if (old->worker == worker->index && old->order.kind != CHECK_WHOLE && !corrupt &&
            broker_coord_is_silent(broker))
            forget(broker, kept);
        else
            count++;
    }
    if (count >= MAX_KEPT + broker->workers_count)
        forget(broker, broker->saves.fingerprints);
    kept = xcalloc(1, sizeof *kept);
    kept->message = message_ref(message);
    DL_APPEND(broker->saves.fingerprints, kept);
    heartbeat_soon(broker);
}

/* A save's fingerprint is kept until the save is committed, in case the coordinator restarts. */
void fingerprints_on_reply(struct broker *broker, bool new_coordinator)
{
    const struct keep *keep = &broker->last_reply->keep;
    uint64_t saved = saves_committed_step(broker);
    struct kept_fingerprint *kept;
    struct kept_fingerprint *following;
    DL_FOREACH_SAFE (broker->saves.fingerprints, kept, following) {
        const struct check_order *order = &kept->message->fingerprint.order;
        if (new_coordinator)
            kept->first_heartbeat = 0;
        bool answered =
            kept->first_heartbeat != 0 && kept->first_heartbeat <= broker->last_reply->answers;
        bool superseded = order->state.step < saved || order->plan + 1 < broker->plan->number ||
                          (order->state.step == saved && keep->saves_count > 0 &&
                           keep->saves[keep->saves_count - 1].plan >= order->plan);
        if (!lineage_contains(&broker->plan->lineage, order->state) ||
            (answered && (order->kind != CHECK_WHOLE || superseded)))
            forget(broker, kept);
    }
}

void fingerprints_describe(struct broker *broker, struct heartbeat *heartbeat)
{
    struct kept_fingerprint *kept;
    DL_FOREACH (broker->saves.fingerprints, kept) {
        if (kept->first_heartbeat != 0 && kept->first_heartbeat <= broker->last_reply->answers)
            continue;
        if (kept->first_heartbeat == 0 && heartbeat->fingerprints_count >= MAX_PER_HEARTBEAT)
            continue;
        if (kept->first_heartbeat == 0)
            kept->first_heartbeat = heartbeat->number;
        *APPEND(heartbeat, fingerprints) = kept->message->fingerprint;
    }
}

void fingerprints_clear(struct broker *broker)
{
    while (broker->saves.fingerprints != NULL)
        forget(broker, broker->saves.fingerprints);
}

void fingerprints_on_not_finite(struct broker *broker, struct worker *worker,
                                const struct not_finite *gradient)
{
    const struct spec *spec = &worker->session.hello->hello.spec;
    struct strbuf so_far = {""};
    if (gradient->segment >= spec->segments_count)
        return;
    if (gradient->count > 1)
        strbuf_set(&so_far, " (%" PRIu64 " such slots there so far)", gradient->count);
    worker->session.saves.suspect_step = gradient->where.step + 1;
    if (gradient->is_overflow)
        return;
    struct passes passes = broker->plan == NULL ? (struct passes){0} : broker->plan->passes;
    struct node_event *node_event = broker_add_event(
        broker, EVENT_GRADIENT_NOT_FINITE, worker,
        "%s of step %" PRIu64 " gave a NaN or an infinity for %s, on %s%s; it holds %s",
        sampler_name_pass(gradient->where.slots).text, gradient->where.step,
        spec->segments[gradient->segment].name, worker->name, so_far.text,
        sampler_describe(spec, passes, gradient->where.step, gradient->where.slots).text);
    if (node_event != NULL)
        node_event->blamed = gradient->where;
}

void fingerprints_on_load(struct worker *worker)
{
    worker->session.saves.check_ordered = (struct check_order){0};
}
