/* The ranks of a roll: what their workers ask for, how they go, and the letters about them. */
#include "broker/world.h"

#include <stdlib.h>
#include <utlist.h>
#include <xxhash.h>

#include "common/must.h"
#include "common/text.h"

enum {
    /* From a link's closing to the news of how its process has ended, unless that is a wrapper. */
    ORPHAN_MS = 5000,
    MOST_KINDS_OF_GROUP = 65536,
    MOST_LETTERS = 1 << 20,
};

uint32_t world_box_of(const struct world *world, uint32_t rank)
{
    uint32_t box = 0;
    while (world->roll->nodes[box].ranks.end <= rank)
        box++;
    return box;
}

uint32_t world_rank_of(const struct broker *broker, const struct worker *worker)
{
    return broker->ranking.ranks.begin + worker->index;
}

struct error world_name(const struct world *world, uint32_t rank)
{
    const struct roll_node *node = &world->roll->nodes[world_box_of(world, rank)];
    struct error name;
    error_set(&name, "%s.%u", node->name, rank - node->ranks.begin);
    return name;
}

struct team *world_team(const struct world *world, uint64_t id)
{
    struct team *team = NULL;
    if (world != NULL)
        DL_SEARCH_SCALAR(world->teams, team, id, id);
    return team;
}

static void answer(struct broker *broker, struct task *task, struct message message)
{
    struct worker *worker = task->worker;
    task->worker = NULL;
    if (worker == NULL || worker->ranked.link != task->link)
        return;
    worker->ranked.tasks--;
    message.done.task = task->id;
    broker_tell(broker, worker, LINK_GROUP, &message);
}

void task_finish(struct broker *broker, struct task *task, struct span result, uint32_t source)
{
    answer(broker, task, (struct message){MSG_DONE, .done.source = source, .data = result});
}

void task_fail(struct broker *broker, struct task *task, const char *error)
{
    answer(broker, task, (struct message){MSG_DONE, .done.error = error});
}

static void tell_everyone(struct world *world, struct letter letter)
{
    for (uint32_t box = 0; box < world->post.boxes_count; box++)
        post_send(&world->post, box, letter);
}

void world_break(struct broker *broker, const char *reason)
{
    struct world *world = broker->world;
    if (broker->round.broken != NULL)
        return;
    broker->round.broken = must_format("%s", reason);
    report_soon(broker);
    if (world == NULL)
        return;
    tell_everyone(world, (struct letter){.kind = LETTER_FAILED, .text = reason});
    while (world->teams != NULL)
        team_free(broker, world->teams, broker->round.broken);
}

static void on_departure(struct world *world, uint32_t box, uint32_t rank)
{
    struct team *team;
    if (rank >= world->roll->world_size || world_box_of(world, rank) != box)
        return;
    world->departed[rank] = true;
    DL_FOREACH (world->teams, team)
        EACH (member, team, members)
            member->left |= member->rank == rank;
}

static void take_letter(void *context, uint32_t box, const struct letter *letter, struct span data)
{
    struct broker *broker = context;
    struct team *team = world_team(broker->world, letter->team);
    if (broker->round.broken != NULL)
        return;
    if (team == NULL && letter->kind == LETTER_OPEN)
        team = team_new(broker, letter->team, letter->ranks, letter->ranks_count);
    if (letter->kind == LETTER_STUCK || letter->kind == LETTER_STUCK_TOO)
        waits_on_letter(broker, box, letter);
    else if (team != NULL)
        team_on_letter(broker, team, box, letter, data);
    else if (letter->team == 0 && letter->kind == LETTER_LEFT)
        on_departure(broker->world, box, letter->from);
    else if (letter->team == 0 && letter->kind == LETTER_FAILED && text_is_set(letter->text))
        world_break(broker, letter->text);
}

static void confirm_parcel(void *context, const struct letter *label)
{
    struct broker *broker = context;
    struct team *team = world_team(broker->world, label->team);
    if (team != NULL && label->kind == LETTER_DATA)
        collective_on_confirmed(team, label);
    else if (team != NULL)
        pairs_on_confirmed(broker, team, label);
}

