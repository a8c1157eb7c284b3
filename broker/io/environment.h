/* environment.h: a worker's environment variables: Paceline's own, and those that torchrun and
 * Paddle's launcher would set. */
#ifndef PACE_BROKER_IO_ENVIRONMENT_H
#define PACE_BROKER_IO_ENVIRONMENT_H

#include "broker/broker.h"
#include "broker/io/main.h"

/* Adds all variables except those by which the worker finds its broker. `coord` is numeric. */
void environment_add(struct strings *variables, const struct node_options *options,
                     const struct launch *launch, const struct address *coord, uint32_t index);

#endif
