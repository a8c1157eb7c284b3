/* A worker in its crew. An order stays at the head of the inbox while it is being carried out, so
 * while NCCL may be waiting for a peer, the program runs only after a PACE_AGAIN. */
#include <string.h>
#include <utlist.h>

#include "worker/node_sum.h"

static bool hand_in(struct loop *loop, struct contribution *part)
{
    loop_tell(loop, (struct message){MSG_OFFER,
                                     .offer = {loop->progress.state, loop->assign.plan, part->slots,
                                               loop->assign.crew},
                                     .rows = part->rows});
    part->on_offer = true;
    return true;
}

static bool take(struct loop *loop, const struct message *result)
{
    const struct reduction *reduction = &loop->crew.reduction;
    const struct layout *layout = &loop->layout;
    struct device *device = loop->gpu.device;
    struct span tally;
    if (reduction->stage != REDUCTION_DONE ||
        cover_length(reduction->sums->slots) != spec_slots(layout->spec)) {
        loop_broken(loop, "a result that this worker's GPU does not have");
        return false;
    }
    if (!pool_take(&loop->pool, layout_tally_size(layout), &tally, &loop->error))
        return !(loop->out_of_memory = true);
    struct span data = span_ref(reduction->sums->data);
    device->copy(device, span_bytes(tally), span_bytes(data) + layout->tally_offset, tally.size);
    loop->totals = (struct totals){data, span_ref(result->rows), tally};
    return true;
}

const struct node_sum sum_with_nccl = {hand_in, take};

static void say(struct loop *loop, struct crew_news news)
{
    news.crew = loop->crew.number;
    loop_tell(loop, (struct message){MSG_CREW_NEWS, .crew_news = news});
}

/* A GPU that has failed ends the worker, which says enough. */
static void report(struct loop *loop, enum headway headway, enum crew_news_kind success)
{
    const struct device *device = loop->gpu.device;
    if (headway == HEADWAY_BUSY || device->failed)
        return;
    if (headway == HEADWAY_DONE) {
        say(loop, (struct crew_news){.kind = success});
        return;
    }
    loop->crew.failed = true;
    say(loop, (struct crew_news){.kind = headway == HEADWAY_FAILED ? CREW_FAILED : CREW_HOPELESS,
                                 .problem = device->problem.text});
}

void crew_poll(struct loop *loop)
{
    struct device *device = loop->gpu.device;
    if (device == NULL)
        return;
    if (device->unpinned.text[0] != '\0' && !loop->crew.said_unpinned) {
        say(loop, (struct crew_news){.kind = CREW_UNPINNED, .problem = device->unpinned.text});
        loop->crew.said_unpinned = true;
    }
    if (!loop->crew.joining)
        return;
    enum headway headway = device->poll(device);
    loop->crew.joining = headway == HEADWAY_BUSY;
    report(loop, headway, CREW_JOINED);
}

bool loop_announce_abort(struct loop *loop)
{
    if (loop->crew.number == 0 || loop->crew.aborting)
        return false;
    say(loop, (struct crew_news){.kind = CREW_ABORTING});
    return loop->crew.aborting = true;
}

/* A sum that is complete stays, since the broker may have accepted it. */
void loop_abort(struct loop *loop)
{
    struct crew *crew = &loop->crew;
    if (crew->number == 0)
        return;
    loop->gpu.device->abort(loop->gpu.device);
    if (reduction_is_running(&crew->reduction))
        reduction_clear(&crew->reduction);
    say(loop, (struct crew_news){.kind = CREW_ABORTED});
    crew->number = 0;
    crew->joining = crew->aborting = crew->failed = false;
}

static bool is_disbanded(const struct loop *loop, uint32_t number)
{
    const struct message *message;
    DL_FOREACH (loop->inbox, message)
        if (message->type == MSG_DISBAND && message->disband.crew == number)
            return true;
    return false;
}

static enum loop_turn done(struct loop *loop)
{
    loop_consume(loop);
    return TURN_SEND;
}

static enum loop_turn enlist(struct loop *loop, const struct enlist *order)
{
    struct crew *crew = &loop->crew;
    uint8_t id[COMMUNICATOR_ID_SIZE] = {0};
    if (crew->number != 0 || order->crew == 0 || order->rank >= order->size ||
        order->size > MAX_NODE_WORKERS || order->id_count != (order->rank == 0 ? 0 : sizeof id))
        return loop_broken(loop, "a call to a crew that cannot be");
    if (is_disbanded(loop, order->crew))
        return done(loop);
    crew->number = order->crew;
    crew->rank = order->rank;
    crew->size = order->size;
    if (order->size == 1)
        return done(loop);
    if (order->rank > 0)
        memcpy(id, order->id, sizeof id);
    enum headway headway = loop->gpu.device->join(loop->gpu.device, id, order->rank, order->size);
    crew->joining = headway == HEADWAY_BUSY;
    if (crew->joining && order->rank == 0)
        say(loop, (struct crew_news){.kind = CREW_NAMED, .id = id, .id_count = sizeof id});
    else if (crew->joining)
        say(loop, (struct crew_news){.kind = CREW_JOINING});
    report(loop, headway, CREW_JOINED);
    return done(loop);
}

