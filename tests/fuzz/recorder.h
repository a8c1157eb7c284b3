/* recorder.h: collects scenes, and writes them as seeds. Whatever happens to a state machine in
 * this process is recorded without being asked for. */
#ifndef TEST_RECORDER_H
#define TEST_RECORDER_H

#include "tests/fuzz/scene.h"

/* Begins a scene for the named target. `subject` stands for it, until another has that subject. */
void record_begin(const char *target, const void *subject);

/* Adds a cue with the message, which may be NULL. */
void record_cue(const void *subject, struct cue cue, const struct message *message);
void record_data(const void *subject, struct cue cue, struct span data);

/* Seeds the plain decoder, unless it has a message of that type and about that size. */
void record_message(const struct message *message);

/* Writes each target's seeds to a folder of its name, in the current one. */
void record_finish(void);

#endif
