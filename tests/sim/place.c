/* A job in a place: the record's compare-and-swap, and each machine's `paceline join`.
 *
 * The place may be away or slow, may lose the answer to a write that it has done, and does a write
 * whose sender has died meanwhile. */
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

enum { RETRY_MS = 1000, CONTACT_MS = HEARTBEAT_MS / 2, GRACE_MS = 120000 };

static uint64_t latency(struct sim *sim)
{
    return chance_in(&sim->chance, 1, sim->now_ms < sim->place.slow_until_ms ? 2500 : 30);
}

static bool is_reachable(const struct sim *sim, const struct sim_node *node)
{
    return sim->now_ms >= max_u64(sim->place.away_until_ms, node->join.no_place_until_ms);
}

bool place_read_term(struct disk *disk, const char *path, uint64_t *term, struct error *error)
{
    const struct sim *sim =
        (const void *)((const char *)disk - offsetof(struct sim, shared_dir.disk));
    (void)path;
    *term = sim->place.term.id;
    return sim->now_ms >= sim->place.away_until_ms || FAIL(error, "the place is away");
}

static void tell_join(struct sim *sim, struct sim_node *node, uint64_t delay_ms,
                      enum election_event_kind kind)
{
    sim_after(
        sim, delay_ms,
        (struct sim_event){
            .kind = SIM_JOIN_EVENT, .life = &node->join.life, .node = node, .election = kind});
}

/* Writing */

static uint64_t write_id(const struct sim_coord *coord)
{
    return coord->sent.id + coord->sent.writes;
}

static void send_write(struct sim *sim, struct sim_coord *coord, uint64_t delay_ms)
{
    delay_ms += max_u64(coord->host->join.writes_hang_until_ms, sim->now_ms) - sim->now_ms;
    sim_after(
        sim, delay_ms + latency(sim),
        (struct sim_event){.kind = SIM_PLACE_WRITE, .writer = coord, .write = write_id(coord)});
}

static void begin_write(struct sim *sim, struct sim_coord *coord)
{
    coord->sent.writes++;
    send_write(sim, coord, 0);
}

void place_store(struct sim *sim, struct sim_coord *coord, struct message *message)
{
    if (message->type == MSG_MAPPED) {
        DL_APPEND(coord->queued, message);
        return;
    }
    messages_clear(&coord->writing);
    DL_APPEND(coord->queued, message);
    coord->writing = coord->queued;
    coord->queued = NULL;
    coord->sent.nodes_up = 0;
    EACH (node, &message->record.status, nodes)
        coord->sent.nodes_up += node->state <= NODE_DRAINING;
    begin_write(sim, coord);
}

void place_end_term(struct sim *sim, struct sim_coord *coord)
{
    coord->sent.is_over = true;
    coord->sent.outcome = coord_outcome(coord->machine);
    begin_write(sim, coord);
}

static void apply(struct sim *sim, struct sim_coord *coord)
{
    bool begins_term = coord->sent.id != sim->place.term.id;
    if (begins_term && term_number(coord->sent.id) <= term_number(sim->place.term.id))
        sim_fail(sim, "a deposed coordinator has written the record");
    sim->place.term = coord->sent;
    sim->place.written_at_ms = sim->now_ms;
    while (coord->writing != NULL) {
        struct message *first = coord->writing;
        DL_DELETE(coord->writing, first);
        ledger_store(sim, first);
        message_unref(first);
    }
    if (!begins_term)
        return;
    sim_trace(sim, "%s begins term %" PRIu64, coord->host->name, term_number(coord->sent.id));
    sim->place.terms++;
    sim->coordinator = coord;
    hosts_forget_coord(sim);
    if (coord->life.alive)
        hosts_make_coord(sim, coord);
}

static void on_write(struct sim *sim, const struct sim_event *event)
{
    struct sim_coord *coord = event->writer;
    if (event->write != write_id(coord))
        return;
    bool is_done = is_reachable(sim, coord->host) && terms_equal(&sim->place.term, &coord->held);
    if (is_done)
        apply(sim, coord);
    bool is_lost = sim->now_ms < sim->calm_at_ms &&
                   chance_percent(&sim->chance, sim->place.lost_answer_percent);
    sim_after(sim, latency(sim),
              (struct sim_event){.kind = SIM_PLACE_ANSWER,
                                 .life = &coord->life,
                                 .writer = coord,
                                 .write = is_done && !is_lost ? event->write : 0});
}

