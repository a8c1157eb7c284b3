#include "coord/policy/startup_errors.h"

#include "coord/job/events.h"
#include "coord/job/kind.h"
#include "coord/job/lifecycle.h"
#include "coord/membership/nodes.h"

/* Returns one of the workers if all have had the same error, and otherwise NULL. Inside the loop it
 * takes two workers, and not in one slot: that could be a sample's fault, or a machine's. */
static const struct worker_heartbeat *find_common_error(const struct coord *coord)
{
    const struct worker_heartbeat *first = NULL;
    bool is_programs = false;
    EACH (node, &coord->membership, nodes) {
        if (node->message == NULL)
            return NULL;
        EACH (worker, node->heartbeat, workers) {
            const struct startup_error *error = &worker->startup_error;
            first = first == NULL ? worker : first;
            if (error->digest == 0 || error->digest != first->startup_error.digest ||
                worker->step > error->where.step || worker->commits > 0)
                return NULL;
            is_programs |= !error->where.in_step ||
                           (worker != first && (!error->where.in_slot ||
                                                !ranges_overlap(error->where.slots,
                                                                first->startup_error.where.slots)));
        }
    }
    return is_programs ? first : NULL;
}

void startup_errors_advance(struct coord *coord)
{
    if (job_has_ended(coord->job.outcome) || kind_has_fixed_ranks(coord) ||
        coord->job.has_stepped || !nodes_have_all_reported(coord))
        return;
    const struct worker_heartbeat *worker = find_common_error(coord);
    if (worker == NULL)
        return;
    events_emit(
        coord, EVENT_WARNING, NULL, NULL,
        "every worker had the same error before its first step was done, so none is restarted");
    lifecycle_conclude(coord, JOB_FAILED, false, worker->error);
}
