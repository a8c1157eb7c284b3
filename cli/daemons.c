#include "cli/daemons.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "broker/io/main.h"
#include "cli/access.h"
#include "cli/commands.h"
#include "cli/fork.h"
#include "cli/places.h"
#include "cli/usage.h"
#include "common/os/log.h"
#include "worker/paceline.h"

int daemons_check_coord(const char *command, const struct options *options, struct key *key)
{
    struct error error;
    if (!key_load(options->key, key, &error))
        return wrong_usage(command, error.text);
    if (options->plain_bulk && !key->present)
        return wrong_usage(command,
                           "--plain-bulk needs a --key, without which nothing is encrypted");
    return check_mode(command, options);
}

int daemons_run_coord(const struct options *options, const struct key *key,
                      const struct coord_in_place *in_place)
{
    const char *threads = getenv("OMP_NUM_THREADS");
    struct path shared_dir =
        path_absolute(options->checkpoint_dir == NULL ? "" : options->checkpoint_dir);
    descriptors_watch("the coordinator");
    return coord_main(&(struct coord_options){
        .dir = options_dir(options),
        .shared_dir = options->checkpoint_dir == NULL ? NULL : shared_dir.text,
        .listen = options->listen.host[0] == '\0' ? (struct address){"127.0.0.1", COORD_PORT}
                                                  : options->listen,
        .key = key,
        .key_file = options->key,
        .insecure = options->insecure,
        .in_place = in_place,
        .new_cluster = options->new_cluster,
        .http = options->http,
        .http_names = options->http_names,
        .supervised = options->supervised,
        .job = {.exact = options->exact,
                .async = is_async(options),
                .wire = wire_of(options),
                .local_steps = (uint32_t)options->local_steps,
                .outer = outer_settings_of(options),
                .nccl_bf16 = is_bf16(options->nccl_type),
                .staleness = options->staleness,
                .min_nodes = (uint32_t)max_u64(options->min_nodes, 1),
                .max_restarts = (uint32_t)options->max_restarts,
                .keep = (uint32_t)options->keep,
                .threads = threads == NULL ? 0 : (uint32_t)strtoul(threads, NULL, 10),
                .patience_ms = options->patience_ms,
                .hang_timeout_ms = options->hang_timeout_ms,
                .checkpoint_every = options->checkpoint_every,
                .checkpoint_interval_ms = options->checkpoint_interval * 1000,
                .resume_from = options->resume_from,
                .accept_changes = options->accept_changes,
                .one_machine = options->supervised,
                .plain_bulk = options->plain_bulk,
                .version = PACE_VERSION}});
}

int command_coord(const struct options *options)
{
    struct key key;
    struct error error;
    log_as_daemon();
    int status = daemons_check_coord("coord", options, &key);
    if (status != 0)
        return status;
    if (!(options->supervised || places_try_bucket(options, false, &error)) ||
        !fork_prepare(options, &error)) {
        log_error("%s", error.text);
        return EXIT_FAILED;
    }
    return daemons_run_coord(options, &key, NULL);
}

int daemons_check_node(const char *command, const struct options *options, const char *name)
{
    struct error error;
    if (options->advertise.host[0] != '\0' && options->advertise.port == 0)
        return wrong_usage(command,
                           "--advertise needs the port that other nodes are to dial, not 0");
    if (options->advertise.host[0] != '\0' && address_is_wildcard(&options->advertise))
        return wrong_usage(command, "--advertise needs an address that other nodes can dial; to "
                                    "listen on all, use --listen");
    if (options->pool != NULL && (options->name != NULL || options->dir != NULL))
        return wrong_usage(command, "--pool chooses the node's --name and --dir; leave those out");
    if (name != NULL && strcmp(name, ARCHIVE_NAME) == 0 && !options->supervised)
        return wrong_usage(
            command,
            "'" ARCHIVE_NAME
            "' is the name of the coordinator's copy of the checkpoints; give another --name");
    if (name != NULL && !node_name_is_valid(name)) {
        error_set(
            &error,
            "'%s' cannot be a node's name; give --name up to %d letters, digits, '.', '_' and "
            "'-', starting with a letter or digit",
            name, MAX_NODE_NAME);
        return wrong_usage(command, error.text);
    }
    return 0;
}

int daemons_run_node(const char *command, const struct options *options, const char *name,
                     const char *dir, bool follows_place)
{
    struct key key;
    struct error error;
    if (!key_load(options->key, &key, &error))
        return wrong_usage(command, error.text);
    struct gpus gpus;
    int status = find_gpus(command, options, &gpus);
    if (status != 0)
        return status;
    uint64_t workers = options->workers_given ? options->workers : max_u64(1, gpus.items_count);
    if (!has_descriptors(descriptors_of_node(workers, 0)))
        return EXIT_FAILED;

    descriptors_watch(name);
    return node_main(&(struct node_options){
        .name = name,
        .dir = dir,
        .coord = options->coord,
        .listen = options->listen,
        .advertise = options->advertise,
        .key = &key,
        .key_file = options->key,
        .insecure = options->insecure,
        .master_port = (uint16_t)options->master_port,
        .open_master_port = options->open_master_port,
        .workers = (uint32_t)workers,
        .gpus = gpus,
        .machine_workers = (uint32_t)max_u64(options->machine_workers, workers),
        .supervised = options->supervised,
        .also_hold = options->also_hold,
        .program = options->operands,
        .follows_place = follows_place,
        .grace_ms = options->grace_ms});
}

int command_node(const struct options *options)
{
    char host[MAX_NODE_NAME + 2] = "";
    struct error error;
    log_as_daemon();
    gethostname(host, sizeof host - 1);
    const char *name = options->name == NULL ? host : options->name;
    if (options->coord.port == 0)
        return wrong_usage("node", "node needs --coord HOST:PORT, the coordinator's address");
    int status = daemons_check_node("node", options, options->pool != NULL ? NULL : name);
    if (status != 0)
        return status;
    if (options->pool != NULL && !access_claim_folder(options->pool, host, &error)) {
        log_error("%s", error.text);
        return EXIT_FAILED;
    }
    struct path dir =
        options->dir != NULL
            ? path_format("%s", options->dir)
            : path_format("%s/%s",
                          options->pool == NULL ? DEFAULT_DIR "/" NODES_FOLDER : options->pool,
                          name);
    return daemons_run_node("node", options, name, dir.text, false);
}
