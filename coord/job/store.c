#include "coord/job/store.h"

#include <stdlib.h>

#include "common/util/assert.h"
#include "common/util/xalloc.h"
#include "coord/job/checkpoints.h"

/* A start that is refused, or fails before it has done a step, must not change what is known of the
 * job. */
static void keep_former(struct coord *coord, struct record *record)
{
    const struct record *former = &coord->job.former.record;
    if (coord->job.has_stepped || checkpoints_saved_step(coord) != former->status.checkpoint.step) {
        arena_free(coord->job.former.arena);
        coord->job.former = (struct former_record){0};
    }
    if (coord->job.former.arena == NULL || (coord->job.trained && coord->job.outcome != JOB_FAILED))
        return;
    record->status = former->status;
    record->shared_dir = former->shared_dir;
    record->one_machine = former->one_machine;
    record->threads = former->threads;
    if (coord->job.outcome == JOB_FAILED) {
        record->spec = former->spec;
        record->passes = former->passes;
        record->description = former->description;
        record->early_end = former->early_end;
        record->resumed_from = former->resumed_from;
    }
}

bool store_is_current(const struct coord *coord)
{
    return coord->store.stored.revision == coord->job.record.revision;
}

bool store_is_stuck(const struct coord *coord)
{
    return coord->store.database_problem != NULL ||
           (coord->store.in_flight && coord->now_ms > coord->store.sent_at_ms + RENEW_MS);
}

bool store_is_due(const struct coord *coord)
{
    return !coord->store.in_flight && !store_is_current(coord);
}

void store_send(struct coord *coord, const struct status *status, struct member *members,
                uint32_t members_count)
{
    struct record record = coord->job.record;
    ASSERT(!coord->store.in_flight && coord->store.stored.revision < record.revision);
    for (uint32_t i = 1; i < record.checkpoints_count; i++)
        ASSERT(record.checkpoints[i - 1].id.state.step < record.checkpoints[i].id.state.step);
    record.status = *status;
    record.members = members;
    record.members_count = members_count;
    keep_former(coord, &record);
    context_send(coord, TO_DATABASE, 0, (struct message){MSG_RECORD, .record = record});
    coord->store.storing =
        (struct stored){record.revision, coord->job.spec_digest, {.run_id = record.run_id}};
    EACH (checkpoint, &record, checkpoints)
        *APPEND(&coord->store.storing.keep, saves) = checkpoint->id;
    coord->store.in_flight = true;
    coord->store.sent_at_ms = coord->now_ms;
}

bool store_confirm(struct coord *coord)
{
    bool news = coord->store.storing.spec_digest != coord->store.stored.spec_digest ||
                codec_digest(&keep_schema, &coord->store.storing.keep) !=
                    codec_digest(&keep_schema, &coord->store.stored.keep);
    free(coord->store.stored.keep.saves);
    coord->store.stored = coord->store.storing;
    coord->store.storing = (struct stored){0};
    coord->store.in_flight = false;
    return news;
}

void store_set_problem(struct coord *coord, const char *problem)
{
    free(coord->store.database_problem);
    coord->store.database_problem = problem == NULL ? NULL : xformat("%s", problem);
    context_request_reconcile(coord);
}

void store_clear(struct record_store *store)
{
    free(store->stored.keep.saves);
    free(store->storing.keep.saves);
    free(store->database_problem);
}
