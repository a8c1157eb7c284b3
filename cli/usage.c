#include "cli/usage.h"

#include <string.h>

#include "common/os/log.h"

/* What a node has open beyond any command, and for each worker and each peer. These are measured on
 * a small model that saves often. */
enum { NODE_DESCRIPTORS = 56, WORKER_DESCRIPTORS = 5, PEER_DESCRIPTORS = 3 };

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
           PEER_DESCRIPTORS * peers;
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

/* NULL if there is none. */
static const char *find_mode_problem(const struct options *options)
{
    if (options->mode != NULL && !is_async(options) && strcmp(options->mode, "sync") != 0)
        return "--mode must be sync or async";
    if (is_async(options) && options->exact)
        return "--exact cannot work with --mode async, where the order of updates is not fixed; "
               "leave one of them out";
    if (is_unknown_type(options->wire))
        return "--wire must be float32 or bfloat16";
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
    return NULL;
}

int check_mode(const char *command, const struct options *options)
{
    const char *problem = find_mode_problem(options);
    return problem == NULL ? 0 : wrong_usage(command, problem);
}
