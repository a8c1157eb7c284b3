/* page.h: the dashboard, as one file that needs nothing else. */
#ifndef PACE_COORD_DASHBOARD_PAGE_H
#define PACE_COORD_DASHBOARD_PAGE_H

#include "common/proto/status.h"

/* Returns the page that fetches its data from the server. */
const char *page_live(void);

/* Returns a page that has its data built in. The caller frees it. */
char *page_report(const struct status *status, const struct history *history);

#endif
