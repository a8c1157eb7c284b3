#include "broker/ps/mode.h"

#include "broker/ps/client.h"
#include "broker/ps/rpc.h"
#include "broker/ps/saver.h"
#include "broker/replica/replica.h"
#include "broker/transport/messenger.h"

static void on_loss(struct broker *broker, uint64_t peer)
{
    messenger_rewind(&broker->ps.messenger, peer);
}

static void discount_absence(struct broker *broker, uint64_t absence_ms)
{
    EACH (worker, broker, workers) {
        worker->session.ps_client.since_ms += absence_ms;
        worker->session.ps_client.save.since_ms += absence_ms;
    }
}

static void trim(struct broker *broker)
{
    pool_trim(&broker->ps.inbound);
    pool_trim(&broker->ps.lent);
}

static void clear(struct broker *broker)
{
    rpc_on_fence(broker);
    EACH (worker, broker, workers)
        ps_client_abandon(broker, worker);
    rpc_clear(broker);
}

static bool on_session_message(struct broker *broker, struct worker *worker,
                               struct message *message)
{
    return worker->session.ended || ps_client_on_message(broker, worker, message);
}

/* The init source loads the base as a replica would, and then gives it to the servers. */
static void initialize_servers(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct ps_client *client = &worker->session.ps_client;
    client->loads_state =
        planned != NULL && planned->init_source && client->initialized_under != plan->number;
    if (client->loads_state && plan->source.shares_count == 0) {
        replica_initialize(broker, worker);
        replica_keep_initial_weights(worker);
    } else if (session_awaits_state(&worker->session)) {
        replica_give_state(broker, worker);
    }
    if (worker->session.replica.holds.plan == 0)
        return;
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_ASK_INIT_STATE, .ask_init_state.save.plan = plan->number});
    replica_discard(worker);
    client->loads_state = false;
    client->initialized_under = client->initializing = plan->number;
    client->weights = (struct weights_version){0};
}

static void send_commands(struct broker *broker, struct worker *worker)
{
    /* Every worker ends with the final checkpoint. */
    if (job_has_ended(broker->plan->outcome)) {
        worker->session.ps_client.loads_state = true;
        replica_bring_up_to_date(broker, worker);
        return;
    }
    initialize_servers(broker, worker);
    if (!worker->session.ended)
        ps_client_advance(broker, worker);
}

static bool is_busy(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    (void)broker;
    if (session->ps_client.loads_state)
        return replica_has_orders(session);
    return session->ended || session->saves.snapshots > 0 ||
           ps_client_awaits_worker(&session->ps_client);
}

const struct mode_ops ps_mode = {
    .on_fence = rpc_on_fence,
    .on_plan = rpc_on_plan,
    .on_loss = on_loss,
    .discount_absence = discount_absence,
    .trim = trim,
    .clear = clear,
    .on_session_message = on_session_message,
    .on_session_close = ps_client_abandon,
    .send_commands = send_commands,
    .is_busy = is_busy,
    .answer_leaver = saver_answer_leaver,
    .order_exit_save = saver_order_exit_save,
    .refusal_reason =
        "it pushed what does not fit the job; use one version of Paceline for the whole job",
    .has_servers = true,
};
