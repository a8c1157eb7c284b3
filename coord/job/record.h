/* record.h: changes to the record, which is all that a coordinator remembers across its own death.
 *
 * A change is stored only once the record has been revised. A function that says so revises it. The
 * other changes belong to a larger one, and are stored with the next revision. checkpoints.h and
 * runs.h change the record's lists. */
#ifndef PACE_COORD_JOB_RECORD_H
#define PACE_COORD_JOB_RECORD_H

#include "coord/context.h"

/* Marks the record as changed. Returns the revision that will hold the change. */
uint64_t record_revise(struct coord *coord);

/* The number of the last plan that had a recovery point, or 0. */
uint32_t record_last_plan_with_base(const struct coord *coord);

/* The step of that plan's recovery point. */
uint64_t record_last_base_step(const struct coord *coord);

/* Copies a spec into the record, without settling on it. */
void record_adopt_spec(struct coord *coord, const struct spec *spec);

/* These copy their argument, which may point into the record. They revise. */
void record_set_description(struct coord *coord, const struct description *description);
void record_set_origin(struct coord *coord, struct origin origin);

/* Revises if that is news. */
void record_set_early_end(struct coord *coord, struct early_end end);
void record_set_passes(struct coord *coord, struct passes passes);

/* Copies the reason. It is stored with the next revision. */
void record_set_ending(struct coord *coord, struct decided_end ending);

/* Settles on the record's spec for this run, so that workers with it are admitted. Revises. */
void record_settle_spec(struct coord *coord);

/* Draws the next plan number. Revises, and returns the revision. */
uint64_t record_draw_plan(struct coord *coord);

/* Makes sure that later plan numbers are above one that was found in a checkpoint. */
void record_raise_plan(struct coord *coord, uint32_t plan);

/* Skips `margin` plan numbers beyond both the record's and `plan`. Revises. */
void record_skip_plans(struct coord *coord, uint32_t plan, uint32_t margin);

/* Continues the lineage from the plan's recovery point, which invalidates every state above
 * that. */
void record_branch_lineage(struct coord *coord, const struct plan *plan);

/* Invalidates every state that workers hold. */
void record_forget_lineage(struct coord *coord);

/* Notes the step of a checkpoint that all replicas are known to have had. */
void record_set_checked_at(struct coord *coord, uint64_t step);

/* Notes whether the replicas have a history of agreeing to the bit. Revises if that is news. */
void record_set_rounds_alike(struct coord *coord, bool alike);

/* Marks every state from `step` on as not to be kept, and as to be done again. Revises. */
void record_distrust_from(struct coord *coord, uint64_t step);

/* Bars live states from being a recovery point. `step` is the first that is corrupt. */
void record_set_corrupt_from(struct coord *coord, uint64_t step);

void record_clear_corrupt_from(struct coord *coord);
void record_roll_back_to(struct coord *coord, uint64_t step);

/* Lets the database drop the oldest map. */
void record_drop_oldest_map(struct coord *coord);

/* Notes that the map with this key is no longer kept. */
void record_note_evicted_map(struct coord *coord, struct map_key key);

/* Drops all `count` stored maps, as if they had never been. */
void record_forget_maps(struct coord *coord, uint64_t count);

#endif
