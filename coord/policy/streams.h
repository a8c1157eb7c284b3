/* streams.h: decides when a job whose workers bring their own batches has had them all. */
#ifndef PACE_COORD_POLICY_STREAMS_H
#define PACE_COORD_POLICY_STREAMS_H

#include "coord/context.h"

/* Works out whether the streams are exhausted. */
void streams_advance(struct coord *coord);

/* Names the worker that the job waits for. Returns false unless all others have run dry. */
bool streams_explain_wait(const struct coord *coord, struct strbuf *reason);

#endif
