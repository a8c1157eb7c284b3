/* A job in a place, with several coordinators. */
#include "broker/context.h"
#include "tests/sim/timeline.h"

static void start_in_place(struct sim *sim, const char *layout, uint64_t step)
{
    sim->has_place = true;
    sim->has_bucket = sim->seed % 2 == 0;
    sim->options.exact = true;
    start(sim, layout);
    REACH(sim->furthest >= step);
    slow_down(sim);
}

static struct sim_node *host(const struct sim *sim)
{
    return sim->coordinator->host;
}

static struct sim_node *after(struct sim *sim, const struct sim_node *node)
{
    return &sim->nodes[(size_t)(node - sim->nodes + 1) % sim->nodes_count];
}

/* So that the job lasts. */
static void hold_workers(struct sim *sim, uint64_t ms)
{
    EACH (node, sim, nodes)
        EACH (worker, node, workers)
            worker->life.paused_until_ms = sim->now_ms + ms;
}

static void coordinators_machine_is_lost(struct sim *sim)
{
    sim->severity = LETHAL;
    start_in_place(sim, "111", 10);
    uint64_t lost_ms = sim->now_ms;
    strike(sim, "lose", host(sim)->name);
    place_lose_machine(sim, host(sim), true);
    /* Its replacement may be in that plan already, as a follower. */
    EXPECT(said(sim, ", 2 workers on "));
    if (sim->now_ms > lost_ms + 2500 || said(sim, "going back"))
        sim_fail(sim, "the takeover has taken too long, or lost steps");
}

/* The others pass checkpoints meanwhile, which its own node knows nothing of. */
static void deposed_coordinator_wakes(struct sim *sim)
{
    sim->options.checkpoint_every = 4;
    sim->options.patience_ms = 1000;
    start_in_place(sim, "111", 2);
    REACH(sim->coordinator->machine != NULL && sim->shared_requests[MSG_WRITE_MANIFEST] > 0);
    struct sim_coord *old = sim->coordinator;
    strike(sim, "freeze", old->host->name);
    faults_freeze_machine(old->host, sim->now_ms + 6000);
    /* Its `join` would end it before its next write. */
    old->host->join.life.paused_until_ms += 4000;
    EXPECT(sim->coordinator != old && !old->life.alive);
    EXPECT(has_slots(old->host) || sim->coord_has_exited);
}

/* Its checkpoint service has the order already, and comes to it only after the takeover. */
static void order_outlasts_term(struct sim *sim, enum message_type type)
{
    sim->options.checkpoint_every = 4;
    start_in_place(sim, "111", 2);
    struct sim_node *writer = NULL;
    while (writer == NULL) {
        step_or_fail(sim, "the scenario never reached the order");
        EACH (event, sim, heap)
            if (event->kind == SIM_SERVICE_MESSAGE && event->storage == STORAGE_SHARED &&
                event->message->type == type && saved_step(sim) >= 12)
                writer = event->node;
    }
    uint32_t terms = sim->place.terms;
    strike(sim, "freeze", writer->name);
    sim->save_was_hindered = true;
    writer->life.paused_until_ms = sim->now_ms + 8000;
    writer->services[STORAGE_SHARED].life.paused_until_ms = sim->now_ms + 500;
    hosts_kill_coord(sim);
    REACH(sim->place.terms > terms);
}

static void deposed_coordinator_publishes(struct sim *sim)
{
    order_outlasts_term(sim, MSG_WRITE_MANIFEST);
}

static void deposed_coordinator_prunes(struct sim *sim)
{
    order_outlasts_term(sim, MSG_PRUNE);
}

/* A reply is on its way while the next term begins. */
static void reply_outlasts_term(struct sim *sim)
{
    start_in_place(sim, "11", 5);
    struct sim_node *node = after(sim, host(sim));
    struct message *reply = message_ref(node->broker->reply_message);
    strike(sim, "kill the coordinator", "");
    hosts_kill_coord(sim);
    REACH(node->join.told_term != reply->envelope.term);
    hosts_step_broker(sim, node, (struct broker_event){ON_COORD_MESSAGE, .message = reply});
    if (broker_coord_contact(node->broker).has_heard)
        sim_fail(sim, "%s takes a deposed coordinator for the new one", node->name);
    message_unref(reply);
}

/* It reaches the place, and so could win, but nobody else has lost the coordinator. */
static void node_is_cut_off(struct sim *sim)
{
    start_in_place(sim, sim->seed % 2 == 0 ? "111" : "11", 5);
    struct sim_node *node = after(sim, host(sim));
    uint32_t terms = sim->place.terms;
    silence(sim, node);
    hold_workers(sim, 50000);
    pass(sim, 45000);
    if (sim->place.terms > terms + (sim->nodes_count == 2))
        sim_fail(sim, "a node that is cut off has caused %u takeovers", sim->place.terms - terms);
    reconnect(sim, node);
}

