/* saver.h: saving the servers' state when workers or nodes leave. Only a worker can put that state
 * into the program's form, so the last one saves it, or is started again to do so. */
#ifndef PACE_BROKER_PS_SAVER_H
#define PACE_BROKER_PS_SAVER_H

#include "broker/context.h"

/* Ends a leaving worker's wait for a state to save. */
void saver_release(struct broker *broker, struct worker *worker);

/* These are `answer_leaver` and `order_exit_save` of struct mode_ops. */
void saver_answer_leaver(struct broker *broker, struct worker *worker);
bool saver_order_exit_save(struct broker *broker, struct worker *worker);

void saver_advance(struct broker *broker);

#endif
