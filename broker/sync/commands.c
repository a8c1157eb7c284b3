/* The stream of commands to each worker: states, results, slots and the end. */
#include "broker/core.h"

enum {
    /* After the job's end no plan mends a broken link, so a worker waits only this long for one. */
    LAST_LINK_MS = 10000,
};

void session_end(struct broker *broker, struct worker *worker, enum ending ending,
                 const char *reason)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_END, .end = {ending, planned != NULL && planned->leader,
                                                   reason, broker->plan->outcome == JOB_FINISHED}});
    worker->session.ended = true;
    worker->completed = ending == END_COMPLETE;
    worker->led = worker->completed && planned != NULL && planned->leader;
    heartbeat_soon(broker);
}

static void now_holds(struct session *session, struct state_version name)
{
    session->holds = session->given = name;
    session->has_had_state = true;
    session->needs_snapshot = false;
}

static void init_state(struct broker *broker, struct worker *worker)
{
    /* Only a new process has initial weights. */
    if (worker->session.has_had_state) {
        worker->process.starts_over = true;
        supervisor_restart(broker, worker);
        return;
    }
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_LOAD, .load = {.version = broker->plan->base}});
    now_holds(&worker->session, broker->plan->base);
}

static void give_state(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    struct state_copy *copy = &broker->copy;
    bool leads_on = copy->version.step >= session->needs_from ||
                    result_log_find(&broker->result_log, copy->version.step + 1) != NULL;
    /* An older copy would only take a stranded worker to the same gap again. */
    if (copy->shares_count == 0 || !leads_on ||
        (session->needs_snapshot && copy->version.step <= session->holds.step))
        return;
    for (uint32_t i = 0; i < copy->shares_count; i++)
        broker_tell(broker, worker, CHANNEL_JOB,
                    &(struct message){MSG_LOAD, .load = {copy->version, i, copy->shares_count},
                                      .data = copy->shares[i]});
    copy->used_at_ms = broker->now_ms;
    now_holds(session, copy->version);
    session->loading = true;
    session->check_ordered = (struct check_order){0};
    session->lag_tracker =
        (struct lag_tracker){broker->now_ms, broker->head - copy->version.step, true};
}

void give_result(struct broker *broker, struct worker *worker, const struct logged_result *entry)
{
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_RESULT, .result = entry->result, .data = entry->data,
                                  .rows = entry->rows});
    now_holds(&worker->session, entry->result.version);
}

/* A worker applies only a result that stands and whose parent is its own state. */
static void give_results(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    for (;;) {
        saves_ask_if_due(broker, worker);
        fingerprints_ask_if_due(broker, worker);
        const struct logged_result *next =
            result_log_find(&broker->result_log, session->holds.step + 1);
        bool on_course = lineage_contains(&broker->plan->lineage, session->progress.state);
        if (next == NULL || !versions_equal(next->result.parent, session->holds) || !on_course ||
            session->holds.step >= session->progress.state.step + RESULT_WINDOW)
            return;
        give_result(broker, worker, next);
    }
}

static void assign(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct session *session = &worker->session;
    if (planned == NULL || session->holds.step < broker->head || broker->head >= plan->stop_at ||
        exit_save_holds_back(broker, worker))
        return;
    bool in_step = versions_equal(session->assigned.state, session->holds);
    bool had_none = range_length(session->assigned.slots) == 0;
    /* A follower is told only if it is in a step, with slots from an older plan. */
    if (range_length(planned->slots) == 0 ? !in_step || had_none
                                          : in_step && session->assigned.plan == plan->number)
        return;
    if (!in_step || !ranges_equal(session->assigned.slots, planned->slots))
        session->timers.assigned_at_ms = broker->now_ms;
    session->assigned = (struct assign){
        session->holds, plan->number,    planned->slots,
        plan->exact,    planned->leader, planned->share < plan->shares ? plan->shares : 0,
        plan->stopping};
    if (range_length(planned->slots) > 0)
        session->assigned.nccl_comm = nccl_step_choose(broker, session->holds.step);
    session->assigned.donates = broker->now_ms < session->warm_by_ms;
    if (broker->steps != NULL && session->hello->hello.gpu == 0)
        session->assigned.early_size = comm_early_size(broker->steps);
    session->delivered = session->nccl_rank.offered = 0;
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_ASSIGN, .assign = session->assigned});
}

