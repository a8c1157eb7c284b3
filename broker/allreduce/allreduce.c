#include <stdlib.h>
#include <utlist.h>

#include "broker/allreduce/allreduce.h"
#include "broker/allreduce/internal.h"
#include "common/tensor/sparse_rows.h"
#include "common/util/assert.h"
#include "common/util/xalloc.h"

/* A chunk is small enough to pipeline and to stay in the cache, and large enough to amortize the
 * cost of a message. */
#define LARGEST_CHUNK (1 * MIB)
enum { SMALLEST_PART_OF_CHUNK = 16 };
/* Without a network, chunks only keep the broker responsive during a huge sum. */
#define LOCAL_CHUNK (64 * MIB)

/* No member can be further ahead of our low watermark than this. */
enum { SEQUENCE_WINDOW = 2 * ALLREDUCES_IN_FLIGHT };

static struct table copy_table(const struct table *table)
{
    struct table copy = *table;
    copy.regions = xmemdup(table->regions, table->regions_count, sizeof *table->regions);
    return copy;
}

struct comm *comm_new(const struct comm_config *config)
{
    struct comm *comm = xcalloc(1, sizeof *comm);
    *comm =
        (struct comm){.id = config->id,
                      .participants = xcalloc(config->members_count, sizeof *comm->participants),
                      .slots = config->slots,
                      .exact = config->exact,
                      .of_group = config->of_group,
                      .resources = config->resources,
                      .low_watermark = config->first_sequence,
                      .announced = config->first_sequence};
    if (config->table != NULL)
        comm->table = copy_table(config->table);
    EACH (member, config, members) {
        struct participant *participant = &comm->participants[comm->participants_count++];
        participant->member = *member;
        participant->first_chunk = member->owner ? comm->owners++ : UINT32_MAX;
        if (member->peer == config->resources.links->self.sender)
            comm->self = participant;
    }
    return comm;
}

void chunk_drop_parts(struct chunk_state *chunk)
{
    EACH (part, chunk, parts)
        span_drop(&part->span);
    free(chunk->parts);
    chunk->parts = NULL;
    chunk->parts_count = 0;
}

void comm_drop(struct comm *comm, struct allreduce *allreduce)
{
    DL_DELETE(comm->allreduces, allreduce);
    messages_clear(&allreduce->deferred);
    inputs_drop(allreduce);
    EACH (chunk, allreduce, chunks) {
        chunk_drop_parts(chunk);
        span_drop(&chunk->sum);
    }
    span_drop(&allreduce->data);
    span_drop(&allreduce->rows);
    free(allreduce->chunks);
    free(allreduce->cursors);
    free(allreduce->ready.indices);
    free(allreduce->complete.indices);
    free(allreduce->table.regions);
    free(allreduce);
}

void comm_free(struct comm *comm)
{
    if (comm == NULL)
        return;
    while (comm->allreduces != NULL)
        comm_drop(comm, comm->allreduces);
    free(comm->table.regions);
    free(comm->participants);
    free(comm->failure);
    free(comm);
}

void comm_fail(struct comm *comm, const char *reason)
{
    if (comm->failure == NULL)
        comm->failure = xformat("%s", reason);
}

const char *comm_failure(const struct comm *comm)
{
    return comm->failure;
}

struct participant *comm_find_participant(const struct comm *comm, uint64_t peer)
{
    EACH (participant, comm, participants)
        if (participant->member.peer == peer && participant != comm->self)
            return participant;
    return NULL;
}

bool comm_take_scratch(struct comm *comm, uint64_t size, struct span *span)
{
    struct error error;
    bool ok = pool_take(comm->resources.scratch, size, span, &error);
    if (!ok)
        comm_fail(comm, error.text);
    return ok;
}

uint64_t comm_low_watermark(const struct comm *comm)
{
    return comm->low_watermark;
}

void comm_hear_low_watermark(struct comm *comm, uint64_t peer, uint64_t low_watermark)
{
    struct participant *participant = comm_find_participant(comm, peer);
    if (participant != NULL)
        participant->low_watermark = max_u64(participant->low_watermark, low_watermark);
}

void comm_announce_low_watermark(struct comm *comm)
{
    if (comm->announced == comm->low_watermark)
        return;
    comm->announced = comm->low_watermark;
    EACH (participant, comm, participants) {
        struct link *link = links_find(comm->resources.links, participant->member.peer);
        if (link != NULL)
            links_send(comm->resources.links, link,
                       &(struct message){MSG_WATERMARK, .watermark = {comm->id, comm->announced}});
    }
}

uint64_t comm_common_low_watermark(const struct comm *comm)
{
    uint64_t lowest = comm->low_watermark;
    EACH (participant, comm, participants)
        if (participant != comm->self && participant->member.receiver)
            lowest = min_u64(lowest, participant->low_watermark);
    return lowest;
}

