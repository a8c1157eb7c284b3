/* A step's sum on the crew's GPUs, and what becomes of it; see common/crew.h. */
#include <stdlib.h>

#include "broker/core.h"
#include "common/must.h"
#include "common/rows.h"

enum { ROUND_MARGIN = 4, MOST_DOUBLINGS = 10 };

/* The workers get their slots at different times, and must all be told the same. */
uint32_t crew_steps_choose(struct broker *broker, uint64_t step)
{
    struct crew_state *crew = &broker->crew;
    struct state_name name = {step, broker->plan->number};
    if (!names_equal(crew->chosen_for, name))
        crew->chosen = crew->formed ? crew->number : 0;
    crew->chosen_for = name;
    return crew->chosen == crew->number ? crew->chosen : 0;
}

void crew_steps_forget(struct crew_state *crew)
{
    EACH (offer, crew, offers)
        span_drop(&offer->rows);
    free(crew->offers);
    crew->offers = NULL;
    crew->offers_count = crew->offered = 0;
}

void crew_steps_withdraw(struct broker *broker)
{
    crew_steps_forget(&broker->crew);
    broker->crew.in_round = false;
    EACH (worker, broker, workers) {
        struct trainee *trainee = &worker->trainee;
        trainee->delivered -= trainee->crewman.offered;
        trainee->crewman.offered = 0;
        trainee->crewman.reducing = false;
    }
}

bool crew_steps_on_offer(struct broker *broker, struct worker *worker,
                         const struct message *message)
{
    struct crew_state *crew = &broker->crew;
    struct trainee *trainee = &worker->trainee;
    struct cover slots = message->offer.slots;
    if (message->offer.crew != crew->number || !crew_has(crew, worker))
        return true;
    bool assigned =
        trainee_was_assigned(trainee, &message->offer) && trainee->assigned.crew == crew->number;
    if (assigned) {
        trainee->delivered += cover_length(slots);
        trainee->crewman.offered += cover_length(slots);
    }
    if (broker->steps == NULL || message->offer.plan != broker->plan->number)
        return true;
    EACH (offer, crew, offers)
        if (covers_overlap(offer->part.slots, slots))
            return false;
    if (!assigned || message->offer.state.step != broker->head || !rows_are_valid(message->rows) ||
        (broker->plan->exact && !cover_is_subtree(slots, broker->plan->slots)))
        return false;
    *APPEND(crew, offers) = (struct offer){{slots, trainee->crewman.rank}, span_ref(message->rows)};
    crew->offered += cover_length(slots);
    return true;
}

static struct cover node_slots(const struct broker *broker)
{
    return plan_node_slots(plan_find_node(broker->plan, broker->config.incarnation));
}

static int by_slots(const void *a, const void *b)
{
    return ((const struct offer *)a)->part.slots.begin < ((const struct offer *)b)->part.slots.begin
               ? -1
               : 1;
}

static void begin_round(struct broker *broker)
{
    struct crew_state *crew = &broker->crew;
    struct reduce order = {.crew = crew->number};
    qsort(crew->offers, crew->offers_count, sizeof *crew->offers, by_slots);
    EACH (offer, crew, offers)
        *APPEND(&order, parts) = offer->part;
    EACH (worker, broker, workers) {
        worker->trainee.crewman.reducing = crew_has(crew, worker);
        if (crew_has(crew, worker))
            broker_tell(broker, worker, LINK_JOB, &(struct message){MSG_REDUCE, .reduce = order});
    }
    free(order.parts);
    crew->in_round = true;
    crew->round_plan = broker->plan->number;
    crew->since_ms = broker->now_ms;
}

/* `out` holds a reference, if the job has rows at all. */
static bool add_rows(struct broker *broker, struct cover slots, struct pool *pool, struct span *out)
{
    struct {
        struct fold_input *items;
        uint32_t items_count;
    } lists = {0};
    struct error error;
    *out = (struct span){0};
    if (!broker->plan->table.has_rows)
        return true;
    EACH (offer, &broker->crew, offers)
        if (cover_contains(slots, offer->part.slots))
            *APPEND(&lists, items) = (struct fold_input){offer->part.slots, offer->rows};
    fold_arrange(lists.items, lists.items_count, broker->plan->slots, broker->plan->exact);
    bool ok = rows_fold(lists.items, lists.items_count, ALL_ROWS, pool, out, &error);
    free(lists.items);
    if (!ok)
        broker_fail(broker, error.text);
    return ok;
}

/* One that the log no longer reaches will need a copy of the state anyway. */
static bool needs_this_result(const struct broker *broker, const struct trainee *trainee)
{
    if (trainee_needs_state(trainee))
        return trainee_awaits_state(trainee);
    return trainee_is_active(trainee) && !trainee->departing &&
           (trainee->holds.step == broker->head ||
            log_find(&broker->log, trainee->holds.step + 1) != NULL);
}

