/* Saving the whole state here, for those who leave when nobody else may have it: a worker that
 * leaves the loop last, and a worker or node that must go while there is no coordinator.
 *
 * The broker seals such a save itself. A coordinator publishes it if it still stands. */
#include <utlist.h>

#include "broker/core.h"

enum {
    /* A worker that leaves the loop waits this long for the coordinator's word. */
    VERDICT_MS = 2000,
    /* A worker that has not made its copy by then may be stuck, and another is asked. */
    COPY_MS = 10000,
    /* Another worker's save waits this long for the fingerprint of one that leaves. */
    FINGERPRINT_MS = 60000,
    /* A node that has not been dismissed saves this long before it leaves regardless. */
    LAST_CHANCE_MS = 20000,
    /* It is tried again after a lack of memory, and in async mode, where commits may go on. */
    REPEAT_MS = 5000,
};

static bool node_must_save(const struct broker *broker)
{
    return broker->draining && !broker->guide->dismissed &&
           (broker_coord_is_silent(broker) ||
            broker->now_ms + LAST_CHANCE_MS >= broker->leave_at_ms);
}

bool parting_holds_back(const struct broker *broker, const struct worker *worker)
{
    return node_must_save(broker) || (worker->trainee.retiring && broker_coord_is_silent(broker));
}

uint64_t parting_saved_step(const struct broker *broker)
{
    struct state_name parted = broker->parting.state;
    return max_u64(saves_published_step(broker),
                   lineage_holds(&broker->plan->lineage, parted) ? parted.step : 0);
}

bool parting_lacks_saver(const struct broker *broker)
{
    return node_must_save(broker) && plan_has_servers(broker->plan) &&
           !job_has_ended(broker->plan->outcome) && broker->head > parting_saved_step(broker);
}

static bool is_being_written(const struct broker *broker)
{
    const struct open_share *share;
    DL_FOREACH (broker->saves.fresh, share)
        if (save_is_parting(share->id.save))
            return true;
    return false;
}

/* One at a time, for the memory's sake. If the disk fails, a newer one replaces the last. */
static bool may_begin(const struct broker *broker, const struct worker *asker)
{
    EACH (worker, broker, workers)
        if (worker != asker && broker->now_ms < worker->trainee.parting_until_ms)
            return false;
    return !is_being_written(broker) || broker->depots[DEPOT_NODE].problem != NULL;
}

static struct share_id begin(struct broker *broker, struct worker *worker, struct state_name state)
{
    worker->trainee.parting_until_ms = broker->now_ms + COPY_MS;
    return (struct share_id){parting_save_id(broker->plan->series, state), 0, 1};
}

struct state_name parting_withheld(const struct worker *worker)
{
    return worker->withheld == NULL ? (struct state_name){0}
                                    : worker->withheld->snapshot.save.state;
}

void parting_withhold(struct broker *broker, struct worker *worker, struct message *snapshot)
{
    worker->trainee.parting_until_ms = 0;
    parting_settle_withheld(broker, worker, false);
    if (!names_equal(worker->trainee.not_finite, snapshot->snapshot.save.state))
        worker->withheld = message_ref(snapshot);
    report_soon(broker);
}

static bool is_worth_saving(const struct broker *broker, struct state_name state)
{
    return state.step > parting_saved_step(broker) &&
           (broker->plan->base.plan == 0 || lineage_holds(&broker->plan->lineage, state));
}

void parting_settle_withheld(struct broker *broker, struct worker *worker, bool accepted)
{
    struct message *snapshot = worker->withheld;
    if (accepted && is_worth_saving(broker, parting_withheld(worker)) &&
        parting_on_snapshot(broker, worker, snapshot->snapshot, true))
        saves_on_snapshot(broker, snapshot);
    message_unref(snapshot);
    worker->withheld = NULL;
}

/* One such copy is enough for all of the node's workers that are in doubt. */
static bool is_withheld(const struct broker *broker, struct state_name state)
{
    EACH (worker, broker, workers)
        if (names_equal(parting_withheld(worker), state))
            return true;
    return false;
}

