#include "broker/sync/nccl_comm.h"

#include "broker/sync/nccl_step.h"
#include "broker/sync/step.h"
#include "broker/workers/session.h"
#include "broker/workers/supervisor.h"

enum {
    JOIN_MS = 60000,
    LEAST_JOIN_STEPS = 10,
    ABORT_MS = 10000,
    /* The back-off after a failure. It doubles, until a communicator lasts GOOD_REDUCES
     * reductions. */
    FIRST_PAUSE_MS = 1000,
    LONGEST_PAUSE_MS = 300000,
    GOOD_REDUCES = 100,
};

static bool has_slots(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    return planned != NULL && range_length(planned->slots) > 0;
}

static bool can_serve(const struct session *session)
{
    return session_is_active(session) && session->hello->hello.on_gpu &&
           !session->mode->has_servers && !session->away && !session->departing;
}

static uint32_t count_subtrees(struct range left, uint32_t slots)
{
    uint32_t count = 0;
    for (; range_length(left) > 0; count++)
        left.begin = range_first_subtree(left, slots).end;
    return count;
}

/* In exact mode a rank holds its own subtrees, and either the node's or a slice of everyone's. With
 * up to 64 slots that always fits in what it has reserved. */
static bool has_room(const struct broker *broker, uint32_t size)
{
    const struct plan *plan = broker->plan;
    const struct plan_node *node = plan_find_node(plan, broker->config.incarnation);
    uint64_t most = 0;
    uint64_t all = 0;
    if (!plan->exact)
        return true;
    EACH (worker, node, workers) {
        uint32_t own = count_subtrees(worker->slots, plan->slots);
        most = max_u64(most, own);
        all += own;
    }
    uint64_t sums = count_subtrees(plan_node_slots(node), plan->slots);
    return most + max_u64(sums, divide_up(all, size)) <= nccl_buffers(plan->slots, true);
}

/* Returns the number of ranks that the communicator should have, or 0 if there is to be none. */
static uint32_t wanted_size(const struct broker *broker)
{
    uint32_t size = 0;
    bool fatal = false;
    EACH (worker, broker, workers) {
        if (!has_slots(broker, worker))
            continue;
        if (!can_serve(&worker->session))
            return 0;
        fatal |= worker->session.sync.nccl_rank.fatal;
        size++;
    }
    return size > 1 && (fatal || !has_room(broker, size)) ? 0 : size;
}

static bool is_as_wanted(const struct broker *broker)
{
    EACH (worker, broker, workers)
        if (has_slots(broker, worker) != nccl_comm_has(&broker->nccl_comm, worker))
            return false;
    return wanted_size(broker) == broker->nccl_comm.size;
}

static void nccl_abort(struct broker *broker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    nccl_step_withdraw(broker);
    EACH (worker, broker, workers)
        if (nccl_comm_has(nccl_comm, worker))
            broker_tell(broker, worker, CHANNEL_JOB,
                        &(struct message){MSG_NCCL_ABORT, .nccl_abort = {nccl_comm->number}});
    nccl_comm->number = nccl_comm->size = 0;
    nccl_comm->formed = false;
    heartbeat_soon(broker);
}

void nccl_comm_give_up(struct broker *broker, const struct worker *culprit, const char *cause)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    nccl_comm->pause_ms = nccl_comm->pause_ms == 0 || nccl_comm->sums.finished >= GOOD_REDUCES
                              ? FIRST_PAUSE_MS
                              : min_u64(2 * nccl_comm->pause_ms, LONGEST_PAUSE_MS);
    nccl_comm->form_at_ms = broker->now_ms + nccl_comm->pause_ms;
    bool for_good = culprit != NULL && culprit->session.sync.nccl_rank.fatal;
    broker_add_event(broker, EVENT_NCCL_FAILED, culprit, "%s sums through shared memory%s: %s",
                     broker->config.name, for_good ? ", which is slower than NCCL" : " for now",
                     cause);
    nccl_abort(broker);
}

static void nccl_init(struct broker *broker, const struct worker *worker, const uint8_t *id,
                      uint32_t id_size)
{
    struct nccl_init order = {broker->nccl_comm.number, worker->session.sync.nccl_rank.rank,
                              broker->nccl_comm.size, id, id_size};
    broker_tell(broker, worker, CHANNEL_JOB, &(struct message){MSG_NCCL_INIT, .nccl_init = order});
}

static void form(struct broker *broker, uint32_t size)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    uint32_t rank = 0;
    nccl_comm->number = ++nccl_comm->last_number;
    nccl_comm->size = size;
    nccl_comm->joined = nccl_comm->sums.finished = nccl_comm->gathers.finished = 0;
    nccl_comm->named = false;
    nccl_comm->formed = size == 1;
    nccl_comm->since_ms = broker->now_ms;
    nccl_comm->seen_head = step_current(broker);
    nccl_comm->join_ms = max_u64(JOIN_MS, LENIENCE * broker->last_reply->patience_ms);
    nccl_comm->waited_ms = 0;
    EACH (worker, broker, workers) {
        if (!has_slots(broker, worker))
            continue;
        worker->session.sync.nccl_rank.nccl_comm = nccl_comm->number;
        worker->session.sync.nccl_rank.rank = rank;
        worker->session.sync.nccl_rank.joined = false;
        if (rank++ == 0)
            nccl_init(broker, worker, NULL, 0);
    }
    heartbeat_soon(broker);
}

static void on_named(struct broker *broker, const struct nccl_event *event)
{
    broker->nccl_comm.named = true;
    EACH (worker, broker, workers)
        if (nccl_comm_has(&broker->nccl_comm, worker) && worker->session.sync.nccl_rank.rank > 0)
            nccl_init(broker, worker, event->id, event->id_count);
}