static enum loop_turn quit(struct loop *loop)
{
    if (!loop_announce_abort(loop))
        loop_abort(loop);
    return TURN_SEND;
}

static enum loop_turn reduce(struct loop *loop, const struct reduce *order)
{
    struct crew *crew = &loop->crew;
    struct reduction *reduction = &crew->reduction;
    enum headway headway;
    if (order->crew != crew->number || crew->number == 0)
        return done(loop);
    if (crew->failed || crew->aborting || is_disbanded(loop, crew->number))
        return quit(loop);
    if (reduction_is_running(reduction)) {
        headway = reduction_poll(reduction);
    } else if (!crew->joining &&
               reduction_is_possible(order, loop->parts, crew->rank, crew->size,
                                     spec_slots(loop->layout.spec), loop->assign.exact)) {
        reduction_clear(reduction);
        *reduction =
            (struct reduction){.layout = &loop->layout, .rank = crew->rank, .size = crew->size};
        headway = reduction_start(reduction, order, loop->parts, loop->assign.exact);
    } else {
        return loop_broken(loop, "an order to add up what this worker has not offered");
    }
    report(loop, headway, CREW_REDUCED);
    if (headway == HEADWAY_DONE)
        return done(loop);
    return headway == HEADWAY_BUSY ? TURN_POLL : TURN_SEND;
}

static bool begin_unloading(struct loop *loop, const struct unload *order, uint64_t chunks)
{
    const struct contribution *sum;
    struct contribution *part;
    uint64_t sums;
    DL_COUNT(loop->crew.reduction.sums, sum, sums);
    DL_FOREACH (loop->parts, part)
        part->on_offer = false;
    uint64_t rounds = divide_up(chunks, order->stride);
    return pool_take(&loop->pool, sums * rounds * min_u64(order->chunk_size, loop->layout.size),
                     &loop->crew.unloaded, &loop->error);
}

/* One chunk at a time, so that the network has each while the next is copied. */
static enum loop_turn unload(struct loop *loop, const struct unload *order)
{
    struct crew *crew = &loop->crew;
    const struct contribution *sum;
    if (crew->reduction.stage != REDUCTION_DONE || order->chunk_size == 0 ||
        order->first >= order->stride || order->stride > MAX_NODE_WORKERS)
        return loop_broken(loop, "an order to unload a sum that this worker does not have");
    uint64_t chunks = divide_up(loop->layout.size, order->chunk_size);
    if (crew->unloaded.buffer == NULL) {
        crew->next_chunk = order->first;
        loop->out_of_memory = !begin_unloading(loop, order, chunks);
        if (loop->out_of_memory)
            return TURN_BROKEN;
    }
    if (crew->next_chunk >= chunks) {
        span_drop(&crew->unloaded);
        reduction_clear(&crew->reduction);
        return done(loop);
    }
    uint64_t offset = crew->next_chunk * order->chunk_size;
    uint64_t size = min_u64(order->chunk_size, loop->layout.size - offset);
    DL_FOREACH (crew->reduction.sums, sum) {
        struct span data = span_slice(crew->unloaded, 0, size);
        crew->unloaded = span_slice(crew->unloaded, size, crew->unloaded.size - size);
        loop->gpu.device->unload(loop->gpu.device, data, span_bytes(sum->data) + offset);
        if (!gpu_has_failed(&loop->gpu))
            loop_tell(loop, (struct message){MSG_PORTION,
                                             .portion = {loop->progress.state, loop->assign.plan,
                                                         sum->slots, (uint32_t)crew->next_chunk},
                                             .data = data});
    }
    crew->next_chunk += order->stride;
    return TURN_SEND;
}

static enum loop_turn disband(struct loop *loop, const struct disband *order)
{
    if (loop->crew.number != 0 && loop->crew.number == order->crew)
        return quit(loop);
    if (loop->assign.crew == order->crew)
        loop->assign.crew = 0;
    return done(loop);
}

bool crew_knows(const struct message *message)
{
    return message->type == MSG_ENLIST || message->type == MSG_REDUCE ||
           message->type == MSG_UNLOAD || message->type == MSG_DISBAND;
}

enum loop_turn crew_obey(struct loop *loop)
{
    const struct message *message = loop->inbox;
    if (loop->gpu.device == NULL)
        return loop_broken(loop, "an order for a GPU, which this worker does not have");
    if (message->type == MSG_ENLIST)
        return enlist(loop, &message->enlist);
    if (message->type == MSG_REDUCE)
        return reduce(loop, &message->reduce);
    return message->type == MSG_UNLOAD ? unload(loop, &message->unload)
                                       : disband(loop, &message->disband);
}
