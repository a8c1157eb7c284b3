/* views.h: the JSON that commands print and the dashboard reads. */
#ifndef PACE_VIEWS_H
#define PACE_VIEWS_H

#include "common/json.h"
#include "common/status.h"

json_t *view_status(const struct status *status);
json_t *view_event(const struct event *event);
json_t *view_history(const struct history *history);

/* Takes `json`. It is one line of printable ASCII, which the caller frees. */
char *view_text(json_t *json);

#endif
