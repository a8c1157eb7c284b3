/* solo.h: stands in for the broker when a program is started on its own. Its one contribution
 * covers every slot, and so is the result. */
#ifndef PACE_SOLO_H
#define PACE_SOLO_H

#include "worker/loop.h"

/* Zeroed at first. */
struct solo {
    bool started, stopping;
    struct state_name state;
    uint32_t crew; /* On a GPU it is a crew of one. */
};

/* Answers what is in the loop's outbox. False without memory. */
bool solo_answer(struct solo *solo, struct loop *loop, struct error *error);

#endif
