#include "broker/collective/p2p.h"

#include <stdlib.h>
#include <utlist.h>

#include "broker/collective/group.h"
#include "broker/collective/world.h"
#include "broker/transport/messenger.h"
#include "common/util/xalloc.h"

static struct p2p_request *add(struct p2p_request **list, uint32_t member, const struct call *call)
{
    struct p2p_request *request = xcalloc(1, sizeof *request);
    request->member = member;
    request->call = *call;
    request->call.gives = request->call.takes = NULL;
    DL_APPEND(*list, request);
    return request;
}

static void drop(struct p2p_request **list, struct p2p_request *request)
{
    DL_DELETE(*list, request);
    span_drop(&request->reassembly.whole);
    free(request);
}

static struct packet packet_from(const struct group *group, const struct p2p_request *request,
                                 enum packet_kind kind)
{
    return (struct packet){.kind = kind,
                           .group = group->id,
                           .sequence = request->ticket,
                           .from = request->member,
                           .to = request->call.peer};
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
    struct p2p_request *request =
        add(call->verb == VERB_SEND ? &group->sends : &group->receives, member, call);
    request->task = task;
    if (call->verb == VERB_SEND) {
        request->ticket = ++broker->collective.world->tickets;
        request->reassembly.whole = span_ref(message->data);
        struct packet offer = packet_from(group, request, PACKET_OFFER);
        offer.calls = &(struct member_call){member, *call};
        offer.calls_count = 1;
        messenger_send(&broker->collective.world->messenger, group->members[call->peer].peer_index,
                       offer);
        return;
    }
    struct p2p_request *offer;
    DL_FOREACH (group->offers, offer) {
        if (is_wanted(group, offer, request)) {
            match(broker, group, offer, request);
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
    struct p2p_request *request;
    DL_FOREACH (list, request)
        if (request->member == member && request->call.peer == peer && request->ticket == ticket)
            return request;
    return NULL;
}

static void on_sent(struct broker *broker, struct group *group, struct p2p_request *receive,
                    uint64_t offset, struct span data)
{
    uint64_t size = call_result_size(&receive->call, receive->member, group->members_count);
    group_fill(broker, group, &receive->reassembly, size, offset, data);
    if (receive->reassembly.received < size)
        return;
    task_finish(broker, &receive->task, receive->reassembly.whole,
                (struct done){.source = receive->call.peer});
    drop(&group->receives, receive);
}

void p2p_on_packet(struct broker *broker, struct group *group, const struct packet *packet,
                   struct span data)
{
    struct p2p_request *request =
        find(packet->kind == PACKET_ACCEPT ? group->sends : group->receives, packet->to,
             packet->from, packet->sequence);
    if (packet->kind == PACKET_OFFER)
        on_offer(broker, group, packet);
    if (packet->kind == PACKET_ACCEPT && request != NULL && !request->matched) {
        request->matched = true;
        messenger_send_payload(&broker->collective.world->messenger,
                               group->members[packet->from].peer_index,
                               packet_from(group, request, PACKET_SENT), request->reassembly.whole);
    }
    if (packet->kind == PACKET_SENT && request != NULL && request->matched)
        on_sent(broker, group, request, packet->offset, data);
}

void p2p_on_confirmed(struct broker *broker, struct group *group, const struct packet *header)
{
    struct p2p_request *send = find(group->sends, header->from, header->to, header->sequence);
    if (send == NULL)
        return;
    task_finish(broker, &send->task, (struct span){0}, (struct done){0});
    drop(&group->sends, send);
}

/* Returns a member whose leaving means that the request can never be matched, or NO_MEMBER. What a
 * member has offered before it left still arrives. */
static uint32_t find_missing_member(const struct group *group, const struct p2p_request *request)
{
    if (request->matched)
        return NO_MEMBER;
    if (request->call.verb == VERB_RECEIVE && group->members[request->member].left)
        return request->member;
    if (request->call.peer != ANY_RANK)
        return group->members[request->call.peer].left ? request->call.peer : NO_MEMBER;
    for (uint32_t member = 0; member < group->members_count; member++)
        if (member != request->member && !group->members[member].left)
            return NO_MEMBER;
    return request->member == 0 ? 1 : 0;
}

static void fail_unmatchable(struct broker *broker, const struct group *group,
                             struct p2p_request **list)
{
    struct p2p_request *request;
    struct p2p_request *following;
    DL_FOREACH_SAFE (*list, request, following) {
        uint32_t missing = find_missing_member(group, request);
        if (missing == NO_MEMBER)
            continue;
        task_fail(broker, &request->task,
                  group_explain_absence(broker, group, &request->call, missing).text);
        drop(list, request);
    }
}

void p2p_advance(struct broker *broker, struct group *group)
{
    fail_unmatchable(broker, group, &group->sends);
    fail_unmatchable(broker, group, &group->offers);
    fail_unmatchable(broker, group, &group->receives);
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
