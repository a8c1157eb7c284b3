#include "broker/workers/leader.h"

#include "broker/workers/session.h"

static bool is_rank_0(const struct broker *broker, uint32_t index)
{
    return broker->generation.ranking.ranks.begin + index == 0;
}

bool leader_before_loop(const struct broker *broker, uint32_t index)
{
    bool led_here = false;
    EACH (worker, broker, workers)
        led_here |= broker->plan->base.plan != 0 && worker->session.admitted;
    return is_rank_0(broker, index) && !led_here && !broker->last_reply->led_elsewhere &&
           !broker->workers[index].process.only_saves;
}

bool leader_after_leaving(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    if (worker->session.saves.has_verdict)
        return worker->session.saves.leads;
    if (session_uses_servers(&worker->session))
        return is_rank_0(broker, worker->index);
    return planned != NULL && planned->leader;
}