static void on_write_done(struct sim *sim, struct sim_coord *coord)
{
    coord->held = coord->sent;
    if (coord->machine == NULL)
        sim_fail(sim, "%s takes itself for the coordinator, and has not won", coord->host->name);
    if (coord->is_failing)
        hosts_step_coord(sim, coord, (struct coord_event){.kind = COORD_DATABASE_PROBLEM});
    coord->is_failing = false;
    if (coord->sent.is_over) {
        hosts_end_coord(sim, coord);
    } else if (coord->sent.writes == 1) {
        coord->is_serving = true;
        hosts_step_coord(sim, coord, (struct coord_event){.kind = COORD_TIME});
        tell_join(sim, coord->host, 0, ELECTION_WON);
    } else {
        hosts_step_coord(sim, coord, (struct coord_event){.kind = COORD_STORED});
    }
    if (coord->is_serving && coord->life.alive && coord->host->join.is_retired)
        hosts_step_coord(sim, coord, (struct coord_event){.kind = COORD_RESIGN});
}

static void on_answer(struct sim *sim, struct sim_coord *coord, bool is_confirmed)
{
    enum write_verdict verdict = is_confirmed ? WRITE_DONE : WRITE_AGAIN;
    if (!is_confirmed && is_reachable(sim, coord->host)) {
        verdict = term_judge_write(&coord->held, &coord->sent, &sim->place.term);
        if (verdict == WRITE_AGAIN)
            coord->held = sim->place.term;
    }
    if (verdict == WRITE_DONE) {
        on_write_done(sim, coord);
    } else if (verdict == WRITE_LOST || (!coord->is_serving && chance_percent(&sim->chance, 30))) {
        sim_trace(sim, "the coordinator on %s exits without its term", coord->host->name);
        hosts_end_coord(sim, coord);
    } else {
        if (coord->is_serving && !coord->is_failing)
            hosts_step_coord(
                sim, coord,
                (struct coord_event){COORD_DATABASE_PROBLEM, .text = "the place is away"});
        coord->is_failing = coord->is_serving;
        send_write(sim, coord, RETRY_MS);
    }
}

/* `paceline join` */

static void start_candidate(struct sim *sim, struct sim_node *node,
                            const struct candidacy *candidacy)
{
    struct sim_coord *coord = &node->join.coord;
    messages_clear(&coord->queued);
    messages_clear(&coord->writing);
    *coord = (struct sim_coord){.life = {.alive = true, .number = coord->life.number + 1},
                                .host = node,
                                .candidacy = *candidacy,
                                .held = candidacy->after,
                                .sent = {candidacy->term, .nodes_up = candidacy->after.nodes_up}};
    snprintf(coord->sent.node, sizeof coord->sent.node, "%s", node->name);
    snprintf(coord->sent.address, sizeof coord->sent.address, "%s", node->name);
    begin_write(sim, coord);
}

void place_tell_term(struct sim *sim, struct sim_node *node)
{
    node->join.told_term = node->join.followed.id;
    node->coord = &sim->nodes[node->join.followed.node[1] - '0'].join.coord;
    hosts_step_broker(sim, node, (struct broker_event){ON_TERM, .term = &node->join.followed});
}

static void follow(struct sim *sim, struct sim_node *node)
{
    bool is_first = node->join.followed.id == 0;
    if (node->join.is_retired || node->join.followed.id == node->join.election.term.id)
        return;
    node->join.followed = node->join.election.term;
    sim_after(sim, 1,
              (struct sim_event){.kind = is_first ? SIM_NODE_START : SIM_TERM,
                                 .node = node,
                                 .life = is_first ? &node->join.life : &node->life});
}

static void step_join(struct sim *sim, struct sim_node *node, struct election_event event)
{
    struct sim_join *join = &node->join;
    event.now_ms = sim->now_ms + 1;
    struct election_actions actions = election_step(&join->election, &event);
    if (actions.read) {
        sim->place.reads++;
        sim_after(sim, latency(sim),
                  (struct sim_event){.kind = SIM_PLACE_READ, .life = &join->life, .node = node});
    }
    if (actions.end_coord)
        hosts_end_coord(sim, &join->coord);
    if (actions.follow)
        follow(sim, node);
    if (actions.start_coord)
        start_candidate(sim, node, &actions.candidacy);
}

