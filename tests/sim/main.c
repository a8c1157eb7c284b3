/* simulator FIRST_SEED COUNT runs many seeds. simulator SEED replays one, and tells its story.
 * With a scenario's name in front, or `scenarios` for all, the seeds only vary its timing.
 * With --hash first, it prints a hash of every action, which refactoring must leave unchanged. */
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

/* After the faults have ended, a job has this long to finish. */
enum { FINISH_MS = 180000, SLOW_LINK_TIMES = 9 };

enum { MOST_EVENTS_AT_ONCE = 20000 };

bool sim_uses_codec;

static void tell(const struct sim *sim, const char *format, va_list arguments)
{
    printf("%8.3f  ", (double)sim->now_ms / 1000);
    vprintf(format, arguments);
    putchar('\n');
}

void sim_fail(const struct sim *sim, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    tell(sim, format, arguments);
    va_end(arguments);
    printf("FAILED. Replay it with: simulator %s%s%" PRIu64 "\n",
           sim->scenario == NULL ? "" : sim->scenario->name, sim->scenario == NULL ? "" : " ",
           sim->seed);
    fflush(stdout);
    _Exit(1);
}

void sim_trace(struct sim *sim, const char *format, ...)
{
    va_list arguments;
    if (sim->story != NULL) {
        struct strbuf line;
        va_start(arguments, format);
        vsnprintf(line.text, sizeof line.text, format, arguments);
        va_end(arguments);
        xreplace(&sim->story, "%s%s\n", sim->story, line.text);
    }
    va_start(arguments, format);
    if (sim->verbose)
        tell(sim, format, arguments);
    va_end(arguments);
}

struct action *sim_take(struct sim *sim, struct outbox *outbox)
{
    struct action *action = outbox_take(outbox);
    if (action == NULL || sim->actions_hash == NULL)
        return action;
    const uint64_t head[] = {sim->now_ms, action->kind, action->target, action->data.size,
                             action->rows.size};
    uint64_t hash = XXH3_64bits_withSeed(head, sizeof head, *sim->actions_hash);
    *sim->actions_hash = XXH3_64bits_withSeed(action->bytes.data, action->bytes.size, hash);
    return action;
}

/* A window takes up to 7 seconds, as 8 MiB do at 10 Mbit/s, and a state is up to four windows. */
static void slow_the_links(struct sim *sim)
{
    struct chance *chance = &sim->chance;
    sim->window = 64 * KIB;
    sim->bytes_per_second = sim->window * 1000 / chance_in(chance, 500, 7000);
    sim->latency_ms = chance_in(chance, 0, 150);
    sim->largest_chunk = 0;
    sim->padding_size = sim->options.async ? 0 : chance_in(chance, 0, 4 * sim->window);
    if (chance_percent(chance, 50))
        sim->calm_at_ms = 0;
    sim->limits_each_flow = sim->seed / 29 % 3 == 0 && !sim->options.async;
    if (sim->limits_each_flow) {
        sim->bytes_per_second = 2 * sim->window;
        sim->largest_chunk = sim->window / 8;
        sim->ballast_size = sim->window / sizeof(float);
    }
}

static void spoil_states(struct sim *sim)
{
    if (sim->seed % 37 == 1 || sim->seed % 37 == 2) {
        sim->damage = DAMAGE_ALONE;
        sim->severity = HARMLESS;
        sim->options.patience_ms = FINISH_MS;
        sim->loss_percent = sim->leave_percent = sim->depart_percent = 0;
        sim->spec.stream = sim->may_stop = sim->all_stop = sim->poison.in_slot = false;
        sim->stop_at = sim->quit_at = 0;
    }
    if (sim->seed % 37 == 3 && !sim->poison.in_slot)
        sim->damage = DAMAGE_AMONG_FAULTS;
    if (sim->seed % 37 == 4 && !sim->poison.in_slot)
        sim->blow_up_at = 1 + sim->seed / 37 % SIM_STEPS;
    sim->rounds_unevenly = sim->seed % 37 >= 32 && !sim->options.exact;
}

