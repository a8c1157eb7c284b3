/* Drivers for the coordinator and the brokers. */
#include <string.h>

#include "broker/context.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

/* A node that cannot hand its work on leaves after this long. */
enum { DRAIN_MS = 60000 };

/* Only the earliest timer matters, so a later one is not queued. */
static void set_timer(struct sim *sim, uint64_t at_ms, struct sim_event event)
{
    struct life *life = event.life;
    if (at_ms == NEVER || (life->wake_at_ms > sim->now_ms && life->wake_at_ms <= at_ms))
        return;
    life->wake_at_ms = max_u64(at_ms, sim->now_ms + 1);
    sim_after(sim, life->wake_at_ms - sim->now_ms, event);
}

static void be_born(struct life *life)
{
    *life = (struct life){.alive = true, .number = life->number + 1};
}

static bool is_fair_failure(const struct sim *sim, const char *text)
{
    struct strbuf first_bad;
    strbuf_set(&first_bad, "finite in step %" PRIu64 ":", sim->blow_up_at - 1);
    if (strstr(text, "stopped being finite") != NULL)
        return sim->blow_up_at != 0 &&
               (sim->faults > 0 || sim->spec.stream || sim->leave_percent > 0 ||
                strstr(text, first_bad.text) != NULL);
    if (strstr(text, "but not in the " SHARED_DIR_NAME) != NULL)
        return sim->save_was_hindered || sim->nodes_were_troubled;
    /* Without its database, a first save that was cut short looks like a damaged checkpoint. */
    if (strstr(text, "lacks its manifest or its shares") != NULL)
        return sim->forgot && !sim->has_committed;

    if (strstr(text, "every checkpoint is damaged") != NULL)
        return sim->has_wiped_disk && sim->blemished_count > 0;
    /* Until it has found a checkpoint, a coordinator cannot know that some nodes were spares. */
    if (strstr(text, "has the streams of") != NULL)
        return sim->has_spare || sim->forgot || sim->wiped;
    /* A rank's worker was out of reach for long, or had left before steps were lost. */
    if (strstr(text, "was not trained on") != NULL)
        return sim->has_lasting_fault || sim->damages > 1 || (sim->has_place && sim->has_spare) ||
               (sim->has_drained && sim->now_ms > DRAIN_MS) ||
               (sim->severity >= LETHAL && (sim->depart_percent > 0 || sim->quit_at != 0));
    /* The loss itself has been judged, as an event of its own. */
    if (strstr(text, "on are lost") != NULL)
        return true;
    return sim->damages > 1 &&
           (strstr(text, "has come back") != NULL || strstr(text, "twice differed") != NULL);
}

