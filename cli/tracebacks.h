/* tracebacks.h: showing a Python traceback once when several workers print the same one.
 *
 * A worker's lines are held from the start of a traceback to its exception, which follows at once.
 * Each worker's log still has them all. */
#ifndef PACE_CLI_TRACEBACKS_H
#define PACE_CLI_TRACEBACKS_H

#include "common/util/codec.h"

enum { REMEMBERED_TEXTS = 256 };

/* One worker's latest traceback. */
struct traceback {
    uint64_t worker; /* A hash of its name. */
    struct bytes held;
    uint64_t held_since_ms;
    uint64_t digest;    /* Of its lines so far. */
    uint32_t following; /* How many more lines may belong to the exception's message. */
};

/* Zeroed when empty, but for the first two members. */
struct tracebacks {
    void (*show)(void *context, const char *text, size_t size);
    void *context;
    struct traceback *items;
    uint32_t items_count;
    struct shown_text {
        uint64_t digest, worker, at_ms;
    } shown[REMEMBERED_TEXTS];
    uint32_t next_shown;
};

/* Takes a line of standard error, and shows it now, later or never. */
void tracebacks_take(struct tracebacks *tracebacks, const char *line, size_t size, uint64_t now_ms);

/* Shows what has been held for too long. At NEVER, it shows all and frees the memory. */
void tracebacks_advance(struct tracebacks *tracebacks, uint64_t now_ms);

#endif
