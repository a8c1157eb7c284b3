#include "broker/transport/loss_detection.h"

enum { PROBE_MS = 100, REPEAT_PAUSE_MS = 20 };

bool link_find_gap(struct link *link, const struct envelope *envelope, uint64_t cost)
{
    struct link_connection *connection = &link->connections[envelope->connection];
    bool gap = envelope->sent > connection->seen + cost;
    link->losses += gap;
    connection->seen = max_u64(connection->seen, envelope->sent);
    return gap;
}

bool link_take_loss(struct link *link, const struct envelope *envelope, uint64_t now_ms)
{
    /* Repeats are spaced out. If each loss among them caused more at once, they would flood the
     * link. */
    link->told_losses = (uint32_t)max_u64(link->told_losses, envelope->losses);
    if (!link_owes_repeat(link) || now_ms < link->repeat_at_ms)
        return false;
    link->has_given_up = false;
    link->repeated_losses = link->told_losses;
    link->repeat_at_ms = now_ms + link_trips_ms(link, 1) + REPEAT_PAUSE_MS;
    return true;
}

bool link_take_probe(struct link *link, uint32_t index, uint64_t now_ms, uint64_t *next_ms)
{
    struct link_connection *connection = &link->connections[index];
    *next_ms = NEVER;
    if (connection->sent == connection->acknowledged &&
        (index != MAIN_CONNECTION || !link_owes_repeat(link)))
        return false;
    bool due = connection->probe_at_ms != 0 && now_ms >= connection->probe_at_ms;
    if (connection->probe_at_ms == 0 || due)
        connection->probe_at_ms = now_ms + link_trips_ms(link, 1) + PROBE_MS;
    *next_ms = connection->probe_at_ms;
    return due;
}