static bool only_the_crew_needs_it(const struct broker *broker)
{
    EACH (worker, broker, workers)
        if (!crew_has(&broker->crew, worker) && needs_this_result(broker, &worker->trainee))
            return false;
    return broker->plan->nodes_count == 1;
}

static void leave_on_gpus(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct result result = {
        {broker->head + 1, plan->number}, lineage_at(&plan->lineage, broker->head), .on_gpu = true};
    struct span rows;
    if (!add_rows(broker, node_slots(broker), &broker->results, &rows))
        return;
    EACH (worker, broker, workers)
        if (crew_has(&broker->crew, worker))
            feed_result(broker, worker, &(struct log_entry){.result = result, .rows = rows});
    span_drop(&rows);
    group_skip(broker->steps, broker->head++);
    log_trim(&broker->log, NEVER, LOG_HOLDERS);
}

static void unload(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct crew_state *crew = &broker->crew;
    uint64_t chunk_size = group_chunk_size(broker->steps, table_size(&plan->table));
    uint32_t chunks = (uint32_t)divide_up(table_size(&plan->table), chunk_size);
    uint32_t sums = 0;
    for (struct cover left = node_slots(broker); cover_length(left) > 0; sums++) {
        struct input input = {plan->exact ? cover_first_subtree(left, plan->slots) : left};
        if (!add_rows(broker, input.slots, &broker->scratch, &input.rows))
            return;
        group_promise(broker->steps, broker->head, &input);
        span_drop(&input.rows);
        left.begin = input.slots.end;
    }
    EACH (worker, broker, workers) {
        struct crewman *crewman = &worker->trainee.crewman;
        if (!crew_has(crew, worker))
            continue;
        crewman->portions = sums * (chunks / crew->size + (crewman->rank < chunks % crew->size));
        broker_tell(
            broker, worker, LINK_JOB,
            &(struct message){MSG_UNLOAD, .unload = {chunk_size, crewman->rank, crew->size}});
    }
}

bool crew_steps_on_portion(struct broker *broker, struct worker *worker,
                           const struct message *message)
{
    const struct portion *portion = &message->portion;
    struct crewman *crewman = &worker->trainee.crewman;
    if (portion->plan != broker->plan->number)
        return true;
    if (crewman->portions == 0)
        return false;
    crewman->portions--;
    return broker->steps == NULL || group_supply(broker->steps, portion->state.step, portion->slots,
                                                 portion->index, message->data);
}

static void end_round(struct broker *broker)
{
    struct crew_state *crew = &broker->crew;
    crew->in_round = false;
    crew->round_ms = broker->now_ms - crew->since_ms;
    crew->timeouts = 0;
    crew->rounds += crew->rounds < UINT32_MAX;
    /* No sum outlives its plan. */
    if (broker->steps == NULL || crew->round_plan != broker->plan->number)
        return;
    EACH (worker, broker, workers)
        worker->trainee.crewman.offered = 0;
    if (only_the_crew_needs_it(broker))
        leave_on_gpus(broker);
    else
        unload(broker);
    crew_steps_forget(crew);
}

/* A false alarm costs a new communicator, so each makes the next deadline longer. A crew's first
 * round also makes NCCL's connections. */
static uint64_t round_limit_ms(const struct broker *broker)
{
    const struct crew_state *crew = &broker->crew;
    uint64_t limit_ms = max_u64(broker->guide->patience_ms * (crew->rounds == 0 ? LENIENCE : 1),
                                ROUND_MARGIN * crew->round_ms);
    return limit_ms << min_u64(crew->timeouts, MOST_DOUBLINGS);
}

static void watch_round(struct broker *broker)
{
    struct crew_state *crew = &broker->crew;
    bool over = true;
    EACH (worker, broker, workers)
        over &= !worker->trainee.crewman.reducing;
    if (over) {
        end_round(broker);
    } else if (crew->size > 1 && broker_is_due(broker, crew->since_ms + round_limit_ms(broker))) {
        struct error cause;
        error_set(&cause, "NCCL has not finished step %" PRIu64 " in %.1f seconds", broker->head,
                  (double)round_limit_ms(broker) / 1000);
        crew->timeouts++;
        crew_give_up(broker, NULL, cause.text);
    }
}

/* A member that is copying its state would keep the others in NCCL, where that looks like a hang.
 */
static bool all_are_ready(const struct broker *broker)
{
    const struct crew_state *crew = &broker->crew;
    if (crew->offered == 0 || crew->offered != cover_length(node_slots(broker)))
        return false;
    EACH (worker, broker, workers)
        if (crew_has(crew, worker) && worker->trainee.snapshots > 0)
            return false;
    return true;
}

void crew_steps_advance(struct broker *broker)
{
    struct crew_state *crew = &broker->crew;
    if (!crew->in_round && all_are_ready(broker))
        begin_round(broker);
    if (crew->in_round)
        watch_round(broker);
}
