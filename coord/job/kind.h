/* kind.h: what kind of job this is, as named properties.
 *
 * A job runs sync steps or uses parameter servers. Modules below plan/ ask for the property that
 * they depend on. The decisions that differ between the two are in plan/mode.h. */
#ifndef PACE_COORD_JOB_KIND_H
#define PACE_COORD_JOB_KIND_H

#include "coord/context.h"

struct job_kind {
    /* The mode as specs, heartbeat replies and the status name it. Decide nothing by this. */
    bool async;
    /* Servers hold the state. No worker's death loses it, any admitted worker can get it, and only
     * a worker can save it. Otherwise each worker holds a replica. */
    bool state_on_servers;
    /* The plan assigns slots, and their holders wait for each other at every step. Otherwise every
     * admitted worker trains at its own pace. */
    bool lockstep;
    /* Steps complete in the order of their numbers, so they can be repeated as they were. */
    bool ordered_steps;
    /* How many steps later than its own number a gradient may still enter the state. */
    uint64_t commit_window;
};

/* A job keeps its kind until its nodes end, even if its coordinator is restarted with another. */
const struct job_kind *kind_of_job(const struct coord *coord);

/* 0 unless the job has local steps. It keeps them likewise. */
uint32_t kind_local_steps(const struct coord *coord);

/* Whether the workers use a group or MASTER_PORT, and no step loop. That shows only as they run,
 * under either kind. Such a job's plans have no recovery point; see membership/generation.h. */
bool kind_has_fixed_ranks(const struct coord *coord);

/* --exact comes too late for running workers that merge their slots. */
bool kind_is_exact(const struct coord *coord);

#endif
