#include "broker/collective/operations.h"

#include <stdlib.h>
#include <utlist.h>

#include "broker/allreduce/allreduce.h"
#include "broker/collective/group.h"
#include "broker/collective/world.h"
#include "broker/transport/messenger.h"
#include "common/util/xalloc.h"

/* A node's calls of one operation travel together, unless they are further apart than this. */
enum { TELL_MS = 100 };

/* A smaller sum gains nothing from rounding, and is more likely of counts than of gradients. */
#define BF16_FROM (64 * KIB)

static const struct call *call_of(const struct operation *operation)
{
    return &operation->parts[operation->first].call;
}

static struct operation *find(const struct group *group, uint64_t sequence)
{
    struct operation *operation;
    DL_SEARCH_SCALAR(group->operations, operation, sequence, sequence);
    return operation;
}

static struct operation *begin(struct group *group, uint32_t member, const struct call *call)
{
    struct operation *operation = xcalloc(1, sizeof *operation);
    bool sums = call_is_reduction(call) && call->count > 0;
    *operation =
        (struct operation){.sequence = group->operations_made++,
                           .allreduce = sums ? group->allreduces_made++ : NEVER,
                           .first = member,
                           .parts = xcalloc(group->members_count, sizeof *operation->parts)};
    DL_APPEND(group->operations, operation);
    return operation;
}

/* A call is compared with the first only, except in an all-to-all, where each pair must agree. */
static void compare(struct broker *broker, struct group *group, const struct operation *operation,
                    uint32_t member)
{
    const struct call *call = &operation->parts[member].call;
    for (uint32_t other = 0; other < group->members_count; other++) {
        const struct member_part *part = &operation->parts[other];
        if (!part->called || (other != operation->first && call->verb != VERB_ALLTOALL) ||
            calls_agree(call, member, &part->call, other))
            continue;
        struct strbuf what;
        strbuf_set(&what, "operation %" PRIu64, operation->sequence);
        group_fail_on_disagreement(broker, group, what.text, &(struct member_call){member, *call},
                                   &(struct member_call){other, part->call});
        return;
    }
}

/* Records a member's next call. Returns NULL if it has left, so that the operation goes on without
 * it. */
static struct member_part *record_call(struct broker *broker, struct group *group, uint32_t member,
                                       const struct call *call)
{
    if (group->members[member].left)
        return NULL;
    struct operation *operation = find(group, group->members[member].calls++);
    if (operation == NULL)
        operation = begin(group, member, call);
    struct member_part *part = &operation->parts[member];
    part->called = true;
    operation->callers++;
    part->call = *call;
    part->call.gives = xmemdup(call->gives, call->gives_count, sizeof *call->gives);
    part->call.takes = xmemdup(call->takes, call->takes_count, sizeof *call->takes);
    compare(broker, group, operation, member);
    return part;
}

void collective_submit(struct broker *broker, struct group *group, uint32_t member,
                       const struct message *message, struct task task)
{
    struct member_part *part = record_call(broker, group, member, &message->submit.call);
    if (part == NULL) {
        task_fail(broker, &task, "this rank has left the group");
        return;
    }
    part->task = task;
    part->input = span_ref(message->data);
    group->tell_at_ms = min_u64(group->tell_at_ms, broker->now_ms + TELL_MS);
}

void collective_on_calls(struct broker *broker, struct group *group, uint32_t peer_index,
                         const struct packet *packet)
{
    struct error ignored;
    comm_hear_low_watermark(group->comm,
                            broker->collective.world->messenger.queues[peer_index].peer,
                            packet->low_watermark);
    EACH (one, packet, calls)
        if (one->member < group->members_count &&
            group->members[one->member].peer_index == peer_index &&
            group->members[one->member].calls == packet->sequence &&
            !call_is_for_pair(&one->call) &&
            call_check(&one->call, one->member, group->members_count, &ignored))
            record_call(broker, group, one->member, &one->call);
}

static void send_calls(struct broker *broker, const struct group *group,
                       struct operation *operation)
{
    struct packet packet = {.kind = PACKET_CALLS,
                            .sequence = operation->sequence,
                            .low_watermark = comm_low_watermark(group->comm)};
    EACH (local, group, locals) {
        struct member_part *part = &operation->parts[*local];
        if (part->called && !part->told)
            *APPEND(&packet, calls) = (struct member_call){*local, part->call};
        part->told = part->called;
    }
    if (packet.calls_count > 0)
        group_tell(broker, group, packet, false);
    free(packet.calls);
}

