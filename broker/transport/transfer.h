/* transfer.h: fetching one large object (such as a result, a state or a share) from a peer.
 *
 * The sender streams fragments as the link's flow control allows. When it has sent none for a
 * while, it sends an empty one with its offset. Messages keep their order, so an offset beyond the
 * expected one shows a loss. Only then does the receiver begin a new attempt, which makes the
 * sender go back. A repeated request sends nothing twice, so no time-out depends on the link's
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
    struct fragment first; /* The first fragment, which has the object's version and sizes. */
    struct reassembly blob;
    /* The blob is still being given huge pages, since the kernel has refused none. */
    bool enlarging;
    uint64_t ask_at_ms;
    uint64_t began_ms, moved_at_ms;
    struct error problem; /* Why it has failed, was refused or is held up. May be empty. */
};

/* The fetch's ticket must be unique, since it tells this transfer's fragments from all others. */
void transfer_start(struct transfer *transfer, uint64_t peer, struct fetch fetch, uint64_t now_ms);

void transfer_reset(struct transfer *transfer);

/* Takes a FRAGMENT. Returns true if it belongs to this transfer, and more are wanted. */
bool transfer_receive(struct transfer *transfer, const struct message *message, struct pool *pool,
                      uint64_t now_ms);

/* Repeats the request, or gives up on a broken link. `link` is NULL if there is none to the peer.
 * Returns when to call it again. */
uint64_t transfer_advance(struct transfer *transfer, struct links *links, struct link *link,
                          uint64_t now_ms);

/* Answers a fragment of which nobody wants more, so that the sender ends its upload. */
void transfer_decline(struct links *links, struct link *link, const struct fragment *fragment);

/* These give the two parts of a transfer that is done. The spans hold no reference. */
struct span transfer_data(const struct transfer *transfer);
struct span transfer_rows(const struct transfer *transfer);

/* The object with which a broker answers a fetch. */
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

/* Adds, rewinds or ends an upload, as the FETCH asks. */
void uploads_on_fetch(struct upload **list, uint64_t peer, const struct fetch *fetch);

/* Takes references to the blob's spans. */
void upload_set_blob(struct upload *upload, struct blob blob);

void upload_move_to_back(struct upload **list, struct upload *upload);
void upload_end(struct upload **list, struct upload *upload);

/* Sends one fragment, if there is one and the link has room. Returns whether it did. */
bool upload_send_fragment(struct upload *upload, struct links *links, struct link *link,
                          uint64_t now_ms);

/* Sends the upload's offset and status, if that is due. Returns when to call it again. */
uint64_t upload_remind(struct upload *upload, struct links *links, struct link *link,
                       uint64_t now_ms);

#endif