static void choose_settings(struct sim *sim)
{
    struct chance *chance = &sim->chance;
    bool is_async = sim->seed >= FIRST_ASYNC_SEED && sim->seed < FIRST_LOCAL_SEED;
    sim->nodes_count = chance_in(chance, 1, SIM_NODES);
    /* Only a job on one node leaves its results on the GPUs. */
    if (sim->seed % 10 == 8)
        sim->nodes_count = 1;
    sim->options = (struct job_options){.exact = chance_percent(chance, 50), .max_restarts = 1000};
    sim->options.min_nodes = chance_in(chance, 1, sim->nodes_count);
    sim->options.keep = chance_in(chance, 1, 3);
    sim->options.checkpoint_every = chance_percent(chance, 70) ? chance_in(chance, 2, 15) : 0;
    sim->options.checkpoint_interval_ms = chance_percent(chance, 20) ? 2000 : 0;
    sim->calm_at_ms = chance_in(chance, 0, 30000);
    sim->loss_percent = chance_percent(chance, 50) ? chance_in(chance, 1, 10) : 0;
    sim->severity = chance_percent(chance, 15) ? LASTING : chance_in(chance, HARMLESS, CORRUPTING);
    sim->options.patience_ms = chance_percent(chance, 50) ? chance_in(chance, 20, 2000) : 0;
    sim->options.hang_timeout_ms = sim->severity == CORRUPTING ? 40000 : 10 * FINISH_MS;
    sim->leave_percent = chance_percent(chance, 25) ? chance_in(chance, 1, 5) : 0;
    sim->map_every = chance_percent(chance, 25) ? chance_in(chance, 1, 12) : 0;
    sim->names_maps = sim->seed % 5 < 2;
    if (sim->severity == CORRUPTING && chance_percent(chance, 15))
        sim->poison = (struct position){true, true, chance_in(chance, 0, SIM_STEPS - 1), {0, 1}};
    /* From the seed alone, so that other seeds' runs stay the same. */
    sim->spec.stream = sim->seed % 8 == 3 && !sim->poison.in_slot;
    sim->stream.is_used = sim->seed % 8 == 5 && !sim->poison.in_slot;
    sim->depart_percent = sim->seed % 7 == 3 && sim->severity != LASTING ? 3 : 0;
    sim->largest_chunk = sim->seed % 13 % 9 == 0 && !is_async ? 256 : 0;
    sim->log_bytes = sim->seed % 31 >= 27;
    sim->options.least_pause_ms = sim->seed % 19 == 2 ? 40 : 0;
    sim->has_slow_worker = sim->seed % 17 == 15;
    for (uint32_t i = 0; i < SIM_NODES && sim->seed % 3 == 2; i++)
        sim->rates[i] = "0.1";
    sim->may_stop = chance_percent(chance, 15);
    if (sim->seed % 11 == 5 && !sim->poison.in_slot) {
        sim->stop_at = 1 + sim->seed / 22 % SIM_STEPS;
        sim->all_stop = sim->seed % 2 == 0 && !sim->may_stop;
        sim->stop_is_final = sim->seed % 3 != 0;
        sim->may_stop = true;
    }
    if (sim->seed % 23 == 7 && !sim->poison.in_slot && sim->severity != LASTING) {
        sim->quit_at = 1 + sim->seed / 23 % SIM_STEPS;
        sim->quits_in_doubt = sim->seed / 23 % 3 == 1;
        sim->may_stop = true;
    }
    if (is_async) {
        sim->options.async = true;
        sim->quits_abruptly = sim->seed / 23 % 3 == 0;
        sim->options.exact = sim->all_stop = false;
        sim->options.staleness = chance_percent(chance, 50) ? chance_in(chance, 0, 12) : NEVER;
    }
    if (!sim->options.async)
        spoil_states(sim);
    sim->spec.every_rank =
        sim->spec.stream && sim->seed % 16 == 11 && !sim->options.async && sim->severity != LASTING;
    if (!sim->options.async && sim->seed % 41 < 14) {
        sim->has_frozen = true;
        sim->refreeze_at = sim->seed % 41 % 2 * (sim->seed / 41 % SIM_STEPS);
    }
    if (!sim->options.async && sim->seed % 43 < 5 && sim->blow_up_at == 0)
        sim->thaw_at = 1 + sim->seed / 43 % SIM_STEPS;
    sim->has_shared_dir = chance_percent(chance, 30);
    sim->has_bucket = sim->seed % 5 < 3;
    sim->options.archive = !sim->has_shared_dir && sim->seed % 3 != 1;
    if ((sim->seed - 1) % (FIRST_ASYNC_SEED - 1) >= SEEDS_WITHOUT_PLACE) {
        sim->has_place = true;
        sim->place.lost_answer_percent = chance_percent(chance, 50) ? chance_in(chance, 1, 40) : 0;
    }
    if (sim->seed % 29 == 4)
        slow_the_links(sim);
    if (sim->seed >= FIRST_LOCAL_SEED)
        rounds_choose_settings(sim);
}

