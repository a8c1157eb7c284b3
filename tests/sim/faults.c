/* What goes wrong, until the calm. Everything that dies is started again. */
#include <string.h>

#include "checkpoint/format/format.h"
#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

/* Longer than a draining node waits. */
enum { LONG_OUTAGE_MS = 70000 };

struct target {
    struct sim_node *node, *peer;
    struct sim_worker *worker; /* Not alive on a node without workers. */
    enum storage_kind storage;
    struct memory_disk *disk;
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

static void pause_worker(struct sim *sim, struct target at)
{
    prolong(sim, &at.worker->life.paused_until_ms);
}

static void slow_worker(struct sim *sim, struct target at)
{
    prolong(sim, &at.worker->slow_until_ms);
}

static void pause_node(struct sim *sim, struct target at)
{
    prolong(sim, &at.node->life.paused_until_ms);
}

static void pause_coord(struct sim *sim, struct target at)
{
    (void)at;
    prolong(sim, &sim->coordinator->life.paused_until_ms);
}

static void pause_service(struct sim *sim, struct target at)
{
    struct life *life = &at.node->services[at.storage].life;
    sim->save_was_hindered = true;
    prolong(sim, &life->paused_until_ms);
    if (chance_percent(&sim->chance, 30))
        life->paused_until_ms = NEVER - 3 * SILENCE_MS;
}

static void partition(struct sim *sim, struct target at)
{
    uint32_t ways = chance_in(&sim->chance, 0, 3);
    prolong(sim, ways == 0 ? &at.node->mute_until_ms : &at.node->deaf_until_ms);
    if (ways > 1)
        at.node->mute_until_ms = at.node->deaf_until_ms;
}

static void cut_link(struct sim *sim, struct target at)
{
    uint64_t *there = &at.node->cut_until_ms[at.peer - sim->nodes];
    prolong(sim, there);
    if (sim->severity == LASTING && !sim->has_lasting_fault) {
        sim->has_lasting_fault = true;
        *there = NEVER;
    }
    if (chance_percent(&sim->chance, 50))
        at.peer->cut_until_ms[at.node - sim->nodes] = *there;
}

static bool has_stand_in(struct sim *sim, const struct sim_worker *victim)
{
    struct state_version own = victim->loop.progress.state;
    EACH (node, sim, nodes)
        EACH (worker, node, workers)
            if (worker != victim && worker->life.alive &&
                (sim->spec.async ||
                 (own.plan != 0 && versions_equal(worker->loop.progress.state, own))))
                return true;
    return false;
}

/* For good. Short of the hang time-out, the job can only go on if another has the state. */
static void stick_worker(struct sim *sim, struct target at)
{
    bool lasting = sim->severity == LASTING && !sim->has_lasting_fault && at.worker->life.alive &&
                   has_stand_in(sim, at.worker);
    if (!at.worker->life.alive || at.worker->loop.away ||
        (at.worker->loop.progress.state.plan == 0 && !at.worker->loop.async.begun) ||
        !(lasting || sim->severity == CORRUPTING))
        return;
    sim->has_lasting_fault = true;
    at.worker->life.paused_until_ms = NEVER;
}

static void break_disk(struct sim *sim, struct target at)
{
    *(chance_percent(&sim->chance, 50) ? &at.disk->full : &at.disk->sync_fails) =
        sim->save_was_hindered = true;
    /* With another node there, a disk need never recover. */
    if (sim->severity == LASTING && !sim->has_lasting_fault && sim->nodes_count > 1)
        sim->has_lasting_fault = true;
    else
        sim_after(sim, duration(sim),
                  (struct sim_event){.kind = SIM_DISK_REPAIRED, .disk = at.disk});
}

static void kill_service(struct sim *sim, struct target at)
{
    sim->save_was_hindered = true;
    services_kill(sim, at.node, at.storage);
}

static void kill_coord(struct sim *sim, struct target at)
{
    (void)at;
    if (sim->coordinator->life.alive)
        sim_after(sim, duration(sim), (struct sim_event){.kind = SIM_COORD_START});
    hosts_kill_coord(sim);
}

/* Every node is there, and can be heard. */
static bool is_in_order(const struct sim *sim)
{
    EACH (node, sim, nodes)
        if (!node->life.alive || node->finished || node->drained_life == node->life.number ||
            max_u64(max_u64(node->deaf_until_ms, node->mute_until_ms), node->life.paused_until_ms) >
                sim->now_ms)
            return false;
    return true;
}

static void drain_node(struct sim *sim, struct target at)
{
    if (at.node->drained_life != at.node->life.number)
        hosts_tell_broker(sim, at.node, 0, (struct broker_event){.kind = ON_DRAIN});
    at.node->drained_life = at.node->life.number;
    sim->has_drained = true;
}

/* As when a whole allocation is taken back, and the coordinator goes first. A worker that waits
 * for a map's answer cannot save, and the next start goes on after a stop. */
static void drain_all_unwatched(struct sim *sim, struct target at)
{
    if (sim->has_place || !sim->coordinator->life.alive || !is_in_order(sim) || sim->spec.async ||
        sim->map_every != 0 || sim->all_stop)
        return;
    hosts_kill_coord(sim);
    sim_after(sim, LONG_OUTAGE_MS, (struct sim_event){.kind = SIM_COORD_START});
    sim->calm_at_ms = sim->now_ms + 1;
    EACH (node, sim, nodes) {
        at.node = node;
        drain_node(sim, at);
    }
}

/* The nodes go on running, and know more than the next coordinator does. */
void faults_replace_database(struct sim *sim, struct message *record)
{
    hosts_kill_coord(sim);
    uint64_t outage_ms = duration(sim);
    sim_after(sim, outage_ms, (struct sim_event){.kind = SIM_COORD_START});
    sim->quiet_until_ms = sim->now_ms + outage_ms + 2 * SILENCE_MS;
    /* Its checkpoints may have been pruned since. */
    if (record != NULL)
        EACH (checkpoint, &record->record, checkpoints)
            *APPEND(sim, rotten) = checkpoint->id;
    message_unref(sim->record);
    messages_clear(&sim->maps);
    sim->record = message_ref(record);
    sim->map_every = 0;
    sim->forgot = sim->save_was_hindered = true;
    sim->job_id += 1 + ((uint64_t)1 << RUN_ID_BITS);
}

static bool can_lose_database_alone(const struct sim *sim)
{
    return !sim->has_place && sim->coordinator->life.alive && !sim->coord_knows_end &&
           is_in_order(sim) && sim->furthest > 0 && sim->map_every == 0;
}

static void lose_database_alone(struct sim *sim, struct target at)
{
    (void)at;
    if (can_lose_database_alone(sim))
        faults_replace_database(sim, NULL);
}

/* Makes a backup, or goes back to the last. */
static void restore_database(struct sim *sim, struct target at)
{
    (void)at;
    if (sim->backup == NULL)
        sim->backup = message_ref(sim->record);
    else if (can_lose_database_alone(sim))
        faults_replace_database(sim, sim->backup);
}

static bool is_short_of_memory;

uint64_t faults_memory_available(void)
{
    return is_short_of_memory ? 0 : NEVER;
}

void faults_watch(const struct sim *sim)
{
    is_short_of_memory = sim->now_ms < sim->short_of_memory_until_ms;
}

static void run_short_of_memory(struct sim *sim, struct target at)
{
    (void)at;
    prolong(sim, &sim->short_of_memory_until_ms);
    sim->save_was_hindered = true;
}

static uint32_t count_slot_holders(const struct sim *sim)
{
    uint32_t count = 0;
    EACH (node, sim, nodes)
        EACH (worker, node, workers)
            count += worker->life.alive && range_length(worker->loop.assign.slots) > 0;
    return count;
}

static void damage_replica(struct sim *sim, struct target at)
{
    if (sim->damage == NO_DAMAGE || !at.worker->life.alive || count_slot_holders(sim) < 2 ||
        range_length(at.worker->loop.assign.slots) == 0 || at.worker->loop.assign.shares == 0 ||
        at.worker->loop.phase != PHASE_INNER || (sim->damage == DAMAGE_ALONE && sim->damages > 0))
        return;
    sim->damages++;
    at.worker->model.rows[chance_in(&sim->chance, 0, SIM_ROWS - 1)] += 1e6F * (float)sim->damages;
}

static void preempt_worker(struct sim *sim, struct target at)
{
    trainer_preempt(sim, at.worker);
}

static void kill_worker(struct sim *sim, struct target at)
{
    trainer_exit(sim, at.worker, EXIT_KILLED);
}

static void kill_node(struct sim *sim, struct target at)
{
    if (at.node->life.alive)
        sim_after(sim, duration(sim), (struct sim_event){.kind = SIM_NODE_START, .node = at.node});
    hosts_kill_node(sim, at.node);
}

void faults_cut_power(struct sim *sim, struct sim_node *node)
{
    kill_node(sim, (struct target){node});
    memory_disk_cut_power(&node->disk, &sim->chance);
    ledger_check_checkpoints(sim);
}

static void crash_in_file(struct sim *sim, struct target at)
{
    at.node->crashes_in = chance_in(&sim->chance, 1, 25);
}

static void kill_workers(struct sim *sim, struct target at)
{
    (void)at;
    EACH (node, sim, nodes)
        EACH (worker, node, workers)
            trainer_exit(sim, worker, EXIT_KILLED);
}

/* What is left is behind, if it has been cut off. */
static void kill_the_others(struct sim *sim, struct target at)
{
    EACH (node, sim, nodes)
        if (node->deaf_until_ms <= sim->now_ms && node->life.paused_until_ms <= sim->now_ms &&
            node != at.node)
            kill_node(sim, (struct target){node});
}

static void kill_everything(struct sim *sim, struct target at)
{
    kill_coord(sim, at);
    EACH (node, sim, nodes)
        faults_cut_power(sim, node);
}

static void lose_database(struct sim *sim, struct target at)
{
    const struct record *record = ledger_record(sim);
    if (record->checkpoints_count == 0 || sim->coord_knows_end || sim->has_place)
        return;
    kill_everything(sim, at);
    sim->step_of_lost_database = record->checkpoints[record->checkpoints_count - 1].id.state.step;
    /* Of one that has been pruned, an absent node may have kept just the damaged copies. */
    EACH (id, sim, blemished)
        if (id->state.step < record->checkpoints[0].id.state.step)
            *APPEND(sim, rotten) = *id;
    message_unref(sim->record);
    messages_clear(&sim->maps);
    sim->record = NULL;
    sim->seen_maps_count = 0;
    sim->job_id += 1 + ((uint64_t)1 << RUN_ID_BITS);
    sim->options.min_nodes = sim->nodes_count;
    sim->options.one_machine = sim->save_was_hindered = sim->wiped = true;
    message_unref(sim->backup);
    sim->backup = NULL;
}

static void crash_worker(struct sim *sim, struct target at)
{
    /* By chance, three may fall in one slot. */
    sim->may_fail |= ++sim->crashes >= 3 || sim->poison.in_slot;
    trainer_exit(sim, at.worker, EXIT_OWN_ERROR);
}

static void rot_files(struct memory_disk *disk, struct save_id id, const char *kind)
{
    EACH (file, disk, files)
        if (strstr(file->path, save_folder_name(id).text) != NULL &&
            strstr(file->path, kind) != NULL && file->contents.size > 0)
            file->contents.data[file->contents.size - 1]++;
}

/* In one place, or in all. */
static void rot_checkpoint(struct sim *sim, struct target at)
{
    const struct record *record = ledger_record(sim);
    const char *kind = chance_percent(&sim->chance, 70) ? ".safetensors" : MANIFEST_FILE;
    if (record->checkpoints_count == 0)
        return;
    const struct checkpoint *newest = &record->checkpoints[record->checkpoints_count - 1];
    bool everywhere = chance_percent(&sim->chance, 50);
    rot_files(everywhere ? ledger_whole_copy(sim) : at.disk, newest->id, kind);
    EACH (node, sim, nodes)
        if (everywhere)
            rot_files(&node->disk, newest->id, kind);
    *APPEND(sim, blemished) = newest->id;
    if (ledger_copies(sim, newest, NULL, true) > 0)
        return;
    sim->may_fail = true;
    *APPEND(sim, rotten) = newest->id;
}

/* Only such as the job can do without, since it would wait for the others. */
static void lose_copies(struct sim *sim, struct target at)
{
    EACH (checkpoint, ledger_record(sim), checkpoints)
        if (ledger_copies(sim, checkpoint, at.node, true) > 0)
            memory_disk_erase(&at.node->disk, save_folder_name(checkpoint->id).text);
    services_kill(sim, at.node, STORAGE_NODE);
    /* The job may end before the new service has looked. */
    sim->nodes_were_troubled |= sim->furthest + 10 > sim->length;
    sim->save_was_hindered = true;
}

/* Half of the faults of whole machines are at the coordinator's. */
static struct sim_node *choose_machine(struct sim *sim, struct target at)
{
    return sim->scenario == NULL && sim->coordinator->host != NULL &&
                   chance_percent(&sim->chance, 50)
               ? sim->coordinator->host
               : at.node;
}

void faults_freeze_machine(struct sim_node *node, uint64_t until_ms)
{
    struct life *lives[SIM_WORKERS + STORAGE_KINDS + 3] = {
        &node->life, &node->join.life, &node->join.coord.life, &node->services[STORAGE_NODE].life,
        &node->services[STORAGE_SHARED].life};
    for (size_t i = 0; i < SIM_WORKERS; i++)
        lives[COUNT_OF(lives) - 1 - i] = &node->workers[i].life;
    for (size_t i = 0; i < COUNT_OF(lives); i++)
        lives[i]->paused_until_ms = max_u64(lives[i]->paused_until_ms, until_ms);
}

static void freeze_machine(struct sim *sim, struct target at)
{
    sim->save_was_hindered = true;
    faults_freeze_machine(choose_machine(sim, at), sim->now_ms + 2 * duration(sim));
}

static void cut_off_machine(struct sim *sim, struct target at)
{
    struct sim_node *node = choose_machine(sim, at);
    node->deaf_until_ms = node->mute_until_ms =
        max_u64(node->deaf_until_ms, sim->now_ms + 3 * duration(sim));
    if (chance_percent(&sim->chance, 50))
        node->join.no_place_until_ms = node->deaf_until_ms;
}

static void take_place_away(struct sim *sim, struct target at)
{
    (void)at;
    prolong(sim, &sim->place.away_until_ms);
    sim->save_was_hindered = true;
}

static void slow_place(struct sim *sim, struct target at)
{
    (void)at;
    prolong(sim, &sim->place.slow_until_ms);
}

static void drain_coords_node(struct sim *sim, struct target at)
{
    drain_node(sim, (struct target){choose_machine(sim, at)});
}

/* A worker that waits for a map's answer cannot save, and the next start goes on after a stop. */
static void drain_all(struct sim *sim, struct target at)
{
    EACH (node, sim, nodes) {
        at.node = node;
        if (!sim->all_stop)
            drain_node(sim, at);
    }
}

static void lose_machine(struct sim *sim, struct target at)
{
    place_lose_machine(sim, choose_machine(sim, at), true);
}

static void lose_all_machines(struct sim *sim, struct target at)
{
    (void)at;
    EACH (node, sim, nodes)
        place_lose_machine(sim, node, true);
}

struct fault {
    const char *name;
    void (*strike)(struct sim *sim, struct target at);
    enum severity needs;
    uint32_t weight;
};

#define FAULT(strike, needs, weight)                                                               \
    {                                                                                              \
#strike, strike, needs, weight                                                             \
    }

static const struct fault faults[] = {
    FAULT(pause_worker, LASTING, 3),
    FAULT(slow_worker, LASTING, 1),
    FAULT(stick_worker, LASTING, 1),
    FAULT(pause_node, LASTING, 2),
    FAULT(pause_coord, LASTING, 1),
    FAULT(pause_service, LASTING, 1),
    FAULT(partition, LASTING, 4),
    FAULT(cut_link, LASTING, 2),
    FAULT(break_disk, LASTING, 2),
    FAULT(kill_service, LASTING, 1),
    FAULT(kill_coord, LASTING, 2),
    FAULT(run_short_of_memory, LASTING, 1),
    FAULT(lose_database_alone, HARMLESS, 1),
    FAULT(restore_database, HARMLESS, 2),
    FAULT(drain_all_unwatched, HARMLESS, 1),
    FAULT(drain_node, HARMLESS, 2),
    FAULT(preempt_worker, HARMLESS, 2),
    FAULT(kill_worker, LETHAL, 9),
    FAULT(kill_node, LETHAL, 2),
    FAULT(kill_workers, LETHAL, 1),
    FAULT(kill_the_others, LETHAL, 2),
    FAULT(kill_everything, LETHAL, 1),
    FAULT(crash_in_file, LETHAL, 2),
    FAULT(lose_copies, CORRUPTING, 2),
    FAULT(lose_database, CORRUPTING, 1),
    FAULT(crash_worker, CORRUPTING, 2),
    FAULT(rot_checkpoint, CORRUPTING, 5),
};

static const struct fault in_place[] = {
    FAULT(freeze_machine, LASTING, 3),     FAULT(cut_off_machine, LASTING, 3),
    FAULT(take_place_away, LASTING, 2),    FAULT(slow_place, LASTING, 2),
    FAULT(drain_coords_node, HARMLESS, 2), FAULT(drain_all, HARMLESS, 1),
    FAULT(lose_machine, LETHAL, 6),        FAULT(lose_all_machines, LETHAL, 1),
};

/* These take no worker's slots, and so leave a damaged replica there to be found. */
static const struct fault beside_damage[] = {
    FAULT(damage_replica, LASTING, 0), FAULT(break_disk, LASTING, 0),
    FAULT(kill_service, LASTING, 0), FAULT(pause_coord, LASTING, 0)};

static const struct fault *choose(struct sim *sim)
{
    if (sim->damage != NO_DAMAGE && chance_percent(&sim->chance, 30))
        return beside_damage;
    if (sim->damage == DAMAGE_ALONE)
        return &beside_damage[chance_in(&sim->chance, 0, COUNT_OF(beside_damage) - 1)];
    bool is_of_place = sim->has_place && chance_percent(&sim->chance, 40);
    const struct fault *chosen = is_of_place ? in_place : faults;
    const struct fault *end = chosen + (is_of_place ? COUNT_OF(in_place) : COUNT_OF(faults));
    uint32_t total = 0;
    for (const struct fault *fault = chosen; fault < end && fault->needs <= sim->severity; fault++)
        if (chance_in(&sim->chance, 1, total += fault->weight) <= fault->weight)
            chosen = fault;
    return chosen;
}

void faults_inflict(struct sim *sim, const char *name, struct sim_node *node)
{
    const struct fault *fault = beside_damage;
    for (size_t i = 0; strcmp(fault->name, name) != 0; fault = &faults[i++])
        if (i == COUNT_OF(faults))
            sim_fail(sim, "there is no fault called %s", name);
    fault->strike(sim, (struct target){node, node, node->workers, STORAGE_NODE, &node->disk});
}

void faults_strike(struct sim *sim)
{
    struct chance *chance = &sim->chance;
    if (sim->now_ms >= sim->calm_at_ms)
        return;
    if (sim->now_ms < sim->quiet_until_ms) {
        sim_after(sim, sim->quiet_until_ms - sim->now_ms, (struct sim_event){.kind = SIM_FAULT});
        return;
    }
    struct target at = {&sim->nodes[chance_in(chance, 0, sim->nodes_count - 1)]};
    at.peer = &sim->nodes[chance_in(chance, 0, sim->nodes_count - 1)];
    at.worker =
        &at.node
             ->workers[chance_in(chance, 0, at.node->workers_count - (at.node->workers_count > 0))];
    bool whole = chance_percent(chance, 30) && (sim->has_shared_dir || sim->options.archive);
    at.storage = whole && sim->has_shared_dir ? STORAGE_SHARED : STORAGE_NODE;
    at.disk = whole ? ledger_whole_copy(sim) : &at.node->disk;
    const struct fault *fault = choose(sim);
    sim->nodes_were_troubled |=
        strstr(fault->name, "worker") == NULL && fault->strike != lose_copies;
    sim_trace(sim, "FAULT %s at %s.%u (peer %s)", fault->name, at.node->name, at.worker->index,
              at.peer->name);
    fault->strike(sim, at);
    if (sim->may_stop && chance_percent(chance, 25))
        sim_after(sim, 0,
                  (struct sim_event){.kind = SIM_COORD_EVENT,
                                     .life = &sim->coordinator->life,
                                     .coord.kind = COORD_STOP});
    sim->faults++;
    /* Faults come in bursts, so that some land inside the recovery from others. */
    sim_after(sim, chance_in(chance, 0, chance_percent(chance, 40) ? 40 : 2500),
              (struct sim_event){.kind = SIM_FAULT});
}
