/* fault_report.h: reports each fault as one event, with its cause, what was done about it, and its
 * cost. job/faults.h gathers the causes. */
#ifndef PACE_COORD_MONITOR_FAULT_REPORT_H
#define PACE_COORD_MONITOR_FAULT_REPORT_H

#include "coord/context.h"

/* Closes the open fault, which has cost `lost_ms` more, and reports it if its cause is known. */
void fault_report_recovery(struct coord *coord, double lost_ms);

/* In a job without steps, a fault is over once the workers run again. */
void fault_report_advance(struct coord *coord);

#endif