void sim_build_cluster(struct sim *sim)
{
    struct chance *chance = &sim->chance;
    sim->finished_at = sim->last_step = NEVER;
    sim->job_id = FIRST_JOB_ID;
    sim->coordinator = &sim->own_coord;
    sim->has_shared_dir |= sim->has_place;
    sim->options.archive &= !sim->has_place;
    sim->archive =
        (struct sim_node){.name = ARCHIVE_NAME,
                          .incarnation = (uint64_t)(SIM_NODES + 1) << INCARNATION_START_BITS,
                          .disk = memory_disk_new(),
                          .coord = &sim->own_coord};
    sim->shared_dir = memory_disk_new();
    sim->shared_dir.disk.read_term = place_read_term;
    sim->reducer = reducer_inline();
    EACH (node, sim, nodes) {
        uint32_t number = (uint32_t)(node - sim->nodes);
        snprintf(node->name, sizeof node->name, "n%u", number);
        node->incarnation = (uint64_t)(number + 1) << INCARNATION_START_BITS;
        if (sim->scenario == NULL) {
            node->workers_count = chance_in(chance, number == 0, SIM_WORKERS);
            node->has_gpus = sim->seed % 5 == 3 && (number == 0 || chance_percent(chance, 80));
        }
        node->disk = memory_disk_new();
        node->coord = &sim->own_coord;
        EACH (worker, node, workers)
            *worker =
                (struct sim_worker){.node = node, .index = (uint32_t)(worker - node->workers)};
        sim_after(sim, chance_in(chance, 0, 1000),
                  (struct sim_event){.kind = sim->has_place ? SIM_MACHINE_START : SIM_NODE_START,
                                     .node = node});
    }
    sim_after(sim, chance_in(chance, 0, 500), (struct sim_event){.kind = SIM_COORD_START});
    if (sim->scenario == NULL)
        sim_after(sim, chance_in(chance, 0, 3000), (struct sim_event){.kind = SIM_FAULT});
    reference_prepare(sim);
}

static void tear_down(struct sim *sim)
{
    hosts_kill_coord(sim);
    EACH (node, sim, nodes) {
        hosts_kill_node(sim, node);
        hosts_end_coord(sim, &node->join.coord);
        messages_clear(&node->join.coord.queued);
        messages_clear(&node->join.coord.writing);
        memory_disk_clear(&node->disk);
    }
    EACH (event, sim, heap)
        message_unref(event->message);
    memory_disk_clear(&sim->shared_dir);
    memory_disk_clear(&sim->archive.disk);
    free(sim->padding);
    free(sim->tickets);
    message_unref(sim->record);
    message_unref(sim->backup);
    messages_clear(&sim->maps);
    free(sim->ballast_gradient);
    free(sim->rotten);
    free(sim->blemished);
    free(sim->seen_maps);
    free(sim->seen_plans);
    free(sim->seen_states);
    free(sim->heap);
    free(sim->story);
    free(sim);
}

/* A pause in the first steps can make the patience long, and a stuck worker may get ten times that.
 */
static bool is_overdue(const struct sim *sim)
{
    uint64_t allowed_ms = (sim->bytes_per_second == 0 ? 1 : SLOW_LINK_TIMES) * (uint64_t)FINISH_MS;
    return sim->now_ms > sim->calm_at_ms + allowed_ms + (uint64_t)LENIENCE * sim->patience_ms;
}

/* The others' states may have been given up since it got stuck. Then only the hang time-out helps.
 */
static bool only_a_stuck_worker_has_the_state(const struct sim *sim)
{
    bool stuck = false;
    EACH (node, sim, nodes) {
        EACH (worker, node, workers) {
            if (sim->record == NULL || !worker->life.alive ||
                !(sim->spec.async ||
                  lineage_contains(&sim->record->record.lineage, worker->loop.progress.state)))
                continue;
            if (worker->life.paused_until_ms != NEVER)
                return false;
            stuck = true;
        }
    }
    return stuck && sim->options.hang_timeout_ms > FINISH_MS;
}

/* Nobody can tell whether it has more batches, so here too only the hang time-out helps. */
static bool only_stuck_workers_have_a_stream(const struct sim *sim)
{
    bool stuck = false;
    EACH (node, sim, nodes) {
        EACH (worker, node, workers) {
            if (!worker->life.alive || worker->loop.dry)
                continue;
            if (worker->life.paused_until_ms != NEVER && own_stream_has_batch(sim, worker))
                return false;
            stuck |= worker->life.paused_until_ms == NEVER;
        }
    }
    return sim->spec.stream && stuck && sim->options.hang_timeout_ms > FINISH_MS;
}

/* When unlike machines come back in another order, the ranks that are left may fit none of them. */
static bool ranks_fit_no_spare(const struct sim *sim)
{
    const char *reason = ledger_record(sim)->status.reason;
    bool are_unlike = false;
    EACH (node, sim, nodes)
        are_unlike |= node->workers_count != 0 && node->workers_count != sim->nodes->workers_count;
    return sim->has_place && are_unlike && reason != NULL &&
           strstr(reason, "waiting for a node to take over rank") != NULL;
}

