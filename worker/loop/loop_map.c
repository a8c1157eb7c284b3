/* The worker's side of a map. Its answers overtake the commands that wait in the inbox. */
#include <stdlib.h>
#include <utlist.h>

#include "worker/loop/loop.h"

void loop_close_map(struct loop *loop)
{
    struct loop_map *map = &loop->map;
    message_unref(map->answer);
    arena_free(map->arena);
    free(map->value.data);
    *map = (struct loop_map){.last_unnamed = map->last_unnamed, .ticket = map->ticket};
}

static struct map_key next_key(const struct loop *loop, uint64_t name)
{
    struct map_key last = loop->map.last_unnamed;
    struct map_key key = {loop->progress.state, loop->end != NULL ? MAP_AFTER_END : MAP_AWAY};
    if (loop->phase == PHASE_APPLY)
        key = (struct map_key){loop->arriving, MAP_IN_STEP};
    key.name = name;
    if (name == 0 && versions_equal(key.state, last.state) && key.place == last.place)
        key.ordinal = last.ordinal + 1;
    return key;
}

bool loop_open_map(struct loop *loop, struct map_order order)
{
    struct loop_map *map = &loop->map;
    uint32_t calls = order.calls;
    bool discarded = loop_step_is_discarded(loop);
    /* In async mode workers are at the same point only before their first step, and at the end. */
    bool alone = order.alone || (loop->async.begun && loop->end == NULL);
    loop_close_map(loop);
    map->key = next_key(loop, order.name);
    if (!discarded && order.name == 0)
        map->last_unnamed = map->key;
    map->on_leader = order.on_leader;
    map->calls = calls;
    map->open = true;
    map->alone = alone || discarded || calls == 0;
    return !map->alone ||
           ((map->arena = arena_new()) != NULL &&
            (map->done.values = arena_alloc(map->arena, calls, sizeof *map->done.values)) != NULL);
}

static enum loop_action call(struct loop_map *map, uint32_t index)
{
    map->index = index;
    map->calling = true;
    map->value.size = 0;
    return LOOP_CALL;
}

static enum loop_action next_call_alone(struct loop *loop)
{
    struct loop_map *map = &loop->map;
    if (map->calling) {
        const char *copy = arena_text(map->arena, (const char *)map->value.data, map->value.size);
        loop->out_of_memory = copy == NULL;
        if (copy == NULL) {
            error_set(&loop->error, "out of memory while keeping a map's value");
            return LOOP_BROKEN;
        }
        map->done.values[map->done.values_count++] =
            (struct map_value){(const uint8_t *)copy, (uint32_t)map->value.size};
    }
    if (map->done.values_count < map->calls)
        return call(map, map->done.values_count);
    map->open = map->calling = false;
    return LOOP_MAPPED;
}

static void ask(struct loop *loop)
{
    struct loop_map *map = &loop->map;
    struct map_ask request = {.asker.ticket = ++map->ticket,
                              .key = map->key,
                              .calls = map->calls,
                              .on_leader = map->on_leader,
                              .has_value = map->calling,
                              .index = map->index,
                              .value = {map->value.data, (uint32_t)map->value.size}};
    outbox_send(&loop->outbox, TO_BROKER, 0, &(struct message){MSG_MAP_ASK, .map_ask = request});
    map->asked = true;
    map->calling = false;
}

static enum loop_action take_answer(struct loop *loop, struct message *message)
{
    struct loop_map *map = &loop->map;
    const struct map_answer *answer = &message->map_answer;
    DL_DELETE(loop->inbox, message);
    message_unref(map->answer);
    map->answer = message;
    map->asked = false;
    if (answer->verdict == MAP_RUN && answer->index < map->calls)
        return call(map, answer->index);
    if (answer->verdict == MAP_REFUSED) {
        error_set(&loop->error, "%s", answer->refusal);
        return LOOP_BROKEN;
    }
    if (answer->verdict != MAP_DONE || answer->done.values_count != map->calls)
        return loop_broken(loop, "an answer that does not fit this worker's map");
    map->done = answer->done;
    map->open = false;
    return LOOP_MAPPED;
}

enum loop_action loop_next_call(struct loop *loop)
{
    struct message *message;
    if (loop->map.alone)
        return next_call_alone(loop);
    if (!loop->map.asked)
        ask(loop);
    DL_FOREACH (loop->inbox, message) {
        if (message->type == MSG_MAP_ANSWER && message->map_answer.asker.ticket == loop->map.ticket)
            return take_answer(loop, message);
        if (message->type == MSG_END && message->end.ending != END_COMPLETE)
            return loop_take_end(loop, &message->end);
    }
    return LOOP_WAIT;
}
