/* progress.h: how far the job has come. The head is the number of complete steps. The furthest
 * steps are remembered apart from it, to tell whether a stop loses work. */
#ifndef PACE_COORD_JOB_PROGRESS_H
#define PACE_COORD_JOB_PROGRESS_H

#include "coord/context.h"

/* What a heartbeat has changed. */
struct progress_news {
    bool is_current; /* The node runs the last plan that had a recovery point. */
    bool head_moved, has_loss;
    bool has_more_steps; /* progress_steps() has risen. */
};

struct progress_news progress_on_heartbeat(struct coord *coord, const struct heartbeat *heartbeat);

/* The head, or with local steps the most that a node has done. */
uint64_t progress_steps(const struct coord *coord);

/* The step at which the job finishes, as far as that is known. */
uint64_t progress_total_steps(const struct coord *coord);

/* Raises the furthest steps to the head, and notes when the job has recovered from going back. */
void progress_track_furthest(struct coord *coord);

/* Puts the head at a checkpoint that was found before the job started. */
void progress_start_from(struct coord *coord, uint64_t step);

/* Takes the head that the last coordinator of this run had stored. */
void progress_restore(struct coord *coord, const struct status *stored);

/* The head, or the last coordinator's if that is further and no plan has gone back yet. */
uint64_t progress_reached(const struct coord *coord);

/* Whether a new plan puts the head at its recovery point. */
bool progress_follows_plan(const struct coord *coord, const struct plan *plan);

/* Whether a new plan loads a checkpoint, or gives up more than the step that was under way. */
bool progress_is_set_back(const struct coord *coord, const struct plan *plan);

/* Moves the head to the recovery point of a new plan. `is_live` says that workers or servers hold
 * that state, and `rolls_back` that the later ones are corrupt. */
void progress_on_plan(struct coord *coord, const struct plan *plan, bool is_live, bool rolls_back);

#endif
