/* The servers of async mode, and the workers without which they cannot save. */
#include "broker/context.h"
#include "tests/sim/timeline.h"

/* Its links do not fall silent at the same moment. */
static void sequencer_is_cut_off(struct sim *sim)
{
    sim->options.async = true;
    start(sim, "111");
    REACH(sim->furthest >= 5);
    slow_down(sim);
    struct sim_node *cut = network_node(sim, sim->nodes->broker->plan->servers_plan.sequencer);
    strike(sim, "cut every link of", cut->name);
    EACH (node, sim, nodes)
        node->cut_until_ms[cut - sim->nodes] = cut->cut_until_ms[node - sim->nodes] = NEVER;
    EXPECT(sim->furthest == SIM_STEPS);
}

static void only_server_drains(struct sim *sim)
{
    sim->options.async = true;
    start(sim, "11");
    REACH(sim->furthest >= 5);
    silence(sim, &sim->nodes[1]);
    REACH(said(sim, "n1 has been silent") && sim->furthest >= 15);
    inflict(sim, "drain_node", &sim->nodes[0]);
    REACH(said(sim, "n0 exits") && sim->furthest < SIM_STEPS);
    if (saved_step(sim) < sim->furthest)
        sim_fail(sim, "the only server in reach has left with commits that are not saved");
    reconnect(sim, &sim->nodes[1]);
}

/* No node with a worker is heard, and the server that returns has every stripe of an old state. */
static void stale_server_returns(struct sim *sim)
{
    sim->options.async = true;
    start(sim, "0111");
    REACH(sim->furthest >= 3);
    slow_down(sim);
    end_worker(sim, &sim->nodes[2]);
    end_worker(sim, &sim->nodes[3]);
    silence(sim, sim->nodes);
    REACH(said(sim, "n0 has been silent") && sim->furthest >= 20);
    uint64_t sequencer = sim->nodes[1].broker->plan->servers_plan.sequencer;
    const struct sim_node *heard = &sim->nodes[sim->nodes[3].incarnation == sequencer ? 2 : 3];
    EACH (node, sim, nodes)
        if (node != heard)
            silence(sim, node);
    reconnect(sim, sim->nodes);
    pass(sim, 4 * (uint64_t)SILENCE_MS);
    EACH (node, sim, nodes)
        reconnect(sim, node);
}

/* At first it hears nobody, and then only a server without workers. */
static void stop_before_workers_are_heard(struct sim *sim)
{
    sim->options.async = true;
    start(sim, "01");
    REACH(sim->furthest >= 10);
    silence(sim, &sim->nodes[0]);
    silence(sim, &sim->nodes[1]);
    restart_coord(sim);
    stop(sim);
    pass(sim, 2 * (uint64_t)SILENCE_MS);
    reconnect(sim, &sim->nodes[0]);
    pass(sim, 2 * (uint64_t)SILENCE_MS);
    reconnect(sim, &sim->nodes[1]);
    EXPECT(saved_step(sim) >= 10);
}

/* The coordinator last heard that there is no worker, and nothing to save. */
static void lose_only_async_worker(struct sim *sim)
{
    sim->options.async = true;
    start(sim, "1");
    REACH(sim->nodes->workers[0].loop.async.begun);
    inflict(sim, "kill_worker", sim->nodes);
    REACH(said(sim, "n0.0 died") && sim->furthest == 0);
}

/* The worker returns before the fence. */
static void pause_after_stop(struct sim *sim)
{
    lose_only_async_worker(sim);
    stop(sim);
    REACH(said(sim, "stopping"));
    sim->coordinator->life.paused_until_ms = sim->now_ms + 2500;
    REACH(sim->furthest > 0);
    EXPECT(saved_step(sim) > 0);
}

/* The worker returns, and its node misses the fence. */
static void stop_while_server_is_silent(struct sim *sim)
{
    lose_only_async_worker(sim);
    silence(sim, sim->nodes);
    stop(sim);
    REACH(sim->furthest > 0);
    pass(sim, 2 * (uint64_t)SILENCE_MS);
    reconnect(sim, sim->nodes);
    EXPECT(saved_step(sim) > 0);
}

/* Each gets the same batch in turn. With an even seed they exit at once, and otherwise depart. */
static void last_async_worker_leaves(struct sim *sim)
{
    sim->options.async = true;
    sim->quit_at = 13;
    sim->may_stop = true;
    start(sim, "011");
    REACH(said(sim, "n1.0 quits") && said(sim, "n2.0 quits"));
    EXPECT(sim->coord_has_exited && !sim->failed && saved_step(sim) == sim->furthest);
}

static void request_stop(struct sim *sim)
{
    struct outbox outbox = {0};
    strike(sim, "ask for a stop", "");
    sim->may_stop = true;
    outbox_send(&outbox, TO_COORD, 0, &(struct message){.type = MSG_STOP});
    sim_after(sim, 0,
              (struct sim_event){.kind = SIM_COORD_EVENT,
                                 .life = &sim->coordinator->life,
                                 .message = sim_decode(sim, outbox.actions),
                                 .coord.kind = COORD_MESSAGE});
    outbox_clear(&outbox);
}

