/* usage.h: checks that several commands make before they begin. Each prints its own error. */
#ifndef PACE_CLI_USAGE_H
#define PACE_CLI_USAGE_H

#include "cli/gpus.h"
#include "common/proto/local.h"

/* What any command may have open at once. */
enum { BASE_DESCRIPTORS = 40 };

/* Returns the exit status. `command` may be empty. */
int wrong_usage(const char *command, const char *text);

bool has_descriptors(uint64_t count);
uint64_t descriptors_of_node(uint64_t workers, uint64_t peers);

/* These return 0, or an exit status. */
int find_gpus(const char *command, const struct options *options, struct gpus *gpus);
int check_mode(const char *command, const struct options *options);

bool is_async(const struct options *options);
bool is_bf16(const char *type);

/* WIRE_TYPES if --wire names none. */
enum wire_type wire_of(const struct options *options);

/* A setting that is no number is NaN. */
struct outer_settings outer_settings_of(const struct options *options);

#endif