void collective_tell_calls(struct broker *broker, struct group *group)
{
    struct operation *operation;
    DL_FOREACH (group->operations, operation)
        send_calls(broker, group, operation);
    group->tell_at_ms = NEVER;
}

static bool is_awaited(const struct group *group, const struct operation *operation,
                       uint32_t member)
{
    return !operation->parts[member].called && !group->members[member].left;
}

static bool awaits_locals(const struct group *group, const struct operation *operation)
{
    EACH (local, group, locals)
        if (is_awaited(group, operation, *local))
            return true;
    return false;
}

static bool awaits_anyone(const struct group *group, const struct operation *operation)
{
    for (uint32_t member = 0; member < group->members_count; member++)
        if (is_awaited(group, operation, member))
            return true;
    return false;
}

/* A member that has left contributes zeros. Where that gives a wrong result nobody gets it, but the
 * allreduce must finish so that later ones can. */
static void contribute(struct broker *broker, struct group *group, struct operation *operation)
{
    const struct call *call = call_of(operation);
    struct region region = {call_input_size(call, 0, group->members_count), call->dtype, call->op};
    bool allows_bf16 =
        region.dtype == DTYPE_F32 && region.op == REDUCE_SUM && region.size >= BF16_FROM;
    struct table table = {&region, 1, .roundable_bytes = allows_bf16 ? region.size : 0};
    EACH (local, group, locals) {
        struct member_part *part = &operation->parts[*local];
        uint32_t slot = group->members[*local].slot;
        if (part->contributed || is_awaited(group, operation, *local))
            continue;
        if (!part->called)
            part->input = (struct span){buffer_new_zeros(region.size), 0, region.size};
        if (!comm_contribute(group->comm, operation->allreduce, &table,
                             &(struct input){{slot, slot + 1}, part->input}))
            group_fail(broker, group, "a broker has no memory for a sum; free some");
        part->contributed = true;
        span_drop(&part->input);
    }
}

static void send_payload(struct broker *broker, const struct group *group,
                         struct operation *operation, uint32_t from)
{
    struct member_part *sender = &operation->parts[from];
    bool *served = xcalloc(broker->collective.world->messenger.queues_count, sizeof *served);
    for (uint32_t to = 0; to < group->members_count; to++) {
        uint32_t peer_index = group->members[to].peer_index;
        if (!operation->parts[to].called || served[peer_index])
            continue;
        struct route route = call_route(&sender->call, from, &operation->parts[to].call, to);
        if (route.size == 0)
            continue;
        messenger_send_payload(&broker->collective.world->messenger, peer_index,
                               (struct packet){.kind = PACKET_DATA,
                                               .group = group->id,
                                               .sequence = operation->sequence,
                                               .from = from,
                                               .to = to,
                                               .offset = route.to_offset},
                               span_slice(sender->input, route.from_offset, route.size));
        sender->payloads++;
        served[peer_index] = call_has_one_result(&sender->call);
    }
    free(served);
    span_drop(&sender->input);
}

/* Only the member's own broker warns, and only once for all groups. */
static void warn_of_absence(struct broker *broker, const struct group_member *member)
{
    if (!member->worker->group_session.missed)
        broker_add_event(
            broker, EVENT_WARNING, member->worker,
            "rank %u (%s) has exited or closed its group, and the others go on without "
            "it: it counts as zero in their sums, and not at all in their means",
            member->rank, member->worker->name);
    member->worker->group_session.missed = true;
}

static void settle(struct broker *broker, const struct group *group, struct operation *operation)
{
    const struct call *call = call_of(operation);
    operation->settled = true;
    for (uint32_t member = 0; member < group->members_count; member++) {
        if (operation->parts[member].called || call_can_spare(call, member))
            continue;
        operation->error = xformat("%s", group_explain_absence(broker, group, call, member).text);
        return;
    }
    EACH (local, group, locals) {
        if (!operation->parts[*local].called)
            warn_of_absence(broker, &group->members[*local]);
        else if (!call_is_reduction(call))
            send_payload(broker, group, operation, *local);
    }
}

static struct reassembly *reassembly_of(struct operation *operation, uint32_t member)
{
    const struct call *call = call_of(operation);
    return call_is_reduction(call) || call_has_one_result(call)
               ? &operation->reassembly
               : &operation->parts[member].reassembly;
}

