/* prometheus.h: the status in Prometheus' text format. */
#ifndef PACE_PROMETHEUS_H
#define PACE_PROMETHEUS_H

#include "common/status.h"

#define PROMETHEUS_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* The caller frees it. */
char *prometheus_text(const struct status *status);

#endif