/* The place of this node in a roll that has each rank once. */
static bool find_own_box(const struct broker *broker, const struct roll *roll, uint32_t *own_box)
{
    uint32_t next = 0;
    bool found = false;
    EACH (node, roll, nodes) {
        if (node->ranks.begin != next || cover_length(node->ranks) == 0)
            return false;
        next = node->ranks.end;
        EACH (other, roll, nodes)
            if (other < node && other->incarnation == node->incarnation)
                return false;
        if (node->incarnation != broker->config.incarnation)
            continue;
        *own_box = (uint32_t)(node - roll->nodes);
        found = covers_equal(node->ranks, broker->ranking.ranks) &&
                cover_length(node->ranks) == broker->workers_count;
    }
    return found && next == roll->world_size && next <= MAX_SLOTS;
}

static void tell_departure(struct broker *broker, const struct worker *worker)
{
    struct team *team;
    DL_FOREACH (broker->world->teams, team)
        collective_tell_calls(broker, team);
    tell_everyone(broker->world,
                  (struct letter){.kind = LETTER_LEFT, .from = world_rank_of(broker, worker)});
}

/* Few jobs have groups, so the world is made only when somebody speaks of one. */
static void form(struct broker *broker)
{
    const struct roll *roll = round_roll(broker);
    uint32_t own_box = 0;
    if (broker->world != NULL || broker->round.broken != NULL)
        return;
    if (!find_own_box(broker, roll, &own_box)) {
        world_break(broker, "a group needs every rank once, but the job's nodes have changed "
                            "since its workers were numbered");
        return;
    }
    struct world *world = broker->world = must_alloc(1, sizeof *world);
    *world = (struct world){
        .guide = message_ref(broker->round.roll_guide),
        .roll = roll,
        .own_box = own_box,
        .departed = must_alloc(roll->world_size, sizeof *world->departed),
        .post = {&broker->links, broker->round.roll_digest, {broker, take_letter, confirm_parcel}},
        .results = {.shared = broker->config.shared_memory, .lazy = true, .varied = true}};
    EACH (node, roll, nodes)
        post_add_box(&world->post, node->incarnation);
    EACH (worker, broker, workers)
        if (worker->ranked.departed)
            tell_departure(broker, worker);
    report_soon(broker);
}

void world_clear(struct broker *broker)
{
    struct world *world = broker->world;
    while (world != NULL && world->teams != NULL)
        team_free(broker, world->teams, "the job's workers are being restarted");
    EACH (worker, broker, workers) {
        free(worker->ranked.tallies);
        worker->ranked = (struct ranked){.link = worker->ranked.link + 1};
    }
    if (world == NULL)
        return;
    post_clear(&world->post);
    pool_clear(&world->results);
    message_unref(world->guide);
    free(world->departed);
    free(world);
    broker->world = NULL;
}

void world_on_new_roll(struct broker *broker)
{
    struct error reason = {"a group's ranks are fixed, and a node has joined the job"};
    if (broker->world == NULL) {
        if (broker->round.missed_letters)
            links_ask_again(&broker->links);
        broker->round.missed_letters = false;
        return;
    }
    EACH (node, broker->world->roll, nodes) {
        bool present = false;
        EACH (other, round_roll(broker), nodes)
            present |= other->incarnation == node->incarnation;
        if (!present)
            error_set(&reason, "the node of rank %u (%s.0) has gone", node->ranks.begin,
                      node->name);
    }
    world_break(broker, reason.text);
}

void world_on_peer_message(struct broker *broker, struct message *message)
{
    if (message->type != MSG_LETTER) {
        struct team *team = world_team(broker->world, message->part.group);
        if (team != NULL && team->exchange != NULL)
            group_receive(team->exchange, message);
        return;
    }
    if (message->letter.world == broker->round.roll_digest)
        form(broker);
    if (broker->world != NULL && message->letter.world == broker->world->post.world)
        post_receive(&broker->world->post, message, broker->now_ms);
    else
        broker->round.missed_letters = true;
}

