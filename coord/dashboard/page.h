/* page.h: the dashboard, as one file that needs nothing else. */
#ifndef PACE_COORD_DASHBOARD_PAGE_H
#define PACE_COORD_DASHBOARD_PAGE_H

#include "common/proto/status.h"

/* It asks its server for what it shows. */
const char *page_live(void);

/* With all that it shows in it. The caller frees it. */
char *page_report(const struct status *status, const struct history *history);

#endif
