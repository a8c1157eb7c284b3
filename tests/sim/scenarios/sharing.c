/* Maps that the leader is to run, and objects whose node goes away. */
#include "tests/sim/timeline.h"

static void start_to_share(struct sim *sim, const char *layout)
{
    sim->map_every = 4;
    sim->names_maps = true;
    start(sim, layout);
}

/* The others come to each report long before the leader. */
static void slow_leader_reports(struct sim *sim)
{
    sim->options.patience_ms = 20000;
    start_to_share(sim, "21");
    REACH(sim->furthest == 2);
    sim->nodes->workers[0].slow_until_ms = NEVER;
    REACH(sim->furthest == 19);
    EXPECT(sim->reports == 5 && sim->reports_by_others == 0);
    EXPECT(sim->objects_got >= 5 * 10 && sim->objects_missed == 0);
}

static void leader_dies_in_its_report(struct sim *sim)
{
    start_to_share(sim, "111");
    REACH(sim->reports == 2);
    REACH(said(sim, "n0.0 reports"));
    strike(sim, "kill", "n0.0");
    trainer_exit(sim, &sim->nodes->workers[0], EXIT_KILLED);
    /* The successor is slow to answer the fence, and the third worker asks meanwhile. */
    sim->nodes[1].life.paused_until_ms = sim->now_ms + 2 * HEARTBEAT_MS;
    EXPECT(sim->reports == 3 && sim->reports_by_others == 0 && sim->furthest == 5);
}

static void leader_freezes_before_its_report(struct sim *sim)
{
    struct sim_worker *leader = &sim->nodes->workers[0];
    start_to_share(sim, "11");
    REACH(sim->furthest == 5 && leader->sharing_stage == GETTING);
    strike(sim, "freeze", "n0.0");
    leader->life.paused_until_ms = sim->now_ms + 40000;
    EXPECT(sim->furthest == 7 && sim->now_ms < leader->life.paused_until_ms);
}

static void node_with_objects_falls_silent(struct sim *sim)
{
    struct sim_worker *reader = &sim->nodes[1].workers[0];
    start_to_share(sim, "112");
    REACH(sim->furthest >= 5 && reader->sharing_stage == GETTING && reader->objects_read == 0);
    silence(sim, &sim->nodes[0]);
    silence(sim, &sim->nodes[2]);
    uint64_t step = sim->furthest;
    EXPECT(sim->objects_missed > 0 && sim->furthest > step);
    reconnect(sim, &sim->nodes[0]);
    reconnect(sim, &sim->nodes[2]);
}

/* One end of the link is left out, and follows the job through the third node. */
static void objects_lie_behind_a_broken_link(struct sim *sim)
{
    start_to_share(sim, "111");
    slow_down(sim);
    REACH(sim->furthest == 2);
    strike(sim, "cut the link", "");
    sim->nodes[1].cut_until_ms[2] = sim->nodes[2].cut_until_ms[1] = NEVER;
    REACH(said(sim, "is left out") && sim->objects_missed > 0);
    uint64_t missed = sim->objects_missed;
    const struct sim_worker *one = &sim->nodes[1].workers[0];
    const struct sim_worker *other = &sim->nodes[2].workers[0];
    uint64_t waiting_since_ms = sim->now_ms;
    while (sim->objects_missed < missed + 2) {
        if (one->sharing_stage != GETTING && other->sharing_stage != GETTING)
            waiting_since_ms = sim->now_ms;
        step_or_fail(sim, "the scenario never reached another object out of reach");
        if (sim->objects_missed > missed && sim->now_ms > waiting_since_ms + SILENCE_MS)
            sim_fail(sim, "a worker waits for each object that is out of reach");
    }
}

const struct scenario sharing_scenarios[] = {
    {"slow-leader-reports", slow_leader_reports},
    {"leader-dies-in-its-report", leader_dies_in_its_report},
    {"leader-freezes-before-its-report", leader_freezes_before_its_report},
    {"node-with-objects-falls-silent", node_with_objects_falls_silent},
    {"objects-lie-behind-a-broken-link", objects_lie_behind_a_broken_link},
    {NULL},
};
