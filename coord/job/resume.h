/* resume.h: resuming from a checkpoint, and --resume-from. That flag is obeyed once, however often
 * the command is repeated. */
#ifndef PACE_COORD_JOB_RESUME_H
#define PACE_COORD_JOB_RESUME_H

#include "coord/context.h"
#include "coord/job/differences.h"

/* The step of --resume-from if it has yet to be obeyed, or 0. */
uint64_t resume_pending_step(const struct coord *coord);

/* The job that a start would go on with, from the record or from a manifest. */
struct earlier_job {
    struct spec spec;
    struct description description;
    struct origin origin;
    struct early_end early_end;
    uint64_t step; /* Of its newest checkpoint. */
    struct passes passes;
};

/* Whether such workers are the same job, or may go on with it all the same. */
bool resume_is_possible(const struct coord *coord, const struct earlier_job *earlier,
                        const struct applicant *applicant, struct report *why_not);

/* Records the applicant's description, and what lasts of the earlier job. Both may borrow from the
 * record. */
void resume_take_over(struct coord *coord, const struct earlier_job *earlier,
                      const struct applicant *applicant);

/* Whether --accept-changes is given, or the job is a fork that has saved nothing of its own. */
bool resume_accepts_changes(const struct coord *coord);

/* Takes in the end that a node recorded in its exit save, while no coordinator was there. */
void resume_on_exit_save(struct coord *coord, struct early_end end);

/* Whether the newest checkpoint is the one at which the job has ended early. */
bool resume_has_ended(const struct coord *coord);

/* Has the next plan go back to the checkpoint of this step. */
void resume_begin(struct coord *coord, uint64_t step);

/* Notes that a plan has gone back. The later steps are given up on purpose, and so are not lost
 * work. */
void resume_complete(struct coord *coord);

/* Learns from a manifest that the flag has been obeyed. The database that knew so may be gone, as
 * under Slurm, while the flag is still given. */
void resume_on_manifest(struct coord *coord, const struct manifest_info *manifest);

#endif
