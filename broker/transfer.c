#include "broker/transfer.h"

#include <string.h>

#include "common/pages.h"

#define PIECE_SIZE (512 * KIB)
#define WINDOW (8 * PIECE_SIZE)

enum { RETRY_MS = 500, GIVE_UP_MS = 3000, LONGEST_PAUSE_MS = 100 };

void transfer_reset(struct transfer *transfer)
{
    span_drop(&transfer->blob);
    *transfer = (struct transfer){0};
}

void transfer_start(struct transfer *transfer, uint64_t peer, struct fetch fetch, uint64_t now_ms)
{
    transfer_reset(transfer);
    transfer->state = TRANSFER_RUNNING;
    transfer->peer = peer;
    transfer->fetch = fetch;
    transfer->give_up_at_ms = now_ms + GIVE_UP_MS;
}

/* A piece never spans the data and the rows, which the sender keeps apart. */
static uint64_t piece_size(uint64_t data_size, uint64_t rows_size, uint64_t offset)
{
    return min_u64(PIECE_SIZE, (offset < data_size ? data_size : data_size + rows_size) - offset);
}

static uint64_t size_at(const struct transfer *transfer, uint64_t offset)
{
    return piece_size(transfer->first.data_size, transfer->first.rows_size, offset);
}

static bool take_first(struct transfer *transfer, const struct piece *piece, struct pool *pool)
{
    if (piece->data_size > MAX_BYTES || piece->rows_size > MAX_BYTES)
        return false;
    if (!pool_take(pool, piece->data_size + piece->rows_size, &transfer->blob, &transfer->error)) {
        transfer->state = TRANSFER_FAILED;
        return false;
    }
    transfer->enlarging = pool->shared && pool->lazy;
    transfer->first = *piece;
    transfer->fetch.share.save.state = piece->name;
    transfer->asked = size_at(transfer, 0);
    return true;
}

/* Takes the huge pages that begin in the piece, so that no one call stalls the broker. */
static void store_piece(struct transfer *transfer, uint64_t offset, struct span data)
{
    uint8_t *place = span_bytes(transfer->blob) + offset;
    size_t reach = min_u64(data.size + HUGE_PAGE - 1, transfer->blob.size - offset);
    transfer->enlarging = transfer->enlarging && pages_enlarge(place, reach);
    memcpy(place, span_bytes(data), data.size);
}

void transfer_receive(struct transfer *transfer, const struct message *message, struct pool *pool,
                      uint64_t now_ms)
{
    const struct piece *piece = &message->piece;
    bool begun = transfer->blob.buffer != NULL;
    if (transfer->state != TRANSFER_RUNNING || piece->ticket != transfer->fetch.ticket ||
        piece->offset != transfer->received)
        return;
    if (piece->status == PIECE_GONE)
        transfer->state = TRANSFER_REFUSED;
    if (piece->status == PIECE_LATER) {
        transfer->pause_ms = (uint32_t)min_u64(2 * transfer->pause_ms + 1, LONGEST_PAUSE_MS);
        transfer->retry_at_ms = now_ms + transfer->pause_ms;
        transfer->give_up_at_ms = now_ms + GIVE_UP_MS;
    }
    if (piece->status != PIECE_DATA || (!begun && !take_first(transfer, piece, pool)) ||
        !names_equal(piece->name, transfer->first.name) ||
        message->data.size != size_at(transfer, piece->offset))
        return;
    if (message->data.size > 0)
        store_piece(transfer, piece->offset, message->data);
    transfer->received += message->data.size;
    transfer->asked = max_u64(transfer->asked, transfer->received);
    transfer->retry_at_ms = now_ms + RETRY_MS;
    transfer->give_up_at_ms = now_ms + GIVE_UP_MS;
    if (transfer->received == transfer->blob.size)
        transfer->state = TRANSFER_DONE;
}

static void ask(const struct transfer *transfer, struct links *links, struct link *link,
                uint64_t offset)
{
    struct message message = {MSG_FETCH, .fetch = transfer->fetch};
    message.fetch.offset = offset;
    links_send(links, link, &message);
}

uint64_t transfer_advance(struct transfer *transfer, struct links *links, uint64_t now_ms)
{
    if (transfer->state != TRANSFER_RUNNING)
        return NEVER;
    struct link *link = links_find(links, transfer->peer);
    if (link == NULL || now_ms >= transfer->give_up_at_ms) {
        transfer->state = TRANSFER_REFUSED;
        return now_ms;
    }
    if (now_ms >= transfer->retry_at_ms) {
        transfer->retry_at_ms = now_ms + RETRY_MS;
        transfer->asked = transfer->received;
        if (transfer->blob.buffer == NULL)
            ask(transfer, links, link, 0);
    }
    while (transfer->asked < min_u64(transfer->blob.size, transfer->received + WINDOW)) {
        ask(transfer, links, link, transfer->asked);
        transfer->asked += size_at(transfer, transfer->asked);
    }
    return min_u64(transfer->retry_at_ms, transfer->give_up_at_ms);
}

struct span transfer_data(const struct transfer *transfer)
{
    return span_slice(transfer->blob, 0, transfer->first.data_size);
}

struct span transfer_rows(const struct transfer *transfer)
{
    return span_slice(transfer->blob, transfer->first.data_size, transfer->first.rows_size);
}

void transfer_answer(struct links *links, struct link *link, const struct fetch *fetch,
                     const struct blob *blob)
{
    uint64_t offset = fetch->offset;
    struct message answer = {MSG_PIECE, .piece = {fetch->ticket, blob->status, blob->names.name,
                                                  blob->names.parent, blob->data.size,
                                                  blob->rows.size, offset}};
    if (blob->status == PIECE_DATA && offset > blob->data.size + blob->rows.size)
        answer.piece.status = PIECE_GONE;
    if (answer.piece.status == PIECE_DATA) {
        uint64_t size = piece_size(blob->data.size, blob->rows.size, offset);
        answer.data = offset < blob->data.size
                          ? span_slice(blob->data, offset, size)
                          : span_slice(blob->rows, offset - blob->data.size, size);
    }
    links_send(links, link, &answer);
}
