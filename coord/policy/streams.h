/* streams.h: decides when a job whose workers bring their own batches has had them all, and when
 * it must wait for a rank. */
#ifndef PACE_COORD_POLICY_STREAMS_H
#define PACE_COORD_POLICY_STREAMS_H

#include "coord/context.h"

/* Works out whether the streams are exhausted. A job that cannot have all their batches is stopped,
 * and fails once it has saved. */
void streams_advance(struct coord *coord);

/* Returns false while the next plan must wait for a rank. It may instead make that plan a pause. */
bool streams_weigh(struct coord *coord, struct recovery_point *base);

/* For a job whose workers have gone: whether their programs have ended it. */
bool streams_have_been_left(const struct coord *coord);

/* For such a job: why it must fail, or NULL. The caller frees the text. */
char *streams_explain_loss(const struct coord *coord);

/* Names the worker that the job waits for. Returns false unless all others have run dry. */
bool streams_explain_wait(const struct coord *coord, struct strbuf *reason);

#endif
