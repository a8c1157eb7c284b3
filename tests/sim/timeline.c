#include "tests/sim/timeline.h"

#include <string.h>

#include "common/util/xalloc.h"

void step_or_fail(struct sim *sim, const char *complaint)
{
    if (!sim_step(sim))
        sim_fail(sim, "%s", complaint);
}

void pass(struct sim *sim, uint64_t ms)
{
    for (uint64_t end_ms = sim->now_ms + ms; sim->now_ms < end_ms;)
        step_or_fail(sim, "the job ended while it had to wait");
}

void start(struct sim *sim, const char *layout)
{
    sim->nodes_count = (uint32_t)strlen(layout);
    EACH (node, sim, nodes)
        node->workers_count = (uint32_t)(layout[node - sim->nodes] - '0');
    sim->options.min_nodes =
        sim->options.min_nodes == 0 ? sim->nodes_count : sim->options.min_nodes;
    sim->options.max_restarts = 1000;
    sim->options.keep = 2;
    sim->options.staleness = NEVER;
    sim->severity = max_u64(sim->severity, HARMLESS);
    sim->ballast_size = max_u64(sim->ballast_size, 1);
    xreplace(&sim->story, "%s", "");
    sim_build_cluster(sim);
}

bool said(const struct sim *sim, const char *text)
{
    return strstr(sim->story, text) != NULL;
}

uint64_t saved_step(const struct sim *sim)
{
    return ledger_newest_step(ledger_record(sim));
}

uint64_t step_of(const struct sim_node *node)
{
    return node->workers[0].loop.progress.state.step;
}

bool has_slots(const struct sim_node *node)
{
    return node->workers[0].life.alive && range_length(node->workers[0].loop.assign.slots) > 0;
}

void strike(struct sim *sim, const char *what, const char *whom)
{
    sim_trace(sim, "STRIKE %s %s", what, whom);
    sim->story[0] = '\0';
    sim->calm_at_ms = sim->now_ms + 1;
    sim->nodes_were_troubled = true;
    sim->faults++;
}

void inflict(struct sim *sim, const char *fault, struct sim_node *node)
{
    strike(sim, fault, node->name);
    faults_inflict(sim, fault, node);
}

void silence(struct sim *sim, struct sim_node *node)
{
    strike(sim, "silence", node->name);
    node->deaf_until_ms = node->mute_until_ms = NEVER;
}

void reconnect(struct sim *sim, struct sim_node *node)
{
    strike(sim, "reconnect", node->name);
    node->deaf_until_ms = node->mute_until_ms = 0;
}

void restart_coord(struct sim *sim)
{
    strike(sim, "restart the coordinator", "");
    hosts_kill_coord(sim);
    sim_after(sim, chance_in(&sim->chance, 1, 300), (struct sim_event){.kind = SIM_COORD_START});
    REACH(sim->coordinator->life.alive);
}

void damage(struct sim *sim, struct sim_node *node)
{
    sim->damage = DAMAGE_ALONE;
    while (sim->damages == 0) {
        step_or_fail(sim, "the scenario never reached a moment for the damage");
        faults_inflict(sim, "damage_replica", node);
    }
    strike(sim, "damage the replica of", node->name);
}

void stop(struct sim *sim)
{
    strike(sim, "stop", "");
    sim->may_stop = true;
    sim_after(sim, 0,
              (struct sim_event){.kind = SIM_COORD_EVENT,
                                 .life = &sim->coordinator->life,
                                 .coord.kind = COORD_STOP});
}

void end_worker(struct sim *sim, struct sim_node *node)
{
    strike(sim, "end the worker of", node->name);
    trainer_exit(sim, node->workers, EXIT_CLEAN);
}

void slow_down(struct sim *sim)
{
    EACH (node, sim, nodes)
        EACH (worker, node, workers)
            worker->slow_until_ms = NEVER;
}

void join_late(struct sim *sim, const char *layout, uint64_t step)
{
    struct sim_node *joiner = &sim->nodes[strlen(layout) - 1];
    sim->options.min_nodes = (uint32_t)strlen(layout) - 1;
    joiner->deaf_until_ms = joiner->mute_until_ms = NEVER;
    start(sim, layout);
    REACH(sim->furthest >= step && joiner->life.alive);
    joiner->deaf_until_ms = joiner->mute_until_ms = 0;
}
