/* `paceline join`: its checks, its name and its folder, and the roles of its children. */
#include "cli/join.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "checkpoint/io/any_disk.h"
#include "cli/access.h"
#include "cli/catalog_client.h"
#include "cli/commands.h"
#include "cli/daemons.h"
#include "cli/fork.h"
#include "cli/places.h"
#include "cli/usage.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

#define DEFAULT_SCRATCH "paceline-scratch"

/* Two minutes are the longest notice that spot machines commonly get. */
enum { DEFAULT_GRACE_MS = 120000 };

/* The caller frees the text. */
static char *format_job_flags(const struct options *options)
{
    struct strings flags = {0};
    char *text = xformat("%s", "");
    options_forward(options, FLAGS_AGREED, &flags);
    EACH (flag, &flags, items)
        xreplace(&text, "%s%s%s", text, text[0] == '\0' ? "" : " ", *flag);
    strings_clear(&flags);
    return text;
}

static int run_as_fork(struct options *options)
{
    struct error error;
    options->dir = options->own_dir;
    if (fork_prepare_in_place(options, &error))
        return 0;
    log_error("%s", error.text);
    return EXIT_FAILED;
}

static int run_as_coord(struct options *options)
{
    struct coord_start start;
    struct key key;
    if (recv(PARENT_FD, &start, sizeof start, 0) != sizeof start)
        return EXIT_FAILED;
    int status = daemons_check_coord("join", options, &key);
    if (status != 0)
        return status;
    char *job_flags = format_job_flags(options);
    /* The first of this process's words is its own role. */
    struct strings fork_arguments = {0};
    strings_add(&fork_arguments, "join");
    strings_add(&fork_arguments, "--role=" ROLE_FORK);
    strings_add_all(&fork_arguments, options->words.items + 1);
    struct coord_in_place in_place = {
        start.candidacy, options->own_name,
        options->advertise.host[0] != '\0' ? options->advertise : start.own, job_flags,
        options->init_from == NULL ? NULL : &fork_arguments};
    options->dir = options->own_dir;
    if (options->listen.host[0] == '\0')
        options->listen = start.own;
    options->listen.port = (uint16_t)options->coord_port;
    status = daemons_run_coord(options, &key, &in_place);
    strings_clear(&fork_arguments);
    free(job_flags);
    return status;
}

/* Several may run on one machine: the second is HOST-2, and so on. */
static bool claim_name(const struct options *options, const char *host, struct strbuf *name,
                       struct path *dir, struct error *error)
{
    bool is_fixed = options->name != NULL || options->dir != NULL;
    for (int i = 1; i <= MAX_NODES; i++) {
        strbuf_set(name, i == 1 ? "%s" : "%.58s-%d", options->name != NULL ? options->name : host,
                   i);
        if (options->pool != NULL)
            strbuf_set(name, "n%d", i - 1);
        *dir = options->dir != NULL
                   ? path_format("%s", options->dir)
                   : path_format("%s/%s", options->pool != NULL ? options->pool : DEFAULT_SCRATCH,
                                 name->text);
        if (folder_lock(dir->text, JOIN_LOCK, error))
            return true;
        if (is_fixed || access(dir->text, W_OK) != 0)
            return false;
    }
    return false;
}

/* Returns 0, or an exit status. */
static int find_own_address(struct joiner *joiner)
{
    bool may_open = joiner->is_on_network;
    const struct options *options = joiner->options;
    struct error error;
    joiner->own = (struct address){"127.0.0.1"};
    if (options->listen.host[0] != '\0' &&
        !address_resolve_own(&options->listen, may_open, &joiner->own, &error))
        return wrong_usage("join", error.text);
    if (!may_open && (!address_is_loopback(&joiner->own) || options->advertise.host[0] != '\0'))
        return wrong_usage("join",
                           "anyone on the network could join or stop the job; give every machine "
                           "one --key from `paceline keygen`, or pass --insecure if you trust that "
                           "network");
    joiner->own_is_given =
        !may_open || (options->listen.host[0] != '\0' && !address_is_wildcard(&joiner->own));
    if (!joiner->own_is_given)
        joiner->own = address_of_machine();
    return 0;
}

