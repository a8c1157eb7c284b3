/* The ranks of jobs in which each worker reads its own stream. */
#include "broker/context.h"
#include "tests/sim/timeline.h"

static void start_streams(struct sim *sim, const char *layout, uint32_t min_nodes)
{
    sim->spec.stream = true;
    sim->own_batches = sim->options.async ? 12 : 16;
    sim->options.min_nodes = min_nodes;
    for (uint32_t i = min_nodes; layout[i] != '\0'; i++)
        sim->nodes[i].deaf_until_ms = sim->nodes[i].mute_until_ms = NEVER;
    start(sim, layout);
}

static void let_join(struct sim_node *node)
{
    node->deaf_until_ms = node->mute_until_ms = 0;
}

static bool has_finished(const struct sim *sim)
{
    return sim->coord_has_exited && !sim->failed && said(sim, "finished");
}

/* The first worker has yet to come to the loop, and believes that it is alone. */
static void nodes_arrive_one_by_one(struct sim *sim)
{
    start_streams(sim, "11", 1);
    REACH(sim->nodes[0].workers->life.alive);
    sim->nodes[0].workers->life.paused_until_ms = sim->now_ms + 5000;
    let_join(&sim->nodes[1]);
    EXPECT(has_finished(sim) && said(sim, "ranks have changed") && sim->furthest == 16);
}

/* The node comes back to find that a spare has its rank. */
static void spare_takes_over_a_rank(struct sim *sim)
{
    sim->options.async = sim->seed % 3 == 2;
    sim->spec.every_rank = sim->seed % 3 == 1;
    start_streams(sim, "111", 2);
    REACH(sim->furthest >= 2);
    slow_down(sim);
    let_join(&sim->nodes[2]);
    REACH(said(sim, "n2 is a spare"));
    silence(sim, &sim->nodes[1]);
    EXPECT(sim->nodes[2].workers->life.alive);
    slow_down(sim);
    reconnect(sim, &sim->nodes[1]);
    EXPECT(has_finished(sim));
}

static void rank_is_lost_for_good(struct sim *sim)
{
    sim->may_fail = true;
    start_streams(sim, "11", 2);
    REACH(sim->furthest >= 5);
    strike(sim, "kill", "n1");
    hosts_kill_node(sim, &sim->nodes[1]);
    EXPECT(sim->failed && said(sim, "rank 1's batches was not") && saved_step(sim) == 16);
}

/* The steps with the leaver's batches are lost, so that rank is not done after all. */
static void steps_of_a_leaver_are_lost(struct sim *sim)
{
    sim->severity = LETHAL;
    sim->may_fail = true;
    start_streams(sim, "11", 2);
    REACH(sim->furthest >= 5);
    end_worker(sim, &sim->nodes[1]);
    REACH(sim->furthest >= 10);
    inflict(sim, "kill_worker", &sim->nodes[0]);
    EXPECT(sim->failed && said(sim, "rank 1's batches was not"));
}

static void every_rank_is_awaited(struct sim *sim)
{
    sim->spec.every_rank = true;
    start_streams(sim, "111", 3);
    REACH(sim->furthest >= 3);
    strike(sim, "pause the worker of", "n0");
    sim->nodes[0].workers->life.paused_until_ms = sim->now_ms + 20000;
    REACH(sim->furthest >= 6);
    inflict(sim, "kill_worker", &sim->nodes[1]);
    REACH(sim->furthest >= 9);
    strike(sim, "kill", "n2");
    hosts_kill_node(sim, &sim->nodes[2]);
    pass(sim, 130000);
    if (saved_step(sim) < sim->furthest)
        sim_fail(sim, "the job waits for a node with its steps unsaved");
    strike(sim, "start", "n2");
    sim_after(sim, 0, (struct sim_event){.kind = SIM_NODE_START, .node = &sim->nodes[2]});
    EXPECT(has_finished(sim) && sim->furthest == 16);
}

const struct scenario ranks_scenarios[] = {
    {"nodes-arrive-one-by-one", nodes_arrive_one_by_one},
    {"spare-takes-over-a-rank", spare_takes_over_a_rank},
    {"rank-is-lost-for-good", rank_is_lost_for_good},
    {"steps-of-a-leaver-are-lost", steps_of_a_leaver_are_lost},
    {"every-rank-is-awaited", every_rank_is_awaited},
    {NULL},
};
