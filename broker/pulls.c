/* Collects the servers' answers to a pull, and gives them to the worker all at once. So a change of
 * plan never leaves a worker with half of one. */
#include <stdlib.h>
#include <string.h>

#include "broker/core.h"
#include "common/book.h"
#include "common/must.h"

void pull_clear(struct pull *pull)
{
    span_drop(&pull->stripes);
    EACH (answer, pull, answers)
        assembly_clear(&answer->changes);
    free(pull->answers);
    free(pull->arrears.batches);
    memset(pull, 0, sizeof *pull);
}

static void open_pull(const struct broker *broker, struct pull *pull, uint64_t ticket,
                      enum depth depth)
{
    pull_clear(pull);
    pull->ticket = ticket;
    pull->depth = depth;
    pull->answers_count = broker->plan->nodes_count;
    pull->answers = must_alloc(pull->answers_count, sizeof *pull->answers);
    pull->oldest = NEVER;
}

void pull_begin(struct broker *broker, struct worker *worker, uint64_t least_step)
{
    struct agent *agent = &worker->trainee.agent;
    enum depth depth = agent->replica.era == 0 ? DEPTH_VALUES : DEPTH_CHANGES;
    open_pull(broker, &agent->pull, ++broker->async.tickets, depth);
    errands_send_to_servers(
        broker, (struct errand){ERRAND_PULL,
                                {broker->config.incarnation, agent->pull.ticket, worker->index},
                                .step = least_step,
                                .since = agent->replica.oldest,
                                .depth = depth});
}

static void take_stripe(struct broker *broker, struct pull *pull, const struct delivery *delivery)
{
    uint64_t size = depth_size(&broker->async.striping, pull->depth);
    struct span piece = delivery->data;
    struct error error;
    if (pull->depth == DEPTH_CHANGES || delivery->errand->index >= STRIPES || piece.size == 0 ||
        delivery->offset > size || piece.size > size - delivery->offset)
        return;
    /* This node may be a server, and must not die for a save. */
    bool for_save = pull->depth == DEPTH_STATE;
    if (pull->stripes_received == 0 && !pool_take(for_save ? &broker->states : &broker->results,
                                                  STRIPES * size, &pull->stripes, &error)) {
        struct no_snapshot failure = {
            .id.save = {.attempt = broker->plan->number, .state.step = delivery->errand->step},
            .problem = error.text};
        if (for_save)
            saves_on_failure(broker, &broker->workers[delivery->errand->attempt.worker], &failure);
        else
            broker_fail(broker, error.text);
    }
    if (pull->stripes.buffer != NULL)
        memcpy(span_bytes(pull->stripes) + delivery->errand->index * size + delivery->offset,
               span_bytes(piece), piece.size);
    pull->stripes_received += piece.size;
}

static void take_end(struct broker *broker, struct pull *pull, const struct delivery *delivery)
{
    const struct striping *striping = &broker->async.striping;
    const struct errand *errand = delivery->errand;
    struct pull_answer *answer = &pull->answers[delivery->box];
    if (answer->complete || errand->size > striping->image_size + striping->all_rows_size ||
        !assembly_add(broker, &answer->changes, &broker->async.lent, delivery))
        return;
    answer->complete = true;
    pull->complete++;
    pull->oldest = min_u64(pull->oldest, errand->step);
    pull->newest = max_u64(pull->newest, errand->step);
    pull->age = errand->age;
    arrears_assign(&pull->arrears, &errand->arrears);
}

void pull_take(struct broker *broker, struct pull *pull, const struct delivery *delivery)
{
    const struct errand *errand = delivery->errand;
    /* The sequencer begins the pull for a save, so its first answer is the first that we hear. */
    if (pull->ticket != errand->attempt.ticket)
        open_pull(broker, pull, errand->attempt.ticket, DEPTH_STATE);
    (errand->kind == ERRAND_STRIPE ? take_stripe : take_end)(broker, pull, delivery);
}

bool pull_is_complete(const struct broker *broker, const struct pull *pull)
{
    return pull->ticket != 0 && pull->complete == broker->async.servers &&
           (pull->depth == DEPTH_CHANGES ||
            pull->stripes_received == STRIPES * depth_size(&broker->async.striping, pull->depth));
}

void pull_hand_over(struct broker *broker, struct worker *worker, struct share_id save)
{
    const struct plan *plan = broker->plan;
    struct agent *agent = &worker->trainee.agent;
    struct pull *pull = &agent->pull;
    if (pull->depth == DEPTH_STATE)
        broker_tell(broker, worker, LINK_JOB,
                    &(struct message){MSG_GATHERED, .gathered = {save, pull->arrears},
                                      .data = pull->stripes});
    if (pull->depth == DEPTH_VALUES)
        broker_tell(broker, worker, LINK_JOB,
                    &(struct message){MSG_PULLED, .pulled.whole = true, .data = pull->stripes});
    for (uint32_t i = 0; i < pull->answers_count; i++)
        if (pull->answers[i].changes.whole.size > 0)
            broker_tell(broker, worker, LINK_JOB,
                        &(struct message){MSG_PULLED,
                                          .pulled.stripes = plan->nodes[i].shard.primary,
                                          .data = pull->answers[i].changes.whole});
    agent->replica = (struct replica){plan->serving.book.era, pull->oldest,
                                      lineage_at(&plan->lineage, pull->newest)};
    worker->trainee.has_had_state = true;
    broker->head = max_u64(broker->head, pull->oldest);
    pull_clear(pull);
}