/* Machines that each have a folder of that name never hear of each other, and each would train a
 * job of its own. --min-nodes makes them wait instead. */
static bool may_be_shared(const struct joiner *joiner, struct error *error)
{
    const char *path = place_path(joiner->place);
    return path_is_in_bucket(path) || address_is_loopback(&joiner->own) ||
           joiner->options->min_nodes > 0 || !folder_is_local(path) ||
           FAIL(error,
                "%s is on this machine's own disk, where other machines would not find the job; "
                "choose a bucket or a network file system, or if they do share this folder, say "
                "with --min-nodes how many to wait for",
                path);
}

static bool try_place(const struct joiner *joiner, struct error *error)
{
    const char *path = place_path(joiner->place);
    bool ok = places_try_bucket(joiner->options, true, error) && is_above_saves(path, error) &&
              (folder_lock_holder(path, JOIN_LOCK) == 0 ||
               FAIL(error, "%s is another's --dir; give the job a place of its own", path)) &&
              place_check(joiner->place, error) && may_be_shared(joiner, error);
    buckets_disconnect();
    return ok;
}

static int check_command(const struct options *options, const char *host, struct key *key)
{
    struct error error;
    const char *place = options->checkpoint_dir;
    if (!places_are_valid(options, false, &error) || !fork_spares_source(options, &error))
        return wrong_usage("join", error.text);
    if (!text_is_utf8(path_absolute(place).text))
        return wrong_usage("join", "the path of the place must be UTF-8");
    if (is_same_place(place, options->dir))
        return wrong_usage("join", "--dir is this machine's own scratch folder, and cannot be the "
                                   "place; choose another, or leave it out");
    int status = daemons_check_coord("join", options, key);
    const char *name = options->name != NULL ? options->name : host;
    return status != 0 ? status
                       : daemons_check_node("join", options, options->pool != NULL ? NULL : name);
}

static int run_as_parent(const struct options *options)
{
    char host[MAX_NODE_NAME + 2] = "";
    struct strbuf name;
    struct path dir;
    struct key key = {0};
    struct error error;
    gethostname(host, sizeof host - 1);
    struct joiner joiner = {options, .name = name.text, .dir = dir.text};
    int status = check_command(options, host, &key);
    joiner.is_on_network = key.present || options->insecure;
    if (status != 0 || (status = find_own_address(&joiner)) != 0)
        return status;
    char *job_flags = format_job_flags(options);
    joiner.job_flags = job_flags;
    joiner.place = place_open(options->checkpoint_dir, NULL);
    if (try_place(&joiner, &error) && claim_name(options, host, &name, &dir, &error)) {
        status = join_drive(&joiner, signals_open());
    } else {
        log_error("%s", error.text);
        status = EXIT_FAILED;
    }
    place_close(joiner.place);
    free(job_flags);
    return status;
}

int command_join(const struct options *given)
{
    struct options options = *given;
    log_as_daemon();
    options.checkpoint_dir = *options.operands++;
    if (options.grace_ms == 0)
        options.grace_ms = DEFAULT_GRACE_MS;
    if (options.role == NULL)
        return run_as_parent(&options);
    if (strcmp(options.role, ROLE_FORK) == 0)
        return run_as_fork(&options);
    if (options.own_name == NULL || options.own_dir == NULL ||
        fcntl(PARENT_FD, F_SETFD, FD_CLOEXEC) != 0)
        return wrong_usage("join", "--role is only for the processes that `join` starts");
    return strcmp(options.role, ROLE_COORD) == 0
               ? run_as_coord(&options)
               : daemons_run_node("join", &options, options.own_name, options.own_dir, true);
}
