/* resume.h: resuming from a checkpoint, and --resume-from. That flag is obeyed once, however often
 * the command is repeated. */
#ifndef PACE_COORD_JOB_RESUME_H
#define PACE_COORD_JOB_RESUME_H

#include "coord/context.h"

/* The step of --resume-from if it has yet to be obeyed, or 0. */
uint64_t resume_pending_step(const struct coord *coord);

/* Whether workers with `spec` can go on from that step of a job whose spec was `job`. */
bool resume_is_possible(const struct coord *coord, const struct spec *job, const struct spec *spec,
                        uint64_t step, struct error *error);

/* Has the next plan go back to the checkpoint of this step. */
void resume_begin(struct coord *coord, uint64_t step);

/* Notes that a plan has gone back. The later steps are given up on purpose, and so are not lost
 * work. */
void resume_complete(struct coord *coord);

/* Learns from a manifest that the flag has been obeyed. The database that knew so may be gone, as
 * under Slurm, while the flag is still given. */
void resume_on_manifest(struct coord *coord, const struct manifest_info *manifest);

#endif