static void on_event_logged(struct sim *sim, const struct event *event)
{
    sim_trace(sim, "%s", event->text);
    sim->failed |= event->kind == EVENT_JOB_FAILED;
    sim->has_spare |= strstr(event->text, "is a spare") != NULL;
    sim->has_committed |= event->kind == EVENT_CHECKPOINT;
    sim->coord_trained |= event->kind == EVENT_JOB_STARTED || event->kind == EVENT_JOB_RESUMED;
    if (event->kind == EVENT_JOB_FAILED && is_fair_failure(sim, event->text))
        sim->may_fail = true;
    if (sim->calm_at_ms == 0 &&
        (event->kind == EVENT_NODE_LOST || event->kind == EVENT_NODE_EXCLUDED))
        sim_fail(sim, "nothing is wrong, yet %s", event->text);
    if (event->kind == EVENT_FAULT &&
        !(text_is_set(event->cause) && text_is_set(event->action) && event->lost_seconds >= 0))
        sim_fail(sim, "a fault lacks its cause, action or cost: %s", event->text);
    if (event->kind == EVENT_JOB_FINISHED)
        sim->finished_at = event->step;
    sim->coord_knows_end |= event->kind == EVENT_JOB_FINISHED || event->kind == EVENT_JOB_STOPPED ||
                            event->kind == EVENT_JOB_FAILED;
    if ((event->kind == EVENT_JOB_STARTED || event->kind == EVENT_JOB_RESUMED) &&
        event->step < sim->step_of_lost_database && sim->rotten_count == 0)
        sim_fail(sim, "the checkpoint of step %" PRIu64 " went with the database",
                 sim->step_of_lost_database);
    /* The node of the worker that stays may have drained. */
    sim->may_stop |= sim->depart_percent > 0 && (sim->nodes_were_troubled || sim->has_spare) &&
                     strstr(event->text, "every worker has exited") != NULL;
    const struct record *record = ledger_record(sim);
    /* The event may be ahead of the record. */
    const char *back_to = strstr(event->text, "going back to step ");
    uint64_t saved =
        back_to == NULL ? ledger_newest_step(record) : strtoull(strrchr(back_to, ' '), NULL, 10);
    /* A node that is left out may also take the last result along. */
    bool only_last_result =
        (sim->quit_at != 0 && saved + 1 >= sim->quit_at) ||
        (back_to != NULL && sim->nodes_were_troubled &&
         saved + max_u64(1, merge_most_steps(sim->spec.local_steps)) >= sim->furthest);
    sim->may_fail |=
        (sim->damages > 0 && sim->spec.stream) || (sim_may_go_back(sim) && sim->may_stop);
    /* What was on its way when a node died may have voided the stripes that were to stand in. */
    EACH (node, sim, nodes)
        if (event->kind == EVENT_STATE_LOST && sim->spec.async &&
            (node->life.number > 1 || !node->life.alive))
            servers_on_node_end(sim, NULL);
    /* A node that drains does not restart a killed worker, which may have been the last. */
    sim->may_lose |= sim->has_drained && sim->severity >= LETHAL &&
                     strstr(event->text, "no worker was left to save") != NULL;
    sim->may_fail |= sim->crashes > 0 && strstr(event->text, "had the same error") != NULL;
    /* A crash after the last step fails the job at once. */
    sim->may_fail |= sim->crashes > 0 && strstr(event->text, "is done and saved") != NULL;
    if ((event->kind == EVENT_JOB_FAILED && !sim->may_fail && !sim->poison.in_slot) ||
        (event->kind == EVENT_JOB_STOPPED && !sim->may_stop) ||
        (event->kind == EVENT_WORKER_REFUSED && sim->damages < 2 - (uint32_t)sim->failed) ||
        (event->kind == EVENT_REPLICA_DRIFT && sim->damages == 0 && sim->blow_up_at == 0) ||
        (event->kind == EVENT_STATE_LOST && !sim_may_go_back(sim) && !sim_may_leave_unsaved(sim) &&
         (sim->spec.async ? !sim->may_lose : sim->severity < LETHAL && !only_last_result)))
        sim_fail(sim, "%s", event->text);
}

static void to_database(struct sim *sim, struct sim_coord *coord, const struct action *action)
{
    struct message *message = sim_decode(sim, action);
    uint64_t *last_ms = &coord->life.last_out_ms;
    /* What a deposed coordinator concludes is never stored. */
    if (message->type == MSG_EVENT && coord == sim->coordinator)
        on_event_logged(sim, &message->event);
    if (message->type != MSG_RECORD && message->type != MSG_MAPPED) {
        message_unref(message);
        return;
    }
    if (sim->has_place) {
        place_store(sim, coord, message);
        return;
    }
    *last_ms = max_u64(*last_ms, sim->now_ms + chance_in(&sim->chance, 1, 20));
    sim_after(
        sim, *last_ms - sim->now_ms,
        (struct sim_event){.kind = SIM_DATABASE_WRITE, .life = &coord->life, .message = message});
}

static void on_coord_exit(struct sim *sim, struct sim_coord *coord, uint64_t status)
{
    if (!job_has_ended(coord_outcome(coord->machine)) || coord != sim->coordinator) {
        sim_trace(sim, "the coordinator on %s resigns", coord->host->name);
        place_end_term(sim, coord);
        return;
    }
    sim->ended = sim->coord_has_exited = true;
    if (status == 0 && ledger_newest_step(ledger_record(sim)) + 1 < sim->applied_in_run &&
        sim->severity < CORRUPTING && sim->last_step == NEVER)
        sim_fail(sim, "the job has lost steps, and exits with 0");
}