void collective_on_data(struct broker *broker, struct group *group, const struct packet *packet,
                        struct span data)
{
    struct operation *operation = find(group, packet->sequence);
    if (operation != NULL && operation->parts[packet->to].called &&
        !call_is_reduction(call_of(operation)))
        group_fill(
            broker, group, reassembly_of(operation, packet->to),
            call_result_size(&operation->parts[packet->to].call, packet->to, group->members_count),
            packet->offset, data);
}

void collective_on_confirmed(struct group *group, const struct packet *header)
{
    struct operation *operation = find(group, header->sequence);
    if (operation != NULL)
        operation->parts[header->from].payloads--;
}

static bool lacks_sum(const struct operation *operation)
{
    return operation->allreduce != NEVER && operation->reassembly.whole.buffer == NULL;
}

/* Answers the member's task if it can. Returns false while the member has more to wait for. */
static bool answer(struct broker *broker, const struct group *group, struct operation *operation,
                   uint32_t member)
{
    struct member_part *part = &operation->parts[member];
    if (operation->error != NULL)
        task_fail(broker, &part->task, operation->error);
    if (part->task.worker == NULL)
        return true;
    const struct reassembly *reassembly = reassembly_of(operation, member);
    uint64_t size = call_result_size(&part->call, member, group->members_count);
    if (lacks_sum(operation) || part->payloads > 0 || reassembly->received < size)
        return false;
    uint64_t offset = part->call.verb == VERB_REDUCE_SCATTER ? member * size : 0;
    task_finish(broker, &part->task,
                size == 0 ? (struct span){0} : span_slice(reassembly->whole, offset, size),
                (struct done){.ranks = operation->callers});
    return true;
}

static void drop(struct group *group, struct operation *operation)
{
    DL_DELETE(group->operations, operation);
    for (struct member_part *part = operation->parts;
         part < operation->parts + group->members_count; part++) {
        free(part->call.gives);
        free(part->call.takes);
        span_drop(&part->input);
        span_drop(&part->reassembly.whole);
    }
    span_drop(&operation->reassembly.whole);
    free(operation->parts);
    free(operation->error);
    free(operation);
}

void collective_clear(struct broker *broker, struct group *group, const char *reason)
{
    while (group->operations != NULL) {
        EACH (local, group, locals)
            task_fail(broker, &group->operations->parts[*local].task, reason);
        drop(group, group->operations);
    }
}

static void advance_allreduces(struct broker *broker, struct group *group)
{
    uint64_t low_watermark = comm_low_watermark(group->comm);
    struct operation *operation;
    DL_FOREACH (group->operations, operation)
        if (lacks_sum(operation) && operation->allreduce < low_watermark + ALLREDUCES_IN_FLIGHT)
            contribute(broker, group, operation);
    bool more = comm_advance(group->comm);
    if (more || (comm_low_watermark(group->comm) > low_watermark &&
                 group->allreduces_made > low_watermark + ALLREDUCES_IN_FLIGHT))
        broker_wake_now(broker);
    for (struct allreduce_result outcome; comm_take(group->comm, &outcome);
         span_drop(&outcome.data)) {
        DL_SEARCH_SCALAR(group->operations, operation, allreduce, outcome.sequence);
        if (operation != NULL)
            operation->reassembly = (struct reassembly){span_ref(outcome.data), outcome.data.size};
    }
    if (comm_failure(group->comm) != NULL)
        group_fail(broker, group, comm_failure(group->comm));
}

void collective_advance(struct broker *broker, struct group *group)
{
    struct operation *operation;
    struct operation *following;
    if (broker_is_due(broker, group->tell_at_ms))
        collective_tell_calls(broker, group);
    advance_allreduces(broker, group);
    /* A member that is awaited in one operation is awaited in all later ones too. */
    DL_FOREACH_SAFE (group->operations, operation, following) {
        if (group->failure != NULL || awaits_locals(group, operation))
            return;
        send_calls(broker, group, operation);
        if (!operation->settled && !awaits_anyone(group, operation))
            settle(broker, group, operation);
        bool over = operation->settled && !lacks_sum(operation);
        EACH (local, group, locals)
            over &= operation->settled && answer(broker, group, operation, *local);
        if (over)
            drop(group, operation);
    }
}
