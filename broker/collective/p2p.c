#include "broker/collective/p2p.h"

#include <stdlib.h>
#include <utlist.h>

#include "broker/collective/group.h"
#include "broker/collective/world.h"
#include "broker/transport/messenger.h"
#include "common/util/xalloc.h"

static struct p2p_request *add(struct p2p_request **list, uint32_t member, const struct call *call)
{
    struct p2p_request *p2p_request = xcalloc(1, sizeof *p2p_request);
    p2p_request->member = member;
    p2p_request->call = *call;
    p2p_request->call.gives = p2p_request->call.takes = NULL;
    DL_APPEND(*list, p2p_request);
    return p2p_request;
}

static void drop(struct p2p_request **list, struct p2p_request *p2p_request)
{
    DL_DELETE(*list, p2p_request);
    span_drop(&p2p_request->reassembly.whole);
    free(p2p_request);
}

static struct packet packet_from(const struct group *group, const struct p2p_request *p2p_request,
                                 enum packet_kind kind)
{
    return (struct packet){.kind = kind,
                           .group = group->id,
                           .sequence = p2p_request->ticket,
                           .from = p2p_request->member,
                           .to = p2p_request->call.peer};
}

static bool is_wanted(const struct group *group, const struct p2p_request *offer,
                      const struct p2p_request *receive)
{
    return !receive->matched && group->members[receive->member].handle != 0 &&
           offer->call.peer == receive->member && offer->call.tag == receive->call.tag &&
           (receive->call.peer == ANY_RANK || receive->call.peer == offer->member);
}

static void match(struct broker *broker, struct group *group, struct p2p_request *offer,
                  struct p2p_request *receive)
{
    if (offer->call.dtype != receive->call.dtype || offer->call.count != receive->call.count) {
        group_fail_on_disagreement(broker, group, "a message",
                                   &(struct member_call){offer->member, offer->call},
                                   &(struct member_call){receive->member, receive->call});
        return;
    }
    receive->matched = true;
    receive->call.peer = offer->member;
    receive->ticket = offer->ticket;
    group->members[receive->member].worker->group_session.accepts++;
    messenger_send(&broker->collective.world->messenger, group->members[offer->member].peer_index,
                   packet_from(group, receive, PACKET_ACCEPT));
    drop(&group->offers, offer);
}

void p2p_submit(struct broker *broker, struct group *group, uint32_t member,
                const struct message *message, struct task task)
{
    const struct call *call = &message->submit.call;
    struct p2p_request *p2p_request =
        add(call->verb == VERB_SEND ? &group->sends : &group->receives, member, call);
    p2p_request->task = task;
    if (call->verb == VERB_SEND) {
        p2p_request->ticket = ++broker->collective.world->tickets;
        p2p_request->reassembly.whole = span_ref(message->data);
        struct packet offer = packet_from(group, p2p_request, PACKET_OFFER);
        offer.calls = &(struct member_call){member, *call};
        offer.calls_count = 1;
        messenger_send(&broker->collective.world->messenger, group->members[call->peer].peer_index,
                       offer);
        return;
    }
    struct p2p_request *offer;
    DL_FOREACH (group->offers, offer) {
        if (is_wanted(group, offer, p2p_request)) {
            match(broker, group, offer, p2p_request);
            return;
        }
    }
}

static void on_offer(struct broker *broker, struct group *group, const struct packet *packet)
{
    struct error ignored;
    struct p2p_request *receive;
    if (packet->calls_count != 1 || packet->calls->call.verb != VERB_SEND ||
        packet->calls->call.peer != packet->to ||
        !call_check(&packet->calls->call, packet->from, group->members_count, &ignored))
        return;
    struct p2p_request *offer = add(&group->offers, packet->from, &packet->calls->call);
    offer->ticket = packet->sequence;
    DL_FOREACH (group->receives, receive) {
        if (is_wanted(group, offer, receive)) {
            match(broker, group, offer, receive);
            return;
        }
    }
}