void hosts_step_coord(struct sim *sim, struct sim_coord *coord, struct coord_event event)
{
    if (!coord->is_serving)
        return;
    if (event.kind == COORD_MESSAGE && event.message->type == MSG_HEARTBEAT &&
        coord == sim->coordinator &&
        event.message->heartbeat.plan == lineage_at(&ledger_record(sim)->lineage, NEVER).plan) {
        const struct heartbeat *heartbeat = &event.message->heartbeat;
        bool has_state = heartbeat->progress.state.step > 0;
        EACH (worker, heartbeat, workers)
            has_state |= worker->holds.plan != 0;
        if (has_state)
            sim->applied_in_run = heartbeat->progress.state.step;
    }
    event.now_ms = sim->now_ms;
    uint64_t wake_at = coord_step(coord->machine, &event);
    for (struct action *action; (action = sim_take(sim, &coord->outbox)) != NULL;
         action_free(action)) {
        if (action->kind == TO_DATABASE)
            to_database(sim, coord, action);
        if (action->kind == TO_NODE)
            network_from_coord(sim, coord, action);
        if (action->kind == DO_EXIT)
            on_coord_exit(sim, coord, action->target);
    }
    set_timer(sim, wake_at, (struct sim_event){.kind = SIM_COORD_EVENT, .life = &coord->life});
}

void hosts_make_coord(struct sim *sim, struct sim_coord *coord)
{
    struct record fresh = {.job_id = sim->job_id};
    const struct candidacy *candidacy = &coord->candidacy;
    const char *shared_dir = sim->has_bucket ? "s3://bucket/store" : "store";
    /* The last coordinator had closed the run, and its maps went with it. */
    if (ledger_record(sim)->members_count == 0 &&
        (sim->has_place || job_has_ended(ledger_record(sim)->status.state)))
        sim->seen_maps_count = 0;
    /* A new run that has nothing to resume chooses its own passes. */
    if (sim->has_place && (ledger_record(sim)->members_count == 0 || sim->furthest == 0) &&
        ledger_newest_step(ledger_record(sim)) == 0)
        sim->largest_pass = 0;
    coord->machine = coord_new(
        &(struct coord_config){.job = sim->options,
                               .record = sim->record == NULL ? &fresh : &sim->record->record,
                               .maps = sim->maps,
                               .random = chance_next(&sim->chance),
                               .shared_dir = sim->has_shared_dir ? shared_dir : NULL,
                               .term = candidacy->term,
                               .node = coord->sent.node,
                               .was_handed_over = candidacy->after.is_over,
                               .lost_node = candidacy->node_is_lost ? candidacy->after.node : NULL,
                               .silent_ms = candidacy->silent_ms},
        &coord->outbox, sim->now_ms);
}

static void start_coord(struct sim *sim)
{
    struct sim_coord *coord = &sim->own_coord;
    be_born(&coord->life);
    hosts_make_coord(sim, coord);
    coord->is_serving = true;
    hosts_step_coord(sim, coord, (struct coord_event){.kind = COORD_TIME});
    if (sim->options.archive)
        sim_after(sim, chance_in(&sim->chance, 1, 100),
                  (struct sim_event){
                      .kind = SIM_NODE_START, .life = &coord->life, .node = &sim->archive});
}

void hosts_forget_coord(struct sim *sim)
{
    sim->coord_knows_end = sim->coord_trained = false;
    sim->applied_in_run = 0;
}

void hosts_end_coord(struct sim *sim, struct sim_coord *coord)
{
    if (coord->life.alive && sim->has_place)
        place_on_coord_exit(sim, coord);
    if (coord->machine != NULL)
        coord_free(coord->machine);
    outbox_clear(&coord->outbox);
    coord->machine = NULL;
    coord->life.alive = coord->is_serving = false;
    if (coord == sim->coordinator)
        hosts_forget_coord(sim);
}

void hosts_kill_coord(struct sim *sim)
{
    hosts_end_coord(sim, sim->coordinator);
    hosts_kill_node(sim, &sim->archive);
}

