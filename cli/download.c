#include "cli/download.h"

#include "broker/transport/hearing.h"
#include "broker/transport/transfer.h"
#include "common/os/clock.h"
#include "common/proto/relay.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

/* Well within the time for which a request keeps a checkpoint from being pruned. */
enum { PIN_MS = 2000 };

struct fetcher {
    struct net_socket *socket;
    struct outbox outbox;
    struct links links;
    struct link *link;
    struct transfer transfer;
};

static uint64_t read_clock(struct fetcher *fetcher)
{
    fetcher->links.self.at_us = (int64_t)clock_now_us();
    return (uint64_t)fetcher->links.self.at_us / 1000;
}

static void flush(struct fetcher *fetcher)
{
    if (fetcher->outbox.out_of_memory)
        out_of_memory();
    for (struct action *action; (action = outbox_take(&fetcher->outbox)) != NULL;
         action_free(action))
        net_send(fetcher->socket, action);
}

static void receive(struct fetcher *fetcher, struct pool *pool)
{
    struct arrival arrival;
    while (net_receive(fetcher->socket, &arrival)) {
        const struct message *message = arrival.message;
        uint64_t now_ms = read_clock(fetcher);
        if (message != NULL && message->envelope.sender == fetcher->link->peer) {
            links_hear(&fetcher->links, fetcher->link, &message->envelope);
            links_receive(&fetcher->links, fetcher->link, message);
            if (message->type == MSG_FRAGMENT &&
                !transfer_receive(&fetcher->transfer, message, pool, now_ms))
                transfer_decline(&fetcher->links, fetcher->link, &message->fragment);
        }
        message_unref(arrival.message);
    }
}

static void run(struct fetcher *fetcher, struct client *client, struct pool *pool)
{
    struct message pin = {MSG_ASK_CATALOG, .ask_catalog.pin = fetcher->transfer.fetch.share.save};
    for (uint64_t pin_at_ms = 0; fetcher->transfer.state == TRANSFER_RUNNING;) {
        uint64_t now_ms = read_clock(fetcher);
        if (now_ms >= pin_at_ms) {
            message_unref(client_listen(client, MSG_CATALOG, now_ms));
            net_send_message(client->socket, 0, &pin);
            pin_at_ms = now_ms + PIN_MS;
        }
        uint64_t wake_at_ms =
            transfer_advance(&fetcher->transfer, &fetcher->links, fetcher->link, now_ms);
        wake_at_ms = min_u64(wake_at_ms, links_advance(&fetcher->links, now_ms));
        flush(fetcher);
        zmq_pollitem_t item = net_poll_item(fetcher->socket);
        net_poll(&item, 1, wake_at_ms);
        receive(fetcher, pool);
    }
    flush(fetcher);
}

bool download_share(struct client *client, uint64_t holder, struct share_id id, struct pool *pool,
                    struct span *out, struct error *error)
{
    uint64_t self = random_id();
    struct fetcher fetcher = {net_dial(client->net,
                                       (struct dial_options){NET_CONTROL, &client->dialled,
                                                             relay_id(self), .relays = true},
                                       error),
                              .links = {&fetcher.outbox, .self.sender = self, .relayed = true}};
    if (fetcher.socket == NULL)
        return false;
    uint64_t now_ms = read_clock(&fetcher);
    fetcher.link = links_open(&fetcher.links, holder, now_ms);
    transfer_start(&fetcher.transfer, holder, (struct fetch){self, BLOB_SHARE, id}, now_ms);
    run(&fetcher, client, pool);
    const struct transfer *transfer = &fetcher.transfer;
    bool ok = transfer->state == TRANSFER_DONE ||
              FAIL(error, "%s",
                   text_is_set(transfer->problem.text) ? transfer->problem.text
                                                       : "it no longer has a sound copy");
    *out = ok ? span_ref(transfer_data(transfer)) : (struct span){0};
    transfer_reset(&fetcher.transfer);
    links_clear(&fetcher.links);
    net_linger(fetcher.socket);
    net_close(fetcher.socket);
    return ok;
}