/* Only the servers are left, for longer than any deadline. */
static void stop_without_workers(struct sim *sim)
{
    sim->options.async = true;
    start(sim, "001");
    REACH(sim->furthest >= 10);
    strike(sim, "kill", "n2");
    hosts_kill_node(sim, &sim->nodes[2]);
    request_stop(sim);
    pass(sim, 130000);
    strike(sim, "start", "n2");
    sim_after(sim, 0, (struct sim_event){.kind = SIM_NODE_START, .node = &sim->nodes[2]});
    EXPECT(sim->coord_has_exited && !sim->failed && saved_step(sim) >= 10);
}

/* The link never heals, and no worker is in the loop for whose sake a node could be left out. */
static void leaver_cannot_reach_server(struct sim *sim)
{
    struct sim_node *leaver = &sim->nodes[1];
    sim->options.async = true;
    sim->quit_at = 13;
    sim->may_stop = true;
    start(sim, "01");
    REACH(said(sim, "n1.0 quits"));
    strike(sim, "cut the link", "");
    sim->nodes[0].cut_until_ms[1] = leaver->cut_until_ms[0] = NEVER;
    EXPECT(sim->coord_has_exited && !sim->failed && saved_step(sim) == sim->furthest);
}

/* With an even seed the worker that is to save is killed once. */
static void async_workers_exit_in_the_loop(struct sim *sim)
{
    sim->options.async = sim->quits_abruptly = sim->may_stop = true;
    sim->quit_at = 13;
    start(sim, "011");
    REACH(said(sim, "started again only to save") && sim->nodes[1].workers[0].life.alive);
    uint64_t left_at = sim->furthest;
    if (sim->seed % 2 == 0)
        inflict(sim, "kill_worker", &sim->nodes[1]);
    EXPECT(sim->coord_has_exited && !sim->failed && saved_step(sim) == left_at &&
           sim->furthest == left_at && sim->nodes[2].workers[0].life.number == 1);
}

/* The first exits at once, and the second never reaches its loop. The job must end all the same. */
static void savers_fail(struct sim *sim)
{
    sim->options.async = sim->quits_abruptly = sim->may_stop = sim->may_lose = true;
    sim->quit_at = 13;
    start(sim, "011");
    REACH(said(sim, "started again only to save") && sim->nodes[1].workers[0].life.alive);
    end_worker(sim, &sim->nodes[1]);
    struct life *second = &sim->nodes[2].workers[0].life;
    while (!second->alive)
        step_or_fail(sim, "no other node has tried");
    second->paused_until_ms = NEVER;
    EXPECT(sim->failed && said(sim, "on are lost"));
}

static void deserted_server_leaves_unwatched(struct sim *sim)
{
    sim->options.async = sim->quits_abruptly = sim->may_stop = true;
    sim->quit_at = 13;
    start(sim, "1");
    REACH(sim->furthest >= 10);
    hosts_kill_coord(sim);
    REACH(said(sim, "n0.0 quits"));
    uint64_t left_at = sim->furthest;
    strike(sim, "drain", "n0");
    hosts_tell_broker(sim, sim->nodes, 100, (struct broker_event){.kind = ON_DRAIN});
    REACH(said(sim, "n0 exits"));
    restart_coord(sim);
    EXPECT(saved_step(sim) >= left_at);
}

/* The batch comes free when the only worker that is left has already met the stream's end. */
static void batch_is_freed_after_the_end(struct sim *sim)
{
    sim->options.async = sim->stream.is_used = sim->stream.is_short = true;
    start(sim, "11");
    struct sim_worker *holder = sim->nodes[1].workers;
    REACH(holder->loop.async.begun && holder->computing);
    holder->life.paused_until_ms = NEVER;
    REACH(sim->nodes[0].workers->loop.async.beyond_end);
    strike(sim, "kill", "n1");
    hosts_kill_node(sim, &sim->nodes[1]);
    EXPECT(sim->furthest == sim->length);
}

const struct scenario servers_scenarios[] = {
    {"sequencer-is-cut-off", sequencer_is_cut_off},
    {"only-server-drains", only_server_drains},
    {"stale-server-returns", stale_server_returns},
    {"stop-before-workers-are-heard", stop_before_workers_are_heard},
    {"pause-after-stop", pause_after_stop},
    {"stop-while-server-is-silent", stop_while_server_is_silent},
    {"last-async-worker-leaves", last_async_worker_leaves},
    {"stop-without-workers", stop_without_workers},
    {"leaver-cannot-reach-server", leaver_cannot_reach_server},
    {"async-workers-exit-in-the-loop", async_workers_exit_in_the_loop},
    {"savers-fail", savers_fail},
    {"deserted-server-leaves-unwatched", deserted_server_leaves_unwatched},
    {"batch-is-freed-after-the-end", batch_is_freed_after_the_end},
    {NULL},
};
