#include "broker/replica/transfer_routing.h"

#include <utlist.h>

#include "broker/replica/donor.h"
#include "broker/transport/hearing.h"
#include "broker/transport/link.h"
#include "broker/transport/transfer.h"

enum {
    /* A relayed link outlasts its transfer by this much, since another often follows. */
    LINGER_MS = 3000,
    /* An export or an archive that has been silent for this long has gone. */
    GONE_MS = 10000,
    MAX_RELAYED_LINKS = 2 * MAX_NODES,
};

struct peer_link {
    struct links *links;
    struct link *link; /* NULL if there is none. */
};

static struct peer_link link_to(struct broker *broker, uint64_t peer)
{
    struct link *direct = links_find(&broker->links, peer);
    if (direct != NULL)
        return (struct peer_link){&broker->links, direct};
    return (struct peer_link){&broker->relayed, links_find(&broker->relayed, peer)};
}

void transfers_start(struct broker *broker, struct transfer *transfer, uint64_t peer,
                     struct fetch fetch)
{
    fetch.ticket = broker->config.incarnation + ++broker->transfers.tickets * 0x9e3779b97f4a7c15U;
    transfer_start(transfer, peer, fetch, broker->now_ms);
}

void transfers_drive(struct broker *broker, struct transfer *transfer)
{
    if (transfer->state != TRANSFER_RUNNING)
        return;
    if (broker->config.archive || transfer->peer == broker->last_reply->archive)
        links_open(&broker->relayed, transfer->peer, broker->now_ms);
    struct peer_link route = link_to(broker, transfer->peer);
    broker_wake_at(broker, transfer_advance(transfer, route.links, route.link, broker->now_ms));
}

void transfers_on_fetch(struct broker *broker, uint64_t peer, const struct fetch *fetch)
{
    uploads_on_fetch(&broker->transfers.uploads, peer, fetch);
}

struct link *transfers_hear_relayed(struct broker *broker, const struct message *message)
{
    struct links *links = &broker->relayed;
    uint64_t peer = message->envelope.sender;
    if (message->type == MSG_FETCH && links->items_count < MAX_RELAYED_LINKS)
        links_open(links, peer, broker->now_ms);
    struct link *link = links_find(links, peer);
    if (link == NULL)
        return NULL;
    links_hear(links, link, &message->envelope);
    links_receive(links, link, message);
    return link;
}

static void close_relayed_links(struct broker *broker)
{
    struct links *links = &broker->relayed;
    for (uint32_t i = links->items_count; i > 0; i--) {
        struct link *link = &links->items[i - 1];
        const struct upload *upload;
        DL_SEARCH_SCALAR(broker->transfers.uploads, upload, peer, link->peer);
        if (upload != NULL && broker->now_ms < link->heard_at_ms + GONE_MS)
            links_open(links, link->peer, broker->now_ms);
        if (broker->now_ms >= link->needed_at_ms + LINGER_MS)
            links_close(links, link);
    }
}

/* The uploads are served round-robin: one that has sent a fragment goes to the back of the list. */
static void send_fragments(struct broker *broker)
{
    struct upload *following;
    for (struct upload *upload = broker->transfers.uploads; upload != NULL; upload = following) {
        struct peer_link route = link_to(broker, upload->peer);
        following = upload->next;
        if (route.link == NULL ||
            !upload_send_fragment(upload, route.links, route.link, broker->now_ms))
            continue;
        upload_move_to_back(&broker->transfers.uploads, upload);
        following = following == NULL ? upload : following;
    }
}

void transfers_advance(struct broker *broker)
{
    struct upload *upload;
    struct upload *following;
    close_relayed_links(broker);
    DL_FOREACH (broker->transfers.uploads, upload) {
        if (upload->blob.status == FRAGMENT_LATER)
            upload_set_blob(upload, donor_find(broker, &upload->fetch));
    }
    send_fragments(broker);
    DL_FOREACH_SAFE (broker->transfers.uploads, upload, following) {
        struct peer_link route = link_to(broker, upload->peer);
        if (route.link != NULL)
            broker_is_due(broker, upload_remind(upload, route.links, route.link, broker->now_ms));
        if (route.link == NULL || upload->blob.status == FRAGMENT_GONE)
            upload_end(&broker->transfers.uploads, upload);
    }
}

void transfers_clear(struct broker *broker)
{
    while (broker->transfers.uploads != NULL)
        upload_end(&broker->transfers.uploads, broker->transfers.uploads);
    links_clear(&broker->relayed);
}
