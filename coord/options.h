/* options.h: the options of a job, as the command line gives them. */
#ifndef PACE_COORD_OPTIONS_H
#define PACE_COORD_OPTIONS_H

#include "common/proto/local.h"

struct job_options {
    bool exact, async;
    enum wire_type wire;  /* The integer types are only for merges. */
    uint32_t local_steps; /* 0 for none. */
    struct outer_settings outer;
    bool nccl_bf16;     /* NCCL adds them as bfloat16. */
    uint64_t staleness; /* NEVER lets it follow the number of workers. */
    uint32_t min_nodes;
    uint32_t max_restarts;
    uint32_t keep;
    uint32_t threads;          /* For each worker in exact mode, unless the record has another. */
    uint64_t patience_ms;      /* 0 lets it follow the time that steps take. */
    uint64_t hang_timeout_ms;  /* 0 for never. */
    uint64_t checkpoint_every; /* In steps, or 0 for never. */
    uint64_t checkpoint_interval_ms; /* 0 for never. */
    uint64_t resume_from;            /* The step of a checkpoint, or 0 for the newest. */
    bool accept_changes;             /* A start that differs from the job resumes all the same. */
    bool one_machine;                /* Every node's folder is here, so none is waited for. */
    bool archive;                    /* A whole copy of each checkpoint is kept on this machine. */
    uint64_t least_pause_ms;         /* The least time between two passes over all nodes. */
    /* These are only passed on in CLUSTER_INFO. The texts are borrowed. */
    bool plain_bulk;
    const char *version, *listens_on;
};

#endif
