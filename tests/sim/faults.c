/* What goes wrong, until the calm. Everything that dies is started again. */
#include "tests/sim/sim.h"

enum fault {
    PAUSE_WORKER,
    PAUSE_NODE,
    PAUSE_COORD,
    PAUSE_SERVICE,
    CUT_OFF,
    MAKE_DEAF,
    MAKE_MUTE,
    FILL_DISK,
    KILL_SERVICE,
    KILL_COORD,
    DRAIN_NODE,
    /* From here on, a fault can take the last copy of the state. */
    KILL_WORKER,
    KILL_NODE,
    KILL_ALL_WORKERS,
    KILL_EVERYTHING,
};

/* Half of them outlast the coordinator's patience. */
static uint64_t duration(struct sim *sim)
{
    return chance_in(&sim->chance, 1, chance_percent(&sim->chance, 50) ? 300 : 3 * SILENCE_MS);
}

static void prolong(struct sim *sim, uint64_t *until_ms)
{
    *until_ms = max_u64(*until_ms, sim->now_ms + duration(sim));
}

static void restart_coord(struct sim *sim)
{
    if (sim->coord_life.alive)
        sim_after(sim, duration(sim), (struct sim_event){.kind = SIM_COORD_START});
    hosts_kill_coord(sim);
}

static void restart_node(struct sim *sim, struct sim_node *node)
{
    if (node->life.alive)
        sim_after(sim, duration(sim), (struct sim_event){.kind = SIM_NODE_START, .node = node});
    hosts_kill_node(sim, node);
}

static void strike_all(struct sim *sim, enum fault fault)
{
    if (fault == KILL_EVERYTHING)
        restart_coord(sim);
    EACH (node, sim, nodes) {
        if (fault == KILL_EVERYTHING)
            restart_node(sim, node);
        EACH (worker, node, workers)
            trainer_exit(sim, worker, EXIT_KILLED);
    }
}

static void strike(struct sim *sim, enum fault fault, struct sim_node *node,
                   struct sim_worker *worker)
{
    uint64_t *const pauses[] = {[PAUSE_WORKER] = &worker->life.paused_until_ms,
                                [PAUSE_NODE] = &node->life.paused_until_ms,
                                [PAUSE_COORD] = &sim->coord_life.paused_until_ms,
                                [PAUSE_SERVICE] = &node->service_life.paused_until_ms,
                                [CUT_OFF] = &node->deaf_until_ms,
                                [MAKE_DEAF] = &node->deaf_until_ms,
                                [MAKE_MUTE] = &node->mute_until_ms};
    if (fault < COUNT_OF(pauses))
        prolong(sim, pauses[fault]);
    if (fault == CUT_OFF)
        node->mute_until_ms = node->deaf_until_ms;
    if (fault == FILL_DISK) {
        node->disk.full = true;
        sim_after(sim, duration(sim), (struct sim_event){.kind = SIM_DISK_MENDED, .node = node});
    }
    if (fault == KILL_SERVICE)
        hosts_kill_service(sim, node);
    if (fault == KILL_COORD)
        restart_coord(sim);
    if (fault == DRAIN_NODE && node->drained_life != node->life.number) {
        node->drained_life = node->life.number;
        hosts_tell_broker(sim, node, 0, (struct broker_event){.kind = ON_DRAIN});
    }
    if (fault == KILL_WORKER)
        trainer_exit(sim, worker, EXIT_KILLED);
    if (fault == KILL_NODE)
        restart_node(sim, node);
    if (fault >= KILL_ALL_WORKERS)
        strike_all(sim, fault);
}

void faults_strike(struct sim *sim)
{
    struct chance *chance = &sim->chance;
    if (sim->now_ms >= sim->calm_at_ms)
        return;
    struct sim_node *node = &sim->nodes[chance_in(chance, 0, sim->nodes_count - 1)];
    uint32_t index = chance_in(chance, 0, node->workers_count - (node->workers_count > 0));
    enum fault fault = chance_in(chance, 0, sim->may_lose_state ? KILL_EVERYTHING : DRAIN_NODE);
    if (sim->may_lose_state && chance_percent(chance, 30))
        fault = KILL_WORKER;
    sim_trace(sim, "fault %d on %s.%u", fault, node->name, index);
    strike(sim, fault, node, &node->workers[index]);
    if (sim->may_stop && chance_percent(chance, 25))
        sim_after(sim, 0,
                  (struct sim_event){
                      .kind = SIM_COORD_EVENT, .life = &sim->coord_life, .coord.kind = COORD_STOP});
    sim->faults++;
    /* Faults come in bursts, so that some land inside the recovery from others. */
    sim_after(sim, chance_in(chance, 0, chance_percent(chance, 40) ? 40 : 2500),
              (struct sim_event){.kind = SIM_FAULT});
}
