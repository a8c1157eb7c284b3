#include "cli/cluster.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/util/xalloc.h"
#include "coord/io/main.h"

/* For a coordinator or a node, after its own errors. Kills from outside are not counted. */
enum { MAX_FAILURES = 3 };

/* More than a pipe holds, so that one turn shows all that was printed before it. */
#define BYTES_PER_TURN (2 * LINE_LIMIT)

static void start(struct cluster *cluster, struct cluster_process *process,
                  struct strings *arguments, int out_fd)
{
    struct error error;
    process->pid = spawn_self(
        &(struct spawn){arguments, .out = out_fd, .err = cluster->err_fd, .dies_with_parent = true},
        &error);
    strings_clear(arguments);
    if (process->pid > 0)
        return;
    process->pid = 0;
    display_say(cluster->display, LEVEL_WARNING, error.text);
    cluster->exit_status = EXIT_FAILED;
}

static void start_coord(struct cluster *cluster)
{
    struct strings arguments = {0};
    strings_add(&arguments, "coord");
    strings_add(&arguments, "--supervised");
    strings_add(&arguments, "--dir=%s", options_dir(cluster->options));
    strings_add(&arguments, "--listen=%s", address_format(&cluster->address).text);
    strings_add(&arguments, "--key=%s", cluster->options->key);
    strings_add(&arguments, "--plain-bulk");
    strings_add(&arguments, "--min-nodes=%u", cluster->nodes_count);
    if (cluster->address.port == 0)
        strings_add(&arguments, "--new-cluster");
    options_forward(cluster->options, FLAGS_JOB, &arguments);
    if (cluster->options->checkpoint_dir != NULL)
        strings_add(&arguments, SHARED_DIR_NAME "=%s", cluster->options->checkpoint_dir);
    if (cluster->dashboard.port != 0)
        strings_add(&arguments, "--http=%s", address_format(&cluster->dashboard).text);
    start(cluster, &cluster->coord, &arguments, cluster->announcements_fd);
    if (cluster->stopping && cluster->coord.pid > 0)
        kill(cluster->coord.pid, SIGTERM);
}

struct node_name {
    char text[16];
};

static struct node_name name_of(const struct cluster *cluster, uint32_t index)
{
    struct node_name name;
    uint32_t with_workers = (uint32_t)cluster->options->nodes;
    bool server = index >= with_workers;
    snprintf(name.text, sizeof name.text, "%c%u", server ? 's' : 'n',
             server ? index - with_workers : index);
    return name;
}

static bool is_running_here(const struct cluster *cluster, const char *name)
{
    for (uint32_t i = 0; i < cluster->nodes_count; i++)
        if (strcmp(name, name_of(cluster, i).text) == 0)
            return true;
    return false;
}

/* An earlier run may have had more nodes, whose shares of checkpoints are still needed. */
static void add_orphaned_folders(const struct cluster *cluster, struct strings *arguments)
{
    struct path nodes = path_format("%s/" NODES_FOLDER, options_dir(cluster->options));
    DIR *folder = opendir(nodes.text);
    if (folder == NULL)
        return;
    for (struct dirent *entry; (entry = readdir(folder)) != NULL;)
        if (entry->d_name[0] != '.' && entry->d_type != DT_REG &&
            !is_running_here(cluster, entry->d_name))
            strings_add(arguments, "--also-hold=%s/%s", nodes.text, entry->d_name);
    closedir(folder);
}

/* The turns go on from one node's workers to the next's. */
static void add_gpus(const struct cluster *cluster, uint32_t index, struct strings *arguments)
{
    const struct gpus *gpus = cluster->gpus;
    uint64_t workers = cluster->options->workers_per_node;
    char *list = xformat("%s", "");
    for (uint64_t i = 0; i < workers; i++)
        xreplace(&list, "%s%s%u", list, i == 0 ? "" : ",",
                 gpus->items[(index * workers + i) % gpus->items_count]);
    strings_add(arguments, "--gpus=%s", list);
    free(list);
}

static void start_node(struct cluster *cluster, uint32_t index)
{
    const struct options *options = cluster->options;
    struct node_name name = name_of(cluster, index);
    struct strings arguments = {0};
    strings_add(&arguments, "node");
    strings_add(&arguments, "--supervised");
    strings_add(&arguments, "--name=%s", name.text);
    strings_add(&arguments, "--dir=%s/" NODES_FOLDER "/%s", options_dir(options), name.text);
    strings_add(&arguments, "--coord=%s", address_format(&cluster->address).text);
    strings_add(&arguments, "--key=%s", options->key);
    strings_add(&arguments, "--workers=%" PRIu64,
                index < options->nodes ? options->workers_per_node : 0);
    strings_add(&arguments, "--machine-workers=%" PRIu64,
                options->nodes * options->workers_per_node);
    strings_add(&arguments, "--master-port=%" PRIu64, options->master_port);
    if (options->open_master_port)
        strings_add(&arguments, "--open-master-port");
    if (cluster->gpus->items_count > 0 && index < options->nodes)
        add_gpus(cluster, index, &arguments);
    if (index == 0)
        add_orphaned_folders(cluster, &arguments);
    strings_add(&arguments, "--");
    strings_add_all(&arguments, options->operands);
    start(cluster, &cluster->nodes[index], &arguments, cluster->out_fd);
}

/* On 127.0.0.1, another job could take the coordinator's port while it restarts. */
static struct address draw_loopback_host(void)
{
    struct address address = {0};
    unsigned bits = (unsigned)random_id();
    snprintf(address.host, sizeof address.host, "127.%u.%u.%u", 1 + (bits >> 16) % 254,
             (bits >> 8) % 256, 1 + bits % 254);
    return address;
}

