/* manifests.h: ordering the manifests of copies that have been written.
 *
 * Every copy of a manifest has the same bytes, though a resume may change the job's length and
 * description. So only the first ones are made from the record, and later ones from one of those.
 */
#ifndef PACE_COORD_CHECKPOINT_MANIFESTS_H
#define PACE_COORD_CHECKPOINT_MANIFESTS_H

#include "coord/context.h"

/* Each storage gets one order in a pass. */
void manifests_order(struct coord *coord, const struct checkpoint *checkpoint);

/* Passes a manifest that a node has read on to the storages that wait for it. */
void manifests_on_read(struct coord *coord, const struct manifest_info *manifest);

#endif
