/* The simulated workers' program. Now and then it leaves its loop, for a while or for good, or
 * shares out a map. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "common/tensor/sampler.h"
#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

static void tell(struct sim *sim, struct sim_worker *worker, struct broker_event event)
{
    event.worker = worker->index;
    hosts_tell_broker(sim, worker->node, sim_local_delay(sim, &worker->life.last_out_ms), event);
}

void trainer_exit(struct sim *sim, struct sim_worker *worker, enum exit_kind exit)
{
    if (!worker->life.alive)
        return;
    worker->life.alive = false;
    gpus_close(worker);
    loop_clear(&worker->loop);
    state_clear(&worker->state);
    free(worker->ballast);
    free(worker->marks);
    tell(sim, worker, (struct broker_event){.kind = ON_CHANNEL_CLOSED});
    /* An interpreter takes a while to shut down. */
    if (worker->quitting && sim->quits_in_doubt)
        worker->life.last_out_ms += chance_in(&sim->chance, 100, 1000);
    tell(sim, worker,
         (struct broker_event){ON_WORKER_EXITED, .exit = exit, .how = "died", .stderr_tail = ""});
}

void trainer_preempt(struct sim *sim, struct sim_worker *worker)
{
    if (!worker->life.alive || worker->loop.departing)
        return;
    outbox_send(&worker->loop.outbox, TO_BROKER, 0, &(struct message){.type = MSG_RETIRE});
    sim_after(
        sim, 0,
        (struct sim_event){.kind = SIM_WORKER_WOKEN, .life = &worker->life, .worker = worker});
}

/* A worker that is stuck in an abort says nothing more. */
static void send_outbox(struct sim *sim, struct sim_worker *worker)
{
    for (struct action *action; (action = sim_take(sim, &worker->loop.outbox)) != NULL;
         action_free(action))
        if (!worker->gpu.stuck)
            tell(sim, worker,
                 (struct broker_event){ON_WORKER_MESSAGE, .message = sim_decode(sim, action)});
}

static void quit_nccl_comm(struct sim *sim, struct sim_worker *worker)
{
    if (loop_announce_abort(&worker->loop))
        send_outbox(sim, worker);
    loop_abort(&worker->loop);
}

static void leave_now(struct sim *sim, struct sim_worker *worker, bool applied, enum sequel sequel)
{
    quit_nccl_comm(sim, worker);
    loop_leave(&worker->loop, applied);
    if (sequel == THEN_DEPART) {
        loop_depart(&worker->loop);
        return;
    }
    loop_secure(&worker->loop);
    worker->securing = true;
}

/* With local steps it merges first, unless it may have changed its model. */
static void leave(struct sim *sim, struct sim_worker *worker, bool applied, enum sequel sequel)
{
    if (sim->spec.local_steps == 0 || (worker->loop.withholds && sim_quits_unmerged(sim))) {
        leave_now(sim, worker, applied, sequel);
        return;
    }
    quit_nccl_comm(sim, worker);
    loop_step_out(&worker->loop, applied);
    worker->sequel = sequel;
}

static void on_merged(struct sim *sim, struct sim_worker *worker)
{
    enum sequel sequel = worker->sequel;
    worker->sequel = NO_SEQUEL;
    if (worker->loop.phase == PHASE_APPLY && !loop_step_is_discarded(&worker->loop))
        rounds_check_worker(sim, worker);
    if (sequel == THEN_MAP)
        sharing_begin(sim, worker);
    else if (sequel != THEN_GO_ON)
        leave_now(sim, worker, false, sequel);
}

void trainer_be_busy(struct sim *sim, struct sim_worker *worker, uint64_t ms)
{
    worker->computing = true;
    sim_after(
        sim, worker->slow_until_ms > sim->now_ms ? 10 * ms : ms,
        (struct sim_event){.kind = SIM_WORKER_COMPUTED, .life = &worker->life, .worker = worker});
}

/* True if it has left. */
static bool maybe_leave(struct sim *sim, struct sim_worker *worker, bool applied)
{
    if (sim->now_ms >= sim->calm_at_ms || !chance_percent(&sim->chance, sim->leave_percent))
        return false;
    leave(sim, worker, applied, THEN_SECURE);
    return true;
}