void parting_on_secure(struct broker *broker, struct worker *worker, const struct secure *request)
{
    worker->trainee.securing = request->serial;
    worker->trainee.withholds = request->withhold;
    worker->trainee.securing_since_ms = broker->now_ms;
    worker->trainee.has_verdict = false;
    report_soon(broker);
}

void parting_on_verdict(struct broker *broker, const struct secure *verdict)
{
    struct trainee *trainee =
        verdict->worker < broker->workers_count ? &broker->workers[verdict->worker].trainee : NULL;
    if (trainee == NULL || trainee->securing != verdict->serial || trainee->has_verdict)
        return;
    trainee->has_verdict = true;
    trainee->must_save = verdict->must_save;
}

void parting_let_go(struct broker *broker, struct worker *worker)
{
    agent_end_leaving(broker, worker);
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_SECURE, .secure.serial = worker->trainee.securing});
    worker->trainee.securing = 0;
}

/* The state is the servers', and they cannot save it without a worker. So this one waits for them
 * as long as it would for a batch. */
static void answer_served(struct broker *broker, struct worker *worker)
{
    const struct trainee *trainee = &worker->trainee;
    const struct agent *agent = &trainee->agent;
    bool saves = trainee_is_active(trainee) && trainee->served && agent->founding == 0 &&
                 plan_has_servers(broker->plan) && (!trainee->has_verdict || trainee->must_save);
    if (!saves)
        parting_let_go(broker, worker);
    else if (!agent->leaving && may_begin(broker, worker))
        agent_begin_leaving(broker, worker);
}

static void answer(struct broker *broker, struct worker *worker)
{
    struct trainee *trainee = &worker->trainee;
    struct state_name state = trainee->progress.state;
    if (!trainee->has_verdict && !broker_coord_is_silent(broker) &&
        !broker_is_due(broker, trainee->securing_since_ms + VERDICT_MS))
        return;
    if (trainee->hello != NULL && trainee->hello->hello.spec.async) {
        answer_served(broker, worker);
        return;
    }
    bool stands = trainee_is_active(trainee) && trainee->holds.plan != 0 && !trainee->loading &&
                  lineage_holds(&broker->plan->lineage, state);
    bool saves = stands && (!trainee->has_verdict || trainee->must_save) &&
                 state.step > parting_saved_step(broker) &&
                 !(trainee->withholds && is_withheld(broker, state));
    if (saves && !may_begin(broker, worker))
        return;
    struct secure secure = {trainee->securing,
                            .check = checks_order(broker, worker, CHECK_PARTING)};
    secure.check.state = stands && (saves || !secure.check.alone) ? state : (struct state_name){0};
    secure.check.every_step = false;
    if (secure.check.state.plan != 0)
        trainee->fingerprint_until_ms = broker->now_ms + FINGERPRINT_MS;
    if (saves)
        secure.share = begin(broker, worker, state);
    broker_tell(broker, worker, LINK_JOB, &(struct message){MSG_SECURE, .secure = secure});
    trainee->securing = 0;
}

bool parting_owes_fingerprint(const struct broker *broker, const struct trainee *trainee)
{
    return trainee_is_active(trainee) &&
           (trainee->securing != 0 || broker->now_ms < trainee->fingerprint_until_ms);
}

bool parting_on_snapshot(struct broker *broker, struct worker *worker, struct share_id id,
                         bool made)
{
    struct parting *parting = &broker->parting;
    worker->trainee.parting_until_ms = 0;
    if (made)
        parting->tried = id.save.state;
    else
        parting->ask_at_ms = broker->now_ms + REPEAT_MS;
    if (!made || names_equal(worker->trainee.not_finite, id.save.state))
        return false;
    parting->state = id.save.state;
    parting->untold = true;
    return !parting_is_done_with(broker, id);
}