static void show_error(void *display, const char *text, size_t size)
{
    display_output(display, STDERR_FILENO, text, size);
}

bool cluster_open(struct cluster *cluster, const struct options *options, const struct gpus *gpus,
                  struct display *display, struct error *error)
{
    *cluster = (struct cluster){.options = options,
                                .gpus = gpus,
                                .display = display,
                                .tracebacks = {show_error, display},
                                .address = draw_loopback_host(),
                                .nodes_count = (uint32_t)(options->nodes + options->servers),
                                .exit_status = -1};
    cluster->nodes = xcalloc(cluster->nodes_count, sizeof *cluster->nodes);
    cluster->out_fd = lines_open(&cluster->out);
    cluster->err_fd = lines_open(&cluster->err);
    cluster->announcements_fd = lines_open(&cluster->announcements);
    if (cluster->out_fd < 0 || cluster->err_fd < 0 || cluster->announcements_fd < 0)
        return FAIL(error, "cannot make a pipe: %s; raise the limit on open files",
                    strerror(errno));
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    start_coord(cluster);
    return true;
}

static void show(struct cluster *cluster, struct lines *lines, int fd)
{
    const char *line;
    size_t size;
    /* Once the processes have gone, there is nobody left to hold back. */
    for (size_t shown = 0;
         shown < BYTES_PER_TURN &&
         (cluster->out_fd < 0 || !output_queue_is_full(&cluster->display->output_queue)) &&
         lines_next(lines, &line, &size);
         shown += size) {
        if (fd == STDERR_FILENO)
            tracebacks_take(&cluster->tracebacks, line, size, clock_now_ms());
        else
            display_output(cluster->display, fd, line, size);
    }
}

void cluster_read(struct cluster *cluster)
{
    const char *line;
    size_t size;
    show(cluster, &cluster->err, STDERR_FILENO);
    tracebacks_advance(&cluster->tracebacks, clock_now_ms());
    show(cluster, &cluster->out, STDOUT_FILENO);
    while (lines_next(&cluster->announcements, &line, &size)) {
        struct error error;
        struct path said = path_format("%.*s", (int)size - 1, line);
        size_t prefix = strlen(DASHBOARD_ANNOUNCEMENT);
        if (strncmp(said.text, DASHBOARD_ANNOUNCEMENT, prefix) == 0) {
            address_parse(said.text + prefix, &cluster->dashboard, &error);
            continue;
        }
        if (cluster->address.port != 0 || cluster->exit_status >= 0 ||
            !address_parse(said.text, &cluster->address, &error))
            continue;
        for (uint32_t i = 0; i < cluster->nodes_count && !cluster->stopping; i++)
            start_node(cluster, i);
    }
}

void cluster_close(struct cluster *cluster)
{
    cluster->exit_status = EXIT_FAILED;
    end_descendants();
    close(cluster->out_fd);
    close(cluster->err_fd);
    cluster->out_fd = cluster->err_fd = -1;
    cluster_read(cluster);
    tracebacks_advance(&cluster->tracebacks, NEVER);
    free(cluster->nodes);
}

void cluster_signal_nodes(const struct cluster *cluster, int number)
{
    EACH (node, cluster, nodes)
        if (node->pid > 0)
            kill(node->pid, number);
}

bool cluster_has_nodes(const struct cluster *cluster)
{
    EACH (node, cluster, nodes)
        if (node->pid > 0)
            return true;
    return false;
}

void cluster_stop(struct cluster *cluster)
{
    if (cluster->job_ended)
        cluster_signal_nodes(cluster, SIGTERM);
    if (cluster->coord.pid > 0)
        kill(cluster->coord.pid, SIGTERM);
    cluster->stopping = true;
}

static bool may_restart(struct cluster *cluster, struct cluster_process *process, const char *name,
                        int status)
{
    struct strbuf text;
    process->failures += exit_is_own_error(status);
    bool again = process->failures <= MAX_FAILURES;
    strbuf_set(&text, "%s %s; %s", name, exit_describe(status).text,
               again ? "restarting it" : "giving up");
    cluster_read(cluster);
    display_say(cluster->display, LEVEL_WARNING, text.text);
    if (!again)
        cluster->exit_status = EXIT_FAILED;
    return again;
}

static void on_coord_exit(struct cluster *cluster, int status)
{
    cluster->coord.pid = 0;
    if (WIFEXITED(status))
        cluster->exit_status = WEXITSTATUS(status);
    else if (cluster->job_ended && !cluster_has_nodes(cluster))
        cluster->exit_status = cluster->job_failed ? EXIT_FAILED : 0;
    else if (may_restart(cluster, &cluster->coord, "the coordinator", status))
        start_coord(cluster);
}

static void on_node_exit(struct cluster *cluster, uint32_t index, int status)
{
    cluster->nodes[index].pid = 0;
    if (cluster->exit_status >= 0 || cluster->job_ended)
        return;
    if (status != 0 &&
        may_restart(cluster, &cluster->nodes[index], name_of(cluster, index).text, status))
        start_node(cluster, index);
    bool any_workers = false;
    for (uint32_t i = 0; i < cluster->options->nodes; i++)
        any_workers |= cluster->nodes[i].pid > 0;
    /* Nobody else would ever join. */
    if (!any_workers)
        cluster_stop(cluster);
}

void cluster_reap(struct cluster *cluster)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid == cluster->coord.pid)
            on_coord_exit(cluster, status);
        for (uint32_t i = 0; i < cluster->nodes_count; i++)
            if (pid == cluster->nodes[i].pid)
                on_node_exit(cluster, i, status);
    }
}
