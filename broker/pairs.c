/* Sends and receives. A send is offered, and its data leaves once a receive has accepted it, so no
 * broker holds data that nobody has asked for. */
#include <stdlib.h>
#include <utlist.h>

#include "broker/world.h"
#include "common/must.h"

static struct half *add(struct half **list, uint32_t member, const struct call *call)
{
    struct half *half = must_alloc(1, sizeof *half);
    half->member = member;
    half->call = *call;
    half->call.gives = half->call.takes = NULL;
    DL_APPEND(*list, half);
    return half;
}

static void drop(struct half **list, struct half *half)
{
    DL_DELETE(*list, half);
    span_drop(&half->inbox.data);
    free(half);
}

static struct letter letter_from(const struct team *team, const struct half *half,
                                 enum letter_kind kind)
{
    return (struct letter){.kind = kind,
                           .team = team->id,
                           .sequence = half->ticket,
                           .from = half->member,
                           .to = half->call.peer};
}

static bool is_wanted(const struct team *team, const struct half *offer, const struct half *receive)
{
    return !receive->matched && team->members[receive->member].handle != 0 &&
           offer->call.peer == receive->member && offer->call.tag == receive->call.tag &&
           (receive->call.peer == ANY_RANK || receive->call.peer == offer->member);
}

static void match(struct broker *broker, struct team *team, struct half *offer,
                  struct half *receive)
{
    if (offer->call.dtype != receive->call.dtype || offer->call.count != receive->call.count) {
        team_fail_on_disagreement(broker, team, "a message",
                                  &(struct member_call){offer->member, offer->call},
                                  &(struct member_call){receive->member, receive->call});
        return;
    }
    receive->matched = true;
    receive->call.peer = offer->member;
    receive->ticket = offer->ticket;
    team->members[receive->member].worker->ranked.accepts++;
    post_send(&broker->world->post, team->members[offer->member].box,
              letter_from(team, receive, LETTER_ACCEPT));
    drop(&team->offers, offer);
}

void pairs_submit(struct broker *broker, struct team *team, uint32_t member,
                  const struct message *message, struct task task)
{
    const struct call *call = &message->submit.call;
    struct half *half = add(call->verb == VERB_SEND ? &team->sends : &team->receives, member, call);
    half->task = task;
    if (call->verb == VERB_SEND) {
        half->ticket = ++broker->world->tickets;
        half->inbox.data = span_ref(message->data);
        struct letter offer = letter_from(team, half, LETTER_OFFER);
        offer.calls = &(struct member_call){member, *call};
        offer.calls_count = 1;
        post_send(&broker->world->post, team->members[call->peer].box, offer);
        return;
    }
    struct half *offer;
    DL_FOREACH (team->offers, offer) {
        if (is_wanted(team, offer, half)) {
            match(broker, team, offer, half);
            return;
        }
    }
}

static void on_offer(struct broker *broker, struct team *team, const struct letter *letter)
{
    struct error ignored;
    struct half *receive;
    if (letter->calls_count != 1 || letter->calls->call.verb != VERB_SEND ||
        letter->calls->call.peer != letter->to ||
        !call_check(&letter->calls->call, letter->from, team->members_count, &ignored))
        return;
    struct half *offer = add(&team->offers, letter->from, &letter->calls->call);
    offer->ticket = letter->sequence;
    DL_FOREACH (team->receives, receive) {
        if (is_wanted(team, offer, receive)) {
            match(broker, team, offer, receive);
            return;
        }
    }
}

static struct half *find(struct half *list, uint32_t member, uint32_t peer, uint64_t ticket)
{
    struct half *half;
    DL_FOREACH (list, half)
        if (half->member == member && half->call.peer == peer && half->ticket == ticket)
            return half;
    return NULL;
}

static void on_sent(struct broker *broker, struct team *team, struct half *receive, uint64_t offset,
                    struct span data)
{
    uint64_t size = call_result_size(&receive->call, receive->member, team->members_count);
    team_fill(broker, team, &receive->inbox, size, offset, data);
    if (receive->inbox.received < size)
        return;
    task_finish(broker, &receive->task, receive->inbox.data, receive->call.peer);
    drop(&team->receives, receive);
}

void pairs_on_letter(struct broker *broker, struct team *team, const struct letter *letter,
                     struct span data)
{
    struct half *half = find(letter->kind == LETTER_ACCEPT ? team->sends : team->receives,
                             letter->to, letter->from, letter->sequence);
    if (letter->kind == LETTER_OFFER)
        on_offer(broker, team, letter);
    if (letter->kind == LETTER_ACCEPT && half != NULL && !half->matched) {
        half->matched = true;
        post_ship(&broker->world->post, team->members[letter->from].box,
                  letter_from(team, half, LETTER_SENT), half->inbox.data);
    }
    if (letter->kind == LETTER_SENT && half != NULL && half->matched)
        on_sent(broker, team, half, letter->offset, data);
}

void pairs_on_confirmed(struct broker *broker, struct team *team, const struct letter *label)
{
    struct half *send = find(team->sends, label->from, label->to, label->sequence);
    if (send == NULL)
        return;
    task_finish(broker, &send->task, (struct span){0}, 0);
    drop(&team->sends, send);
}

/* A member whose leaving means that it will never be matched, or NO_MEMBER. What a member has
 * offered before it left still arrives. */
static uint32_t missing_for(const struct team *team, const struct half *half)
{
    if (half->matched)
        return NO_MEMBER;
    if (half->call.verb == VERB_RECEIVE && team->members[half->member].left)
        return half->member;
    if (half->call.peer != ANY_RANK)
        return team->members[half->call.peer].left ? half->call.peer : NO_MEMBER;
    for (uint32_t member = 0; member < team->members_count; member++)
        if (member != half->member && !team->members[member].left)
            return NO_MEMBER;
    return half->member == 0 ? 1 : 0;
}

static void give_up(struct broker *broker, const struct team *team, struct half **list)
{
    struct half *half;
    struct half *following;
    DL_FOREACH_SAFE (*list, half, following) {
        uint32_t missing = missing_for(team, half);
        if (missing == NO_MEMBER)
            continue;
        task_fail(broker, &half->task,
                  team_explain_absence(broker, team, &half->call, missing).text);
        drop(list, half);
    }
}

void pairs_advance(struct broker *broker, struct team *team)
{
    give_up(broker, team, &team->sends);
    give_up(broker, team, &team->offers);
    give_up(broker, team, &team->receives);
}

void pairs_clear(struct broker *broker, struct team *team, const char *reason)
{
    struct half **lists[] = {&team->sends, &team->offers, &team->receives};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        while (*lists[i] != NULL) {
            task_fail(broker, &(*lists[i])->task, reason);
            drop(lists[i], *lists[i]);
        }
    }
}
