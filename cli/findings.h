/* findings.h: the lines that `paceline doctor` prints, and its checks of this machine. */
#ifndef PACE_FINDINGS_H
#define PACE_FINDINGS_H

#include "cli/options.h"

/* Each line starts with one of these. */
#define FINDING_OK "  ok       "
#define FINDING_NOTE "  note     "
#define FINDING_PROBLEM "  PROBLEM  "

struct findings {
    unsigned problems;
};

void findings_add(struct findings *findings, const char *verdict, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Prints lines that another process has made. */
void findings_pass_on(struct findings *findings, const char *lines);

/* Call it before any thread starts. */
void findings_on_machine(struct findings *findings, const struct options *options);

#endif
