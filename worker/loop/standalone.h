/* standalone.h: stands in for the broker when a program is started on its own. Its one contribution
 * covers every slot, and so is the result. */
#ifndef PACE_WORKER_LOOP_STANDALONE_H
#define PACE_WORKER_LOOP_STANDALONE_H

#include "worker/loop/loop.h"

/* Zeroed at first. */
struct standalone {
    bool exact;
    bool started, stopping, thawed;
    struct state_version state;
    uint64_t length;    /* As in a LENGTH, or 0. */
    uint32_t nccl_comm; /* On a GPU, the number of its NCCL communicator, which has one rank. */
};

/* Answers what is in the loop's outbox. False without memory. */
bool standalone_answer(struct standalone *standalone, struct loop *loop, struct error *error);

#endif