bool sim_step(struct sim *sim)
{
    struct sim_event event;
    uint64_t last_ms = sim->now_ms;
    if (sim->ended || sim->is_cut_short || !sim_next(sim, &event))
        return false;
    sim->events_now = sim->now_ms == last_ms ? sim->events_now + 1 : 0;
    if (sim->events_now > MOST_EVENTS_AT_ONCE || sim->heap_count > MOST_EVENTS_AT_ONCE)
        sim_fail(sim, "a process spins, or floods another");
    hosts_handle(sim, &event);
    message_unref(event.message);
    /* To a coordinator that starts after a node has been dismissed, this is a new run. */
    EACH (node, sim, nodes)
        sim->ended |= node->finished && !node->life.alive && !sim->coord_knows_end;
    if (!is_overdue(sim))
        return true;
    if (!ranks_fit_no_spare(sim) && !only_a_stuck_worker_has_the_state(sim) &&
        !only_stuck_workers_have_a_stream(sim))
        sim_fail(sim, "the job hangs");
    sim->ended = true;
    return true;
}

struct counts {
    uint64_t runs, faults, nccl_reductions;
    bool hashes;
    uint64_t hash;
};

static void simulate(const struct scenario *scenario, uint64_t seed, bool verbose,
                     struct counts *counts)
{
    struct sim *sim = xcalloc(1, sizeof *sim);
    sim->seed = sim->chance.seed = seed;
    sim->scenario = scenario;
    sim->verbose = verbose;
    sim->actions_hash = counts->hashes ? &counts->hash : NULL;
    /* The quicker way would show the layout of the structs. */
    sim_uses_codec = counts->hashes || seed % 41 < 6;
    if (scenario != NULL) {
        scenario->play(sim);
    } else {
        choose_settings(sim);
        sim_build_cluster(sim);
    }
    while (sim_step(sim))
        continue;
    if (!is_overdue(sim) && !sim->is_cut_short)
        ledger_check_end(sim);
    counts->runs++;
    counts->faults += sim->faults;
    counts->nccl_reductions += sim->nccl_reductions;
    tear_down(sim);
}

/* NULL after the last. */
static const struct scenario *scenario_at(size_t index)
{
    static const struct scenario *const lists[] = {
        database_scenarios, leaving_scenarios,  links_scenarios,   nccl_scenarios,
        ranks_scenarios,    replicas_scenarios, servers_scenarios, sharing_scenarios,
        silence_scenarios,  starts_scenarios,   storage_scenarios, place_scenarios};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const struct scenario *one = lists[i]; one->name != NULL; one++)
            if (index-- == 0)
                return one;
    return NULL;
}

static int show_usage(void)
{
    fputs("usage: simulator [--hash] SEED [COUNT]\n"
          "       simulator [--hash] SCENARIO [SEED [COUNT]]\n"
          "SCENARIO is `scenarios` for all, or one of:\n",
          stderr);
    for (size_t i = 0; scenario_at(i) != NULL; i++)
        fprintf(stderr, "  %s\n", scenario_at(i)->name);
    return 2;
}

int main(int argc, char **argv)
{
    struct counts counts = {.hashes = argc > 1 && strcmp(argv[1], "--hash") == 0};
    argc -= counts.hashes;
    argv += counts.hashes;
    const char *name = argc > 1 && !isdigit((unsigned char)argv[1][0]) ? argv[1] : NULL;
    bool all = name != NULL && strcmp(name, "scenarios") == 0;
    char **numbers = argv + 1 + (name != NULL);
    int numbers_count = argc - 1 - (name != NULL);
    if (argc < 2 || numbers_count > 2)
        return show_usage();
    uint64_t first = numbers_count > 0 ? strtoull(numbers[0], NULL, 10) : 1;
    uint64_t count = numbers_count > 1 ? strtoull(numbers[1], NULL, 10) : 1;
    bool verbose = numbers_count < 2 && !all;

    for (uint64_t seed = first; seed < first + count; seed++) {
        if (name == NULL)
            simulate(NULL, seed, verbose, &counts);
        for (size_t i = 0; name != NULL && scenario_at(i) != NULL; i++)
            if (all || strcmp(name, scenario_at(i)->name) == 0)
                simulate(scenario_at(i), seed, verbose, &counts);
    }
    if (counts.runs == 0)
        return show_usage();
    printf("%" PRIu64 " %s passed, with %" PRIu64 " faults and %" PRIu64 " rounds of NCCL\n",
           counts.runs, name == NULL ? "seeds" : "runs of scenarios", counts.faults,
           counts.nccl_reductions);
    if (counts.hashes)
        printf("the hash of their actions is %016" PRIx64 "\n", counts.hash);
    return 0;
}
