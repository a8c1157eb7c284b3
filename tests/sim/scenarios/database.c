/* A coordinator whose database is empty or from a backup. */
#include "broker/context.h"
#include "checkpoint/format/format.h"
#include "common/util/xalloc.h"
#include "tests/sim/timeline.h"

static void database_is_empty(struct sim *sim)
{
    start(sim, "11");
    REACH(sim->furthest == 10);
    slow_down(sim);
    inflict(sim, "lose_database_alone", sim->nodes);
    REACH(sim->forgot);
    EXPECT(said(sim, "going on with the job that the nodes are running"));
}

/* The server has the job's plan, and no node knows its spec. */
static void database_is_empty_between_workers(struct sim *sim)
{
    sim->severity = LETHAL;
    sim->options.checkpoint_every = 15;
    start(sim, "01");
    REACH(saved_step(sim) == 15);
    strike(sim, "kill", "n1");
    hosts_kill_node(sim, &sim->nodes[1]);
    sim_after(sim, 12000, (struct sim_event){.kind = SIM_NODE_START, .node = &sim->nodes[1]});
    faults_replace_database(sim, NULL);
    EXPECT(said(sim, "resuming from the checkpoint of step 15"));
}

static void back_up_database(struct sim *sim, uint64_t step)
{
    sim->options.checkpoint_every = 5;
    start(sim, "111");
    REACH(saved_step(sim) == step);
    inflict(sim, "restore_database", sim->nodes);
    REACH(sim->backup != NULL);
}

/* It lacks the last plan. */
static void database_is_older(struct sim *sim)
{
    back_up_database(sim, 5);
    end_worker(sim, &sim->nodes[2]);
    REACH(sim->furthest == 20);
    slow_down(sim);
    inflict(sim, "restore_database", sim->nodes);
    REACH(sim->forgot);
    EXPECT(said(sim, "going on with the job that the nodes are running"));
}

/* No process is left, so only the nodes' folders tell of the later plans. */
static void database_is_older_than_folders(struct sim *sim)
{
    sim->severity = LETHAL;
    back_up_database(sim, 5);
    for (uint32_t i = 0; i < 2; i++) {
        inflict(sim, "kill_worker", &sim->nodes[i]);
        REACH(said(sim, "has joined"));
    }
    REACH(saved_step(sim) == 30);
    inflict(sim, "restore_database", sim->nodes);
    REACH(sim->forgot);
    EACH (node, sim, nodes)
        inflict(sim, "kill_node", node);
    EXPECT(said(sim, "going on from the newest, of step 30") && saved_step(sim) == 30);
    if (ledger_record(sim)->checkpoints->id.state.step == 5)
        sim_fail(sim, "the job counts on a checkpoint that has been pruned");
}

/* The nodes have a later plan than the database, but it has no base, and so no lineage. */
static void database_is_older_before_start(struct sim *sim)
{
    sim->severity = LETHAL;
    back_up_database(sim, 5);
    end_worker(sim, &sim->nodes[2]);
    REACH(saved_step(sim) == 20);
    sim->options.min_nodes = 4;
    hosts_kill_coord(sim);
    EACH (node, sim, nodes)
        inflict(sim, "kill_node", node);
    EACH (node, sim, nodes)
        REACH(node->life.alive);
    restart_coord(sim);
    EACH (node, sim, nodes)
        REACH(node->broker->plan->number != 0);
    uint64_t saved = saved_step(sim);
    sim->options.min_nodes = 3;
    faults_replace_database(sim, sim->backup);
    EXPECT(said(sim, "resuming from the checkpoint") &&
           sim->nodes->broker->plan->base.step >= saved);
}

/* The backup has the number of the servers' plan, but not the plan. */
static void database_lacks_servers_plan(struct sim *sim)
{
    sim->options.async = true;
    join_late(sim, "11", 3);
    slow_down(sim);
    REACH(ledger_record(sim)->plan > lineage_at(&ledger_record(sim)->lineage, NEVER).plan);
    inflict(sim, "restore_database", sim->nodes);
    REACH(sim->backup != NULL && sim->furthest >= 20);
    inflict(sim, "restore_database", sim->nodes);
    REACH(sim->forgot);
    EXPECT(said(sim, "going on with the job that the nodes are running"));
}

/* The restarted coordinator reserves the very plan number that its database has lost. */
static void database_lacks_one_plan(struct sim *sim)
{
    sim->severity = LETHAL;
    back_up_database(sim, 5);
    end_worker(sim, &sim->nodes[2]);
    REACH(saved_step(sim) == 20);
    inflict(sim, "restore_database", sim->nodes);
    REACH(sim->forgot);
    EACH (node, sim, nodes)
        inflict(sim, "kill_node", node);
    EXPECT(saved_step(sim) == 20);
}

/* The backup's newest checkpoint has been removed since, as a damaged one is. Only the number of
 * the nodes' plan shows that the backup is outdated. */
static void database_has_removed_checkpoint(struct sim *sim)
{
    sim->severity = LETHAL;
    back_up_database(sim, 10);
    struct save_id removed = sim->backup->record.checkpoints[1].id;
    sim->options.min_nodes = 4;
    hosts_kill_coord(sim);
    *APPEND(sim, rotten) = removed;
    EACH (node, sim, nodes) {
        inflict(sim, "kill_node", node);
        memory_disk_erase(&node->disk, save_folder_name(removed).text);
    }
    EACH (node, sim, nodes)
        REACH(node->life.alive);
    restart_coord(sim);
    EACH (node, sim, nodes)
        REACH(node->broker->plan->number != 0);
    sim->options.min_nodes = 3;
    faults_replace_database(sim, sim->backup);
    EXPECT(said(sim, "has been removed since; going on from that of step 5"));
}

/* The backup has no spec. The node knows it from the lost coordinator, and so admits a worker that
 * starts after its first heartbeat to the next. */
static void worker_is_admitted_unasked(struct sim *sim)
{
    struct sim_node *node = sim->nodes;
    struct sim_worker *late = sim->nodes[1].workers;
    sim->severity = LETHAL;
    start(sim, "11");
    REACH(sim->record != NULL);
    inflict(sim, "restore_database", node);
    REACH(late->life.alive);
    late->life.paused_until_ms = sim->now_ms + 30000;
    REACH(node->broker->workers[0].session.admitted);
    silence(sim, node);
    faults_replace_database(sim, sim->backup);
    end_worker(sim, late->node);
    REACH(sim->coordinator->life.alive);
    inflict(sim, "kill_worker", node);
    REACH(node->workers[0].life.alive);
    node->workers[0].life.paused_until_ms = sim->now_ms + 1500;
    node->mute_until_ms = 0;
    REACH(said(sim, "n0 joined") && node->broker->workers[0].session.admitted);
    reconnect(sim, node);
    EXPECT(saved_step(sim) == SIM_STEPS);
}

const struct scenario database_scenarios[] = {
    {"database-is-empty", database_is_empty},
    {"database-is-empty-between-workers", database_is_empty_between_workers},
    {"database-is-older", database_is_older},
    {"database-is-older-than-folders", database_is_older_than_folders},
    {"database-is-older-before-start", database_is_older_before_start},
    {"database-has-removed-checkpoint", database_has_removed_checkpoint},
    {"database-lacks-servers-plan", database_lacks_servers_plan},
    {"database-lacks-one-plan", database_lacks_one_plan},
    {"worker-is-admitted-unasked", worker_is_admitted_unasked},
    {NULL},
};
