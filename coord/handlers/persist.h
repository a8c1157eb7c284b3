/* persist.h: gathers what the record needs from other modules when it is stored: the status, and
 * the nodes that a restarted coordinator must wait for. */
#ifndef PACE_COORD_HANDLERS_PERSIST_H
#define PACE_COORD_HANDLERS_PERSIST_H

#include "coord/context.h"

/* Sends the record to the database, if it has changed and none is in flight. */
void persist_if_changed(struct coord *coord);

/* In a place, revises a record that has not been stored for a while. That shows nodes which cannot
 * hear this coordinator that it lives, and shows the coordinator if it has been deposed. */
void persist_renew_term(struct coord *coord);

/* Announces what had to wait until the record in flight was durable. */
void persist_on_stored(struct coord *coord);

#endif
