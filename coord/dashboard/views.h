/* views.h: the JSON that commands print and the dashboard reads. */
#ifndef PACE_COORD_DASHBOARD_VIEWS_H
#define PACE_COORD_DASHBOARD_VIEWS_H

#include "common/proto/status.h"
#include "common/util/json.h"

json_t *view_status(const struct status *status);
json_t *view_event(const struct event *event);
json_t *view_history(const struct history *history);

/* Takes `json`. It is one line of printable ASCII, which the caller frees. */
char *view_text(json_t *json);

#endif