void hosts_tell_broker(struct sim *sim, struct sim_node *node, uint64_t delay_ms,
                       struct broker_event event)
{
    sim_after(sim, delay_ms,
              (struct sim_event){.kind = SIM_BROKER_EVENT,
                                 .life = &node->life,
                                 .node = node,
                                 .message = event.message,
                                 .broker = event});
}

void hosts_kill_node(struct sim *sim, struct sim_node *node)
{
    if (!node->life.alive)
        return;
    if (sim->spec.async && node != &sim->archive)
        servers_on_node_end(sim, node);
    EACH (worker, node, workers) {
        trainer_exit(sim, worker, EXIT_KILLED);
        worker->channel_life = 0;
    }
    services_kill(sim, node, STORAGE_NODE);
    services_kill(sim, node, STORAGE_SHARED);
    broker_free(node->broker);
    outbox_clear(&node->outbox);
    node->life.alive = false;
    /* A machine that loses power closes no connection. */
    if (chance_percent(&sim->chance, 70))
        sim_after(sim, 1,
                  (struct sim_event){.kind = SIM_COORD_EVENT,
                                     .life = &node->coord->life,
                                     .coord = {COORD_HANGUP, .from = node->incarnation}});
}

static void act_on_worker(struct sim *sim, struct sim_node *node, const struct action *action)
{
    bool message = action->kind == TO_WORKER;
    struct sim_worker *worker = &node->workers[action->target / (message ? CHANNEL_ROLES : 1)];
    struct sim_event event = {.life = &node->life, .worker = worker};
    if (message && worker->channel_life == worker->life.number) {
        event.kind = SIM_WORKER_MESSAGE;
        event.life = &worker->life;
        event.message = sim_decode(sim, action);
        sim_after(sim, sim_local_delay(sim, &worker->life.last_in_ms), event);
    } else if (!message) {
        event.kind = action->kind == DO_START_WORKER ? SIM_WORKER_START : SIM_WORKER_KILL;
        sim_after(sim, 0, event);
    }
}

static void on_node_exit(struct sim *sim, struct sim_node *node, uint64_t status)
{
    /* A late message of the last database may have reached it first. */
    bool may_have_lost = node->drained_life == node->life.number &&
                         (sim->spec.async || sim->save_was_hindered || sim->severity >= LETHAL ||
                          sim->leave_percent > 0 || sim->depart_percent > 0 || sim->quit_at != 0 ||
                          sim_may_go_back(sim));
    if (status != 0 && !sim->failed && !sim->wiped && !may_have_lost)
        sim_fail(sim, "%s failed", node->name);
    sim_trace(sim, "%s exits", node->name);
    hosts_kill_node(sim, node);
    /* A node that has drained comes back, since its disk holds shares. */
    if (sim->has_place)
        place_on_node_exit(sim, node);
    else if (!node->finished && node != &sim->archive)
        sim_after(sim, chance_in(&sim->chance, 1, 3000),
                  (struct sim_event){.kind = SIM_NODE_START, .node = node});
}

static void perform(struct sim *sim, struct sim_node *node, const struct action *action)
{
    switch (action->kind) {
    case TO_COORD:
    case TO_PEER:
    case TO_RELAY:
    case DO_CONNECT:
    case DO_DISCONNECT:
    case DO_HANG_UP:
        network_from_node(sim, node, action);
        break;
    case TO_SERVICE:
    case DO_START_SERVICE:
    case DO_KILL_SERVICE:
        services_act(sim, node, action);
        break;
    case TO_WORKER:
    case DO_START_WORKER:
    case DO_TERMINATE_WORKER:
    case DO_KILL_WORKER:
        act_on_worker(sim, node, action);
        break;
    case DO_LOG:
        sim_trace(sim, "%s: %s", node->name, action_text(action));
        break;
    case DO_EXIT:
        on_node_exit(sim, node, action->target);
        break;
    default:
        break;
    }
}

