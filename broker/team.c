/* One group: who is in it and where, who has left, and how it fails. */
#include <stdlib.h>
#include <utlist.h>

#include "broker/world.h"
#include "common/must.h"
#include "common/text.h"

/* An error names so many of a subgroup's ranks. */
enum { RANKS_NAMED = 8 };

static bool is_group_of(const struct world *world, const uint64_t *ranks, uint32_t count)
{
    bool *seen = must_alloc(world->roll->world_size, sizeof *seen);
    bool distinct = true;
    bool here = false;
    for (uint32_t i = 0; distinct && i < count; i++) {
        distinct = ranks[i] < world->roll->world_size && !seen[ranks[i]];
        if (distinct) {
            seen[ranks[i]] = true;
            here |= world_box_of(world, (uint32_t)ranks[i]) == world->own_box;
        }
    }
    free(seen);
    return distinct && here;
}

/* Members may be in any order, but a node's slots must be consecutive. */
static void seat_members(struct broker *broker, struct team *team)
{
    struct world *world = broker->world;
    struct group_member *seats = must_alloc(world->post.boxes_count, sizeof *seats);
    uint32_t next = 0;
    for (uint32_t box = 0; box < world->post.boxes_count; box++) {
        struct cover slots = {next, next};
        EACH (member, team, members)
            if (member->box == box)
                member->slot = slots.end++;
        if (slots.end == next)
            continue;
        seats[team->nodes_count] =
            (struct group_member){world->post.boxes[box].peer, slots, true, true};
        *APPEND(team, nodes) = (struct team_node){box, box == world->own_box};
        next = slots.end;
    }
    struct group_config config = {team->id, seats, team->nodes_count, team->members_count,
                                  .seams = broker_seams(broker)};
    config.seams.results = &world->results;
    team->exchange = group_new(&config);
    free(seats);
}

struct team *team_new(struct broker *broker, uint64_t id, const uint64_t *ranks, uint32_t count)
{
    struct world *world = broker->world;
    if (id % 2 == 0 || !is_group_of(world, ranks, count))
        return NULL;
    struct team *team = must_alloc(1, sizeof *team);
    *team = (struct team){.id = id, .tell_at_ms = NEVER};
    for (uint32_t i = 0; i < count; i++) {
        uint32_t rank = (uint32_t)ranks[i];
        struct teammate *member = APPEND(team, members);
        *member = (struct teammate){rank, world_box_of(world, rank), .left = world->departed[rank]};
        if (member->box != world->own_box)
            continue;
        member->worker = &broker->workers[rank - world->roll->nodes[member->box].ranks.begin];
        *APPEND(team, locals) = i;
    }
    seat_members(broker, team);
    DL_APPEND(world->teams, team);
    /* Also a node whose members never open the group adds up its share of each sum. */
    team_tell(
        broker, team,
        (struct letter){.kind = LETTER_OPEN, .ranks = (uint64_t *)ranks, .ranks_count = count},
        false);
    return team;
}

static void stop_work(struct broker *broker, struct team *team, const char *reason)
{
    collective_clear(broker, team, reason);
    pairs_clear(broker, team, reason);
    post_recall(&broker->world->post, team->id);
    group_free(team->exchange);
    team->exchange = NULL;
}

void team_free(struct broker *broker, struct team *team, const char *reason)
{
    stop_work(broker, team, reason);
    DL_DELETE(broker->world->teams, team);
    free(team->members);
    free(team->locals);
    free(team->nodes);
    free(team->failure);
    free(team);
}

void team_tell(struct broker *broker, const struct team *team, struct letter letter, bool own_too)
{
    letter.team = team->id;
    EACH (node, team, nodes)
        if (own_too || node->box != broker->world->own_box)
            post_send(&broker->world->post, node->box, letter);
}

uint32_t team_member_of(const struct team *team, uint32_t rank)
{
    EACH (member, team, members)
        if (member->rank == rank)
            return (uint32_t)(member - team->members);
    return NO_MEMBER;
}

/* Its work is stopped by team_advance(), so that the caller's pointers stay good. */
void team_fail(struct broker *broker, struct team *team, const char *reason)
{
    if (team->failure != NULL)
        return;
    team->failure = must_format("%s", reason);
    team_tell(broker, team, (struct letter){.kind = LETTER_FAILED, .text = reason}, false);
    broker->wake_at_ms = broker->now_ms;
}