static bool final_state_is_out_of_reach(const struct broker *broker)
{
    uint64_t since_ms = broker->catch_up.unanswered_since_ms;
    EACH (share, &broker->plan->source, shares)
        if (share->holder == 0)
            return true;
    return broker->plan->source.shares_count == 0 ||
           (since_ms != 0 && broker->now_ms - since_ms > LAST_LINK_MS);
}

static void command_admitted(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct session *session = &worker->session;
    bool job_ended = job_has_ended(plan->outcome);
    /* A step that has begun is discarded, after which the program has to load its state. */
    if (job_ended && plan->base.plan != 0 && session_enters_step_after(session, plan->base)) {
        session->holds = (struct state_version){0};
        session->assigned = (struct assign){0};
    }
    if (session_needs_state(session) && job_ended && final_state_is_out_of_reach(broker)) {
        session_end(broker, worker, END_WITHOUT_STATE,
                    "the job ended while this worker was behind");
        return;
    }
    if (session_needs_state(session) && planned != NULL && planned->init_source)
        init_state(broker, worker);
    else if (session_awaits_state(session))
        give_state(broker, worker);
    else
        session->needs_from = broker->head;
    if (session->holds.plan == 0)
        return;
    give_results(broker, worker);
    if (!job_ended)
        assign(broker, worker);
    else if (versions_equal(session->holds, plan->base))
        session_end(broker, worker, END_COMPLETE, NULL);
}

/* The init source loads the base as any worker would in sync mode, and then gives it to the
 * servers. */
static void command_served(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct session *session = &worker->session;
    session->served =
        planned == NULL || !planned->init_source || session->initialized_under == plan->number;
    if (!session->served && plan->source.shares_count == 0) {
        init_state(broker, worker);
        /* Its weights are still the initial ones. */
        session->has_had_state = false;
    } else if (session_awaits_state(session)) {
        give_state(broker, worker);
    }
    if (session->holds.plan != 0) {
        broker_tell(broker, worker, CHANNEL_JOB,
                    &(struct message){MSG_INIT_STATE, .init_state.id.save.plan = plan->number});
        session->holds = (struct state_version){0};
        session->served = true;
        session->initialized_under = session->ps_client.initializing = plan->number;
        session->ps_client.replica = (struct replica){0};
    }
    if (!session->ended)
        ps_client_advance(broker, worker);
}

static void command_departing(struct broker *broker, struct worker *worker)
{
    if (worker->session.holds.plan == 0)
        return;
    saves_ask_if_due(broker, worker);
    fingerprints_ask_if_due(broker, worker);
}

/* Without a plan's leave, only where nothing can be lost, or nothing can be saved any more. */
static bool may_retire(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    bool may_have_to_save = worker->session.holds.plan != 0 ||
                            (worker->session.admitted && plan_has_servers(broker->plan));
    return (planned != NULL && planned->released) || !may_have_to_save ||
           worker->process.told_to_end ||
           (worker->session.departing && job_has_ended(broker->plan->outcome));
}

void send_commands(struct broker *broker, struct worker *worker)
{
    if (broker->plan->outcome == JOB_FAILED) {
        session_end(broker, worker, END_FAILED, "the job has failed; `paceline status` says why");
    } else if (worker->session.retiring && may_retire(broker, worker)) {
        session_end(broker, worker, END_WITHOUT_STATE,
                    worker->process.only_saves
                        ? "this worker was started only to save the servers' state"
                        : "this worker was preempted");
        worker->process.released = !worker->session.departing;
    } else if (!worker->session.admitted || broker_is_fenced(broker)) {
        return;
    } else if (worker->session.hello->hello.spec.async && !job_has_ended(broker->plan->outcome)) {
        command_served(broker, worker);
    } else {
        worker->session.served = false;
        (worker->session.departing ? command_departing : command_admitted)(broker, worker);
    }
}
