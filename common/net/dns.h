/* dns.h: resolves a name on a thread of its own, so that slow DNS delays no heartbeat. */
#ifndef PACE_COMMON_NET_DNS_H
#define PACE_COMMON_NET_DNS_H

#include "common/net/address.h"

struct lookup;

/* Does nothing if `*lookup` is under way. */
void lookup_begin(struct lookup **lookup, const struct address *address);

/* Once the lookup has ended, clears `*lookup`. If the name has addresses and `*numeric` is not
 * among them, sets it to the first and returns true. */
bool lookup_has_moved(struct lookup **lookup, struct address *numeric);

/* Does not wait. */
void lookup_drop(struct lookup **lookup);

#endif