static void on_joined(struct broker *broker, struct worker *worker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    worker->session.sync.nccl_rank.joined = true;
    nccl_comm->formed = ++nccl_comm->joined == nccl_comm->size;
    if (nccl_comm->formed)
        broker_add_event(broker, EVENT_NCCL_READY, NULL, "%s sums with NCCL, on %u workers",
                         broker->config.name, nccl_comm->size);
}

void nccl_comm_on_event(struct broker *broker, struct worker *worker,
                        const struct nccl_event *event)
{
    struct nccl_rank *nccl_rank = &worker->session.sync.nccl_rank;
    const struct nccl_comm *nccl_comm = &broker->nccl_comm;
    if (event->kind == NCCL_COMM_UNPINNED) {
        broker_add_event(
            broker, EVENT_WARNING, worker,
            "%s copies to and from its GPU more slowly, since the driver refuses to pin "
            "shared memory: %s",
            worker->name, event->problem);
        return;
    }
    nccl_rank->computing &= event->kind != NCCL_COMM_COMPUTED;
    if (event->kind == NCCL_COMM_COMPUTED)
        return;
    nccl_rank->aborting = event->kind == NCCL_COMM_ABORTING;
    nccl_rank->aborting_since_ms = broker->now_ms;
    nccl_rank->communicator = event->kind == NCCL_COMM_ABORTED ? 0 : event->nccl_comm;
    if (event->nccl_comm != nccl_comm->number || !nccl_comm_has(nccl_comm, worker) ||
        event->kind == NCCL_COMM_JOINING)
        return;
    nccl_rank->fatal |= event->kind == NCCL_COMM_FATAL;
    if (event->kind == NCCL_COMM_NAMED && nccl_rank->rank == 0 && !nccl_comm->named)
        on_named(broker, event);
    else if (event->kind == NCCL_COMM_JOINED && !nccl_rank->joined && !nccl_comm->formed)
        on_joined(broker, worker);
    else if (event->kind == NCCL_COMM_UPLOADED)
        nccl_rank->has_part = true;
    else if (event->kind == NCCL_COMM_REDUCED)
        nccl_rank->reducing = false;
    else if (event->kind == NCCL_COMM_FAILED || event->kind == NCCL_COMM_FATAL)
        nccl_comm_give_up(broker, worker, event->problem);
    else
        nccl_abort(broker);
}

static bool shares_communicator(const struct worker *peer, const struct nccl_rank *nccl_rank)
{
    return peer->session.sync.nccl_rank.communicator == nccl_rank->communicator &&
           nccl_rank->communicator != 0 && !peer->process.stuck_in_abort;
}

/* Only a kill ends an abort that is stuck. An abort may be waiting for any peer, so the ranks that
 * have not begun theirs are killed first. The wait starts over whenever a rank moves on or goes. */
static void watch_abort(struct broker *broker, struct worker *worker)
{
    struct nccl_rank *nccl_rank = &worker->session.sync.nccl_rank;
    uint32_t members = 0;
    uint32_t stalled = 0;
    if (!nccl_rank->aborting || worker->process.stuck_in_abort)
        return;
    EACH (peer, broker, workers) {
        members += shares_communicator(peer, nccl_rank);
        stalled += shares_communicator(peer, nccl_rank) && !peer->session.sync.nccl_rank.aborting;
    }
    if (nccl_rank->unfinished != members + stalled)
        nccl_rank->aborting_since_ms = broker->now_ms;
    nccl_rank->unfinished = members + stalled;
    if (!broker_is_due(broker, nccl_rank->aborting_since_ms +
                                   max_u64(ABORT_MS, broker->last_reply->patience_ms)))
        return;
    if (stalled == 0)
        supervisor_kill_in_abort(broker, worker);
    EACH (peer, broker, workers)
        if (shares_communicator(peer, nccl_rank) && !peer->session.sync.nccl_rank.aborting)
            supervisor_kill_in_abort(broker, peer);
}

/* A worker attends to NCCL only between slots, and not in a map. So time counts only once a step
 * has shown that all have had a chance, and each step counts for a bounded time. */
static void watch_forming(struct broker *broker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    if (step_current(broker) == nccl_comm->seen_head)
        return;
    nccl_comm->waited_ms +=
        min_u64(broker->now_ms - nccl_comm->since_ms, nccl_comm->join_ms / LEAST_JOIN_STEPS);
    nccl_comm->since_ms = broker->now_ms;
    nccl_comm->seen_head = step_current(broker);
    if (nccl_comm->waited_ms >= nccl_comm->join_ms)
        nccl_comm_give_up(broker, NULL, "NCCL does not connect; NCCL_DEBUG=WARN may say why");
}

void nccl_comm_advance(struct broker *broker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    EACH (worker, broker, workers)
        watch_abort(broker, worker);
    if (nccl_comm->number != 0 && !is_as_wanted(broker))
        nccl_abort(broker);
    uint32_t size = nccl_comm->number == 0 ? wanted_size(broker) : 0;
    if (size == 1 || (size > 1 && broker_is_due(broker, nccl_comm->form_at_ms)))
        form(broker, size);
    if (nccl_comm->number != 0 && !nccl_comm->formed)
        watch_forming(broker);
    nccl_step_advance(broker);
}

enum sum_kind nccl_comm_sum_kind(const struct broker *broker)
{
    if (!broker->nccl_comm.formed)
        return SUM_SHARED_MEMORY;
    return broker->nccl_comm.size == 1 ? SUM_ONE_GPU : SUM_NCCL;
}
