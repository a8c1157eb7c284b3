/* donor.h: giving results, copies of the state and shares of checkpoints to those who are behind.
 */
#ifndef PACE_REPLICA_DONOR_H
#define PACE_REPLICA_DONOR_H

#include "broker/context.h"

void state_copy_clear(struct state_copy *copy);
void donor_keep(struct broker *broker, struct state_version name, struct span snapshot);
bool donor_order_copy(struct broker *broker, uint64_t from_step); /* False if nobody here can. */
struct blob donor_find(struct broker *broker, const struct fetch *fetch);

void donor_advance(struct broker *broker);

/* Takes a DONATION or a NO_SNAPSHOT that is for a joiner. */
void donor_on_snapshot(struct broker *broker, struct worker *worker, const struct message *message);

void donor_on_session_close(struct broker *broker, const struct worker *worker);
const char *donor_problem(const struct broker *broker); /* Why it makes no copy, or NULL. */

#endif
