#include "broker/transport/transfer.h"

#include <utlist.h>

#include "broker/transport/hearing.h"
#include "broker/transport/link.h"
#include "broker/transport/reassembly.h"
#include "common/mem/hugepages.h"
#include "common/util/assert.h"
#include "common/util/xalloc.h"

enum {
    REPEAT_MS = 500,
    /* The time-out of a transfer that has begun, or whose two connections to the relay may have yet
     * to be made. */
    LONG_GIVE_UP_MS = 10000,
    /* A peer runs at most four transfers. The margin is for abandoned ones, which soon end. */
    MAX_UPLOADS_PER_PEER = 8,
};

void transfer_reset(struct transfer *transfer)
{
    reassembly_clear(&transfer->blob);
    *transfer = (struct transfer){0};
}

void transfer_start(struct transfer *transfer, uint64_t peer, struct fetch fetch, uint64_t now_ms)
{
    transfer_reset(transfer);
    transfer->state = TRANSFER_RUNNING;
    transfer->peer = peer;
    transfer->fetch = fetch;
    transfer->began_ms = transfer->moved_at_ms = now_ms;
}

static void take_first(struct transfer *transfer, const struct fragment *fragment,
                       struct pool *pool)
{
    if (fragment->data_size > MAX_BYTES || fragment->rows_size > MAX_BYTES) {
        transfer->state = TRANSFER_REFUSED;
    } else if (!reassembly_open(&transfer->blob, pool, fragment->data_size + fragment->rows_size,
                                &transfer->problem)) {
        transfer->state = TRANSFER_FAILED;
    } else {
        transfer->enlarging = pool->shared && pool->lazy;
        transfer->first = *fragment;
        transfer->first.problem = NULL;
        transfer->fetch.share.save.state = fragment->version;
        transfer->problem.text[0] = '\0';
    }
}

/* Huge pages are taken fragment by fragment, so that no single call stalls the broker. */
static void store_bytes(struct transfer *transfer, struct span data)
{
    uint64_t received = transfer->blob.received;
    ASSERT(received == transfer->fetch.offset);
    uint8_t *place = span_bytes(transfer->blob.whole) + received;
    size_t reach = min_u64(data.size + HUGE_PAGE - 1, transfer->blob.whole.size - received);
    transfer->enlarging = transfer->enlarging && pages_enlarge(place, reach);
    reassembly_put(&transfer->blob, received, data, false);
    transfer->fetch.offset = transfer->blob.received;
}

static void take_data(struct transfer *transfer, const struct fragment *fragment, struct span data,
                      uint64_t now_ms)
{
    uint64_t received = transfer->fetch.offset;
    if (!versions_equal(fragment->version, transfer->first.version) ||
        !fragment_fits(transfer->blob.whole.size, fragment->offset, data)) {
        transfer->state = TRANSFER_REFUSED;
        return;
    }
    if (fragment->offset > received && fragment->attempt == transfer->fetch.attempt) {
        transfer->fetch.attempt++;
        transfer->ask_at_ms = now_ms;
    } else if (fragment->offset <= received && received < fragment->offset + data.size) {
        uint64_t known = received - fragment->offset;
        store_bytes(transfer, span_slice(data, known, data.size - known));
        transfer->moved_at_ms = now_ms;
        transfer->ask_at_ms = now_ms + REPEAT_MS;
    }
    if (transfer->fetch.offset == transfer->blob.whole.size)
        transfer->state = TRANSFER_DONE;
}

bool transfer_receive(struct transfer *transfer, const struct message *message, struct pool *pool,
                      uint64_t now_ms)
{
    const struct fragment *fragment = &message->fragment;
    if (transfer->state != TRANSFER_RUNNING || fragment->ticket != transfer->fetch.ticket)
        return false;
    if (fragment->status != FRAGMENT_DATA)
        error_set(&transfer->problem, "%s", fragment->problem);
    if (fragment->status == FRAGMENT_GONE)
        transfer->state = TRANSFER_REFUSED;
    if (fragment->status == FRAGMENT_DATA && transfer->blob.whole.buffer == NULL)
        take_first(transfer, fragment, pool);
    uint64_t memory_checks = transfer->fetch.offset / POOL_LOOK_BYTES;
    if (fragment->status == FRAGMENT_DATA && transfer->state == TRANSFER_RUNNING)
        take_data(transfer, fragment, message->data, now_ms);
    if (transfer->state == TRANSFER_RUNNING &&
        transfer->fetch.offset / POOL_LOOK_BYTES > memory_checks &&
        !pool_may_fill(pool, transfer->blob.whole.buffer, &transfer->problem))
        transfer->state = TRANSFER_FAILED;
    return transfer->state == TRANSFER_RUNNING;
}

