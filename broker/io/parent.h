/* parent.h: a node's socket to the `paceline join` that has started it. */
#ifndef PACE_BROKER_IO_PARENT_H
#define PACE_BROKER_IO_PARENT_H

#include "broker/io/main.h"

/* Updates `order` to the latest that has come. Returns whether any has. */
bool parent_take_order(struct node_order *order, bool waits);

/* Never blocks. */
void parent_tell(const struct coord_contact *contact);

#endif