/* One worker stays, to finish the job. */
static void maybe_depart(struct sim *sim, struct sim_worker *worker)
{
    if (sim->depart_percent == 0 || worker == sim->nodes[0].workers || worker->loop.replaying ||
        !chance_percent(&sim->chance, sim->depart_percent))
        return;
    sim_trace(sim, "%s.%u departs", worker->node->name, worker->index);
    leave(sim, worker, true, THEN_DEPART);
}

static void maybe_stop(struct sim *sim, struct sim_worker *worker)
{
    struct loop *loop = &worker->loop;
    if (loop_step(loop) + 1 != sim->stop_at || loop_step_is_discarded(loop) ||
        !(sim->all_stop || loop->assign.leader))
        return;
    sim_trace(sim, "%s.%u asks for a stop", worker->node->name, worker->index);
    loop_stop(loop, sim->stop_is_final);
}

static void add_ballast(const struct sim *sim, struct sim_worker *worker, float times)
{
    if (loop_step(&worker->loop) < sim->thaw_at)
        return;
    float *gradient = xcalloc(sim->shapes[BALLAST], sizeof *gradient);
    for (uint64_t i = 0; i < sim->shapes[BALLAST]; i++)
        gradient[i] = times * sim->ballast_gradient[i];
    loop_add(&worker->loop, BALLAST, gradient);
    free(gradient);
}

/* A wrong early send has left. Later slots add once more, as early sends then expect. */
static void correct(struct sim *sim, struct sim_worker *worker)
{
    worker->overshot = false;
    if (chance_percent(&sim->chance, 30)) {
        accumulator_discard(&worker->loop.accumulator);
        return;
    }
    worker->corrections++;
    add_ballast(sim, worker, -1);
}

static uint64_t time_slot(struct sim *sim, struct sim_worker *worker)
{
    uint64_t ms = chance_in(&sim->chance, 5, 80);
    if (!sim->has_slow_worker)
        return ms;
    ms *= worker == sim->nodes[0].workers ? 5 : 1;
    worker->loop.progress.slot_ns = 1000000 * ms;
    return ms;
}

/* The slots of the step whose samples the pass has. An epoch's last two samples may move. */
static struct range slots_in_pass(const struct sim *sim, const struct loop *loop)
{
    const struct spec *spec = &sim->spec;
    struct passes passes = loop->assign.passes;
    if (!spec_is_indexable(spec) || spec->micro_batch > 1)
        return loop->pass;
    uint64_t step = loop->pass_batch;
    uint32_t begin = sampler_pass_count(spec, passes, step, (struct range){0, loop->pass.begin});
    return (struct range){begin, begin + sampler_pass_count(spec, passes, step, loop->pass)};
}

/* It adds each slot with its own weight, since a mean over several would round. */
static void compute_slot(struct sim *sim, struct sim_worker *worker, uint32_t slot, bool is_last)
{
    struct loop *loop = &worker->loop;
    struct gradient gradient = reference_gradient(sim, &worker->model, loop->pass_batch, slot);
    worker->offered = true;
    loop->accumulator.weighed = false;
    accumulator_weigh(&loop->accumulator, 1U << loop->positions.rank, gradient.weight);
    loop_add(loop, DENSE, gradient.sum.dense);
    worker->overshot = is_last && sim->largest_chunk != 0 && chance_percent(&sim->chance, 4);
    for (uint32_t i = 0; i < worker->corrections; i++)
        add_ballast(sim, worker, 0);
    add_ballast(sim, worker, worker->overshot ? 2 : 1);
    accumulator_add_rows(&loop->accumulator, ROWS, 1, &gradient.row,
                         &gradient.sum.rows[gradient.row]);
}

/* The workers of a job's first plan had the largest passes that it may ever need. */
static void check_pass(struct sim *sim, const struct loop *loop)
{
    uint32_t largest = loop->assign.passes.largest;
    if (range_length(loop->pass) > max_u64(largest, 1) || sim->spec.merges != (largest > 0))
        sim_fail(sim, "a pass has %u slots, under a cap of %u", range_length(loop->pass), largest);
    if (sim->largest_pass != 0 && largest != sim->largest_pass && sim->severity == HARMLESS)
        sim_fail(sim, "the cap on a pass has gone from %u to %u", sim->largest_pass, largest);
    sim->largest_pass = largest;
}

