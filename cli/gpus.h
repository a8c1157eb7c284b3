/* gpus.h: --gpus. */
#ifndef PACE_CLI_GPUS_H
#define PACE_CLI_GPUS_H

#include "broker/io/main.h"
#include "cli/options.h"

/* Reads the list, and sees that each GPU is there. Call it before any thread starts. Returns 0, or
 * an exit status. */
int gpus_find(const struct options *options, struct gpus *gpus, struct error *error);

struct gpu_inventory {
    int count;          /* 0 unless GPU `highest` is among them. */
    int nccl;           /* Its version, or 0. */
    struct error error; /* Why either is 0. */
};

/* Call it before any thread starts. */
struct gpu_inventory gpus_count(int highest, bool with_nccl);

#endif