/* It goes on with its own node, until the others have long outnumbered that. */
static void coordinator_is_cut_off(struct sim *sim)
{
    start_in_place(sim, "1111", 5);
    struct sim_node *old = host(sim);
    uint32_t terms = sim->place.terms;
    hold_workers(sim, 50000);
    silence(sim, old);
    pass(sim, 45000);
    if (host(sim) == old || sim->place.terms != terms + 1)
        sim_fail(sim, "most nodes have lost the coordinator, and %u took over",
                 sim->place.terms - terms);
    reconnect(sim, old);
}

/* Every node still hears it, but its writes fail, or with odd seeds hang. */
static void coordinator_loses_place(struct sim *sim)
{
    start_in_place(sim, "11", 5);
    struct sim_node *old = host(sim);
    strike(sim, "cut off from the place", old->name);
    hold_workers(sim, 30000);
    *(sim->seed % 2 == 0 ? &old->join.no_place_until_ms : &old->join.writes_hang_until_ms) =
        sim->now_ms + 10 * (uint64_t)EXPIRY_MS;
    pass(sim, 2 * (uint64_t)EXPIRY_MS);
    if (host(sim) == old)
        sim_fail(sim, "nobody takes over from a coordinator that cannot store");
}

static void every_answer_is_lost(struct sim *sim)
{
    start_in_place(sim, "11", 5);
    uint32_t terms = sim->place.terms;
    strike(sim, "lose answers", "");
    sim->place.lost_answer_percent = 100;
    sim->calm_at_ms = sim->now_ms + 10000;
    hold_workers(sim, 10000);
    pass(sim, 10000);
    if (sim->place.terms != terms)
        sim_fail(sim, "a lost answer has deposed the coordinator");
}

static void steady_job_leaves_place_alone(struct sim *sim)
{
    start_in_place(sim, "11111", 5);
    hold_workers(sim, 32000);
    pass(sim, 2000);
    uint64_t requests = sim->place.reads + sim->place.term.writes;
    pass(sim, 30000);
    if (sim->place.reads + sim->place.term.writes > requests + 15)
        sim_fail(sim, "a steady job keeps asking its place");
}

static bool all_have_left(const struct sim *sim)
{
    EACH (node, sim, nodes)
        if (node->drained_life == node->life.number && node->life.alive)
            return false;
    return true;
}

/* With odd seeds, the place takes nothing at first. */
static void all_machines_get_notice(struct sim *sim)
{
    start_in_place(sim, "121", 10);
    sim->options.min_nodes = 3;
    sim->shared_dir.full = sim->save_was_hindered = sim->seed % 2 == 1;
    sim_after(sim, 3000, (struct sim_event){.kind = SIM_DISK_REPAIRED, .disk = &sim->shared_dir});
    uint64_t step = sim->furthest;
    EACH (node, sim, nodes)
        inflict(sim, "drain_node", node);
    EXPECT(all_have_left(sim));
    const struct record *record = ledger_record(sim);
    if (saved_step(sim) < step ||
        !checkpoint_is_on_shared_dir(&record->checkpoints[record->checkpoints_count - 1]))
        sim_fail(sim, "every node has left, and the place lacks their state");
}

/* Newer checkpoints have reached only the disks that are lost. */
static void place_falls_behind(struct sim *sim)
{
    sim->severity = LETHAL;
    sim->options.checkpoint_every = 5;
    start_in_place(sim, "11", 1);
    uint64_t published = sim->seed % 2 * 5;
    REACH(saved_step(sim) == published);
    sim->shared_dir.full = sim->save_was_hindered = true;
    REACH(saved_step(sim) == 20);
    strike(sim, "lose", "every machine");
    EACH (node, sim, nodes)
        place_lose_machine(sim, node, true);
    sim->shared_dir.full = false;
    EXPECT(said(sim, published == 0 ? "training for" : "resuming from the checkpoint of step 5 "));
    if (!said(sim, "any more; going back to step"))
        sim_fail(sim, "the steps that went with the machines are not reported");
    /* An exit save below the lost checkpoints must not be taken for an old one. */
    sim->quit_at = published + 4;
    sim->may_stop = true;
    EXPECT(saved_step(sim) == sim->quit_at - 1);
}

const struct scenario place_scenarios[] = {
    {"coordinators-machine-is-lost", coordinators_machine_is_lost},
    {"deposed-coordinator-wakes", deposed_coordinator_wakes},
    {"deposed-coordinator-publishes", deposed_coordinator_publishes},
    {"deposed-coordinator-prunes", deposed_coordinator_prunes},
    {"reply-outlasts-term", reply_outlasts_term},
    {"node-is-cut-off", node_is_cut_off},
    {"coordinator-is-cut-off", coordinator_is_cut_off},
    {"coordinator-loses-place", coordinator_loses_place},
    {"every-answer-is-lost", every_answer_is_lost},
    {"steady-job-leaves-place-alone", steady_job_leaves_place_alone},
    {"all-machines-get-notice", all_machines_get_notice},
    {"place-falls-behind", place_falls_behind},
    {0},
};