static struct p2p_request *find(struct p2p_request *list, uint32_t member, uint32_t peer,
                                uint64_t ticket)
{
    struct p2p_request *p2p_request;
    DL_FOREACH (list, p2p_request)
        if (p2p_request->member == member && p2p_request->call.peer == peer &&
            p2p_request->ticket == ticket)
            return p2p_request;
    return NULL;
}

static void on_sent(struct broker *broker, struct group *group, struct p2p_request *receive,
                    uint64_t offset, struct span data)
{
    uint64_t size = call_result_size(&receive->call, receive->member, group->members_count);
    group_fill(broker, group, &receive->reassembly, size, offset, data);
    if (receive->reassembly.received < size)
        return;
    task_finish(broker, &receive->task, receive->reassembly.whole, receive->call.peer);
    drop(&group->receives, receive);
}

void p2p_on_packet(struct broker *broker, struct group *group, const struct packet *packet,
                   struct span data)
{
    struct p2p_request *p2p_request =
        find(packet->kind == PACKET_ACCEPT ? group->sends : group->receives, packet->to,
             packet->from, packet->sequence);
    if (packet->kind == PACKET_OFFER)
        on_offer(broker, group, packet);
    if (packet->kind == PACKET_ACCEPT && p2p_request != NULL && !p2p_request->matched) {
        p2p_request->matched = true;
        messenger_send_payload(
            &broker->collective.world->messenger, group->members[packet->from].peer_index,
            packet_from(group, p2p_request, PACKET_SENT), p2p_request->reassembly.whole);
    }
    if (packet->kind == PACKET_SENT && p2p_request != NULL && p2p_request->matched)
        on_sent(broker, group, p2p_request, packet->offset, data);
}

void p2p_on_confirmed(struct broker *broker, struct group *group, const struct packet *header)
{
    struct p2p_request *send = find(group->sends, header->from, header->to, header->sequence);
    if (send == NULL)
        return;
    task_finish(broker, &send->task, (struct span){0}, 0);
    drop(&group->sends, send);
}

/* A member whose leaving means that it will never be matched, or NO_MEMBER. What a member has
 * offered before it left still arrives. */
static uint32_t missing_for(const struct group *group, const struct p2p_request *p2p_request)
{
    if (p2p_request->matched)
        return NO_MEMBER;
    if (p2p_request->call.verb == VERB_RECEIVE && group->members[p2p_request->member].left)
        return p2p_request->member;
    if (p2p_request->call.peer != ANY_RANK)
        return group->members[p2p_request->call.peer].left ? p2p_request->call.peer : NO_MEMBER;
    for (uint32_t member = 0; member < group->members_count; member++)
        if (member != p2p_request->member && !group->members[member].left)
            return NO_MEMBER;
    return p2p_request->member == 0 ? 1 : 0;
}

static void give_up(struct broker *broker, const struct group *group, struct p2p_request **list)
{
    struct p2p_request *p2p_request;
    struct p2p_request *following;
    DL_FOREACH_SAFE (*list, p2p_request, following) {
        uint32_t missing = missing_for(group, p2p_request);
        if (missing == NO_MEMBER)
            continue;
        task_fail(broker, &p2p_request->task,
                  group_explain_absence(broker, group, &p2p_request->call, missing).text);
        drop(list, p2p_request);
    }
}

void p2p_advance(struct broker *broker, struct group *group)
{
    give_up(broker, group, &group->sends);
    give_up(broker, group, &group->offers);
    give_up(broker, group, &group->receives);
}

void p2p_clear(struct broker *broker, struct group *group, const char *reason)
{
    struct p2p_request **lists[] = {&group->sends, &group->offers, &group->receives};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        while (*lists[i] != NULL) {
            task_fail(broker, &(*lists[i])->task, reason);
            drop(lists[i], *lists[i]);
        }
    }
}
