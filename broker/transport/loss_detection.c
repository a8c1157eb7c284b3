#include "broker/transport/loss_detection.h"

enum { PROBE_MS = 100, REPEAT_PAUSE_MS = 20 };

bool link_find_gap(struct link *link, const struct envelope *envelope, uint64_t cost)
{
    bool gap = envelope->sent > link->seen + cost;
    link->losses += gap;
    link->seen = max_u64(link->seen, envelope->sent);
    return gap;
}

bool link_take_loss(struct link *link, const struct envelope *envelope, uint64_t now_ms)
{
    /* Repeats are spaced out. If each loss among them caused more at once, they would flood the
     * link. */
    link->owes_repeat = envelope->losses > link->their_losses;
    if (!link->owes_repeat || now_ms < link->repeat_at_ms)
        return false;
    link->owes_repeat = false;
    link->their_losses = envelope->losses;
    link->repeat_at_ms = now_ms + REPEAT_PAUSE_MS;
    return true;
}

bool link_take_probe(struct link *link, uint64_t now_ms, uint64_t *next_ms)
{
    *next_ms = NEVER;
    if (link->sent == link->acknowledged && !link->owes_repeat)
        return false;
    bool due = link->probe_at_ms != 0 && now_ms >= link->probe_at_ms;
    if (link->probe_at_ms == 0 || due)
        link->probe_at_ms = now_ms + PROBE_MS;
    *next_ms = link->probe_at_ms;
    return due;
}
