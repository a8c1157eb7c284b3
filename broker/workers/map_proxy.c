#include "broker/workers/map_proxy.h"

#include "broker/workers/supervisor.h"

/* A large value must not be sent again faster than the link can carry it. */
enum { LONGEST_PAUSE_MS = 5000 };

void map_proxy_forget(struct worker *worker)
{
    message_unref(worker->session.map_request.ask);
    worker->session.map_request = (struct map_request){0};
}

void map_proxy_on_ask(struct worker *worker, struct message *message)
{
    map_proxy_forget(worker);
    worker->session.map_request.ask = message_ref(message);
}

void map_proxy_on_answer(struct broker *broker, const struct message *message)
{
    const struct map_answer *answer = &message->map_answer;
    if (answer->asker.worker >= broker->workers_count)
        return;
    struct worker *worker = &broker->workers[answer->asker.worker];
    struct map_request *map_request = &worker->session.map_request;
    if (map_request->ask == NULL || answer->asker.start != worker->start ||
        answer->asker.ticket != map_request->ask->map_ask.asker.ticket)
        return;
    if (answer->verdict == MAP_WAIT) {
        *map_request = (struct map_request){map_request->ask, true, broker->now_ms + HEARTBEAT_MS};
        return;
    }
    map_proxy_forget(worker);
    if (answer->verdict != MAP_FORGOTTEN) {
        broker_tell(broker, worker, CHANNEL_JOB, message);
        return;
    }
    broker_add_event(broker, EVENT_WARNING, worker,
                     "%s is so far behind that the values of its map are gone; replacing it",
                     worker->name);
    supervisor_restart(broker, worker);
}

void map_proxy_on_plan(struct worker *worker)
{
    if (worker->session.map_request.heard)
        worker->session.map_request.repeat_at_ms = 0;
}

void map_proxy_advance(struct broker *broker, struct worker *worker)
{
    struct map_request *map_request = &worker->session.map_request;
    if (map_request->ask == NULL || !worker->session.admitted ||
        !broker_is_due(broker, map_request->repeat_at_ms))
        return;
    struct message message = {MSG_MAP_ASK, .map_ask = map_request->ask->map_ask};
    message.map_ask.asker.worker = worker->index;
    message.map_ask.asker.start = worker->start;
    if (map_request->heard) {
        message.map_ask.has_value = false;
        message.map_ask.value = (struct map_value){0};
    }
    broker_tell_coord(broker, &message);
    map_request->pause_ms =
        min_u64(max_u64(2 * map_request->pause_ms, HEARTBEAT_MS), LONGEST_PAUSE_MS);
    map_request->repeat_at_ms = broker->now_ms + map_request->pause_ms;
    broker_is_due(broker, map_request->repeat_at_ms);
}
