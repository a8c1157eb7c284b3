/* Workers and nodes that leave with the only copy of the state. */
#include "broker/checkpoint/storage.h"
#include "broker/context.h"
#include "tests/sim/timeline.h"

/* Both leave in the same step. With an even seed they exit at once, and otherwise depart. */
static void last_holders_leave(struct sim *sim)
{
    sim->quit_at = 13;
    sim->may_stop = true;
    start(sim, "11");
    REACH(said(sim, "n0.0 quits") && said(sim, "n1.0 quits"));
    EXPECT(saved_step(sim) == 12);
}

static void nodes_leave_without_coordinator(struct sim *sim)
{
    start(sim, "11");
    REACH(sim->furthest == 5);
    slow_down(sim);
    inflict(sim, "drain_all_unwatched", sim->nodes);
    REACH(said(sim, "n0 exits") && said(sim, "n1 exits") && !sim->coordinator->life.alive);
    uint64_t left_at = sim->furthest;
    EXPECT(saved_step(sim) + 1 >= left_at && sim->furthest == left_at);
}

/* The next coordinator first hears that the worker has gone, and only then of the folders. */
static void last_holder_leaves_unwatched(struct sim *sim)
{
    sim->options.archive = true;
    sim->quit_at = 13;
    sim->may_stop = true;
    start(sim, "1");
    REACH(sim->furthest == 5);
    strike(sim, "kill the coordinator", "");
    hosts_kill_coord(sim);
    REACH(sim->nodes->broker->exit_save.state.step == sim->quit_at - 1);
    end_worker(sim, sim->nodes);
    pass(sim, 5000);
    sim->archive.mute_until_ms = sim->now_ms + 8000;
    if (sim->seed % 2 == 0)
        faults_replace_database(sim, NULL);
    else
        restart_coord(sim);
    EXPECT(sim->coord_has_exited && !sim->failed && saved_step(sim) == sim->quit_at - 1);
}

/* The next coordinator has a worker to start with, while the last holder's save is being written.
 */
static void restart_during_exit_save(struct sim *sim)
{
    struct sim_node *holder = &sim->nodes[0];
    struct sim_node *other = &sim->nodes[1];
    sim->quit_at = 13;
    sim->may_stop = true;
    start(sim, "11");
    REACH(sim->furthest == 5);
    silence(sim, other);
    REACH(sim->furthest == 9);
    inflict(sim, "kill_worker", other);
    hosts_kill_coord(sim);
    holder->services[STORAGE_NODE].life.paused_until_ms = sim->now_ms + 8000;
    REACH(holder->broker->exit_save.state.step == sim->quit_at - 1);
    end_worker(sim, holder);
    reconnect(sim, other);
    restart_coord(sim);
    EXPECT(saved_step(sim) == sim->quit_at - 1);
}

static void start_to_quit(struct sim *sim)
{
    sim->options.exact = true;
    sim->quit_at = 13;
    sim->may_stop = true;
    start(sim, "11");
    REACH(step_of(sim->nodes) == 9);
}

/* Both leave in one step. n1 is the last and saves, while n0 is slow to show its state. */
static void quit_apart(struct sim *sim)
{
    struct sim_worker *first = sim->nodes[0].workers;
    struct sim_worker *last = sim->nodes[1].workers;
    REACH(last->node->broker->head == sim->quit_at || first->securing);
    last->life.paused_until_ms = sim->now_ms + 200;
    REACH(first->node->broker->workers[0].session.saves.securing != 0);
    first->life.paused_until_ms = sim->now_ms + 3000;
    REACH(last->node->broker->exit_save.state.step == sim->quit_at - 1);
}

/* A plan comes in between, and rests on the result that neither applies. */
static void workers_leave_apart(struct sim *sim)
{
    start_to_quit(sim);
    quit_apart(sim);
    EXPECT(sim->coord_has_exited && !sim->failed && saved_step(sim) == sim->quit_at - 1);
}

static void last_holder_has_full_disk(struct sim *sim)
{
    start_to_quit(sim);
    strike(sim, "fill the disk of", "n1");
    sim->nodes[1].disk.full = sim->save_was_hindered = true;
    /* With an even seed the workers exit at once, and at first the other disk is full too. */
    sim->nodes[0].disk.full = sim->seed % 2 == 0;
    quit_apart(sim);
    if (sim->nodes[0].disk.full)
        pass(sim, 10000);
    sim->nodes[0].disk.full = false;
    EXPECT(saved_step(sim) == sim->quit_at - 1);
}

static bool has_copy_without_manifest(const struct sim_node *node)
{
    EACH (stored_copy, storage_inventory(&node->broker->storages[STORAGE_NODE]), stored_copies)
        if (stored_copy->condition == COPY_WRITTEN)
            return true;
    return false;
}

