/* scene.h: a fuzzer's input, as a list of things that happen to the code under test. */
#ifndef TEST_SCENE_H
#define TEST_SCENE_H

#include "common/proto/outbox.h"
#include "common/util/xalloc.h"

/* Data that comes with a message. Only its start is spelt out, so that a scene stays short. */
struct bulk {
    bool present;
    uint32_t offset; /* In its buffer. */
    const uint8_t *bytes;
    uint32_t bytes_count;
    uint32_t zeros; /* After the bytes. */
};

/* Each target says what `kind`, `who` and `detail` mean to it. */
struct cue {
    uint32_t kind, detail, delay_ms;
    uint64_t who;
    const uint8_t *message; /* Encoded. */
    uint32_t message_count;
    struct bulk data, rows;
};

struct scene {
    struct cue *setup; /* What no peer has a say in. It is never mutated. */
    uint32_t setup_count;
    struct cue *cues;
    uint32_t cues_count;
};

extern const struct schema cue_schema, scene_schema;

/* The kinds of cue, for targets that have no kinds of event. */
enum { CHANNEL_WRITE, CHANNEL_LEND, CHANNEL_RELEASE, CHANNEL_CUES };
enum { LOOP_MESSAGE, LOOP_LEAVE, LOOP_MAP, LOOP_CUES };
enum { STORE_REQUEST, STORE_RESTART, STORE_FILL, STORE_ROT, STORE_CUES };

/* A cue of time is followed by `detail` heartbeats, up to enough for the longest deadline. */
enum { HEARTBEATS_LIMIT = 320 };

/* Reads the input as a scene, if it is one, and plays it. Returns what libFuzzer expects. */
int scene_play(const uint8_t *data, size_t size, void (*play)(const struct scene *scene));

/* Holds a reference. It ends where its allocation does, so that the sanitizer sees any overrun. */
struct span bulk_span(const struct bulk *bulk);

/* With its data and rows. NULL if it has none that can be decoded. */
struct message *cue_message(const struct cue *cue);

/* These copy into the arena. */
struct bulk bulk_of(struct span span, struct arena *arena);
void cue_set_message(struct cue *cue, const struct message *message, struct arena *arena);

/* Aborts unless the receiver could read the action's message and spans. */
void expect_readable(const struct action *action);
void expect_all_readable(struct outbox *outbox); /* Empties it. */

/* Aborts unless it holds, which makes the input a finding. */
void expect(bool holds, const char *what);

#endif
