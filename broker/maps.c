/* Between a worker's map and the coordinator, where any message may be lost. */
#include "broker/core.h"

/* A large value must not be sent again faster than the link can carry it. */
enum { LONGEST_PAUSE_MS = 5000 };

void maps_forget(struct worker *worker)
{
    message_unref(worker->trainee.question.ask);
    worker->trainee.question = (struct question){0};
}

void maps_on_ask(struct worker *worker, struct message *message)
{
    maps_forget(worker);
    worker->trainee.question.ask = message_ref(message);
}

void maps_on_answer(struct broker *broker, const struct message *message)
{
    const struct map_answer *answer = &message->map_answer;
    if (answer->asker.worker >= broker->workers_count)
        return;
    struct worker *worker = &broker->workers[answer->asker.worker];
    struct question *question = &worker->trainee.question;
    if (question->ask == NULL || answer->asker.start != worker->start ||
        answer->asker.ticket != question->ask->map_ask.asker.ticket)
        return;
    if (answer->verdict == MAP_WAIT) {
        *question = (struct question){question->ask, true, broker->now_ms + HEARTBEAT_MS};
        return;
    }
    maps_forget(worker);
    if (answer->verdict != MAP_FORGOTTEN) {
        broker_tell(broker, worker, LINK_JOB, message);
        return;
    }
    report_note(broker, EVENT_WARNING, worker,
                "%s is so far behind that the values of its map are gone; replacing it",
                worker->name);
    roster_restart(broker, worker);
}

void maps_advance(struct broker *broker, struct worker *worker)
{
    struct question *question = &worker->trainee.question;
    if (question->ask == NULL || !worker->trainee.admitted ||
        !broker_is_due(broker, question->repeat_at_ms))
        return;
    struct message message = {MSG_MAP_ASK, .map_ask = question->ask->map_ask};
    message.map_ask.asker.worker = worker->index;
    message.map_ask.asker.start = worker->start;
    if (question->heard) {
        message.map_ask.has_value = false;
        message.map_ask.value = (struct map_value){0};
    }
    report_to_coord(broker, &message);
    question->pause_ms = min_u64(max_u64(2 * question->pause_ms, HEARTBEAT_MS), LONGEST_PAUSE_MS);
    question->repeat_at_ms = broker->now_ms + question->pause_ms;
    broker_is_due(broker, question->repeat_at_ms);
}
