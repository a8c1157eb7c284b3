/* Any events for the coordinator, from the caller `who`. The setup is the stored record, with the
 * job's options as its data, and then the stored maps. */
#include <string.h>
#include <utlist.h>

#include "coord/coord.h"
#include "tests/fuzz/scene.h"

struct server {
    struct coord *coord;
    struct outbox outbox;
    uint64_t now_ms;
    bool storing;
};

static void step(struct server *server, uint64_t delay_ms, struct coord_event event)
{
    struct error error;
    event.now_ms = server->now_ms += delay_ms;
    server->storing &= event.kind != COORD_STORED;
    coord_step(server->coord, &event);
    for (struct action *action; (action = outbox_take(&server->outbox)) != NULL;
         action_free(action)) {
        expect_readable(action);
        struct message *stored =
            action->kind == TO_DATABASE ? action_message(action, &error) : NULL;
        server->storing |= stored != NULL && stored->type == MSG_RECORD;
        message_unref(stored);
    }
}

static void take_cue(struct server *server, const struct cue *cue)
{
    struct coord_event event = {cue->kind % (COORD_REFUSED + 1), .message = cue_message(cue),
                                .from = cue->who, .text = "a caller was refused"};
    if ((event.kind == COORD_MESSAGE && event.message == NULL) ||
        (event.kind == COORD_STORED && !server->storing))
        event.kind = COORD_TIME;
    if (event.message != NULL) {
        span_drop(&event.message->data);
        span_drop(&event.message->rows);
    }
    step(server, cue->delay_ms, event);
    for (uint32_t i = 0; event.kind == COORD_TIME && i < cue->detail % HEARTBEATS_LIMIT; i++)
        step(server, HEARTBEAT_MS, event);
    message_unref(event.message);
}

static void play(const struct scene *scene)
{
    if (scene->setup_count == 0)
        return;
    struct server server = {.now_ms = scene->setup->delay_ms};
    struct message *stored = NULL;
    EACH (cue, scene, setup) {
        struct message *message = or_abort(cue_message(cue));
        DL_APPEND(stored, message);
    }
    struct coord_config config = {.record = &stored->record,
                                  .maps = ((struct message *)or_abort(stored))->next};
    config.shared_dir = scene->setup->detail != 0 ? "volume" : NULL;
    memcpy(&config.job, scene->setup->data.bytes, sizeof config.job);
    server.coord = coord_new(&config, &server.outbox, server.now_ms);
    messages_clear(&stored);
    EACH (cue, scene, cues)
        take_cue(&server, cue);
    coord_free(server.coord);
    outbox_clear(&server.outbox);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return scene_play(data, size, play);
}
