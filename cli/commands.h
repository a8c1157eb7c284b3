/* commands.h: the commands of the `paceline` program. Each returns its exit status. */
#ifndef PACE_CLI_COMMANDS_H
#define PACE_CLI_COMMANDS_H

#include "cli/gpus.h"

int run_cluster(const struct options *options, const struct gpus *gpus);
int command_coord(const struct options *options);
int command_node(const struct options *options);
int command_join(const struct options *given);
int command_status(const struct options *options);
int command_events(const struct options *options);
int command_logs(const struct options *options);
int command_stack(const struct options *options);
int command_report(const struct options *options);
int command_trace(const struct options *options);
int command_stop(const struct options *options);
int command_drain(const struct options *options);
int command_save(const struct options *options);
int command_list(const struct options *options);
int command_verify(const struct options *options);
int command_export(const struct options *options);
int command_doctor(const struct options *options);
int command_ping(const struct options *options);
int command_keygen(const struct options *options);

#endif
