#include "broker/io/environment.h"

#include <stdio.h>
#include <stdlib.h>

#include "broker/io/port_guard.h"
#include "common/os/folder.h"
#include "common/os/limits.h"
#include "common/util/xalloc.h"

enum {
    /* Where Paddle's launcher starts counting. */
    PADDLE_FIRST_PORT = 6170,
    /* More would not fit in one variable. */
    MOST_ENDPOINTS = 2048,
};

static void add_default(struct strings *variables, const char *name, unsigned value)
{
    if (getenv(name) == NULL)
        strings_add(variables, "%s=%u", name, value);
}

static void add_threads(struct strings *variables, const struct node_options *options,
                        uint32_t threads)
{
    /* The number of threads changes the bits, so in exact mode it must not follow the layout. */
    static const char *const libraries[] = {"OMP", "MKL", "OPENBLAS"};
    for (size_t i = 0; threads > 0 && i < COUNT_OF(libraries); i++)
        strings_add(variables, "%s_NUM_THREADS=%u", libraries[i], threads);
    if (threads == 0)
        add_default(variables, "OMP_NUM_THREADS",
                    (unsigned)max_u64(1, usable_cores() / options->machine_workers));
}

static void add_gpu(struct strings *variables, const struct node_options *options, uint32_t index)
{
    if (options->gpus.items_count == 0) {
        if (getenv(ENV_GPU) != NULL)
            strings_add(variables, ENV_GPU "=");
        return;
    }
    uint32_t gpu = options->gpus.items[index % options->gpus.items_count];
    strings_add(variables, ENV_GPU "=%u", gpu);
    strings_add(variables, "FLAGS_selected_gpus=%u", gpu); /* Paddle's default device. */
}

static struct address host_of(const struct rank_table_node *node, const struct address *coord,
                              uint32_t port)
{
    struct address address = {0};
    struct error ignored;
    address_parse(node->address, &address, &ignored);
    address.port = (uint16_t)port;
    return address_seen_from(&address, coord);
}

/* Returns the address of another machine of the job, or loopback if it has no other. */
static struct address find_remote_host(const struct rank_table *rank_table,
                                       const struct address *coord)
{
    struct address remote = *coord;
    EACH (node, rank_table, nodes) {
        struct address host = host_of(node, coord, coord->port);
        if (address_is_loopback(&remote) && address_is_numeric(&host))
            remote = host;
    }
    return remote;
}

/* Gloo and NCCL listen on sockets of their own, without the job's key, so their interfaces are
 * chosen here. Gloo would go by the host's name. Only a script that asks for Gloo uses it, but NCCL
 * also sums inside every node. */
static void add_interfaces(struct strings *variables, const struct node_options *options,
                           const struct rank_table *rank_table, const struct address *coord)
{
    char name[IF_NAMESIZE];
    struct address remote = find_remote_host(rank_table, coord);
    struct address local;
    struct error ignored;
    if (!address_towards(&remote, &local, &ignored) || !address_interface(&local, name))
        snprintf(name, IF_NAMESIZE, "lo");
    strings_add(variables, ENV_ALL_LOCAL "=%d",
                address_is_loopback(&remote) && !options->open_master_port);
    if (getenv("GLOO_SOCKET_IFNAME") == NULL)
        strings_add(variables, "GLOO_SOCKET_IFNAME=%s", name);
    /* NCCL would answer anyone who asks for its diagnostics. */
    if (getenv("NCCL_RAS_ENABLE") == NULL)
        strings_add(variables, "NCCL_RAS_ENABLE=0");
    if (getenv("NCCL_SOCKET_IFNAME") == NULL)
        strings_add(variables, "NCCL_SOCKET_IFNAME=%s", options->insecure ? name : "lo");
}

static void add_torchrun(struct strings *variables, const struct node_options *options,
                         const struct launch *launch, uint32_t index)
{
    uint32_t rank = launch->ranking.ranks.begin + index;
    uint32_t node_rank = 0;
    EACH (node, launch->rank_table, nodes)
        node_rank += node->ranks.end <= rank;
    strings_add(variables, "RANK=%u", rank);
    strings_add(variables, "WORLD_SIZE=%u", launch->ranking.world_size);
    strings_add(variables, "LOCAL_RANK=%u", index);
    strings_add(variables, "LOCAL_WORLD_SIZE=%u", options->workers);
    strings_add(variables, "GROUP_RANK=%u", node_rank);
    strings_add(variables, "GROUP_WORLD_SIZE=%u", launch->rank_table->nodes_count);
    strings_add(variables, "TORCHELASTIC_RESTART_COUNT=%u", launch->restarts);
    strings_add(variables, "TORCHELASTIC_MAX_RESTARTS=%u", launch->max_restarts);
    strings_add(variables, "TORCHELASTIC_RUN_ID=%016" PRIx64, launch->job_id);
    /* Rank 0 serves the store itself, so each generation has a fresh one. */
    strings_add(variables, "TORCHELASTIC_USE_AGENT_STORE=False");
}

