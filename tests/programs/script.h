/* script.h: how a test steers the programs in this folder. Each setting is a variable TEST_NAME,
 * and files in the folder TEST_DIR carry signals in both directions. */
#ifndef TEST_SCRIPT_H
#define TEST_SCRIPT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

uint64_t setting(const char *name, uint64_t otherwise);

/* Whether TEST_NAME is "WORKER,...:NUMBER", or "*:NUMBER", for this worker. */
bool cue(const char *name, uint64_t number);

/* Makes the file NAME-WORKER. False if an earlier start of this worker has made it. */
bool first_time(const char *name);

/* Whether TEST_NAME is `value`. */
bool setting_is(const char *name, const char *value);

bool file_exists(const char *name);

/* Waits for the file NAME. */
void await_file(const char *name);

/* The file NAME has a signal's number and a process id on each line. */
void send_signals(const char *name);

/* Once: makes held-WORKER and waits for the file "release". The second, on the cue HOLD. */
void hold(void);
void hold_on_cue(uint64_t number);

/* Takes a while for as long as the file "slow" exists, so that the job outlasts the test's steps.
 * On the cue STRAGGLE, ten times as long, or STRAGGLE_TIMES, until there is a file "recovered". */
void dawdle(void);

/* Dawdling doubles each time that the steps left have halved, so that a short job can last long. */
void dawdle_by_progress(uint64_t step, uint64_t total_steps);

/* Opens final-WORKER for writing. */
FILE *open_final(void);

/* Opens log-WORKER for appending. */
FILE *open_log(void);

/* Opens NAME-WORKER for reading. NULL if there is none. */
FILE *open_to_read(const char *name);

#endif
