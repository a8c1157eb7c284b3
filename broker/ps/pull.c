#include "broker/ps/pull.h"

#include <stdlib.h>
#include <string.h>

#include "broker/checkpoint/save.h"
#include "broker/ps/rpc.h"
#include "broker/replica/replica.h"
#include "broker/transport/reassembly.h"
#include "common/proto/commit_log.h"
#include "common/util/xalloc.h"

void pull_clear(struct pull *pull)
{
    reassembly_clear(&pull->stripes);
    EACH (answer, pull, answers)
        reassembly_clear(&answer->changes);
    free(pull->answers);
    free(pull->pending_batches.batches);
    memset(pull, 0, sizeof *pull);
}

static void open_pull(const struct broker *broker, struct pull *pull, uint64_t ticket,
                      enum pull_scope scope)
{
    pull_clear(pull);
    pull->ticket = ticket;
    pull->scope = scope;
    pull->answers_count = broker->plan->nodes_count;
    pull->answers = xcalloc(pull->answers_count, sizeof *pull->answers);
    pull->oldest = NEVER;
}

void pull_begin(struct broker *broker, struct worker *worker, uint64_t least_step)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    enum pull_scope scope = ps_client->weights.init_plan == 0 ? SCOPE_VALUES : SCOPE_CHANGES;
    open_pull(broker, &ps_client->pull, ++broker->ps.tickets, scope);
    rpc_send_to_servers(
        broker, (struct rpc){RPC_PULL,
                             {broker->config.incarnation, ps_client->pull.ticket, worker->index},
                             .step = least_step,
                             .since = ps_client->weights.oldest,
                             .scope = scope});
}

static void take_stripe(struct broker *broker, struct pull *pull,
                        const struct incoming_rpc *incoming)
{
    uint64_t size = scope_size(&broker->ps.striping, pull->scope);
    struct span fragment = incoming->data;
    struct error error;
    if (pull->scope == SCOPE_CHANGES || incoming->rpc->index >= STRIPES || fragment.size == 0 ||
        !fragment_fits(size, incoming->offset, fragment))
        return;
    /* This node may be a server, so a lack of memory for a save must not fail it. */
    bool for_save = pull->scope == SCOPE_STATE;
    if (pull->stripes.received == 0 &&
        !reassembly_open(&pull->stripes, for_save ? &broker->states : &broker->results,
                         STRIPES * size, &error)) {
        struct no_snapshot failure = {
            .id.save = {.plan = broker->plan->number, .state.step = incoming->rpc->step},
            .problem = error.text};
        if (for_save)
            saves_on_failure(broker, &broker->workers[incoming->rpc->request.worker], &failure);
        else
            broker_fail(broker, error.text);
    }
    reassembly_put(&pull->stripes, incoming->rpc->index * size + incoming->offset, fragment, false);
}

static void take_end(struct broker *broker, struct pull *pull, const struct incoming_rpc *incoming)
{
    const struct striping *striping = &broker->ps.striping;
    const struct rpc *rpc = incoming->rpc;
    struct pull_answer *answer = &pull->answers[incoming->peer_index];
    if (answer->complete || rpc->size > striping->flat_size + striping->all_rows_size ||
        !rpc_reassemble(broker, &answer->changes, &broker->ps.lent, incoming))
        return;
    answer->complete = true;
    pull->complete++;
    pull->oldest = min_u64(pull->oldest, rpc->step);
    pull->newest = max_u64(pull->newest, rpc->step);
    pull->staleness = rpc->staleness;
    pending_batches_assign(&pull->pending_batches, &rpc->pending_batches);
}

void pull_take(struct broker *broker, struct pull *pull, const struct incoming_rpc *incoming)
{
    const struct rpc *rpc = incoming->rpc;
    /* The sequencer begins the pull for a save, so a server's answer is the first that we hear of
     * it. */
    if (pull->ticket != rpc->request.ticket)
        open_pull(broker, pull, rpc->request.ticket, SCOPE_STATE);
    (rpc->kind == RPC_STRIPE ? take_stripe : take_end)(broker, pull, incoming);
}

bool pull_is_complete(const struct broker *broker, const struct pull *pull)
{
    return pull->ticket != 0 && pull->complete == broker->ps.servers &&
           (pull->scope == SCOPE_CHANGES ||
            pull->stripes.received == STRIPES * scope_size(&broker->ps.striping, pull->scope));
}

void pull_deliver(struct broker *broker, struct worker *worker, struct share_id save)
{
    const struct plan *plan = broker->plan;
    struct ps_client *ps_client = &worker->session.ps_client;
    struct pull *pull = &ps_client->pull;
    if (pull->scope == SCOPE_STATE)
        broker_tell(broker, worker, CHANNEL_JOB,
                    &(struct message){MSG_GATHERED, .gathered = {save, pull->pending_batches},
                                      .data = pull->stripes.whole});
    if (pull->scope == SCOPE_VALUES)
        broker_tell(
            broker, worker, CHANNEL_JOB,
            &(struct message){MSG_PULLED, .pulled.whole = true, .data = pull->stripes.whole});
    for (uint32_t i = 0; i < pull->answers_count; i++)
        if (pull->answers[i].changes.whole.size > 0)
            broker_tell(broker, worker, CHANNEL_JOB,
                        &(struct message){MSG_PULLED,
                                          .pulled.stripes = plan->nodes[i].shard.primary,
                                          .data = pull->answers[i].changes.whole});
    ps_client->weights =
        (struct weights_version){plan->servers_plan.commit_log.init_plan, pull->oldest,
                                 lineage_at(&plan->lineage, pull->newest)};
    replica_on_weights(worker);
    broker_raise_head(broker, pull->oldest);
    pull_clear(pull);
}
