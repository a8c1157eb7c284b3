/* Situations that random faults seldom bring about, each as a timeline.
 *
 * A scenario sets up a cluster and strikes at chosen moments. Then the job runs to its end under
 * the simulator's usual checks. The seed only varies the timing. */
#include <string.h>

#include "broker/core.h"
#include "checkpoint/format.h"
#include "common/must.h"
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

static bool keeps_volume(const struct sim_node *node)
{
    return node->life.alive && node->broker->depots[DEPOT_VOLUME].path != NULL;
}

static bool lists_on_volume(const struct sim_node *node, uint64_t step)
{
    EACH (holding, depot_inventory(&node->broker->depots[DEPOT_VOLUME]), holdings)
        if (holding->id.save.state.step == step)
            return true;
    return false;
}

/* The first keeper never hears that another has had the volume, and has written to it. */
static void volume_changes_hands_twice(struct sim *sim)
{
    struct sim_node *first = &sim->nodes[0];
    struct sim_node *second = &sim->nodes[1];
    sim->has_volume = true;
    sim->options.checkpoint_every = 10;
    /* The node that is heard first gets the volume. */
    second->mute_until_ms = 2000;
    start(sim, "01");
    REACH(saved_step(sim) == 10 && keeps_volume(first));
    silence(sim, first);
    REACH(keeps_volume(second) && saved_step(sim) == 30 && lists_on_volume(second, 30));
    silence(sim, second);
    REACH(said(sim, "n1 has been silent") && keeps_volume(first));
    reconnect(sim, first);
    pass(sim, 2000);
    if (!lists_on_volume(first, 30))
        sim_fail(sim, "n0 does not know what the volume has got meanwhile");
    reconnect(sim, second);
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

/* Its links do not fall silent at the same moment. */
static void sequencer_is_cut_off(struct sim *sim)
{
    sim->options.async = true;
    start(sim, "111");
    REACH(sim->furthest >= 5);
    slow_down(sim);
    struct sim_node *cut = network_node(sim, sim->nodes->broker->plan->serving.sequencer);
    strike(sim, "cut every link of", cut->name);
    EACH (node, sim, nodes)
        node->cut_until_ms[cut - sim->nodes] = cut->cut_until_ms[node - sim->nodes] = NEVER;
    EXPECT(sim->furthest == SIM_STEPS);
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
    REACH(ledger_record(sim)->members_count == 1 && !ledger_record(sim)->members[0].holder);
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
    uint64_t sequencer = sim->nodes[1].broker->plan->serving.sequencer;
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

/* The worker returns before the freeze. */
static void pause_after_stop(struct sim *sim)
{
    lose_only_async_worker(sim);
    stop(sim);
    REACH(said(sim, "stopping"));
    sim->coord_life.paused_until_ms = sim->now_ms + 2500;
    REACH(sim->furthest > 0);
    EXPECT(saved_step(sim) > 0);
}

/* The worker returns, and its node misses the freeze. */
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

/* As in main.c, a window stands for the real one of 8 MiB. */
static void slow_the_links(struct sim *sim, uint64_t window_ms)
{
    sim->window = 64 * KIB;
    sim->bytes_per_second = sim->window * 1000 / window_ms;
    sim->latency_ms = chance_in(&sim->chance, 0, 150);
}

/* Its broker waits for the coordinator, so nothing has gone wrong. */
static void join_late(struct sim *sim, const char *layout, uint64_t step)
{
    struct sim_node *joiner = &sim->nodes[strlen(layout) - 1];
    sim->options.min_nodes = (uint32_t)strlen(layout) - 1;
    joiner->deaf_until_ms = joiner->mute_until_ms = NEVER;
    start(sim, layout);
    REACH(sim->furthest >= step && joiner->life.alive);
    joiner->deaf_until_ms = joiner->mute_until_ms = 0;
}

/* The state is several windows. The network checks that no byte of it is sent twice. */
static void join_on_slow_link(struct sim *sim)
{
    struct sim_node *joiner = &sim->nodes[1];
    const uint64_t window_ms = 3000;
    slow_the_links(sim, window_ms);
    sim->padding_size = 4 * sim->window;
    join_late(sim, "11", 2);
    slow_down(sim);
    REACH(joiner->broker->catch_up.state.transfer.fetch.offset > 0);
    if (sim->nodes[0].to_peers[1].busy_until_us / 1000 > sim->now_ms + window_ms)
        sim_fail(sim, "more than a window of the state waits in the link's queue");
    EXPECT(has_slots(joiner) && step_of(joiner) > 0 && sim->furthest < SIM_STEPS);
}

/* One chunk takes longer than a link may be silent. */
static void chunk_outlasts_silence(struct sim *sim)
{
    slow_the_links(sim, 14000);
    sim->ballast_size = sim->window / 2 / sizeof(float);
    sim->stop_at = 3;
    sim->may_stop = true;
    start(sim, "11");
    REACH(sim->furthest == 1);
    uint64_t began_ms = sim->now_ms;
    REACH(sim->furthest == 2 && sim->now_ms > began_ms + 2 * (uint64_t)SILENCE_MS);
}

/* The others make more results during one transfer of the state than a log holds. */
static void joiner_is_outrun(struct sim *sim)
{
    struct sim_node *joiner = &sim->nodes[1];
    slow_the_links(sim, 7000);
    sim->padding_size = 4 * sim->window;
    sim->log_bytes = 1;
    join_late(sim, "11", 2);
    slow_down(sim);
    REACH(joiner->broker->catch_up.state.transfer.fetch.offset > 0);
    EXPECT(has_slots(joiner) && step_of(joiner) > 0 && sim->furthest < SIM_STEPS);
}

/* In the step before a save, which is then the first to show the damage. */
static void replica_is_damaged(struct sim *sim)
{
    struct sim_node *victim = &sim->nodes[sim->seed % 3];
    sim->options.exact = true;
    sim->options.checkpoint_every = 7;
    sim->damage = DAMAGE_ALONE;
    start(sim, "111");
    REACH(step_of(victim) == 20 && victim->workers[0].loop.phase == PHASE_INNER &&
          has_slots(&sim->nodes[0]) && has_slots(&sim->nodes[1]) && has_slots(&sim->nodes[2]));
    inflict(sim, "damage_replica", victim);
    REACH(sim->damages == 1);
    EXPECT(said(sim, "differs from that of"));
}

static void weights_blow_up(struct sim *sim)
{
    sim->options.checkpoint_every = 5;
    sim->blow_up_at = 13;
    start(sim, "11");
    REACH(sim->furthest == sim->blow_up_at);
    EXPECT(sim->failed && said(sim, "stopped being finite in step 12:") && saved_step(sim) == 10);
}

static void replicas_round_unevenly(struct sim *sim)
{
    sim->options.checkpoint_every = 5;
    sim->rounds_unevenly = true;
    start(sim, "11");
    EXPECT(said(sim, "differ by rounding"));
}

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
    REACH(said(sim, "n0 exits") && said(sim, "n1 exits") && !sim->coord_life.alive);
    uint64_t left_at = sim->furthest;
    EXPECT(saved_step(sim) + 1 >= left_at && sim->furthest == left_at);
}

/* No coordinator hears their fingerprints. Odd seeds are exact. */
static void damaged_replica_leaves_unwatched(struct sim *sim)
{
    sim->options.exact = sim->seed % 2 == 1;
    start(sim, "11");
    REACH(sim->furthest == 18);
    slow_down(sim);
    damage(sim, sim->nodes);
    REACH(sim->furthest == 21);
    inflict(sim, "drain_all_unwatched", sim->nodes);
    EXPECT(said(sim, "saved by itself differs from that of"));
}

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
    REACH(sim->nodes->broker->parting.state.step == sim->quit_at - 1);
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
static void restart_during_parting_save(struct sim *sim)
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
    holder->services[DEPOT_NODE].life.paused_until_ms = sim->now_ms + 8000;
    REACH(holder->broker->parting.state.step == sim->quit_at - 1);
    end_worker(sim, holder);
    reconnect(sim, other);
    restart_coord(sim);
    EXPECT(saved_step(sim) == sim->quit_at - 1);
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

static void erase_copies(struct sim *sim, struct sim_node *node, struct save_id id)
{
    memory_disk_erase(&node->disk, save_folder_name(id).text);
    services_kill(sim, node, DEPOT_NODE);
}

/* No further save is due before the end. */
static void checkpoint_is_gone(struct sim *sim)
{
    sim->options.checkpoint_every = 21;
    start(sim, "11");
    REACH(saved_step(sim) == 21);
    slow_down(sim);
    REACH(sim->furthest >= 23);
    strike(sim, "erase every copy", "");
    struct save_id id = ledger_record(sim)->checkpoints[0].id;
    *APPEND(sim, rotten) = id;
    EACH (node, sim, nodes)
        erase_copies(sim, node, id);
    EXPECT(saved_step(sim) > 21 && saved_step(sim) < 30);
    EXPECT(said(sim, "the checkpoint of step 21 is gone"));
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

static void volume_is_full_at_the_end(struct sim *sim)
{
    sim->has_volume = true;
    start(sim, "11");
    REACH(sim->furthest == 30);
    strike(sim, "fill the volume", "");
    sim->volume.full = sim->save_was_hindered = true;
    EXPECT(sim->failed && saved_step(sim) == SIM_STEPS);
}

static void set_memory(struct sim *sim, bool is_short)
{
    strike(sim, is_short ? "take all memory" : "free the memory", "");
    sim->short_of_memory_until_ms = is_short ? NEVER : 0;
    sim->save_was_hindered = true;
}

/* No later save makes up for the last. */
static void no_memory_for_last_save(struct sim *sim)
{
    sim->padding_size = 64 * KIB;
    start(sim, "11");
    REACH(sim->furthest == 30);
    set_memory(sim, true);
    REACH(sim->furthest == SIM_STEPS);
    EXPECT(said(sim, "has no memory for a copy of its share"));
    pass(sim, 3000);
    set_memory(sim, false);
}

static void no_memory_for_joiner(struct sim *sim)
{
    sim->padding_size = 64 * KIB;
    join_late(sim, "11", 5);
    slow_down(sim);
    set_memory(sim, true);
    EXPECT(said(sim, "a joiner has to wait, because n0.0 has no memory"));
    set_memory(sim, false);
    EXPECT(has_slots(&sim->nodes[1]) && sim->furthest < SIM_STEPS);
}

/* They go at the very moment of publishing, and the job resumes from the coordinator's copy. */
static void every_disk_is_lost(struct sim *sim)
{
    sim->severity = LETHAL;
    sim->options.archive = true;
    sim->options.checkpoint_every = 15;
    start(sim, "11");
    REACH(saved_step(sim) == 15);
    EACH (node, sim, nodes) {
        inflict(sim, "kill_node", node);
        memory_disk_erase(&node->disk, "depot/");
    }
    ledger_check_checkpoints(sim);
    EXPECT(said(sim, "from step 15"));
}

/* Its process dies just before a save, which must wait for the next one. */
static void archive_restarts(struct sim *sim)
{
    sim->options.archive = true;
    sim->options.checkpoint_every = 25;
    start(sim, "11");
    REACH(sim->furthest == 10);
    slow_down(sim);
    REACH(sim->furthest == 24);
    strike(sim, "kill the archive", "");
    hosts_kill_node(sim, &sim->archive);
    sim_after(sim, 2 * (uint64_t)SILENCE_MS,
              (struct sim_event){.kind = SIM_NODE_START, .node = &sim->archive});
    REACH(saved_step(sim) >= 25);
    if (said(sim, "but not on the coordinator's machine"))
        sim_fail(sim, "a checkpoint was published without the coordinator's copy");
}

/* The restarted coordinator draws the very plan number that its database has lost. */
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

/* The restarted coordinator finds only workers that have gone. */
static void restart_after_going_back(struct sim *sim)
{
    sim->options.exact = true;
    sim->options.checkpoint_every = 10;
    start(sim, "11");
    REACH(saved_step(sim) == 10);
    damage(sim, sim->nodes);
    REACH(said(sim, "differs from that of") && sim->nodes->broker->plan->base.step == 10);
    EACH (node, sim, nodes)
        end_worker(sim, node);
    restart_coord(sim);
    sim->may_stop = true;
    EXPECT(sim->failed && said(sim, "the steps from 10 on are lost"));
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
    REACH(first->node->broker->workers[0].trainee.securing != 0);
    first->life.paused_until_ms = sim->now_ms + 3000;
    REACH(last->node->broker->parting.state.step == sim->quit_at - 1);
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

static bool has_unsealed_copy(const struct sim_node *node)
{
    EACH (holding, depot_inventory(&node->broker->depots[DEPOT_NODE]), holdings)
        if (holding->condition == COPY_WRITTEN)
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
    REACH(has_unsealed_copy(sim->nodes));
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

/* The change drops more results on their way to the joiner than a log usually holds. */
static void plan_changes_during_join(struct sim *sim)
{
    struct sim_node *joiner = &sim->nodes[1];
    slow_the_links(sim, 3000);
    sim->padding_size = 2 * sim->window;
    join_late(sim, "21", 2);
    slow_down(sim);
    const struct transfer *transfer = &joiner->broker->catch_up.state.transfer;
    REACH(transfer->fetch.offset > 0);
    uint64_t ticket = transfer->fetch.ticket;
    strike(sim, "delay the results", "");
    sim->nodes[0].cut_until_ms[1] = NEVER;
    REACH(sim->furthest > joiner->broker->head + 6);
    trainer_exit(sim, &sim->nodes[0].workers[1], EXIT_CLEAN);
    uint32_t plan = joiner->broker->plan->number;
    REACH(joiner->broker->plan->number > plan);
    sim->nodes[0].cut_until_ms[1] = 0;
    REACH(step_of(joiner) > 0 || (transfer->fetch.offset > 0 && transfer->fetch.ticket != ticket));
    if (step_of(joiner) == 0)
        sim_fail(sim, "the joiner gets the state a second time");
}

const struct scenario scenarios[] = {
    {"database-lacks-one-plan", database_lacks_one_plan},
    {"pause-after-stop", pause_after_stop},
    {"silent-node-has-the-only-log", silent_node_has_the_only_log},
    {"node-returns-with-void-state", node_returns_with_void_state},
    {"volume-changes-hands-twice", volume_changes_hands_twice},
    {"only-excluded-node-has-workers", only_excluded_node_has_workers},
    {"stop-beyond-broken-link", stop_beyond_broken_link},
    {"sequencer-is-cut-off", sequencer_is_cut_off},
    {"restart-while-only-node-is-silent", restart_while_only_node_is_silent},
    {"restart-while-last-holder-is-silent", restart_while_last_holder_is_silent},
    {"only-server-drains", only_server_drains},
    {"stale-server-returns", stale_server_returns},
    {"stop-before-workers-are-heard", stop_before_workers_are_heard},
    {"stop-while-server-is-silent", stop_while_server_is_silent},
    {"join-on-slow-link", join_on_slow_link},
    {"chunk-outlasts-silence", chunk_outlasts_silence},
    {"joiner-is-outrun", joiner_is_outrun},
    {"replica-is-damaged", replica_is_damaged},
    {"weights-blow-up", weights_blow_up},
    {"replicas-round-unevenly", replicas_round_unevenly},
    {"last-holders-leave", last_holders_leave},
    {"nodes-leave-without-coordinator", nodes_leave_without_coordinator},
    {"damaged-replica-leaves-unwatched", damaged_replica_leaves_unwatched},
    {"database-is-empty", database_is_empty},
    {"database-is-empty-between-workers", database_is_empty_between_workers},
    {"last-holder-leaves-unwatched", last_holder_leaves_unwatched},
    {"restart-during-parting-save", restart_during_parting_save},
    {"database-is-older", database_is_older},
    {"database-is-older-than-folders", database_is_older_than_folders},
    {"database-lacks-servers-plan", database_lacks_servers_plan},
    {"database-is-older-before-start", database_is_older_before_start},
    {"checkpoint-is-gone", checkpoint_is_gone},
    {"stop-loses-steps", stop_loses_steps},
    {"volume-is-full-at-the-end", volume_is_full_at_the_end},
    {"no-memory-for-last-save", no_memory_for_last_save},
    {"no-memory-for-joiner", no_memory_for_joiner},
    {"every-disk-is-lost", every_disk_is_lost},
    {"archive-restarts", archive_restarts},
    {"restart-after-going-back", restart_after_going_back},
    {"workers-leave-apart", workers_leave_apart},
    {"last-holder-has-full-disk", last_holder_has_full_disk},
    {"last-holder-dies-after-handing-on", last_holder_dies_after_handing_on},
    {"damaged-replica-leaves-slowly", damaged_replica_leaves_slowly},
    {"plan-changes-during-join", plan_changes_during_join},
    {NULL},
};
