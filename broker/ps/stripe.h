/* stripe.h: the optimizer's update of one stripe, and the tracking of its changed sparse rows.
 * common/tensor/stripes.h has the layout. */
#ifndef PACE_BROKER_PS_STRIPE_H
#define PACE_BROKER_PS_STRIPE_H

#include "common/proto/ps.h"

/* Counts the update, and applies it to the dense segments. `gradient` is the stripe's slice. */
void stripe_update(const struct striping *striping, uint32_t stripe, uint8_t *bytes,
                   const struct update *update, const uint8_t *gradient);

/* Applies the same update to the sparse rows, as commit `number`. Call it after stripe_update().
 * Rows whose entry in `stripes` is NULL are skipped. */
void stripes_update_rows(const struct striping *striping, uint8_t *const stripes[STRIPES],
                         const struct update *update, struct span rows, uint64_t number);

/* Writes a record for each row that a commit after `since` has changed, unless `out` is NULL.
 * Returns their size. */
size_t stripe_changes(const struct striping *striping, uint32_t stripe, const uint8_t *bytes,
                      uint64_t since, uint8_t *out);

#endif
