/* The simulator's clock: a heap of events. */
#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

static bool is_before(const struct sim_event *a, const struct sim_event *b)
{
    return a->at_ms != b->at_ms ? a->at_ms < b->at_ms : a->order < b->order;
}

static void push(struct sim *sim, struct sim_event event)
{
    size_t at = sim->heap_count;
    (void)APPEND(sim, heap);
    for (; at > 0 && is_before(&event, &sim->heap[(at - 1) / 2]); at = (at - 1) / 2)
        sim->heap[at] = sim->heap[(at - 1) / 2];
    sim->heap[at] = event;
}

static struct sim_event pop(struct sim *sim)
{
    struct sim_event first = sim->heap[0];
    struct sim_event last = sim->heap[--sim->heap_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < sim->heap_count; at = child) {
        child += child + 1 < sim->heap_count && is_before(&sim->heap[child + 1], &sim->heap[child]);
        if (!is_before(&sim->heap[child], &last))
            break;
        sim->heap[at] = sim->heap[child];
    }
    sim->heap[at] = last;
    return first;
}

void sim_after(struct sim *sim, uint64_t delay_ms, struct sim_event event)
{
    event.at_ms = sim->now_ms + delay_ms;
    event.order = ++sim->orders;
    event.life_number = event.life == NULL ? 0 : event.life->number;
    event.connection_number = event.connection == NULL ? 0 : event.connection->number;
    push(sim, event);
}

bool sim_next(struct sim *sim, struct sim_event *event)
{
    while (sim->heap_count > 0) {
        *event = pop(sim);
        sim->now_ms = event->at_ms;
        const struct life *life = event->life;
        if ((life != NULL && (!life->alive || life->number != event->life_number)) ||
            (event->connection != NULL && event->connection->number != event->connection_number)) {
            message_unref(event->message);
        } else if (life != NULL && life->paused_until_ms > sim->now_ms) {
            event->at_ms = life->paused_until_ms;
            push(sim, *event);
        } else {
            return true;
        }
    }
    return false;
}

struct message *sim_decode(const struct sim *sim, const struct action *action)
{
    struct error error;
    struct message *message = action_message(action, &error);
    if (message == NULL)
        sim_fail(sim, "%s", error.text);
    return message;
}

uint64_t sim_local_delay(struct sim *sim, uint64_t *last_ms)
{
    *last_ms = max_u64(*last_ms, sim->now_ms + chance_in(&sim->chance, 0, 2));
    return *last_ms - sim->now_ms;
}