/* The copy that stands in for a full disk is the only one, and has no manifest yet. */
static void last_holder_dies_after_handing_on(struct sim *sim)
{
    struct sim_node *holder = &sim->nodes[1];
    sim->severity = LETHAL;
    sim->quit_at = 13;
    sim->may_stop = true;
    start(sim, "01");
    REACH(step_of(holder) == 9);
    strike(sim, "fill the disk of", holder->name);
    holder->disk.full = sim->save_was_hindered = true;
    REACH(has_copy_without_manifest(sim->nodes));
    sim->nodes->mute_until_ms = sim->now_ms + 400;
    inflict(sim, "kill_node", holder);
    EXPECT(saved_step(sim) == sim->quit_at - 1);
}

static void damaged_replica_leaves_slowly(struct sim *sim)
{
    start_to_quit(sim);
    damage(sim, sim->nodes);
    quit_apart(sim);
    EXPECT(said(sim, "differs from that of"));
}

static void stop_loses_steps(struct sim *sim)
{
    sim->severity = LETHAL;
    sim->options.checkpoint_every = 10;
    start(sim, "11");
    REACH(sim->applied_in_run >= 15);
    inflict(sim, "kill_workers", sim->nodes);
    stop(sim);
    EXPECT(sim->failed && said(sim, "the steps from 10 on are lost"));
}

/* The stop comes before the job is as far again as it was. */
static void stop_after_going_back(struct sim *sim)
{
    sim->severity = LETHAL;
    sim->options.checkpoint_every = 15;
    start(sim, "1");
    REACH(sim->applied_in_run >= 25 && saved_step(sim) == 15);
    inflict(sim, "kill_worker", sim->nodes);
    REACH(said(sim, "going back to step 15") && sim->nodes->workers[0].life.alive);
    slow_down(sim);
    REACH(sim->applied_in_run == 16);
    stop(sim);
    EXPECT(sim->coord_has_exited && !sim->failed && saved_step(sim) < 24);
}

/* Its worker has exited, and its save is yet to be written. Odd seeds are in async mode. */
static void last_leaver_falls_silent(struct sim *sim)
{
    struct sim_node *leaver = &sim->nodes[1];
    sim->options.async = sim->seed % 2 == 1;
    sim->quit_at = 13;
    sim->may_stop = true;
    start(sim, "11");
    REACH(sim->furthest >= 3);
    end_worker(sim, sim->nodes);
    REACH(said(sim, "n1.0 quits"));
    leaver->services[STORAGE_NODE].life.paused_until_ms = sim->now_ms + 3000;
    REACH(leaver->broker->exit_save.state.step > 0);
    end_worker(sim, leaver);
    REACH(said(sim, "n1.0 exited"));
    silence(sim, leaver);
    pass(sim, 20000);
    reconnect(sim, leaver);
    EXPECT(sim->coord_has_exited && !sim->failed && saved_step(sim) >= sim->furthest);
}

/* An error has ended both loops, and the scripts have caught it. */
static void leavers_in_doubt_exit_cleanly(struct sim *sim)
{
    sim->quits_in_doubt = true;
    start_to_quit(sim);
    EXPECT(sim->coord_has_exited && !sim->failed && saved_step(sim) == sim->quit_at - 1);
}

static void leaver_in_doubt_crashes(struct sim *sim)
{
    struct sim_worker *worker = sim->nodes->workers;
    sim->severity = LETHAL;
    sim->seed |= 1; /* With an even one it would exit at once. */
    sim->quits_in_doubt = sim->may_stop = true;
    sim->quit_at = 13;
    start(sim, "1");
    REACH(worker->quitting && !worker->securing);
    strike(sim, "crash", "n0.0");
    trainer_exit(sim, worker, EXIT_OWN_ERROR);
    sim->quit_at = 0;
    EXPECT(said(sim, "going back to step 0") && sim->furthest == SIM_STEPS);
}

const struct scenario leaving_scenarios[] = {
    {"last-holders-leave", last_holders_leave},
    {"nodes-leave-without-coordinator", nodes_leave_without_coordinator},
    {"last-holder-leaves-unwatched", last_holder_leaves_unwatched},
    {"restart-during-exit-save", restart_during_exit_save},
    {"workers-leave-apart", workers_leave_apart},
    {"last-holder-has-full-disk", last_holder_has_full_disk},
    {"last-holder-dies-after-handing-on", last_holder_dies_after_handing_on},
    {"damaged-replica-leaves-slowly", damaged_replica_leaves_slowly},
    {"stop-loses-steps", stop_loses_steps},
    {"stop-after-going-back", stop_after_going_back},
    {"last-leaver-falls-silent", last_leaver_falls_silent},
    {"leavers-in-doubt-exit-cleanly", leavers_in_doubt_exit_cleanly},
    {"leaver-in-doubt-crashes", leaver_in_doubt_crashes},
    {NULL},
};
