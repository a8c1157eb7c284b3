/* Keeping one communicator for the node's slot holders; see common/crew.h. Steps never wait for it:
 * until it is ready they are summed in shared memory. */
#include "broker/core.h"
#include "common/text.h"

enum {
    JOIN_MS = 60000,
    LEAST_JOIN_STEPS = 10,
    ABORT_MS = 10000,
    /* After a failure. It doubles, until a crew has lasted this many rounds. */
    FIRST_PAUSE_MS = 1000,
    LONGEST_PAUSE_MS = 300000,
    GOOD_ROUNDS = 100,
};

static bool has_slots(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    return planned != NULL && cover_length(planned->slots) > 0;
}

static bool can_serve(const struct trainee *trainee)
{
    return trainee_is_active(trainee) && trainee->hello->hello.gpu != 0 &&
           !trainee->hello->hello.spec.async && !trainee->away && !trainee->departing;
}

static uint32_t count_subtrees(struct cover left, uint32_t slots)
{
    uint32_t count = 0;
    for (; cover_length(left) > 0; count++)
        left.begin = cover_first_subtree(left, slots).end;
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
    return most + max_u64(sums, divide_up(all, size)) <= crew_buffers(plan->slots, true);
}

/* 0 if there is to be none. */
static uint32_t wanted_size(const struct broker *broker)
{
    uint32_t size = 0;
    bool hopeless = false;
    EACH (worker, broker, workers) {
        if (!has_slots(broker, worker))
            continue;
        if (!can_serve(&worker->trainee))
            return 0;
        hopeless |= worker->trainee.crewman.hopeless;
        size++;
    }
    return size > 1 && (hopeless || !has_room(broker, size)) ? 0 : size;
}

static bool is_as_wanted(const struct broker *broker)
{
    EACH (worker, broker, workers)
        if (has_slots(broker, worker) != crew_has(&broker->crew, worker))
            return false;
    return wanted_size(broker) == broker->crew.size;
}

static void disband(struct broker *broker)
{
    struct crew_state *crew = &broker->crew;
    crew_steps_withdraw(broker);
    EACH (worker, broker, workers)
        if (crew_has(crew, worker))
            broker_tell(broker, worker, LINK_JOB,
                        &(struct message){MSG_DISBAND, .disband = {crew->number}});
    crew->number = crew->size = 0;
    crew->formed = false;
    report_soon(broker);
}

void crew_give_up(struct broker *broker, const struct worker *culprit, const char *cause)
{
    struct crew_state *crew = &broker->crew;
    crew->pause_ms = crew->pause_ms == 0 || crew->rounds >= GOOD_ROUNDS
                         ? FIRST_PAUSE_MS
                         : min_u64(2 * crew->pause_ms, LONGEST_PAUSE_MS);
    crew->form_at_ms = broker->now_ms + crew->pause_ms;
    bool for_good = culprit != NULL && culprit->trainee.crewman.hopeless;
    report_note(broker, EVENT_NCCL_FAILED, culprit, "%s sums through shared memory%s: %s",
                broker->config.name, for_good ? ", which is slower than NCCL" : " for now", cause);
    disband(broker);
}

static void enlist(struct broker *broker, const struct worker *worker, const uint8_t *id,
                   uint32_t id_size)
{
    struct enlist order = {broker->crew.number, worker->trainee.crewman.rank, broker->crew.size, id,
                           id_size};
    broker_tell(broker, worker, LINK_JOB, &(struct message){MSG_ENLIST, .enlist = order});
}

static void form(struct broker *broker, uint32_t size)
{
    struct crew_state *crew = &broker->crew;
    uint32_t rank = 0;
    crew->number = ++crew->last_number;
    crew->size = size;
    crew->joined = crew->rounds = 0;
    crew->named = false;
    crew->formed = size == 1;
    crew->since_ms = broker->now_ms;
    crew->seen_head = broker->head;
    crew->join_ms = max_u64(JOIN_MS, LENIENCE * broker->guide->patience_ms);
    crew->waited_ms = 0;
    EACH (worker, broker, workers) {
        if (!has_slots(broker, worker))
            continue;
        worker->trainee.crewman.crew = crew->number;
        worker->trainee.crewman.rank = rank;
        worker->trainee.crewman.joined = false;
        if (rank++ == 0)
            enlist(broker, worker, NULL, 0);
    }
    report_soon(broker);
}

static void on_named(struct broker *broker, const struct crew_news *news)
{
    broker->crew.named = true;
    EACH (worker, broker, workers)
        if (crew_has(&broker->crew, worker) && worker->trainee.crewman.rank > 0)
            enlist(broker, worker, news->id, news->id_count);
}