void hosts_step_broker(struct sim *sim, struct sim_node *node, struct broker_event event)
{
    event.now_ms = sim->now_ms;
    if (event.kind == ON_WORKER_MESSAGE && event.message->type == MSG_HELLO)
        node->workers[event.worker].channel_life = event.message->hello.token;
    if (event.kind == ON_CHANNEL_CLOSED)
        node->workers[event.worker].channel_life = 0;
    if (event.kind == ON_COORD_MESSAGE && event.message->type == MSG_HEARTBEAT_REPLY)
        sim->patience_ms = max_u64(sim->patience_ms, event.message->heartbeat_reply.patience_ms);
    if (event.kind == ON_COORD_MESSAGE && event.message->type == MSG_PLAN) {
        node->finished |= job_has_ended(event.message->plan.outcome);
        servers_check_plan(sim, &event.message->plan);
    }
    const struct broker *broker = node->broker;
    const struct message *obeyed[] = {broker->reply_message, broker->plan_message};
    uint64_t wake_at = broker_step(node->broker, &event);
    if (event.kind == ON_COORD_MESSAGE && event.message->envelope.term != node->join.told_term &&
        (broker->reply_message != obeyed[0] || broker->plan_message != obeyed[1]))
        sim_fail(sim, "%s obeys a coordinator that it knows to be deposed", node->name);
    for (struct action *action; (action = sim_take(sim, &node->outbox)) != NULL;
         action_free(action))
        perform(sim, node, action);
    set_timer(sim, wake_at,
              (struct sim_event){.kind = SIM_BROKER_EVENT, .life = &node->life, .node = node});
}

static void start_node(struct sim *sim, struct sim_node *node)
{
    be_born(&node->life);
    node->broker = broker_new(&(struct broker_config){.name = node->name,
                                                      .address = node->name,
                                                      .incarnation = ++node->incarnation,
                                                      .workers = node->workers_count,
                                                      .reducer = &sim->reducer,
                                                      .largest_chunk = sim->largest_chunk,
                                                      .log_bytes = sim->log_bytes,
                                                      .least_upload = sim->seed % 3 != 0,
                                                      .window = sim->window,
                                                      .memory_available = faults_memory_available,
                                                      .archive = node == &sim->archive},
                              &node->outbox);
    if (sim->has_place)
        place_tell_term(sim, node);
    else
        hosts_step_broker(sim, node, (struct broker_event){.kind = ON_TIME});
}

/* A timer that an earlier one has replaced. */
static bool is_stale_timer(const struct sim *sim, const struct sim_event *event)
{
    return event->message == NULL && event->broker.kind == ON_TIME &&
           event->coord.kind == COORD_TIME && event->life->wake_at_ms > sim->now_ms;
}

void hosts_handle(struct sim *sim, struct sim_event *event)
{
    faults_watch(sim);
    event->coord.message = event->broker.message = event->message;
    switch (event->kind) {
    case SIM_COORD_START:
        if (!sim->has_place)
            start_coord(sim);
        break;
    case SIM_COORD_EVENT:
        if (!is_stale_timer(sim, event))
            hosts_step_coord(sim, (struct sim_coord *)event->life, event->coord);
        break;
    case SIM_DATABASE_WRITE:
        ledger_store(sim, event->message);
        if (event->message->type == MSG_RECORD)
            sim_after(sim, chance_in(&sim->chance, 0, 2),
                      (struct sim_event){.kind = SIM_COORD_EVENT,
                                         .life = event->life,
                                         .coord.kind = COORD_STORED});
        break;
    case SIM_NODE_START:
        if (!sim->has_place ||
            (!event->node->life.alive && event->node->join.life.alive &&
             event->node->join.followed.id != 0 && !event->node->join.is_retired))
            start_node(sim, event->node);
        break;
    case SIM_BROKER_EVENT:
        if (!is_stale_timer(sim, event))
            hosts_step_broker(sim, event->node, event->broker);
        break;
    case SIM_SERVICE_START:
    case SIM_SERVICE_MESSAGE:
    case SIM_SERVICE_KILL:
        services_handle(sim, event);
        break;
    case SIM_DISK_REPAIRED:
        event->disk->full = event->disk->sync_fails = false;
        break;
    case SIM_FAULT:
        faults_strike(sim);
        break;
    default:
        if (event->kind >= SIM_MACHINE_START)
            place_handle(sim, event);
        else
            trainer_handle(sim, event);
    }
}
