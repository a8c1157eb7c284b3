/* transfer.h: fetching a result, a state or a share from another broker. Pure.
 *
 * The receiver asks for each piece, a few at a time, and asks again after a silence. So the sender
 * remembers nothing about it. */
#ifndef PACE_TRANSFER_H
#define PACE_TRANSFER_H

#include "broker/links.h"
#include "common/pool.h"

enum transfer_state {
    TRANSFER_IDLE,
    TRANSFER_RUNNING,
    TRANSFER_DONE,
    TRANSFER_REFUSED, /* The peer does not have it, has left or stays silent. */
    TRANSFER_FAILED,  /* See `error`. */
};

/* Zeroed when idle. */
struct transfer {
    enum transfer_state state;
    uint64_t peer;
    struct fetch fetch;
    struct piece first; /* Names and sizes. */
    struct span blob;
    bool enlarging; /* The blob's pages are yet to be taken, and huge ones have not been refused. */
    uint64_t received, asked;
    uint64_t retry_at_ms, give_up_at_ms;
    uint32_t pause_ms;
    struct error error;
};

/* The fetch's ticket tells its answers from those of every other transfer. */
void transfer_start(struct transfer *transfer, uint64_t peer, struct fetch fetch, uint64_t now_ms);
void transfer_reset(struct transfer *transfer);

/* Ignores a piece that is not its next. */
void transfer_receive(struct transfer *transfer, const struct message *message, struct pool *pool,
                      uint64_t now_ms);

/* Returns when to call it again. */
uint64_t transfer_advance(struct transfer *transfer, struct links *links, uint64_t now_ms);

/* Of a transfer that is done. They hold no reference. */
struct span transfer_data(const struct transfer *transfer);
struct span transfer_rows(const struct transfer *transfer);

/* What a broker has for a fetch. */
struct blob {
    enum piece_status status;
    struct result names;
    struct span data, rows;
};

void transfer_answer(struct links *links, struct link *link, const struct fetch *fetch,
                     const struct blob *blob);

#endif