/* Chunks are of equal size, so that the owners have equal work. */
uint64_t comm_chunk_size(const struct comm *comm, uint64_t size)
{
    if (comm->participants_count == 1)
        return LOCAL_CHUNK;
    uint64_t largest =
        comm->resources.largest_chunk == 0 ? LARGEST_CHUNK : comm->resources.largest_chunk;
    uint64_t shard = divide_up(size, comm->owners);
    uint64_t even = divide_up(shard, max_u64(1, divide_up(shard, largest)));
    return round_up(max_u64(largest / SMALLEST_PART_OF_CHUNK, even), REGION_ALIGNMENT);
}

void allreduce_review(const struct comm *comm, struct allreduce *allreduce, uint32_t index)
{
    struct chunk_state *chunk = &allreduce->chunks[index];
    if (!chunk->ready && (chunk->ready = inputs_have(comm, allreduce, index)))
        allreduce->ready.indices[allreduce->ready.count++] = index;
    if (!chunk->ready || chunk->complete || index % comm->owners != comm->self->first_chunk)
        return;
    if ((chunk->complete = chunk->covered + allreduce->covered == comm->slots))
        allreduce->complete.indices[allreduce->complete.count++] = index;
}

void allreduce_review_all(const struct comm *comm, struct allreduce *allreduce)
{
    for (uint32_t index = 0; index < allreduce->chunks_count; index++)
        allreduce_review(comm, allreduce, index);
}

void allreduce_restart(const struct comm *comm, struct allreduce *allreduce, uint32_t attempt)
{
    EACH (chunk, allreduce, chunks) {
        chunk_drop_parts(chunk);
        span_drop(&chunk->sum);
        *chunk = (struct chunk_state){0};
    }
    allreduce->attempt = attempt;
    allreduce->missing = allreduce->chunks_count;
    allreduce->ready.count = allreduce->complete.count = allreduce->reduced = 0;
    EACH (participant, comm, participants)
        allreduce_rewind_cursor(comm, allreduce, participant);
    allreduce_review_all(comm, allreduce);
}

static bool lay_out(struct comm *comm, struct allreduce *allreduce, const struct table *table)
{
    struct error error;
    if (!pool_take(comm->resources.results, table_size(table), &allreduce->data, &error)) {
        comm_fail(comm, error.text);
        return false;
    }
    allreduce->table = copy_table(table);
    allreduce->shape = table_digest(table);
    allreduce->size = table_size(table);
    allreduce->chunk_size = comm_chunk_size(comm, allreduce->size);
    allreduce->dense_chunks =
        (uint32_t)max_u64(1, divide_up(allreduce->size, allreduce->chunk_size));
    allreduce->chunks_count = allreduce->dense_chunks + (table->has_rows ? comm->owners : 0);
    allreduce->chunks = xcalloc(allreduce->chunks_count, sizeof *allreduce->chunks);
    allreduce->cursors = xcalloc(comm->participants_count, sizeof *allreduce->cursors);
    allreduce->ready.indices = xcalloc(allreduce->chunks_count, sizeof(uint32_t));
    allreduce->complete.indices = xcalloc(allreduce->chunks_count, sizeof(uint32_t));
    allreduce_restart(comm, allreduce, 0);
    return true;
}

static int by_sequence(const struct allreduce *a, const struct allreduce *b)
{
    return a->sequence < b->sequence ? -1 : 1;
}

struct allreduce *allreduce_open(struct comm *comm, uint64_t sequence, const struct table *table)
{
    struct allreduce *allreduce;
    if (comm->failure != NULL || sequence < comm->low_watermark ||
        sequence - comm->low_watermark >= SEQUENCE_WINDOW)
        return NULL;
    DL_SEARCH_SCALAR(comm->allreduces, allreduce, sequence, sequence);
    if (allreduce == NULL) {
        allreduce = xcalloc(1, sizeof *allreduce);
        allreduce->sequence = sequence;
        DL_INSERT_INORDER(comm->allreduces, allreduce, by_sequence);
    }
    bool lacks_shape = allreduce->chunks == NULL && table->regions != NULL;
    return allreduce->finished || (lacks_shape && !lay_out(comm, allreduce, table)) ? NULL
                                                                                    : allreduce;
}

static void store_chunk(const struct allreduce *allreduce, const struct message *message)
{
    struct reduce_task copy = {.out = chunk_of(allreduce, allreduce->data, message->part.index),
                               .inputs = &(struct reduce_input){.span = message->data},
                               .inputs_count = 1,
                               .stream = allreduce->size >= STREAM_FROM};
    if (message->part.wire != WIRE_FLOAT32)
        rounding_decode(allreduce, message->part.index, message->part.wire, message->data,
                        copy.out);
    else
        reduce_bytes(&copy, 0, message->data.size);
}

