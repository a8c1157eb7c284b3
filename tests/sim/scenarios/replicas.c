/* Replicas that differ, and weights that are not finite. */
#include "broker/context.h"
#include "tests/sim/timeline.h"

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

/* The checkpoint to go back to is committed only after the damage has been found. */
static void damage_shows_during_save(struct sim *sim)
{
    sim->options.exact = true;
    sim->options.checkpoint_every = 10;
    start(sim, "11");
    REACH(sim->furthest == 9);
    sim->save_was_hindered = true;
    EACH (node, sim, nodes)
        node->services[STORAGE_NODE].life.paused_until_ms = sim->now_ms + 3000;
    REACH(sim->furthest == 12);
    damage(sim, sim->nodes);
    REACH(said(sim, "differs from that of") && sim->nodes->broker->plan->base.step == 10);
    EACH (node, sim, nodes)
        end_worker(sim, node);
    sim->may_stop = true;
    EXPECT(sim->failed && said(sim, "the steps from 10 on are lost"));
}

static void evaluate_together(struct sim *sim)
{
    const struct loop *first = &sim->nodes[0].workers[0].loop;
    const struct loop *second = &sim->nodes[1].workers[0].loop;
    REACH(step_of(&sim->nodes[0]) == 6 && first->phase == PHASE_INNER &&
          step_of(&sim->nodes[1]) == 6 && second->phase == PHASE_INNER);
    sim->leave_percent = 100;
    sim->calm_at_ms = NEVER / 2;
    REACH(saved_step(sim) == 6);
    sim->leave_percent = 0;
    strike(sim, "let them stay", "");
}

/* The only checkpoint before the damage is one that a node has saved by itself too. With an odd
 * seed the job has resumed from it, and otherwise both workers have left the loop in its step. */
static void damage_follows_exit_save(struct sim *sim)
{
    sim->options.exact = true;
    sim->options.patience_ms = 10000;
    start(sim, "11");
    REACH(sim->furthest == 5);
    slow_down(sim);
    if (sim->seed % 2 == 1)
        inflict(sim, "drain_all_unwatched", sim->nodes);
    else
        evaluate_together(sim);
    REACH(saved_step(sim) > 0 && sim->furthest == 18);
    uint64_t intact = saved_step(sim);
    slow_down(sim);
    damage(sim, sim->nodes);
    REACH(sim->furthest == 21);
    inflict(sim, "drain_all_unwatched", sim->nodes);
    REACH(said(sim, "saved by itself differs from that of"));
    EXPECT(said(sim, "resuming from the checkpoint") && saved_step(sim) == intact);
}

/* It is benched before it delivers, and then shows the damage in a saved state and in the next. */
static void damage_shows_twice(struct sim *sim)
{
    struct sim_node *victim = sim->nodes;
    sim->options.exact = true;
    sim->options.checkpoint_every = 15;
    sim->options.patience_ms = 2000;
    start(sim, "111");
    REACH(step_of(victim) == 14 && has_slots(victim) && victim->workers[0].computing);
    damage(sim, victim);
    uint64_t back_ms = victim->workers[0].life.paused_until_ms = sim->now_ms + 15000;
    REACH(step_of(&sim->nodes[1]) == 16 && step_of(&sim->nodes[2]) == 16);
    pass(sim, 5);
    for (uint32_t i = 1; i < 3; i++)
        sim->nodes[i].workers[0].life.paused_until_ms = back_ms + 500;
    REACH(said(sim, "after 15 steps the state of n0.0") && said(sim, "after 16 steps the state"));
    EXPECT(sim->furthest == SIM_STEPS);
}

const struct scenario replicas_scenarios[] = {
    {"replica-is-damaged", replica_is_damaged},
    {"weights-blow-up", weights_blow_up},
    {"replicas-round-unevenly", replicas_round_unevenly},
    {"damaged-replica-leaves-unwatched", damaged_replica_leaves_unwatched},
    {"restart-after-going-back", restart_after_going_back},
    {"damage-shows-during-save", damage_shows_during_save},
    {"damage-follows-exit-save", damage_follows_exit_save},
    {"damage-shows-twice", damage_shows_twice},
    {NULL},
};
