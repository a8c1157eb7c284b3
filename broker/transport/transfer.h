/* transfer.h: fetching a result, a state or a share over a link. Pure.
 *
 * The sender streams fragments as the link's flow control allows, and says how far it has come
 * whenever it has had no room or nothing to send for a while. Messages keep their order, so a
 * fragment beyond the next shows a loss. Only then does the receiver begin a new attempt, which has
 * the sender go back. Repeating a request sends nothing twice, so no time-out depends on the link's
 * speed. A transfer outlasts changes of plan. */
#ifndef PACE_BROKER_TRANSPORT_TRANSFER_H
#define PACE_BROKER_TRANSPORT_TRANSFER_H

#include "broker/transport/link.h"
#include "broker/transport/reassembly.h"

enum transfer_state {
    TRANSFER_IDLE,
    TRANSFER_RUNNING,
    TRANSFER_DONE,
    TRANSFER_REFUSED, /* The peer does not have it, or the link is gone or broken. */
    TRANSFER_FAILED,  /* There is no memory for it. */
};

/* The receiver's side. Zeroed when idle. */
struct transfer {
    enum transfer_state state;
    uint64_t peer;
    struct fetch fetch;    /* Its offset is the count of bytes received. */
    struct fragment first; /* Names and sizes. */
    struct reassembly blob;
    bool enlarging; /* The blob's pages are yet to be taken, and huge ones have not been refused. */
    uint64_t ask_at_ms;
    uint64_t began_ms, moved_at_ms;
    struct error problem; /* Why it has failed, was refused or is held up. May be empty. */
};

/* The fetch's ticket tells its answers from those of every other transfer. */
void transfer_start(struct transfer *transfer, uint64_t peer, struct fetch fetch, uint64_t now_ms);
void transfer_reset(struct transfer *transfer);

/* Returns whether the fragment is its own, and it wants more. */
bool transfer_receive(struct transfer *transfer, const struct message *message, struct pool *pool,
                      uint64_t now_ms);

/* `link` is NULL if there is none to the peer. Returns when to call it again. */
uint64_t transfer_advance(struct transfer *transfer, struct links *links, struct link *link,
                          uint64_t now_ms);

/* Answers a fragment of which nobody wants more, so that the sender lets go. */
void transfer_decline(struct links *links, struct link *link, const struct fragment *fragment);

/* Of a transfer that is done. They hold no reference. */
struct span transfer_data(const struct transfer *transfer);
struct span transfer_rows(const struct transfer *transfer);

/* What a broker has for a fetch. */
struct blob {
    enum fragment_status status;
    struct result names;
    struct span data, rows;
    const char *problem;
};

/* The sender's side. */
struct upload {
    uint64_t peer;
    struct fetch fetch; /* Its offset is the next to send. */
    struct blob blob;   /* Holds references. FRAGMENT_LATER until it has been found. */
    uint64_t remind_at_ms;
    struct upload *prev, *next;
};

/* Adds, rewinds or ends an upload. */
void uploads_on_fetch(struct upload **list, uint64_t peer, const struct fetch *fetch);
void upload_set_blob(struct upload *upload, struct blob blob); /* Takes references. */
void upload_move_to_back(struct upload **list, struct upload *upload);
void upload_end(struct upload **list, struct upload *upload);

/* Sends one fragment, if there is one and the link has room. */
bool upload_send_fragment(struct upload *upload, struct links *links, struct link *link,
                          uint64_t now_ms);

/* Says how far it has come, if that is due. Returns when to call it again. */
uint64_t upload_remind(struct upload *upload, struct links *links, struct link *link,
                       uint64_t now_ms);

#endif