static void on_joined(struct broker *broker, struct worker *worker)
{
    struct crew_state *crew = &broker->crew;
    worker->trainee.crewman.joined = true;
    crew->formed = ++crew->joined == crew->size;
    if (crew->formed)
        report_note(broker, EVENT_NCCL_READY, NULL, "%s sums with NCCL, on %u workers",
                    broker->config.name, crew->size);
}

void crew_on_news(struct broker *broker, struct worker *worker, const struct crew_news *news)
{
    struct crewman *crewman = &worker->trainee.crewman;
    const struct crew_state *crew = &broker->crew;
    if (news->kind == CREW_UNPINNED) {
        report_note(broker, EVENT_WARNING, worker,
                    "%s copies to and from its GPU more slowly, since the driver refuses to pin "
                    "shared memory: %s",
                    worker->name, news->problem);
        return;
    }
    crewman->aborting = news->kind == CREW_ABORTING;
    crewman->aborting_since_ms = broker->now_ms;
    crewman->communicator = news->kind == CREW_ABORTED ? 0 : news->crew;
    if (news->crew != crew->number || !crew_has(crew, worker) || news->kind == CREW_JOINING)
        return;
    crewman->hopeless |= news->kind == CREW_HOPELESS;
    if (news->kind == CREW_NAMED && crewman->rank == 0 && !crew->named)
        on_named(broker, news);
    else if (news->kind == CREW_JOINED && !crewman->joined && !crew->formed)
        on_joined(broker, worker);
    else if (news->kind == CREW_REDUCED)
        crewman->reducing = false;
    else if (news->kind == CREW_FAILED || news->kind == CREW_HOPELESS)
        crew_give_up(broker, worker, news->problem);
    else
        disband(broker);
}

static bool shares_communicator(const struct worker *peer, const struct crewman *crewman)
{
    return peer->trainee.crewman.communicator == crewman->communicator &&
           crewman->communicator != 0 && !peer->process.stuck_in_abort;
}

static void kill_for_abort(struct broker *broker, struct worker *worker)
{
    worker->process.stuck_in_abort = true;
    roster_restart(broker, worker);
}

/* Only another process can end a call that is stuck. An abort may be waiting for any peer, so those
 * that have not begun theirs go first, and the wait starts over whenever one has moved or gone. */
static void watch_abort(struct broker *broker, struct worker *worker)
{
    struct crewman *crewman = &worker->trainee.crewman;
    uint32_t members = 0;
    uint32_t stalled = 0;
    if (!crewman->aborting || worker->process.stuck_in_abort)
        return;
    EACH (peer, broker, workers) {
        members += shares_communicator(peer, crewman);
        stalled += shares_communicator(peer, crewman) && !peer->trainee.crewman.aborting;
    }
    if (crewman->unfinished != members + stalled)
        crewman->aborting_since_ms = broker->now_ms;
    crewman->unfinished = members + stalled;
    if (!broker_is_due(broker,
                       crewman->aborting_since_ms + max_u64(ABORT_MS, broker->guide->patience_ms)))
        return;
    if (stalled == 0)
        kill_for_abort(broker, worker);
    EACH (peer, broker, workers)
        if (shares_communicator(peer, crewman) && !peer->trainee.crewman.aborting)
            kill_for_abort(broker, peer);
}

/* A worker attends to NCCL only between slots, and not in a map. So time counts once a step has
 * shown that all have looked, and no step counts for much. */
static void watch_forming(struct broker *broker)
{
    struct crew_state *crew = &broker->crew;
    if (broker->head == crew->seen_head)
        return;
    crew->waited_ms += min_u64(broker->now_ms - crew->since_ms, crew->join_ms / LEAST_JOIN_STEPS);
    crew->since_ms = broker->now_ms;
    crew->seen_head = broker->head;
    if (crew->waited_ms >= crew->join_ms)
        crew_give_up(broker, NULL, "NCCL does not connect; NCCL_DEBUG=WARN may say why");
}

void crew_advance(struct broker *broker)
{
    struct crew_state *crew = &broker->crew;
    EACH (worker, broker, workers)
        watch_abort(broker, worker);
    if (crew->number != 0 && !is_as_wanted(broker))
        disband(broker);
    uint32_t size = crew->number == 0 ? wanted_size(broker) : 0;
    if (size == 1 || (size > 1 && broker_is_due(broker, crew->form_at_ms)))
        form(broker, size);
    if (crew->number != 0 && !crew->formed)
        watch_forming(broker);
    crew_steps_advance(broker);
}

enum sum_kind crew_sum_kind(const struct broker *broker)
{
    if (!broker->crew.formed)
        return SUM_SHARED_MEMORY;
    return broker->crew.size == 1 ? SUM_ONE_GPU : SUM_NCCL;
}