void world_rewind(struct broker *broker, uint64_t peer)
{
    struct team *team;
    if (broker->world == NULL)
        return;
    post_rewind(&broker->world->post, peer);
    DL_FOREACH (broker->world->teams, team)
        if (team->exchange != NULL)
            group_rewind(team->exchange, peer);
}

static void break_over(struct broker *broker, const struct worker *worker, const char *what)
{
    struct error reason;
    error_set(&reason, "rank %u (%s) %s", world_rank_of(broker, worker), worker->name, what);
    world_break(broker, reason.text);
}

static void break_over_nonsense(struct broker *broker, const struct worker *worker)
{
    break_over(broker, worker,
               "has made a call that its broker cannot take; use one version of Paceline for the "
               "whole job");
}

/* Members' groups pair up by their ranks, and then by the order in which each has opened those. */
static uint64_t name_team(const struct broker *broker, struct ranked *ranked,
                          const struct open *open)
{
    uint64_t digest = XXH3_64bits_withSeed(open->ranks, open->ranks_count * sizeof *open->ranks,
                                           broker->world->post.world);
    struct tally *found = NULL;
    EACH (tally, ranked, tallies)
        if (tally->digest == digest)
            found = tally;
    if (found == NULL)
        *(found = APPEND(ranked, tallies)) = (struct tally){digest, 0};
    found->count++;
    /* Those of steps are even. */
    return XXH3_64bits(found, sizeof *found) | 1;
}

/* A handle of 0 finds any. */
static struct team *find_handle(const struct broker *broker, const struct worker *worker,
                                uint64_t handle, uint32_t *member)
{
    struct team *team;
    DL_FOREACH (broker->world == NULL ? NULL : broker->world->teams, team) {
        EACH (local, team, locals) {
            const struct teammate *mate = &team->members[ *member = *local];
            if (mate->worker == worker && mate->handle != 0 &&
                (handle == 0 || mate->handle == handle))
                return team;
        }
    }
    return NULL;
}

static void on_open(struct broker *broker, struct worker *worker, const struct open *open)
{
    form(broker);
    if (broker->round.broken != NULL)
        return;
    if (open->world_size != broker->world->roll->world_size) {
        break_over(broker, worker, "was started before the job's last node had joined");
        return;
    }
    if (worker->ranked.tallies_count == MOST_KINDS_OF_GROUP) {
        break_over(broker, worker, "has opened groups of too many different ranks; reuse some");
        return;
    }
    uint64_t id = name_team(broker, &worker->ranked, open);
    struct team *team = world_team(broker->world, id);
    if (team == NULL)
        team = team_new(broker, id, open->ranks, open->ranks_count);
    uint32_t member =
        team == NULL ? NO_MEMBER : team_member_of(team, world_rank_of(broker, worker));
    if (member == NO_MEMBER || open->handle == 0 || ++worker->ranked.groups > MAX_GROUPS)
        break_over_nonsense(broker, worker);
    else
        team->members[member].handle = open->handle;
}

static void close_group(struct broker *broker, struct worker *worker, struct team *team,
                        uint32_t member, const char *how)
{
    struct error reason;
    if (how != NULL) {
        error_set(&reason, "rank %u (%s) %s", world_rank_of(broker, worker), worker->name, how);
        team_fail(broker, team, reason.text);
    }
    worker->ranked.groups--;
    team_leave(broker, team, member);
}

static void on_close(struct broker *broker, struct worker *worker, const struct close *close)
{
    uint32_t member;
    struct team *team = find_handle(broker, worker, close->handle, &member);
    struct error how;
    error_set(&how, "has aborted the group: %s", close->reason);
    if (team != NULL)
        close_group(broker, worker, team, member, text_is_set(close->reason) ? how.text : NULL);
}

