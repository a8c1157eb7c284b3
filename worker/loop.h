/* loop.h: the worker's side of the step protocol, as a state machine.
 *
 * The broker's messages are commands, which are obeyed strictly in order. So the broker knows the
 * state on which each will be carried out, and never waits for an answer. The driver adds messages
 * to `inbox`, asks what to do next, and sends what appears in `outbox`. */
#ifndef PACE_LOOP_H
#define PACE_LOOP_H

#include "common/outbox.h"
#include "worker/contribution.h"
#include "worker/state.h"

enum loop_phase {
    PHASE_BETWEEN, /* No step is open. */
    PHASE_INNER,   /* Slots are being computed, or the result is awaited. */
    PHASE_APPLY,   /* The caller is applying `totals`. */
};

enum loop_turn {
    TURN_WAIT,   /* For another message. */
    TURN_SAVE,   /* Answer with loop_save(). */
    TURN_LOAD,   /* Take `incoming`, and answer with loop_loaded(). */
    TURN_STEP,   /* The step after `progress.state` has begun. */
    TURN_SLOT,   /* Compute `slot` into the accumulator. */
    TURN_RESULT, /* Apply `totals`. */
    TURN_CALL,   /* Run the call `map.index`, and give it a value. */
    TURN_MAPPED, /* See `map.done`. */
    TURN_GONE,   /* The worker has departed. */
    TURN_END,    /* See `end`. */
    TURN_BROKEN, /* See `error`. */
};

/* The latest map; see common/map.h. */
struct loop_map {
    struct map_key key;
    uint32_t calls, index;
    uint64_t ticket;
    bool open, calling, asked;
    bool alone;         /* Nobody shares it. */
    struct bytes value; /* Of the current call. */
    struct mapped done;
    struct message *answer; /* Holds the values, */
    struct arena *arena;    /* or this does. */
};

struct loop {
    struct message *inbox;
    struct outbox outbox;
    struct layout layout;
    struct accumulator accumulator;
    struct incoming incoming;
    struct pool pool, share_pool;

    enum loop_phase phase;
    struct progress progress;
    struct assign assign;
    struct contribution *parts; /* Of this step, in the order of their slots. */
    uint32_t slot;
    bool replaying;
    struct totals totals;
    struct state_name arriving; /* The state that `totals` or `incoming` leads to. */
    bool loading;
    bool counted; /* `totals` hold a contribution of this worker. */
    bool away, dry, departing;
    struct stop stop;
    bool unfinished; /* It left in a step, which is offered again. */
    struct span beacon;
    uint64_t not_finite; /* Slots so far. */
    struct loop_map map;
    const struct end *end;
    bool out_of_memory;
    struct error error;
};

/* Borrows the spec. False without memory. Call loop_clear() either way. */
bool loop_init(struct loop *loop, const struct spec *spec, bool shared_memory);
void loop_clear(struct loop *loop);

/* Not in PHASE_INNER. Takes the last result as applied. */
enum loop_turn loop_next_step(struct loop *loop);

/* In PHASE_INNER. Takes the last slot as computed. */
enum loop_turn loop_next_slot(struct loop *loop);

/* After TURN_SAVE: copies the share that was asked for, or makes a digest of the state. */
bool loop_save(struct loop *loop, struct state *state);

void loop_loaded(struct loop *loop);

/* The inner loop has ended without a result, because the state is about to be replaced. */
static inline bool loop_step_is_discarded(const struct loop *loop)
{
    return loop->phase == PHASE_APPLY && loop->totals.data.buffer == NULL;
}

/* Until the next loop_next_step(). `applied` says what has become of a result that is held. */
void loop_leave(struct loop *loop, bool applied);

/* Not in PHASE_INNER. From now on the worker only follows. */
void loop_run_dry(struct loop *loop);

/* Asks for the job to end once the open step, if any, is done. */
void loop_stop(struct loop *loop);

/* Leaves for good. loop_next_farewell() then stays only as long as the state has to be saved. */
void loop_depart(struct loop *loop);
enum loop_turn loop_next_farewell(struct loop *loop);

/* For loop_map.c. The first says that the broker sent `what`, and returns TURN_BROKEN. */
enum loop_turn loop_broken(struct loop *loop, const char *what);
enum loop_turn loop_take_end(struct loop *loop, const struct end *end);

/* loop_map.c. Not in PHASE_INNER. False without memory. */
bool loop_open_map(struct loop *loop, uint32_t calls, bool alone);

/* While a map is open. Takes `map.value` as the last call's. */
enum loop_turn loop_next_call(struct loop *loop);

/* Drops the values, and gives the map up if it is open. */
void loop_close_map(struct loop *loop);

#endif
