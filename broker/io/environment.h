/* environment.h: the variables that a worker is started with. */
#ifndef PACE_BROKER_IO_ENVIRONMENT_H
#define PACE_BROKER_IO_ENVIRONMENT_H

#include "broker/broker.h"
#include "broker/io/main.h"

/* All but those by which it finds its broker. `coord` is numeric. */
void environment_add(struct strings *variables, const struct node_options *options,
                     const struct launch *launch, const struct address *coord, uint32_t index);

#endif
