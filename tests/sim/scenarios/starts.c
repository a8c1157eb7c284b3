/* Starts that are not the same job, ends that last, errors of the program, and who leads. */
#include "broker/context.h"
#include "tests/sim/timeline.h"

static void set_rate(struct sim *sim, const char *rate)
{
    for (uint32_t i = 0; i < SIM_NODES; i++)
        sim->rates[i] = rate;
}

static void train_until_stop(struct sim *sim, bool final)
{
    sim->stop_at = 10;
    sim->may_stop = sim->all_stop = true;
    sim->stop_is_final = final;
    set_rate(sim, "0.1");
    start(sim, "11");
}

/* With an odd seed the database is lost. */
static void restart_all(struct sim *sim)
{
    strike(sim, "start again", "");
    hosts_kill_coord(sim);
    EACH (node, sim, nodes) {
        hosts_kill_node(sim, node);
        node->finished = false;
        sim_after(sim, chance_in(&sim->chance, 1, 1000),
                  (struct sim_event){.kind = SIM_NODE_START, .node = node});
    }
    sim->ended = sim->coord_has_exited = sim->all_stop = sim->failed = false;
    sim->last_step = NEVER;
    sim->stop_at = 0;
    sim->final_rounded = 0;
    if (sim->seed % 2 == 1)
        faults_replace_database(sim, NULL);
    else
        sim_after(sim, 1, (struct sim_event){.kind = SIM_COORD_START});
}

static void start_again(struct sim *sim)
{
    while (sim_step(sim))
        continue;
    restart_all(sim);
}

static void ended_job_starts_again(struct sim *sim)
{
    train_until_stop(sim, true);
    start_again(sim);
    EXPECT(said(sim, "nothing is trained") && sim->coord_has_exited && sim->furthest == 10);
}

/* Only the node's exit save tells that the program has ended the job. */
static void job_ends_unwatched(struct sim *sim)
{
    sim->options.checkpoint_every = 4;
    sim->quit_at = 10;
    sim->severity = LETHAL;
    train_until_stop(sim, true);
    REACH(saved_step(sim) == 4);
    strike(sim, "kill the coordinator", "");
    hosts_kill_coord(sim);
    EACH (node, sim, nodes)
        REACH(node->broker->exit_save.state.step == 9);
    EACH (node, sim, nodes)
        end_worker(sim, node);
    pass(sim, 5000);
    restart_all(sim);
    sim->quit_at = 0;
    EXPECT(said(sim, "nothing is trained") && sim->coord_has_exited && saved_step(sim) == 9);
}

static void paused_job_starts_again(struct sim *sim)
{
    train_until_stop(sim, false);
    start_again(sim);
    EXPECT(sim->furthest == SIM_STEPS);
}

static void new_disks_resume_from_a_bucket(struct sim *sim)
{
    sim->has_shared_dir = sim->has_bucket = true;
    sim->options.min_nodes = 2;
    train_until_stop(sim, false);
    start_again(sim);
    EACH (node, sim, nodes)
        memory_disk_erase(&node->disk, "store/");
    EXPECT(said(sim, "from step 10") && sim->furthest == SIM_STEPS);
    if (sim->shared_requests[MSG_DOWNLOAD_SHARE] != 2)
        sim_fail(sim, "the node that is not the writer has not downloaded each share once");
}

/* A worker that took the job for a new one would begin a second run in its loggers. */
static void worker_asks_at_a_resume(struct sim *sim)
{
    train_until_stop(sim, false);
    start_again(sim);
    while (sim->furthest < SIM_STEPS) {
        step_or_fail(sim, "the job ended before its last step");
        EACH (node, sim, nodes)
            if (node->life.alive && node->broker->last_reply->beginning.first_start.workers &&
                !node->broker->last_reply->beginning.has_begun)
                sim_fail(sim, "a worker would be told that the job has not begun");
    }
}

/* The refusal must not make the changed start the job's, so it is tried twice. */
static void changed_job_starts_again(struct sim *sim)
{
    train_until_stop(sim, true);
    for (int i = 0; i < 2; i++) {
        start_again(sim);
        set_rate(sim, "0.5");
        sim->may_fail = true;
        EXPECT(sim->failed && said(sim, "the rate is 0.5, but the job's is 0.1"));
    }
    start_again(sim);
    sim->options.accept_changes = true;
    EXPECT(said(sim, "--accept-changes: the rate is 0.5") && sim->furthest == SIM_STEPS);
}