uint64_t transfer_advance(struct transfer *transfer, struct links *links, struct link *link,
                          uint64_t now_ms)
{
    if (transfer->state != TRANSFER_RUNNING)
        return NEVER;
    uint64_t timeout_ms =
        transfer->fetch.offset > 0 || links->relayed ? LONG_GIVE_UP_MS : SILENCE_MS;
    if (link == NULL ||
        min_u64(link_broken_ms(link, now_ms), now_ms - transfer->began_ms) >= timeout_ms) {
        transfer->state = TRANSFER_REFUSED;
        error_set(&transfer->problem, "the link to it is broken; check the network");
        return now_ms;
    }
    if (now_ms >= transfer->ask_at_ms) {
        transfer->ask_at_ms = now_ms + link_trips_ms(link, 1) + REPEAT_MS;
        links_send(links, link, &(struct message){MSG_FETCH, .fetch = transfer->fetch});
    }
    return transfer->ask_at_ms;
}

void transfer_decline(struct links *links, struct link *link, const struct fragment *fragment)
{
    if (fragment->status != FRAGMENT_GONE)
        links_send(links, link,
                   &(struct message){MSG_FETCH, .fetch = {fragment->ticket, .done = true}});
}

struct span transfer_data(const struct transfer *transfer)
{
    return span_slice(transfer->blob.whole, 0, transfer->first.data_size);
}

struct span transfer_rows(const struct transfer *transfer)
{
    return span_slice(transfer->blob.whole, transfer->first.data_size, transfer->first.rows_size);
}

void upload_set_blob(struct upload *upload, struct blob blob)
{
    ASSERT(upload->blob.status == FRAGMENT_LATER);
    upload->blob = blob;
    span_ref(blob.data);
    span_ref(blob.rows);
}

void upload_move_to_back(struct upload **list, struct upload *upload)
{
    DL_DELETE(*list, upload);
    DL_APPEND(*list, upload);
}

void upload_end(struct upload **list, struct upload *upload)
{
    DL_DELETE(*list, upload);
    span_drop(&upload->blob.data);
    span_drop(&upload->blob.rows);
    free(upload);
}

void uploads_on_fetch(struct upload **list, uint64_t peer, const struct fetch *fetch)
{
    struct upload *upload;
    uint32_t count = 0;
    DL_FOREACH (*list, upload) {
        if (upload->peer == peer && upload->fetch.ticket == fetch->ticket)
            break;
        count += upload->peer == peer;
    }
    if (upload != NULL && fetch->done) {
        upload_end(list, upload);
    } else if (upload != NULL && fetch->attempt > upload->fetch.attempt) {
        upload->fetch = *fetch;
    } else if (upload == NULL && !fetch->done && count < MAX_UPLOADS_PER_PEER) {
        upload = xcalloc(1, sizeof *upload);
        *upload = (struct upload){peer, *fetch, {FRAGMENT_LATER}};
        DL_APPEND(*list, upload);
    }
}

static void send_fragment(struct upload *upload, struct links *links, struct link *link,
                          struct span data, uint64_t now_ms)
{
    const struct blob *blob = &upload->blob;
    struct fetch *fetch = &upload->fetch;
    links_send(links, link,
               &(struct message){MSG_FRAGMENT,
                                 .fragment = {fetch->ticket, blob->status, blob->names.version,
                                              blob->names.parent, blob->data.size, blob->rows.size,
                                              fetch->offset, fetch->attempt, blob->problem},
                                 .data = data});
    fetch->offset += data.size;
    upload->remind_at_ms = now_ms + REPEAT_MS;
}

/* A fragment never spans the data and the rows, which the sender keeps apart. */
bool upload_send_fragment(struct upload *upload, struct links *links, struct link *link,
                          uint64_t now_ms)
{
    const struct blob *blob = &upload->blob;
    bool in_rows = upload->fetch.offset >= blob->data.size;
    struct span whole = in_rows ? blob->rows : blob->data;
    uint64_t offset = upload->fetch.offset - (in_rows ? blob->data.size : 0);
    uint64_t room = fragment_budget_room(&link->budget, &link->capacity);
    if (offset >= whole.size || room == 0)
        return false;
    send_fragment(upload, links, link,
                  span_slice(whole, offset, min_u64(room, whole.size - offset)), now_ms);
    return true;
}

uint64_t upload_remind(struct upload *upload, struct links *links, struct link *link,
                       uint64_t now_ms)
{
    if (now_ms >= upload->remind_at_ms || upload->blob.status == FRAGMENT_GONE)
        send_fragment(upload, links, link, (struct span){0}, now_ms);
    return upload->remind_at_ms;
}
