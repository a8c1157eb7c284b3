/* prometheus.h: the status in Prometheus' text format. */
#ifndef PACE_COORD_DASHBOARD_PROMETHEUS_H
#define PACE_COORD_DASHBOARD_PROMETHEUS_H

#include "common/proto/status.h"

#define PROMETHEUS_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* The caller frees it. */
char *prometheus_text(const struct status *status);

#endif
