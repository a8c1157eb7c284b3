/* options.h: the flags of every command, from the command line and PACELINE_* variables. */
#ifndef PACE_CLI_OPTIONS_H
#define PACE_CLI_OPTIONS_H

#include <stdio.h>

#include "common/net/address.h"
#include "common/os/process.h"

#define DEFAULT_DIR "paceline-job"

/* Each command takes some of these sets of flags. */
enum flag_set {
    FLAGS_DIR = 1 << 0,
    FLAGS_JOB = 1 << 1,
    FLAGS_RUN = 1 << 2,
    FLAGS_COORD = 1 << 3,
    FLAGS_NODE = 1 << 4,
    FLAGS_CLIENT = 1 << 5,
    FLAGS_JSON = 1 << 6,
    FLAGS_WATCH = 1 << 7,
    FLAGS_SHARED_DIR = 1 << 8,
    FLAGS_EXPORT = 1 << 9,
    FLAGS_KEY = 1 << 10,
    FLAGS_KEYGEN = 1 << 11,
    FLAGS_DOCTOR = 1 << 12,
    FLAGS_FOLLOW = 1 << 13,
    FLAGS_TRACE = 1 << 14,
    FLAGS_JOIN = 1 << 15,
    FLAGS_AGREED = 1 << 16, /* Those that every `join` of a job must give alike. */
};

#define DEFAULT_OUTER_LR "0.8"
#define DEFAULT_OUTER_MOMENTUM "0.5"

struct options {
    const char *dir, *name, *checkpoint_dir, *state, *gpus, *mode, *wire, *nccl_type, *outer_lr,
        *outer_momentum, *key, *steps, *pool, *http_names, *init_from; /* NULL unless given. */
    struct address coord, listen, advertise, http;                     /* No host unless given. */
    bool accept_changes;
    bool exact, insecure, open_master_port, plain_bulk, if_missing, json, watch, follow, help;
    uint64_t nodes, workers_per_node, servers, workers, min_nodes, master_port, coord_port;
    uint64_t max_restarts, keep, checkpoint_every, checkpoint_interval, resume_from, step,
        local_steps;
    uint64_t staleness; /* NEVER unless given. */
    uint64_t patience_ms, hang_timeout_ms, chaos_ms, grace_ms;
    bool workers_given;
    /* From `run` to the processes that it starts. */
    bool supervised, new_cluster;
    uint64_t machine_workers;
    struct strings also_hold;
    const char *for_node;                  /* From a node to its doctor. */
    const char *role, *own_name, *own_dir; /* From `join` to the processes that it starts. */
    struct strings words;                  /* As they were given. */
    uint32_t operands_before_dashes;
    char **operands; /* The program, or other words that are not flags. Ends in NULL. */
};

/* `words` ends in NULL, and is reordered. With `program`, flags end at its name. */
bool options_parse(struct options *options, unsigned sets, bool program, char **words,
                   struct error *error);

void options_print_help(FILE *out, unsigned sets);

/* Appends the flags that give another command the same values for a set. */
void options_forward(const struct options *options, unsigned sets, struct strings *arguments);

static inline const char *options_dir(const struct options *options)
{
    return options->dir == NULL ? DEFAULT_DIR : options->dir;
}

#endif