/* Nothing for the group of all. Otherwise what the ranks in an error count within. */
static struct error introduce(const struct broker *broker, const struct team *team)
{
    struct error text = {""};
    bool all = team->members_count == broker->world->roll->world_size;
    for (uint32_t i = 0; i < team->members_count; i++)
        all &= team->members[i].rank == i;
    if (all)
        return text;
    for (uint32_t i = 0; i < min_u64(team->members_count, RANKS_NAMED); i++)
        error_set(&text, "%s%s%u", text.text, i == 0 ? "" : ", ", team->members[i].rank);
    error_set(&text, "in the group of the job's ranks %s%s: ", text.text,
              team->members_count > RANKS_NAMED ? " and more" : "");
    return text;
}

void team_fail_on_disagreement(struct broker *broker, struct team *team, const char *what,
                               const struct member_call *one, const struct member_call *other)
{
    if (one->member > other->member) {
        team_fail_on_disagreement(broker, team, what, other, one);
        return;
    }
    struct error reason;
    error_set(&reason,
              "%sthe ranks disagree on %s: rank %u (%s) called %s, but rank %u (%s) called %s; "
              "make matching calls, in the same order on every rank",
              introduce(broker, team).text, what, one->member,
              world_name(broker->world, team->members[one->member].rank).text,
              call_describe(&one->call, other->member).text, other->member,
              world_name(broker->world, team->members[other->member].rank).text,
              call_describe(&other->call, one->member).text);
    team_fail(broker, team, reason.text);
}

struct error team_explain_absence(const struct broker *broker, const struct team *team,
                                  const struct call *call, uint32_t member)
{
    struct error reason;
    error_set(&reason,
              "%s%s needs rank %u (%s), which has exited or closed its group; keep it until the "
              "others are done, as with a barrier",
              introduce(broker, team).text, call_describe(call, ANY_RANK).text, member,
              world_name(broker->world, team->members[member].rank).text);
    return reason;
}

void team_leave(struct broker *broker, struct team *team, uint32_t member)
{
    team->members[member].handle = 0;
    collective_tell_calls(broker, team);
    team_tell(broker, team, (struct letter){.kind = LETTER_LEFT, .from = member}, true);
}

void team_fill(struct broker *broker, struct team *team, struct inbox *inbox, uint64_t size,
               uint64_t offset, struct span piece)
{
    struct error error;
    if (piece.size == 0 || offset > size || piece.size > size - offset)
        return;
    if (inbox->data.buffer == NULL &&
        !pool_take(&broker->world->results, size, &inbox->data, &error)) {
        team_fail(broker, team, error.text);
        return;
    }
    copy_part(span_bytes(inbox->data) + offset, span_bytes(piece), piece.size, size >= STREAM_FROM);
    inbox->received += piece.size;
}

void team_on_letter(struct broker *broker, struct team *team, uint32_t box,
                    const struct letter *letter, struct span data)
{
    bool from_member = letter->from < team->members_count && team->members[letter->from].box == box;
    bool to_member = letter->to < team->members_count && team->members[letter->to].worker != NULL;
    EACH (node, team, nodes)
        node->greeted |= node->box == box;
    if (letter->kind == LETTER_LEFT && from_member)
        team->members[letter->from].left = true;
    if (team->failure != NULL)
        return;
    if (letter->kind == LETTER_FAILED && text_is_set(letter->text))
        team->failure = must_format("%s", letter->text);
    else if (letter->kind == LETTER_CALLS)
        collective_on_calls(broker, team, box, letter);
    else if (letter->kind == LETTER_DATA && from_member && to_member)
        collective_on_data(broker, team, letter, data);
    else if (from_member && to_member)
        pairs_on_letter(broker, team, letter, data);
}

/* An OPEN that came later would bring it back. */
static bool is_deserted(const struct team *team)
{
    EACH (member, team, members)
        if (!member->left || member->handle != 0)
            return false;
    EACH (node, team, nodes)
        if (!node->greeted)
            return false;
    return true;
}

void team_advance(struct broker *broker, struct team *team)
{
    if (team->failure == NULL) {
        collective_advance(broker, team);
        pairs_advance(broker, team);
    }
    if (team->failure != NULL && team->exchange != NULL)
        stop_work(broker, team, team->failure);
    if (is_deserted(team))
        team_free(broker, team, "every rank has closed the group; wait for its tasks first");
}