static void compute(struct sim *sim, struct sim_worker *worker)
{
    check_pass(sim, &worker->loop);
    if (sim->stream.is_used && !stream_read_pass(sim, worker))
        return;
    if (sim->spec.async) {
        servers_compute(sim, worker);
        return;
    }
    struct range slots = slots_in_pass(sim, &worker->loop);
    for (uint32_t slot = slots.begin; slot < slots.end; slot++)
        compute_slot(sim, worker, slot, slot + 1 == slots.end);
    sharing_add_bytes(sim, &worker->loop, slots);
    if (sim->spec.local_steps > 0)
        rounds_count_pass(sim, &worker->loop);
}

static void apply(struct sim *sim, struct sim_worker *worker)
{
    const struct loop *loop = &worker->loop;
    struct model mean;
    /* A user's optimizer also steps after a discarded step. */
    if (loop->totals.data.buffer == NULL) {
        worker->model.dense[0] = -1;
        return;
    }
    float *ballast = xcalloc(sim->shapes[BALLAST], sizeof *ballast);
    totals_read(&loop->layout, loop->totals, DENSE, mean.dense);
    totals_read(&loop->layout, loop->totals, ROWS, mean.rows);
    totals_read(&loop->layout, loop->totals, BALLAST, ballast);
    model_add(&worker->model, &mean, 1, 1);
    sharing_check_bytes(sim, loop);
    if (sim->spec.stream)
        own_stream_apply(sim, worker);
    for (uint64_t i = 0; i < sim->shapes[BALLAST]; i++)
        worker->ballast[i] += ballast[i];
    free(ballast);
    float *rounded = &worker->ballast[sim->shapes[BALLAST]];
    *rounded += 1;
    if (sim->rounds_unevenly && (worker->node - sim->nodes + worker->index) % 2 == 1)
        *rounded = nextafterf(*rounded, 0);
    if (loop_step(loop) + 1 == sim->refreeze_at)
        *ballast_frozen(sim, worker->ballast) = 1;
    if (loop_step(loop) + 1 == sim->blow_up_at)
        worker->ballast[0] = NAN;
    if (sim->spec.local_steps > 0) {
        rounds_apply(sim, worker);
        return;
    }
    if (reference_is_trusted(sim, false))
        reference_check(sim, &worker->model, worker->ballast, loop->arriving.step);
    sim->furthest = max_u64(sim->furthest, loop->arriving.step);
}

static void check_final_state(struct sim *sim, const struct sim_worker *worker)
{
    float rounded = worker->ballast[sim->shapes[BALLAST]];
    if (reference_is_trusted(sim, true))
        reference_check(sim, &worker->model, worker->ballast, sim->last_step);
    if (sim->final_rounded != 0 && rounded != sim->final_rounded && sim->faults == 0)
        sim_fail(sim, "the workers end with states that differ by rounding");
    sim->final_rounded = rounded;
}

static void on_end(struct sim *sim, struct sim_worker *worker)
{
    /* A final state is out of reach only while the node with one of its shares is down. */
    if (worker->loop.end->ending == END_COMPLETE) {
        if (sim->last_step == NEVER)
            sim->last_step = worker->loop.progress.state.step;
        if (sim->spec.async)
            servers_on_end(sim, worker);
        else if (sim->spec.local_steps > 0 && worker->loop.progress.is_unmerged)
            sim_fail(sim, "a worker ends with weights of its own");
        else if (sim->spec.local_steps > 0)
            rounds_check_worker(sim, worker);
        else
            check_final_state(sim, worker);
        if (sim->all_stop && sim->last_step > sim->stop_at && sim->severity < LETHAL)
            sim_fail(sim, "the job went past the step at which every worker stops it");
        if (sim->stream.is_used && worker->loop.end->finished && sim->last_step != sim->length)
            sim_fail(sim, "the job finished before its stream had");
        if (sim->spec.stream)
            own_stream_check_end(sim, worker);
    } else if (worker->loop.end->ending == END_REFUSED &&
               sim->damages < 2 - (uint32_t)sim->failed) {
        sim_fail(sim, "a worker was told: %s", worker->loop.end->reason);
    }
    trainer_exit(sim, worker, EXIT_CLEAN);
}

