/* Nodes and workers that fall silent, and nodes that lose their links. */
#include "broker/context.h"
#include "tests/sim/timeline.h"

/* n0 gets the slots while it still lacks results, which only n1 has logged. */
static void silent_node_has_the_only_log(struct sim *sim)
{
    struct sim_node *behind = &sim->nodes[0];
    struct sim_node *logger = &sim->nodes[1];
    start(sim, "11");
    REACH(sim->furthest == 10);
    silence(sim, behind);
    REACH(logger->broker->head == step_of(behind) + 3);
    uint64_t head = logger->broker->head;
    end_worker(sim, logger);
    logger->cut_until_ms[0] = NEVER;
    reconnect(sim, behind);
    REACH(behind->broker->plan->base.step == head && step_of(behind) + 1 < head);
    silence(sim, logger);
    REACH(said(sim, "n1 has been silent"));
    pass(sim, 5000);
    logger->cut_until_ms[0] = 0;
    reconnect(sim, logger);
}

/* The job has given up waiting for n1, and has gone back below the state that n1 has. */
static void node_returns_with_void_state(struct sim *sim)
{
    struct sim_node *absent = &sim->nodes[1];
    sim->severity = LETHAL;
    sim->options.checkpoint_every = 10;
    start(sim, "11");
    REACH(saved_step(sim) == 10 && step_of(absent) == 17);
    silence(sim, absent);
    inflict(sim, "kill_worker", &sim->nodes[0]);
    REACH(said(sim, "going back to step 10") && step_of(&sim->nodes[0]) == 12);
    reconnect(sim, absent);
    EXPECT(absent->workers[0].loop.progress.state.plan > 1 && sim->furthest < SIM_STEPS);
}

/* The link never heals, so the excluded node cannot earn its way back. */
static void only_excluded_node_has_workers(struct sim *sim)
{
    struct sim_node *nodes = sim->nodes;
    sim->options.archive = true;
    sim->options.checkpoint_every = 5;
    sim->severity = LETHAL;
    start(sim, "11");
    REACH(sim->furthest == 12);
    strike(sim, "cut the link", "");
    nodes[0].cut_until_ms[1] = nodes[1].cut_until_ms[0] = NEVER;
    REACH(sim->furthest == 22 && said(sim, "is left out until it reaches every node"));
    bool first_is_out = broker_is_excluded(nodes[0].broker);
    end_worker(sim, &nodes[first_is_out]);
    EXPECT(sim->furthest > 23);
}

/* The other node's worker is some steps behind, and saves what it has. */
static void stop_beyond_broken_link(struct sim *sim)
{
    struct sim_node *nodes = sim->nodes;
    sim->severity = LETHAL;
    start(sim, "11");
    REACH(sim->furthest == 12);
    strike(sim, "cut the link", "");
    nodes[0].cut_until_ms[1] = nodes[1].cut_until_ms[0] = NEVER;
    REACH(sim->applied_in_run >= 16 && said(sim, "is left out until it reaches every node"));
    end_worker(sim, &nodes[broker_is_excluded(nodes[0].broker)]);
    pass(sim, 5000);
    stop(sim);
    EXPECT(sim->failed && said(sim, "on are lost"));
}

static void restart_while_only_node_is_silent(struct sim *sim)
{
    struct sim_node *node = sim->nodes;
    sim->severity = LETHAL;
    start(sim, "1");
    REACH(sim->furthest == 10);
    /* With no state and no checkpoint to wait for, only its silence keeps it in the record. */
    inflict(sim, "kill_worker", node);
    REACH(node->workers[0].life.alive);
    node->workers[0].life.paused_until_ms = sim->now_ms + 1000;
    REACH(ledger_record(sim)->members_count == 1 && !ledger_record(sim)->members[0].had_slots);
    silence(sim, node);
    REACH(said(sim, "n0 has been silent"));
    pass(sim, 1000);
    restart_coord(sim);
    pass(sim, 5000);
    if (!said(sim, "the coordinator has restarted"))
        sim_fail(sim, "a run whose only node is silent was taken for one that has ended");
    reconnect(sim, node);
}

/* All that the new coordinator hears is that a worker has left. */
static void restart_while_last_holder_is_silent(struct sim *sim)
{
    start(sim, "11");
    REACH(sim->furthest == 5);
    end_worker(sim, &sim->nodes[1]);
    REACH(sim->furthest == 15);
    silence(sim, &sim->nodes[0]);
    sim->options.min_nodes = 1;
    restart_coord(sim);
    REACH(said(sim, "n0 has been silent"));
    pass(sim, 5000);
    reconnect(sim, &sim->nodes[0]);
}

/* To give it slots again would cost the others the patience once more. */
static void worker_stays_frozen(struct sim *sim)
{
    struct sim_worker *worker = sim->nodes->workers;
    start(sim, "3");
    REACH(sim->furthest >= 6 && worker->computing);
    worker->life.paused_until_ms = sim->now_ms + 10000;
    strike(sim, "freeze", "n0.0");
    REACH(said(sim, "n0.0 has kept the others waiting"));
    REACH(sim->furthest == 30);
    if (said(sim, "n0.0 has joined"))
        sim_fail(sim, "a worker that is still frozen was given slots");
}

const struct scenario silence_scenarios[] = {
    {"silent-node-has-the-only-log", silent_node_has_the_only_log},
    {"node-returns-with-void-state", node_returns_with_void_state},
    {"only-excluded-node-has-workers", only_excluded_node_has_workers},
    {"stop-beyond-broken-link", stop_beyond_broken_link},
    {"restart-while-only-node-is-silent", restart_while_only_node_is_silent},
    {"restart-while-last-holder-is-silent", restart_while_last_holder_is_silent},
    {"worker-stays-frozen", worker_stays_frozen},
    {NULL},
};
