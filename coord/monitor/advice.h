/* advice.h: the setting that would help a job which waits for its network. */
#ifndef PACE_COORD_MONITOR_ADVICE_H
#define PACE_COORD_MONITOR_ADVICE_H

#include "coord/context.h"

/* `traffic` is that of the node with the slowest link, and `share` the part of the time that the
 * workers wait. */
struct strbuf advice_for_network(const struct coord *coord, const struct traffic *traffic,
                                 double share);

#endif