/* As a script does that breaks off between the inner loop and its update. */
static bool maybe_quit(struct sim *sim, struct sim_worker *worker)
{
    if (loop_step(&worker->loop) + 1 != sim->quit_at || loop_step_is_discarded(&worker->loop))
        return false;
    maybe_stop(sim, worker);
    sim_trace(sim, "%s.%u quits", worker->node->name, worker->index);
    worker->quitting = true;
    worker->loop.withholds = sim->quits_in_doubt;
    if (!sim->quits_abruptly)
        leave(sim, worker, false, THEN_SECURE);
    return true;
}

static void on_result(struct sim *sim, struct sim_worker *worker)
{
    struct loop *loop = &worker->loop;
    if (sim->spec.stream)
        own_stream_check_result(sim, worker);
    worker->offered = false;
    if (sim->spec.async && loop->async.settled) {
        servers_on_verdict(sim, worker);
    } else if (maybe_leave(sim, worker, false) || maybe_quit(sim, worker)) {
        return;
    } else if (sim->spec.async) {
        servers_push(sim, worker);
        return;
    } else {
        apply(sim, worker);
    }
    maybe_stop(sim, worker);
    bool maps = sim->map_every > 0 && loop_step(loop) % sim->map_every == 0;
    if (sim->spec.local_steps > 0 && (maps || (sim->seed % 4 == 0 && loop_step_is_merged(loop))))
        worker->sequel = maps ? THEN_MAP : THEN_GO_ON;
    else if (maps)
        sharing_begin(sim, worker);
    else if (!maybe_leave(sim, worker, true))
        maybe_depart(sim, worker);
}

static enum loop_action next_turn(const struct sim *sim, struct sim_worker *worker)
{
    struct loop *loop = &worker->loop;
    if (worker->sequel != NO_SEQUEL)
        return loop_next_merging(loop);
    if (worker->securing)
        return loop_next_securing(loop);
    if (worker->quitting && sim->quits_in_doubt)
        return LOOP_GONE;
    if (worker->quitting && !loop->departing)
        loop_depart(loop);
    if (loop->departing)
        return loop_next_departing(loop);
    if (loop->objects.asked)
        return loop_next_object(loop);
    if (loop->map.open)
        return loop_next_call(loop);
    if (loop->phase == PHASE_INNER)
        return loop_next_slot(loop);
    if (loop->phase == PHASE_APPLY && loop->async.pushed && !loop->async.settled)
        return loop_next_verdict(loop);
    /* Some programs look for their next batch before its step. */
    if (sim->spec.stream && sim->seed % 3 == 0 && loop->phase == PHASE_APPLY &&
        !own_stream_has_batch(sim, worker))
        loop_run_dry(loop);
    return loop_next_step(loop);
}

/* Some scripts change their state once they have left, and so cannot depart. */
static void on_gone(struct sim *sim, struct sim_worker *worker)
{
    bool stays = worker->securing && !(worker->quitting && sim->seed % 2 == 0);
    sim->leaders_at_exit += worker->securing && worker->quitting && loop_is_leader(&worker->loop);
    worker->securing = false;
    if (stays)
        trainer_be_busy(sim, worker, chance_in(&sim->chance, 1, worker->quitting ? 500 : 2000));
    else
        trainer_exit(sim, worker, EXIT_CLEAN);
}

