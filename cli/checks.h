/* checks.h: the lines that `paceline doctor` prints, and its checks of this machine. */
#ifndef PACE_CLI_CHECKS_H
#define PACE_CLI_CHECKS_H

#include "cli/options.h"

/* Each line starts with one of these. */
#define FINDING_OK "  ok       "
#define FINDING_NOTE "  note     "
#define FINDING_PROBLEM "  PROBLEM  "

struct checks {
    unsigned problems;
};

void checks_add(struct checks *checks, const char *verdict, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Prints lines that another process has made. */
void checks_pass_on(struct checks *checks, const char *lines);

/* Call it before any thread starts. */
void checks_on_machine(struct checks *checks, const struct options *options);

#endif