static void workers_differ_at_start(struct sim *sim)
{
    set_rate(sim, "0.1");
    sim->rates[2] = "0.5";
    sim->may_fail = true;
    start(sim, "111");
    EXPECT(sim->failed && said(sim, "the workers differ") && sim->furthest == 0);
}

static void every_worker_has_a_typo(struct sim *sim)
{
    sim->has_typo = sim->may_fail = true;
    start(sim, "21");
    EXPECT(sim->coord_has_exited);
    EACH (node, sim, nodes)
        EACH (worker, node, workers)
            if (worker->life.number != 1 || !sim->failed)
                sim_fail(sim, "a worker was restarted after an error that all had");
}

/* The save of step 10 is on its way to the disks. */
static void program_fails_the_job(struct sim *sim)
{
    struct outbox outbox = {0};
    sim->options.checkpoint_every = 5;
    sim->may_fail = true;
    start(sim, "11");
    REACH(saved_step(sim) == 5 && sim->furthest >= 8);
    uint64_t saved = saved_step(sim);
    sim->nodes->services[STORAGE_NODE].life.paused_until_ms = sim->now_ms + 2000;
    REACH(sim->furthest == 12);
    strike(sim, "fail the job on", "n1.0");
    outbox_send(&outbox, TO_BROKER, 0,
                &(struct message){MSG_HELLO, .hello.failure = "it is wrong"});
    hosts_tell_broker(
        sim, &sim->nodes[1], 1,
        (struct broker_event){ON_WORKER_FAILS_JOB, .message = sim_decode(sim, outbox.actions)});
    outbox_clear(&outbox);
    EXPECT(said(sim, "the job failed: it is wrong") && sim->coord_has_exited &&
           saved_step(sim) == saved);
}

/* The seed chooses whether its process is killed, or its machine, or neither. */
static void exporter_is_lost(struct sim *sim)
{
    struct sim_node *node = &sim->nodes[1];
    sim->may_fail = sim->seed % 3 != 0;
    start(sim, "11");
    REACH(sim->furthest == 12);
    hosts_tell_broker(sim, node, 1, (struct broker_event){.kind = ON_WORKER_MUST_FINISH});
    REACH(node->broker->workers->completed);
    if (sim->seed % 3 == 1)
        inflict(sim, "kill_worker", node);
    else if (sim->seed % 3 == 2)
        silence(sim, node);
    EXPECT(sim->coord_has_exited && sim->failed == (sim->seed % 3 != 0));
}

static void all_leave_together(struct sim *sim)
{
    sim->quit_at = 13;
    sim->may_stop = true;
    start(sim, sim->seed % 2 == 0 ? "3" : "21");
    EXPECT(sim->coord_has_exited && sim->leaders_at_exit == 1);
}

/* The operator's stop is planned first, and would finish the step after the program's last. */
static void two_stops_cross(struct sim *sim)
{
    struct sim_node *node = &sim->nodes[0];
    sim->stop_at = 10;
    sim->may_stop = sim->all_stop = true;
    start(sim, "1");
    REACH(node->broker != NULL && node->broker->head == sim->stop_at);
    node->workers[0].life.paused_until_ms = sim->now_ms + 400;
    stop(sim);
    EXPECT(sim->coord_has_exited && saved_step(sim) == sim->stop_at);
}

const struct scenario starts_scenarios[] = {
    {"two-stops-cross", two_stops_cross},
    {"ended-job-starts-again", ended_job_starts_again},
    {"job-ends-unwatched", job_ends_unwatched},
    {"paused-job-starts-again", paused_job_starts_again},
    {"worker-asks-at-a-resume", worker_asks_at_a_resume},
    {"new-disks-resume-from-a-bucket", new_disks_resume_from_a_bucket},
    {"changed-job-starts-again", changed_job_starts_again},
    {"workers-differ-at-start", workers_differ_at_start},
    {"every-worker-has-a-typo", every_worker_has_a_typo},
    {"program-fails-the-job", program_fails_the_job},
    {"exporter-is-lost", exporter_is_lost},
    {"all-leave-together", all_leave_together},
    {NULL},
};