/* False when the worker has to wait, or has ended. */
static bool take_action(struct sim *sim, struct sim_worker *worker)
{
    struct loop *loop = &worker->loop;
    if (worker->overshot)
        correct(sim, worker);
    enum loop_action next_action = next_turn(sim, worker);
    if (next_action == LOOP_BROKEN ||
        (next_action == LOOP_SAVE && !loop_save(loop, &worker->state)) ||
        (next_action == LOOP_VALUES && !loop_use_values(loop)) ||
        (next_action == LOOP_LOAD && !state_load(&worker->state, &loop->incoming, &loop->error))) {
        /* A late node has brought the only checkpoint, which the new machines' ranks do not fit.
         * The worker's error then ends the job. */
        sim->is_cut_short =
            sim->has_wiped_disk && strstr(loop->error.text, "number of ranks") != NULL;
        if (sim->is_cut_short)
            return false;
        sim_fail(sim, "%s.%u: %s", worker->node->name, worker->index, loop->error.text);
    }
    if (next_action == LOOP_LOAD)
        loop_loaded(loop);
    if (next_action == LOOP_READ)
        stream_read_ahead(sim, worker);
    if (next_action == LOOP_STEP && sim->spec.stream && !own_stream_begin_step(sim, worker))
        next_action = LOOP_SEND;
    if (next_action == LOOP_STEP && sim->seed % 2 == 0 && sim->thaw_at != 0 &&
        loop_step(loop) >= sim->thaw_at)
        loop_thaw(loop);
    if (next_action == LOOP_STEP && sim->spec.async)
        servers_on_lease(sim, worker);
    else if (next_action == LOOP_STEP && sim->spec.local_steps > 0)
        rounds_check_worker(sim, worker);
    else if (next_action == LOOP_STEP && reference_is_trusted(sim, false))
        reference_check(sim, &worker->model, worker->ballast, loop->progress.state.step);
    if (next_action == LOOP_RESULT)
        on_result(sim, worker);
    if (next_action == LOOP_MERGED)
        on_merged(sim, worker);
    sharing_act(sim, worker, next_action);
    if (next_action == LOOP_SLOT && !maybe_leave(sim, worker, false)) {
        compute(sim, worker);
        trainer_be_busy(sim, worker, time_slot(sim, worker));
    }
    if (next_action == LOOP_POLL &&
        !(loop->phase == PHASE_INNER && sim->seed % 3 == 0 && maybe_leave(sim, worker, false)))
        trainer_be_busy(sim, worker, chance_in(&sim->chance, 1, 10));
    send_outbox(sim, worker);
    if (next_action == LOOP_END)
        on_end(sim, worker);
    if (next_action == LOOP_GONE)
        on_gone(sim, worker);
    if (worker->quitting && sim->quits_abruptly)
        trainer_exit(sim, worker, EXIT_CLEAN);
    if (next_action == LOOP_SLOT && loop->phase == PHASE_INNER && sim->poison.in_slot &&
        sim->poison.step == loop->pass_batch && ranges_overlap(sim->poison.slots, loop->pass))
        trainer_exit(sim, worker, EXIT_OWN_ERROR);
    return next_action != LOOP_WAIT;
}

static void start(struct sim *sim, struct sim_worker *worker)
{
    *worker = (struct sim_worker){.life = {.alive = true, .number = worker->life.number + 1},
                                  .node = worker->node,
                                  .index = worker->index,
                                  .ballast = ballast_new(sim),
                                  .spec = sim->spec};
    if (sim->spec.stream)
        own_stream_equip(sim, worker);
    worker->state.device = gpus_open(sim, worker);
    if (sim->spec.async)
        servers_equip(sim, worker);
    else
        model_describe(sim, &worker->state, &worker->model, worker->ballast);
    if (sim->spec.local_steps > 0)
        rounds_equip(sim, worker);
    loop_init(&worker->loop, &worker->spec, false, worker->state.device);
    worker->loop.share_pool.available = worker->loop.copy_pool.available = faults_memory_available;
    if (sim->has_typo) {
        worker->life.last_out_ms = sim->now_ms + chance_in(&sim->chance, 1, 3000);
        trainer_exit(sim, worker, EXIT_OWN_ERROR);
        return;
    }
    struct setting rate = {TOPIC_SETTING, "the rate", sim->rates[worker->node - sim->nodes]};
    outbox_send(
        &worker->loop.outbox, TO_BROKER, 0,
        &(struct message){
            MSG_HELLO,
            .hello = {worker->life.number, CHANNEL_JOB, worker->spec, worker->node->has_gpus,
                      .description = {sim->spec.total_steps, &rate, rate.value != NULL},
                      .frozen = loop_offer_frozen(&worker->loop, &worker->state)},
            .data = worker->loop.progress_word});
    trainer_be_busy(sim, worker, chance_in(&sim->chance, 1, 500));
}

void trainer_handle(struct sim *sim, struct sim_event *event)
{
    struct sim_worker *worker = event->worker;
    if (event->kind == SIM_WORKER_START)
        start(sim, worker);
    if (event->kind == SIM_WORKER_KILL)
        trainer_exit(sim, worker, EXIT_KILLED);
    if (event->kind == SIM_WORKER_COMPUTED)
        worker->computing = false;
    if (event->kind == SIM_WORKER_MESSAGE) {
        if (event->message->type == MSG_LEASE)
            stream_check_lease(sim, worker, &event->message->lease);
        message_ref(event->message);
        DL_APPEND(worker->loop.inbox, event->message);
    }
    while (worker->life.alive && !worker->computing && !worker->gpu.stuck &&
           take_action(sim, worker))
        continue;
}