bool parting_is_done_with(const struct broker *broker, struct share_id id)
{
    const struct holding *copy = depot_copy(&broker->depots[DEPOT_NODE], id, NULL);
    /* A restarted coordinator's first plan may have no base, and then says nothing of that. */
    bool is_void =
        broker->plan->base.plan != 0 && !lineage_holds(&broker->plan->lineage, id.save.state);
    return (copy != NULL && copy->condition == COPY_SEALED) ||
           id.save.state.step <= saves_published_step(broker) ||
           !names_equal(id.save.state, broker->parting.state) || is_void;
}

static void seal(struct broker *broker)
{
    EACH (copy, depot_inventory(&broker->depots[DEPOT_NODE]), holdings) {
        if (!save_is_parting(copy->id.save) || copy->id.shares != 1 ||
            copy->condition != COPY_WRITTEN || broker->parting.state.plan == 0 ||
            broker->admitted_hello == NULL ||
            !lineage_holds(&broker->plan->lineage, copy->id.save.state))
            continue;
        struct share_file file = copy->file;
        depot_pass_on(broker,
                      &(struct message){MSG_SEAL, .seal = {DEPOT_NODE,
                                                           {copy->id.save, &file, 1},
                                                           broker->admitted_hello->hello.spec,
                                                           broker->guide->threads,
                                                           broker->guide->resumed_from}});
    }
}

/* The node still waits for its coordinator, and its operator may not want to. */
static void tell_of_save(struct broker *broker)
{
    struct parting *parting = &broker->parting;
    struct error text;
    if (!parting->untold || !node_must_save(broker) || !parting_is_safe(broker))
        return;
    parting->untold = false;
    error_set(&text,
              "this node has saved the state of step %" PRIu64 ", so a second signal loses nothing",
              parting_saved_step(broker));
    outbox_do(broker->outbox, DO_SAY, 0, text.text);
}

/* Of those that are held back, and can be asked. */
static struct worker *furthest(struct broker *broker)
{
    struct worker *best = NULL;
    EACH (worker, broker, workers) {
        const struct trainee *trainee = &worker->trainee;
        if (parting_holds_back(broker, worker) && trainee_is_active(trainee) && !trainee->away &&
            trainee->parting_until_ms == 0 && (trainee->served || trainee->holds.plan != 0) &&
            (best == NULL || trainee->holds.step > best->trainee.holds.step))
            best = worker;
    }
    return best;
}

void parting_advance(struct broker *broker)
{
    struct parting *parting = &broker->parting;
    EACH (worker, broker, workers) {
        if (!is_worth_saving(broker, parting_withheld(worker)))
            parting_settle_withheld(broker, worker, false);
        if (worker->trainee.securing != 0)
            answer(broker, worker);
    }
    seal(broker);
    tell_of_save(broker);
    struct worker *worker = job_has_ended(broker->plan->outcome) ? NULL : furthest(broker);
    if (worker == NULL || !may_begin(broker, worker))
        return;
    struct state_name state = worker->trainee.holds;
    if (worker->trainee.served) {
        if (broker_coord_is_silent(broker) && broker_is_due(broker, parting->ask_at_ms) &&
            agent_ask_for_save(broker, worker))
            parting->ask_at_ms = broker->now_ms + REPEAT_MS;
    } else if (state.step > parting_saved_step(broker) && !names_equal(state, parting->tried) &&
               broker_is_due(broker, parting->ask_at_ms)) {
        checks_ask(broker, worker, CHECK_PARTING);
        broker_tell(broker, worker, LINK_JOB,
                    &(struct message){MSG_SAVE, .save = begin(broker, worker, state)});
    }
}

bool parting_is_safe(const struct broker *broker)
{
    uint64_t furthest_step = broker->progress.state.step;
    EACH (worker, broker, workers)
        furthest_step = max_u64(furthest_step, worker->trainee.holds.step);
    return !is_being_written(broker) && furthest_step <= parting_saved_step(broker);
}