static void on_submit(struct broker *broker, struct worker *worker, const struct message *message)
{
    const struct call *call = &message->submit.call;
    struct task task = {worker, worker->ranked.link, message->submit.task, broker->now_ms};
    struct error ignored;
    uint32_t member;
    struct team *team = find_handle(broker, worker, message->submit.handle, &member);
    if (++worker->ranked.tasks > MAX_TASKS || team == NULL ||
        !call_check(call, member, team->members_count, &ignored) ||
        message->data.size != call_input_size(call, member, team->members_count)) {
        break_over_nonsense(broker, worker);
        task_fail(broker, &task, broker->round.broken);
    } else if (team->failure != NULL) {
        task_fail(broker, &task, team->failure);
    } else {
        (call_is_for_pair(call) ? pairs_submit : collective_submit)(broker, team, member, message,
                                                                    task);
    }
}

/* Whether its work was done or it crashed, nobody can tell. */
static void fail_orphans(struct broker *broker, struct worker *worker)
{
    uint32_t member;
    worker->ranked.orphaned = false;
    for (struct team *team; (team = find_handle(broker, worker, 0, &member)) != NULL;)
        close_group(broker, worker, team, member,
                    "has ended without closing its group, and the program that started it goes on; "
                    "close the group first, or start it with `exec`");
}

void world_on_worker_message(struct broker *broker, struct worker *worker,
                             const struct message *message)
{
    worker->ranked.stuck_in = message->type == MSG_STUCK ? message->stuck.task : 0;
    /* Any call may free a peer, and so voids the questions that are on their way. */
    worker->ranked.accepts += message->type != MSG_STUCK;
    if (message->type == MSG_HELLO) {
        fail_orphans(broker, worker);
        worker->ranked.linked = true;
        round_fix(broker);
    }
    if (message->type == MSG_OPEN)
        on_open(broker, worker, &message->open);
    if (message->type == MSG_CLOSE)
        on_close(broker, worker, &message->close);
    if (message->type == MSG_SUBMIT)
        on_submit(broker, worker, message);
}

void world_detach(struct broker *broker, struct worker *worker)
{
    struct ranked *ranked = &worker->ranked;
    ranked->link++;
    ranked->linked = false;
    ranked->tasks = 0;
    ranked->stuck_in = 0;
    ranked->orphaned = true;
    ranked->orphaned_at_ms = broker->now_ms;
}

void world_on_departure(struct broker *broker, struct worker *worker)
{
    uint32_t member;
    worker->ranked.departed = true;
    for (struct team *team; (team = find_handle(broker, worker, 0, &member)) != NULL;)
        close_group(broker, worker, team, member, NULL);
    if (broker->world != NULL)
        tell_departure(broker, worker);
}

void world_on_death(struct broker *broker, const struct worker *worker, const char *how)
{
    if (broker->world != NULL || round_is_fixed(broker))
        break_over(broker, worker, how);
}

static void deliver(struct broker *broker)
{
    struct post *post = &broker->world->post;
    broker->wake_at_ms = min_u64(broker->wake_at_ms, post_advance(post, broker->now_ms));
    EACH (box, post, boxes)
        if (box->letters_count > MOST_LETTERS)
            world_break(broker, "a link between two nodes has long been broken; check the network");
}

void world_advance(struct broker *broker)
{
    struct team *team;
    struct team *following;
    if (broker->world == NULL)
        return;
    EACH (worker, broker, workers) {
        if (worker->ranked.orphaned &&
            broker_is_due(broker, worker->ranked.orphaned_at_ms + ORPHAN_MS))
            fail_orphans(broker, worker);
        waits_advance(broker, worker);
    }
    /* A peer must know of a team before it gets the team's chunks. */
    deliver(broker);
    DL_FOREACH_SAFE (broker->world->teams, team, following)
        team_advance(broker, team);
    deliver(broker);
}

void world_trim(struct broker *broker)
{
    if (broker->world != NULL)
        pool_trim(&broker->world->results);
}
