/* placements.h: where the record says that a checkpoint's copies are.
 *
 * That tells a copy that is lost from one that never existed, and a share that is damaged
 * everywhere from one whose other node has yet to join. */
#ifndef PACE_COORD_CHECKPOINT_PLACEMENTS_H
#define PACE_COORD_CHECKPOINT_PLACEMENTS_H

#include "coord/context.h"

/* Brings a committed checkpoint's placements up to date with the copy index. */
void placements_update(struct coord *coord, struct checkpoint *checkpoint);

/* Whether every placement has been searched, and some share has no copy at all. */
bool placements_lack_a_share(const struct coord *coord, const struct checkpoint *checkpoint);

/* Marks a checkpoint as gone while a share is `absent`, so that a new one is saved. A job without a
 * live state waits for the share instead. */
void placements_note_absence(struct coord *coord, struct checkpoint *checkpoint, bool absent);

/* Emits events about copies that have been lost, and about the end of their repair. */
void placements_report_losses(struct coord *coord, struct checkpoint *checkpoint, bool repairing,
                              bool whole);

/* Says where a share without an intact copy was last seen. Returns false if it is damaged wherever
 * it may be, so that waiting is of no use. */
bool placements_explain_absence(const struct coord *coord, const struct checkpoint *checkpoint,
                                uint32_t share, struct strbuf *reason);

#endif
