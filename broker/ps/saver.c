#include "broker/ps/saver.h"

#include "broker/checkpoint/exit_save.h"
#include "broker/ps/client.h"
#include "broker/workers/session.h"
#include "broker/workers/supervisor.h"

void saver_release(struct broker *broker, struct worker *worker)
{
    ps_client_end_leaving(broker, worker);
    exit_save_release(broker, worker);
}

/* The servers cannot save their state without a worker. So the leaving worker waits for them as
 * long as it would for a batch. */
void saver_answer_leaver(struct broker *broker, struct worker *worker)
{
    const struct session *session = &worker->session;
    const struct ps_client *ps_client = &session->ps_client;
    bool saves = session_is_active(session) && session_uses_servers(session) &&
                 ps_client->initializing == 0 && plan_has_servers(broker->plan) &&
                 (!session->saves.has_verdict || session->saves.must_save);
    if (!saves)
        saver_release(broker, worker);
    else if (!ps_client->leaving && exit_save_may_begin(broker, worker))
        ps_client_begin_leaving(broker, worker);
}

bool saver_order_exit_save(struct broker *broker, struct worker *worker)
{
    return broker_coord_is_silent(broker) && broker_is_due(broker, broker->exit_save.ask_at_ms) &&
           ps_client_ask_for_save(broker, worker);
}

void saver_advance(struct broker *broker)
{
    /* A node that must leave cannot wait for a coordinator to ask for a saver. */
    bool unasked = exit_save_is_forced(broker) && plan_has_servers(broker->plan) &&
                   !job_has_ended(broker->plan->outcome) &&
                   broker->head > locally_saved_step(broker);
    supervisor_start_saver(broker,
                           max_u64(broker->last_reply->saver_step, unasked ? broker->head : 0));
}