static void on_read(struct sim *sim, struct sim_node *node)
{
    node->join.found = sim->place.term;
    node->join.age_ms = sim->place.term.id == 0 ? 0 : sim->now_ms - sim->place.written_at_ms;
    tell_join(sim, node, latency(sim),
              is_reachable(sim, node) ? ELECTION_READ : ELECTION_READ_FAILED);
}

static void on_tick(struct sim *sim, struct sim_node *node)
{
    struct sim_join *join = &node->join;
    struct election_event event = {.kind = ELECTION_TIME};
    if (join->is_retired && sim->now_ms >= join->retired_at_ms + GRACE_MS)
        hosts_end_coord(sim, &join->coord);
    if (join->is_retired && !join->coord.life.alive) {
        place_lose_machine(sim, node, false);
        return;
    }
    if (node->life.alive && node->life.paused_until_ms <= sim->now_ms) {
        event.contact = broker_coord_contact(node->broker);
        join->met_life = event.contact.has_heard ? node->life.number : join->met_life;
        event.kind = join->met_life == node->life.number ? ELECTION_CONTACT : ELECTION_TIME;
    }
    step_join(sim, node, event);
    sim_after(sim, CONTACT_MS,
              (struct sim_event){.kind = SIM_JOIN_TICK, .life = &join->life, .node = node});
}

static void start_machine(struct sim *sim, struct sim_node *node)
{
    struct sim_join *join = &node->join;
    join->life = (struct life){.alive = true, .number = join->life.number + 1};
    join->election = (struct election){.random = chance_next(&sim->chance)};
    join->followed = (struct term){0};
    join->is_retired = false;
    on_tick(sim, node);
}

void place_on_coord_exit(struct sim *sim, struct sim_coord *coord)
{
    tell_join(sim, coord->host, 0, ELECTION_COORD_EXITED);
}

void place_on_node_exit(struct sim *sim, struct sim_node *node)
{
    struct sim_coord *coord = &node->join.coord;
    node->join.is_retired = true;
    node->join.retired_at_ms = sim->now_ms;
    tell_join(sim, node, 0, ELECTION_RETIRE);
    sim_after(sim, 1,
              (struct sim_event){
                  .kind = SIM_COORD_EVENT, .life = &coord->life, .coord.kind = COORD_RESIGN});
}

/* A checkpoint that has yet to reach the place may go with the disks. */
static void wipe_disk(struct sim *sim, struct sim_node *node)
{
    EACH (checkpoint, ledger_record(sim), checkpoints)
        sim->may_lose |= !checkpoint_is_on_shared_dir(checkpoint);
    memory_disk_erase(&node->disk, "");
    node->incarnation = ((node->incarnation >> INCARNATION_START_BITS) + SIM_FOLDERS)
                        << INCARNATION_START_BITS;
    sim->save_was_hindered = sim->has_wiped_disk = true;
}

void place_lose_machine(struct sim *sim, struct sim_node *node, bool with_disk)
{
    if (!node->join.life.alive)
        return;
    node->join.life.alive = false;
    hosts_end_coord(sim, &node->join.coord);
    hosts_kill_node(sim, node);
    if (with_disk)
        wipe_disk(sim, node);
    if (!node->finished)
        sim_after(sim, chance_in(&sim->chance, 1, 3 * (uint64_t)SILENCE_MS),
                  (struct sim_event){.kind = SIM_MACHINE_START, .node = node});
}

void place_handle(struct sim *sim, const struct sim_event *event)
{
    switch (event->kind) {
    case SIM_MACHINE_START:
        start_machine(sim, event->node);
        break;
    case SIM_JOIN_TICK:
        on_tick(sim, event->node);
        break;
    case SIM_JOIN_EVENT:
        step_join(sim, event->node,
                  (struct election_event){event->election, .found = event->node->join.found,
                                          .age_ms = event->node->join.age_ms});
        break;
    case SIM_TERM:
        place_tell_term(sim, event->node);
        break;
    case SIM_PLACE_READ:
        on_read(sim, event->node);
        break;
    case SIM_PLACE_WRITE:
        on_write(sim, event);
        break;
    default:
        on_answer(sim, event->writer, event->write != 0);
    }
}
