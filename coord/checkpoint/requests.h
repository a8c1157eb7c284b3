/* requests.h: the coordinator's side of the `paceline checkpoint` commands. */
#ifndef PACE_COORD_CHECKPOINT_REQUESTS_H
#define PACE_COORD_CHECKPOINT_REQUESTS_H

#include "coord/context.h"

/* The checkpoints that nodes must keep: the stored list, and any that a client has pinned. The
 * caller frees its saves. */
struct keep requests_keep_list(const struct coord *coord);

/* Renews a client's pin and its verification. Returns whether a new verification has begun, which
 * the brokers must be told. */
bool requests_take_leases(struct coord *coord, const struct ask_catalog *ask);

void requests_drop_pin(struct coord *coord);

/* Sends a client the committed checkpoints, and every storage's inventory. */
void requests_send_catalog(struct coord *coord, uint64_t client);

#endif