static void add_paddle(struct strings *variables, const struct node_options *options,
                       const struct launch *launch, const struct address *coord, uint32_t index)
{
    uint32_t own = launch->ranking.ranks.begin + index;
    char *endpoints = NULL;
    size_t length = 0;
    FILE *out = or_abort(open_memstream(&endpoints, &length));
    uint32_t count = 0;
    EACH (node, launch->rank_table, nodes) {
        for (uint32_t rank = node->ranks.begin; rank < node->ranks.end; rank++) {
            struct address endpoint =
                host_of(node, coord, PADDLE_FIRST_PORT + rank % MOST_ENDPOINTS);
            fprintf(out, "%s%s", count++ == 0 ? "" : ",", address_format(&endpoint).text);
            if (rank == own)
                strings_add(variables, "PADDLE_CURRENT_ENDPOINT=%s",
                            address_format(&endpoint).text);
        }
    }
    if (fclose(out) != 0)
        out_of_memory();
    if (count <= MOST_ENDPOINTS)
        strings_add(variables, "PADDLE_TRAINER_ENDPOINTS=%s", endpoints);
    free(endpoints);
    strings_add(variables, "PADDLE_TRAINER_ID=%u", own);
    strings_add(variables, "PADDLE_GLOBAL_RANK=%u", own);
    strings_add(variables, "PADDLE_TRAINERS_NUM=%u", launch->ranking.world_size);
    strings_add(variables, "PADDLE_GLOBAL_SIZE=%u", launch->ranking.world_size);
    strings_add(variables, "PADDLE_RANK_IN_NODE=%u", index);
    strings_add(variables, "PADDLE_LOCAL_RANK=%u", index);
    strings_add(variables, "PADDLE_LOCAL_SIZE=%u", options->workers);
    strings_add(variables, "PADDLE_NNODES=%u", launch->rank_table->nodes_count);
    if (options->gpus.items_count == 0 && getenv("PADDLE_DISTRI_BACKEND") == NULL)
        strings_add(variables, "PADDLE_DISTRI_BACKEND=gloo");
}

static void add_master(struct strings *variables, const struct rank_table *rank_table,
                       const struct address *coord)
{
    if (rank_table->nodes_count == 0)
        return;
    struct address master = host_of(&rank_table->nodes[0], coord, rank_table->master_port);
    strings_add(variables, "MASTER_ADDR=%s", master.host);
    strings_add(variables, "MASTER_PORT=%u", master.port);
    /* With this the Python package can tell when a script has chosen another port. */
    strings_add(variables, "PACELINE_STORE_PORT=%u", master.port);
    strings_add(variables, "PADDLE_MASTER=%s", address_format(&master).text);
}

void environment_add(struct strings *variables, const struct node_options *options,
                     const struct launch *launch, const struct address *coord, uint32_t index)
{
    strings_add(variables, ENV_WORKER "=%s.%u", options->name, index);
    strings_add(variables, ENV_RANK "=%u", launch->ranking.ranks.begin + index);
    strings_add(variables, ENV_WORLD_SIZE "=%u", launch->ranking.world_size);
    strings_add(variables, ENV_LEADER "=%d", launch->leader);
    strings_add(variables, ENV_MODE "=%s", launch->async ? "async" : "sync");
    strings_add(variables, ENV_LOCAL_STEPS "=%u", launch->local_steps);
    strings_add(variables, ENV_MERGE_SLOTS "=%d", launch->may_merge);
    strings_add(variables, ENV_STACK "=%s/" LOGS_FOLDER "/%s.%u" STACK_SUFFIX,
                path_absolute(options->dir).text, options->name, index);
    add_threads(variables, options, launch->threads);
    add_default(variables, "PYTHONUNBUFFERED", 1);
    /* Each step frees its gradients and activations. By default malloc gives their pages back, and
     * takes them anew a moment later. The first is the most that malloc would choose by itself. */
    add_default(variables, "MALLOC_MMAP_THRESHOLD_", 32 * MIB);
    add_default(variables, "MALLOC_TRIM_THRESHOLD_", 256 * MIB);
    add_gpu(variables, options, index);
    add_interfaces(variables, options, launch->rank_table, coord);
    add_torchrun(variables, options, launch, index);
    add_paddle(variables, options, launch, coord, index);
    add_master(variables, launch->rank_table, coord);
    strings_add(variables, "PACELINE_LATE=%d", launch->ranking.late);
}
