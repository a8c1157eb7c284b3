#include "cli/usage.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "broker/transport/link.h"
#include "common/os/log.h"

/* What a node has open beyond any command, and for each worker and each peer. These are measured on
 * a small model that saves often. */
enum { NODE_DESCRIPTORS = 72, WORKER_DESCRIPTORS = 5, CONNECTION_DESCRIPTORS = 3 };

int wrong_usage(const char *command, const char *text)
{
    log_error("%s\nSee `paceline %s%s--help`.", text, command, command[0] == '\0' ? "" : " ");
    return EXIT_USAGE;
}

/* libzmq aborts if it cannot set itself up, and a lock that cannot be opened looks free. */
bool has_descriptors(uint64_t count)
{
    struct error error;
    if (descriptors_are_spare((unsigned)count, &error))
        return true;
    log_error("cannot start with fewer than %" PRIu64 " free descriptors: %s", count, error.text);
    return false;
}

uint64_t descriptors_of_node(uint64_t workers, uint64_t peers)
{
    return BASE_DESCRIPTORS + NODE_DESCRIPTORS + WORKER_DESCRIPTORS * workers +
           CONNECTION_DESCRIPTORS *
               (2 * peers + min_u64(DATA_CONNECTIONS * peers, NODE_CONNECTIONS));
}

int find_gpus(const char *command, const struct options *options, struct gpus *gpus)
{
    struct error error;
    int status = gpus_find(options, gpus, &error);
    if (status == EXIT_FAILED)
        log_error("%s", error.text);
    return status == EXIT_USAGE ? wrong_usage(command, error.text) : status;
}

bool is_async(const struct options *options)
{
    return options->mode != NULL && strcmp(options->mode, "async") == 0;
}

bool is_bf16(const char *type)
{
    return type != NULL && strcmp(type, "bfloat16") == 0;
}

static bool is_unknown_type(const char *type)
{
    return type != NULL && !is_bf16(type) && strcmp(type, "float32") != 0;
}

enum wire_type wire_of(const struct options *options)
{
    enum wire_type type = WIRE_FLOAT32;
    while (options->wire != NULL && type < WIRE_TYPES &&
           strcmp(options->wire, wire_type_names[type]) != 0)
        type++;
    return type;
}

static double number_in(const char *text, const char *otherwise)
{
    char *end;
    double number = strtod(text != NULL ? text : otherwise, &end);
    return *end == '\0' ? number + 0.0 : NAN;
}

struct outer_settings outer_settings_of(const struct options *options)
{
    return (struct outer_settings){number_in(options->outer_lr, DEFAULT_OUTER_LR),
                                   number_in(options->outer_momentum, DEFAULT_OUTER_MOMENTUM)};
}

/* These return NULL if there is none. */
static const char *find_local_problem(const struct options *options)
{
    struct outer_settings outer = outer_settings_of(options);
    if (options->local_steps == 0 && (options->outer_lr != NULL || options->outer_momentum != NULL))
        return "--outer-lr and --outer-momentum are for merges; add --local-steps, or leave them "
               "out";
    if (options->local_steps == 0)
        return wire_is_quantised(wire_of(options))
                   ? "--wire int8 and int4 are for merges; add --local-steps, or use bfloat16"
                   : NULL;
    if (options->exact)
        return "--exact cannot work with --local-steps, whose result depends on the nodes and "
               "their faults; leave one of them out";
    if (is_async(options))
        return "--local-steps is for sync mode; leave it or --mode out";
    if (!(outer.lr > 0 && outer.lr <= 10))
        return "--outer-lr must be a number above 0, and at most 10";
    if (!(outer.momentum >= 0 && outer.momentum < 1))
        return "--outer-momentum must be a number from 0 to below 1";
    return NULL;
}

static const char *find_mode_problem(const struct options *options)
{
    if (options->mode != NULL && !is_async(options) && strcmp(options->mode, "sync") != 0)
        return "--mode must be sync or async";
    if (is_async(options) && options->exact)
        return "--exact cannot work with --mode async, where the order of updates is not fixed; "
               "leave one of them out";
    if (wire_of(options) == WIRE_TYPES)
        return "--wire must be float32, bfloat16, int8 or int4";
    if (is_bf16(options->wire) && options->exact)
        return "--exact cannot work with --wire bfloat16, whose rounding depends on which node has "
               "which slots; leave one of them out";
    if (is_bf16(options->wire) && is_async(options))
        return "--wire bfloat16 is for sync mode; leave it out";
    if (is_unknown_type(options->nccl_type))
        return "--nccl-type must be float32 or bfloat16";
    if (is_bf16(options->nccl_type) && options->exact)
        return "--exact cannot work with --nccl-type bfloat16, whose rounding depends on which "
               "worker has which slots; leave one of them out";
    if (is_bf16(options->nccl_type) && is_async(options))
        return "--nccl-type bfloat16 is for sync mode; leave it out";
    if (!is_async(options) && options->staleness != NEVER)
        return "--staleness is for async mode; add --mode async, or leave it out";
    return find_local_problem(options);
}

int check_mode(const char *command, const struct options *options)
{
    const char *problem = find_mode_problem(options);
    return problem == NULL ? 0 : wrong_usage(command, problem);
}
