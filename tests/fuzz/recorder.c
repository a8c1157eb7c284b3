/* The linker sends calls of each function F to __wrap_F, and those of __real_F to F. */
#include "tests/fuzz/recorder.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

#include "common/os/folder.h"
#include "tests/sim/sim.h"

#define WRAPPED(function) extern __typeof__(function) __real_##function, __wrap_##function

WRAPPED(coord_new);
WRAPPED(coord_step);
WRAPPED(broker_new);
WRAPPED(broker_step);
WRAPPED(store_new);
WRAPPED(store_handle);
WRAPPED(trainer_handle);

/* Longer scenes play too slowly. Processes that start late show the rest of a job. */
enum { MAX_CUES = 250 };

struct take {
    const char *target;
    const void *subject;
    struct scene scene;
    struct arena *arena;
    uint64_t now_ms;
    struct take *next;
};

static struct take *takes; /* Newest first. */

static void write_seed(const char *target, struct bytes bytes)
{
    static unsigned seeds;
    mkdir(target, 0777);
    FILE *file = fopen(path_format("%s/seed-%d-%u", target, getpid(), ++seeds).text, "w");
    expect(file != NULL && fwrite(bytes.data, bytes.size, 1, file) == 1 && fclose(file) == 0,
           "a seed can be written");
}

void record_message(const struct message *message)
{
    static uint64_t sizes_seen[MSG_COUNT];
    struct bytes bytes = {0};
    message_encode(message, &bytes);
    uint64_t size_class = (uint64_t)1 << __builtin_clzll(bytes.size);
    if ((sizes_seen[message->type] & size_class) == 0)
        write_seed("message", bytes);
    sizes_seen[message->type] |= size_class;
    free(bytes.data);
}

void record_begin(const char *target, const void *subject)
{
    struct take *take = xcalloc(1, sizeof *take);
    *take = (struct take){target, subject, .arena = or_abort(arena_new())};
    LL_PREPEND(takes, take);
}

static struct take *take_of(const void *subject)
{
    struct take *take;
    LL_SEARCH_SCALAR(takes, take, subject, subject);
    return or_abort(take);
}

static struct cue with_message(struct take *take, struct cue cue, const struct message *message)
{
    if (message == NULL)
        return cue;
    record_message(message);
    cue_set_message(&cue, message, take->arena);
    cue.data = bulk_of(message->data, take->arena);
    cue.rows = bulk_of(message->rows, take->arena);
    return cue;
}

static void record_setup(const void *subject, struct cue cue, const struct message *message)
{
    struct take *take = take_of(subject);
    *APPEND(&take->scene, setup) = with_message(take, cue, message);
}

void record_cue(const void *subject, struct cue cue, const struct message *message)
{
    struct take *take = take_of(subject);
    if (take->scene.cues_count < MAX_CUES)
        *APPEND(&take->scene, cues) = with_message(take, cue, message);
}

void record_data(const void *subject, struct cue cue, struct span data)
{
    cue.data = bulk_of(data, take_of(subject)->arena);
    record_cue(subject, cue, NULL);
}

void record_finish(void)
{
    while (takes != NULL) {
        struct take *take = takes;
        struct bytes bytes = {0};
        takes = take->next;
        codec_write(&scene_schema, &take->scene, &bytes);
        write_seed(take->target, bytes);
        free(bytes.data);
        free(take->scene.setup);
        free(take->scene.cues);
        arena_free(take->arena);
        free(take);
    }
}

/* The time since the last call. */
static uint32_t delay_until(const void *subject, uint64_t now_ms)
{
    struct take *take = take_of(subject);
    uint32_t delay_ms = now_ms - take->now_ms;
    take->now_ms = now_ms;
    return delay_ms;
}

struct coord *__wrap_coord_new(const struct coord_config *config, struct outbox *outbox,
                               uint64_t now_ms)
{
    struct coord *coord = __real_coord_new(config, outbox, now_ms);
    struct buffer options = {.bytes = (uint8_t *)&config->job};
    const struct message *map;
    record_begin("coord", coord);
    record_setup(
        coord,
        (struct cue){.detail = config->shared_dir != NULL, .delay_ms = delay_until(coord, now_ms)},
        &(struct message){MSG_RECORD, .record = *config->record,
                          .data = {&options, 0, sizeof config->job}});
    DL_FOREACH (config->maps, map)
        record_setup(coord, (struct cue){0}, map);
    return coord;
}

uint64_t __wrap_coord_step(struct coord *coord, const struct coord_event *event)
{
    record_cue(coord,
               (struct cue){event->kind, .delay_ms = delay_until(coord, event->now_ms),
                            .who = event->from},
               event->message);
    return __real_coord_step(coord, event);
}

struct broker *__wrap_broker_new(const struct broker_config *config, struct outbox *outbox)
{
    struct broker *broker = __real_broker_new(config, outbox);
    record_begin("broker", broker);
    record_setup(broker, (struct cue){.detail = config->workers, .who = config->incarnation}, NULL);
    return broker;
}

uint64_t __wrap_broker_step(struct broker *broker, const struct broker_event *event)
{
    record_cue(broker,
               (struct cue){event->kind, event->exit, delay_until(broker, event->now_ms),
                            event->kind >= ON_SERVICE_MESSAGE
                                ? event->storage
                                : worker_channel(event->worker, event->role)},
               event->message);
    return __real_broker_step(broker, event);
}

struct store *__wrap_store_new(struct disk *disk, enum storage_kind kind, char *const *folders,
                               struct pool *pool, struct outbox *outbox)
{
    struct store *store = __real_store_new(disk, kind, folders, pool, outbox);
    record_begin("store", store);
    return store;
}

void __wrap_store_handle(struct store *store, const struct message *request)
{
    record_cue(store, (struct cue){STORE_REQUEST}, request);
    __real_store_handle(store, request);
}

/* A loop's messages are put straight into its inbox, so they are taken from the simulator. */
void __wrap_trainer_handle(struct sim *sim, struct sim_event *event)
{
    if (event->kind == SIM_WORKER_START) {
        record_begin("loop", event->worker);
        record_setup(event->worker,
                     (struct cue){.detail = sim->map_every, .who = event->worker->node->has_gpus},
                     &(struct message){MSG_APPLICANT, .applicant.spec = sim->spec});
    }
    if (event->kind == SIM_WORKER_MESSAGE)
        record_cue(event->worker, (struct cue){LOOP_MESSAGE}, event->message);
    __real_trainer_handle(sim, event);
}
