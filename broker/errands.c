/* Async mode's letters, from one plan to the next. */
#include <string.h>

#include "broker/core.h"
#include "common/must.h"

static void take(void *context, uint32_t box, const struct letter *letter, struct span data)
{
    struct broker *broker = context;
    struct delivery delivery = {box, letter->errands, letter->offset, data};
    if (letter->errands_count != 1 || broker->plan->nodes[box].excluded)
        return;
    if (broker->async.sequencer != NULL)
        sequencer_take(broker, &delivery);
    server_take(broker, &delivery);
    agent_take(broker, &delivery);
}

static void confirm(void *context, const struct letter *label)
{
    (void)context, (void)label;
}

void errands_on_freeze(struct broker *broker)
{
    struct async *async = &broker->async;
    post_clear(&async->post);
    sequencer_free(async->sequencer);
    async->sequencer = NULL;
    server_on_freeze(&async->server);
    EACH (worker, broker, workers)
        agent_on_freeze(&worker->trainee.agent);
}

static void forget_spec(struct async *async)
{
    server_clear(&async->server);
    striping_clear(&async->striping);
    arena_free(async->arena);
    async->arena = NULL;
    async->spec_digest = 0;
}

static void adopt_spec(struct async *async, const struct spec *spec)
{
    uint64_t digest = codec_digest(&spec_schema, spec);
    if (digest == async->spec_digest)
        return;
    forget_spec(async);
    async->arena = must(arena_new());
    async->spec = *spec;
    async->spec_digest = digest;
    if (!schema_own(&spec_schema, &async->spec, async->arena) ||
        !striping_init(&async->striping, &async->spec))
        out_of_memory();
}

void errands_on_plan(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct async *async = &broker->async;
    if (!plan_has_servers(plan)) {
        forget_spec(async);
        return;
    }
    /* It keeps its stripes, in case the others lose theirs. */
    if (broker_is_excluded(broker))
        return;
    adopt_spec(async, &plan->serving.spec);
    async->post = (struct post){&broker->links, .addressee = {broker, take, confirm}};
    async->lent.shared = broker->config.shared_memory;
    async->self = plan_find_node(plan, broker->config.incarnation);
    async->servers = 0;
    EACH (node, plan, nodes) {
        post_add_box(&async->post, node->incarnation);
        async->servers += shard_stripes(&node->shard) != 0;
    }
    errands_find_box(broker, plan->serving.sequencer, &async->sequencer_box);
    if (plan->serving.sequencer == broker->config.incarnation)
        async->sequencer = sequencer_new(plan);
    /* The sequencer must hear which batches are taken before it hears that we are ready. */
    EACH (worker, broker, workers)
        if (trainee_is_active(&worker->trainee))
            agent_advance(broker, worker);
    server_on_plan(broker);
}

void errands_advance(struct broker *broker)
{
    struct async *async = &broker->async;
    shard_advance(broker);
    if (async->sequencer != NULL)
        sequencer_advance(broker);
    if (async_is_on(async))
        broker->wake_at_ms =
            min_u64(broker->wake_at_ms, post_advance(&async->post, broker->now_ms));
}

void errands_clear(struct broker *broker)
{
    errands_on_freeze(broker);
    forget_spec(&broker->async);
    pool_clear(&broker->async.inbound);
    pool_clear(&broker->async.lent);
}

static struct letter enclose(struct errand *errand)
{
    return (struct letter){.kind = LETTER_ERRAND, .errands = errand, .errands_count = 1};
}

void errands_send(struct broker *broker, uint32_t box, struct errand errand)
{
    post_send(&broker->async.post, box, enclose(&errand));
}

void errands_ship(struct broker *broker, uint32_t box, struct errand errand, struct span data)
{
    errand.size = data.size;
    post_ship(&broker->async.post, box, enclose(&errand), data);
}

void errands_send_to_servers(struct broker *broker, struct errand errand)
{
    EACH (node, broker->plan, nodes)
        if (shard_stripes(&node->shard) != 0)
            errands_send(broker, (uint32_t)(node - broker->plan->nodes), errand);
}

bool errands_find_box(const struct broker *broker, uint64_t incarnation, uint32_t *box)
{
    const struct plan_node *node = plan_find_node(broker->plan, incarnation);
    *box = node == NULL ? 0 : (uint32_t)(node - broker->plan->nodes);
    return node != NULL;
}

bool assembly_add(struct broker *broker, struct assembly *assembly, struct pool *pool,
                  const struct delivery *delivery)
{
    uint64_t size = delivery->errand->size;
    struct span piece = delivery->data;
    struct error error;
    if (delivery->offset != assembly->received || piece.size > size - assembly->received ||
        (assembly->whole.buffer != NULL && (assembly->whole.size != size || piece.size == 0)))
        return false;
    if (size == 0)
        return true;
    if (piece.size == size && assembly->whole.buffer == NULL && !pool->shared) {
        *assembly = (struct assembly){span_ref(piece), size};
        return true;
    }
    if (assembly->whole.buffer == NULL && !pool_take(pool, size, &assembly->whole, &error)) {
        broker_fail(broker, error.text);
        return false;
    }
    if (piece.size > 0)
        memcpy(span_bytes(assembly->whole) + assembly->received, span_bytes(piece), piece.size);
    assembly->received += piece.size;
    return assembly->received == size;
}

void assembly_clear(struct assembly *assembly)
{
    span_drop(&assembly->whole);
    assembly->received = 0;
}