static void take_part(struct comm *comm, struct allreduce *allreduce,
                      const struct participant *from, const struct message *message)
{
    uint32_t index = message->part.index;
    struct chunk_state *chunk = &allreduce->chunks[index];
    struct range slots = message->part.slots;
    struct span data = message->data;
    if (!range_contains(from->member.slots, slots) ||
        (comm->exact && !range_is_subtree(slots, comm->slots)))
        return;
    EACH (part, chunk, parts)
        if (ranges_overlap(part->range, slots))
            return;
    /* A part that has to wait for ours does so where its sum will be, and takes no more memory.
     * Deferred ones have theirs, and to copy gigabytes of them at once would delay the heartbeat.
     */
    if (!chunk->ready && chunk->parts_count == 0 && index < allreduce->dense_chunks &&
        allreduce->size >= STREAM_FROM && allreduce->deferred == NULL) {
        data = span_ref(chunk_of(allreduce, allreduce->data, index));
        store_chunk(allreduce, message);
    } else if (message->part.wire == WIRE_FLOAT32)
        span_ref(data);
    else if (comm_take_scratch(comm, chunk_of(allreduce, allreduce->data, index).size, &data))
        rounding_decode(allreduce, index, message->part.wire, message->data, data);
    else
        return;
    *APPEND(chunk, parts) = (struct reduce_input){.range = slots, .span = data};
    chunk->covered += range_length(slots);
    ASSERT(chunk->covered <= comm->slots);
    allreduce_review(comm, allreduce, index);
}

static void take_sum(struct allreduce *allreduce, const struct message *message)
{
    uint32_t index = message->sum.index;
    if (index >= allreduce->dense_chunks)
        allreduce->chunks[index].sum = span_ref(message->data);
    else
        store_chunk(allreduce, message);
    ASSERT(!allreduce->chunks[index].summed && allreduce->missing > 0);
    allreduce->chunks[index].summed = true;
    allreduce->missing--;
}

static bool has_right_size(const struct allreduce *allreduce, const struct message *message)
{
    uint32_t index = message->part.index;
    if (message->part.wire != WIRE_FLOAT32)
        return rounding_fits(allreduce, message);
    return index < allreduce->dense_chunks
               ? message->data.size == chunk_of(allreduce, allreduce->data, index).size
               : rows_are_valid(message->data);
}

static void take_chunk(struct comm *comm, struct allreduce *allreduce,
                       const struct message *message)
{
    const struct participant *from = comm_find_participant(comm, message->envelope.sender);
    uint32_t index = message->part.index;
    if (message->part.attempt > allreduce->attempt)
        allreduce_restart(comm, allreduce, message->part.attempt);
    if (message->part.attempt < allreduce->attempt)
        return;
    if (message->part.shape != allreduce->shape || index >= allreduce->chunks_count ||
        allreduce->chunks[index].summed ||
        index % comm->owners != (message->type == MSG_PART ? comm->self : from)->first_chunk)
        return;
    if (!has_right_size(allreduce, message))
        return;
    if (message->type == MSG_PART)
        take_part(comm, allreduce, from, message);
    else
        take_sum(allreduce, message);
}

static void defer(struct allreduce *allreduce, struct message *message)
{
    const struct message *kept;
    DL_FOREACH (allreduce->deferred, kept)
        if (kept->type == message->type && kept->envelope.sender == message->envelope.sender &&
            kept->part.index == message->part.index &&
            kept->part.slots.begin == message->part.slots.begin)
            return;
    message_ref(message);
    DL_APPEND(allreduce->deferred, message);
}

void comm_receive(struct comm *comm, struct message *message)
{
    struct participant *from = comm_find_participant(comm, message->envelope.sender);
    if (from == NULL)
        return;
    const struct chunk *chunk = &message->part;
    from->low_watermark = max_u64(from->low_watermark, chunk->low_watermark);
    if (participant_is_receive_only(comm->self) && chunk->sequence > RECEIVE_ONLY_LAG)
        comm->low_watermark = max_u64(comm->low_watermark, chunk->sequence - RECEIVE_ONLY_LAG);
    struct allreduce *allreduce = allreduce_open(comm, chunk->sequence, &comm->table);
    if (allreduce != NULL && allreduce->chunks == NULL)
        defer(allreduce, message);
    else if (allreduce != NULL)
        take_chunk(comm, allreduce, message);
}

void allreduce_take_deferred(struct comm *comm, struct allreduce *allreduce)
{
    struct message *message;
    DL_FOREACH (allreduce->deferred, message)
        take_chunk(comm, allreduce, message);
    messages_clear(&allreduce->deferred);
}

void comm_skip(struct comm *comm, uint64_t sequence)
{
    comm->low_watermark = sequence + 1;
}

bool comm_take(struct comm *comm, struct allreduce_result *outcome)
{
    struct allreduce *allreduce;
    DL_FOREACH (comm->allreduces, allreduce) {
        if (!allreduce->finished || allreduce->taken)
            continue;
        ASSERT(allreduce->missing == 0);
        allreduce->taken = true;
        *outcome = (struct allreduce_result){allreduce->sequence, span_ref(allreduce->data),
                                             span_ref(allreduce->rows)};
        return true;
    }
    return false;
}
