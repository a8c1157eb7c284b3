#include "coord/context.h"

bool context_is_due(struct coord *coord, uint64_t at_ms)
{
    if (at_ms > coord->now_ms)
        coord->wake_at_ms = min_u64(coord->wake_at_ms, at_ms);
    return at_ms <= coord->now_ms;
}

void context_wake_now(struct coord *coord)
{
    coord->wake_at_ms = coord->now_ms;
}

void context_send(struct coord *coord, enum action_kind kind, uint64_t target,
                  struct message message)
{
    message.envelope = (struct envelope){
        .job_id = coord->job.record.job_id, .plan = coord->change.fence, .term = coord->term};
    outbox_send(coord->outbox, kind, target, &message);
}

void context_request_change(struct coord *coord)
{
    coord->change_requested = true;
}

void context_clear_change_request(struct coord *coord)
{
    coord->change_requested = false;
}

void context_request_reconcile(struct coord *coord)
{
    coord->reconcile_requested = true;
}

void context_clear_reconcile_request(struct coord *coord)
{
    coord->reconcile_requested = false;
}

uint64_t context_pause_ms(const struct coord *coord)
{
    enum { NODES_PER_PAUSE_MS = 12 };
    return max_u64(coord->options.least_pause_ms,
                   coord->membership.nodes_count / NODES_PER_PAUSE_MS);
}
