/* The `paceline` program: choosing a command, and its help. */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "broker/keeper.h"
#include "broker/node.h"
#include "checkpoint/service.h"
#include "cli/commands.h"
#include "common/folder.h"
#include "coord/server.h"
#include "worker/paceline.h"

enum operands { NO_OPERANDS, ONE_AT_MOST, NODE, PROGRAM };

struct command {
    const char *name;
    int (*run)(const struct options *options);
    unsigned flag_sets;
    enum operands operands;
    const char *summary, *usage, *details;
};

static int wrong_usage(const char *command, const char *text)
{
    say("%s\nSee `paceline %s%s--help`.", text, command, command[0] == '\0' ? "" : " ");
    return EXIT_USAGE;
}

static int command_coord(const struct options *options)
{
    const char *threads = getenv("OMP_NUM_THREADS");
    if (options->listen.host[0] == '\0')
        return wrong_usage("coord",
                           "coord needs --listen HOST:PORT, as in --listen 127.0.0.1:7400");
    return server_main(&(struct server_options){
        .dir = options_dir(options),
        .listen = options->listen,
        .insecure = options->insecure,
        .new_cluster = options->new_cluster,
        .supervised = options->supervised,
        .job = {.exact = options->exact,
                .min_nodes = (uint32_t)options->min_nodes,
                .max_restarts = (uint32_t)options->max_restarts,
                .keep = (uint32_t)options->keep,
                .threads = threads == NULL ? 0 : (uint32_t)strtoul(threads, NULL, 10),
                .patience_ms = options->patience_ms,
                .hang_timeout_ms = options->hang_timeout_ms,
                .checkpoint_every = options->checkpoint_every,
                .checkpoint_interval_ms = options->checkpoint_interval * 1000}});
}

static int command_node(const struct options *options)
{
    char host[MAX_NODE_NAME + 2] = "";
    struct error error;
    gethostname(host, sizeof host - 1);
    const char *name = options->name == NULL ? host : options->name;
    if (options->coord.port == 0)
        return wrong_usage("node", "node needs --coord HOST:PORT, the coordinator's address");
    if (options->advertise.host[0] != '\0' && options->advertise.port == 0)
        return wrong_usage("node",
                           "--advertise needs the port that other nodes are to dial, not 0");
    if (!node_name_is_valid(name)) {
        error_set(
            &error,
            "'%s' cannot be a node's name; give --name up to %d letters, digits, '.', '_' and "
            "'-', starting with a letter or digit",
            name, MAX_NODE_NAME);
        return wrong_usage("node", error.text);
    }
    struct path dir = options->dir != NULL ? path_format("%s", options->dir)
                                           : path_format(DEFAULT_DIR "/" NODES_FOLDER "/%s", name);
    return node_main(&(struct node_options){
        .name = name,
        .dir = dir.text,
        .coord = options->coord,
        .listen = options->listen,
        .advertise = options->advertise,
        .insecure = options->insecure,
        .workers = (uint32_t)options->workers,
        .machine_workers = (uint32_t)max_u64(options->machine_workers, options->workers),
        .supervised = options->supervised,
        .also_hold = options->also_hold,
        .program = options->operands});
}

#define FINDS_JOB "It finds the job through --dir or --coord."
#define WORKS_OFFLINE FINDS_JOB " With --dir it also works after the job has ended.\n"

static const struct command commands[] = {
    {"run", command_run, FLAGS_DIR | FLAGS_JOB | FLAGS_RUN, PROGRAM,
     "Train on this machine, with a whole cluster", "[flags] -- PROGRAM [ARGUMENT...]",
     "Starts a coordinator and the nodes, and restarts whatever dies. Ctrl-C saves a checkpoint\n"
     "and stops; a second one ends everything at once. Starting again with the same --dir\n"
     "resumes, on any number of nodes and workers.\n\n"
     "Example: paceline run --nodes 2 --workers-per-node 2 --dir job -- ./train\n"},
    {"coord", command_coord, FLAGS_DIR | FLAGS_JOB | FLAGS_COORD, NO_OPERANDS,
     "Run a job's coordinator", "--listen HOST:PORT [flags]",
     "It tracks the nodes and decides who computes what; no tensor passes through it. If it dies,\n"
     "steps go on: start it again with the same --dir and address. SIGTERM or Ctrl-C saves a\n"
     "checkpoint and stops the job.\n\n"
     "Example: paceline coord --listen 127.0.0.1:7400 --min-nodes 2 --dir job\n"},
    {"node", command_node, FLAGS_NODE, PROGRAM, "Run one node's workers, and join a job",
     "--coord HOST:PORT [flags] -- PROGRAM [ARGUMENT...]",
     "It waits for the coordinator to appear, and may join a job that is running. SIGTERM or\n"
     "Ctrl-C hands its work to the other nodes, and leaves.\n\n"
     "Example: paceline node --coord 127.0.0.1:7400 --name a --workers 2 -- ./train\n"},
    {"status", command_status, FLAGS_DIR | FLAGS_CLIENT | FLAGS_JSON | FLAGS_WATCH, NO_OPERANDS,
     "Show a job's progress and workers", "[flags]", WORKS_OFFLINE},
    {"events", command_events, FLAGS_DIR | FLAGS_CLIENT | FLAGS_JSON, NO_OPERANDS,
     "Show what has happened to a job", "[flags]", WORKS_OFFLINE},
    {"logs", command_logs, FLAGS_DIR | FLAGS_CLIENT, ONE_AT_MOST, "Show the output of workers",
     "[flags] [WORKER]",
     "WORKER is a name such as n0.1. Without one, it shows each in turn.\n" WORKS_OFFLINE},
    {"stop", command_stop, FLAGS_DIR | FLAGS_CLIENT, NO_OPERANDS,
     "Save a checkpoint and stop a job", "[flags]",
     "It returns when the job has stopped. " FINDS_JOB "\n"},
    {"drain", command_drain, FLAGS_DIR | FLAGS_CLIENT, NODE, "Take a node out of a running job",
     "[flags] NODE",
     "The node hands its work on and exits, as on SIGTERM, and no step is lost. It returns when\n"
     "the node has left. " FINDS_JOB "\n"},
};

static void print_overview(FILE *out)
{
    fputs("Paceline trains one model on many machines, and goes on when any of them fails.\n\n"
          "Usage: paceline COMMAND [flags]\n\nCommands:\n",
          out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-8s%s\n", commands[i].name, commands[i].summary);
    fputs(
        "\n`paceline COMMAND --help` describes each, and `paceline --version` gives the version.\n",
        out);
}

static int print_help(const struct command *command)
{
    printf("%s.\n\nUsage: paceline %s %s\n\n%s\nFlags:\n", command->summary, command->name,
           command->usage, command->details);
    options_print_help(stdout, command->flag_sets);
    puts("\nEach flag can also be set as a variable: --dir as PACELINE_DIR, and so on.\n"
         "The exit status is 0 on success, 1 on failure and 2 on wrong usage.");
    return 0;
}

static bool check_operands(const struct command *command, const struct options *options,
                           struct error *error)
{
    char **operands = options->operands;
    if (command->operands == PROGRAM)
        return operands[0] != NULL || (command->run == command_node && options->workers == 0) ||
               FAIL(error, "%s needs a program for its workers, as in: paceline %s ... -- ./train",
                    command->name, command->name);
    if (command->operands == NODE && operands[0] == NULL)
        return FAIL(error, "%s needs a node's name; `paceline status` lists them", command->name);
    if (command->operands != NO_OPERANDS && operands[0] != NULL)
        operands++;
    return operands[0] == NULL || FAIL(error, "%s does not take '%s'", command->name, operands[0]);
}

static int dispatch(const struct command *command, char **words)
{
    struct options options;
    struct error error;
    int status;
    if (!options_parse(&options, command->flag_sets, command->operands == PROGRAM, words, &error) ||
        (!options.help && !check_operands(command, &options, &error)))
        status = wrong_usage(command->name, error.text);
    else
        status = options.help ? print_help(command) : command->run(&options);
    strings_clear(&options.also_hold);
    return status;
}

int main(int count, char **words)
{
    struct error error;
    /* Started through /proc/self/exe, a process would be called "exe". */
    prctl(PR_SET_NAME, "paceline");
    if (count < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(words[1], KEEPER_COMMAND) == 0 && count > 4)
        return keeper_main(words[2], words[3], words + 4);
    if (strcmp(words[1], SERVICE_COMMAND) == 0 && count > 2)
        return service_main(words + 2);
    if (strcmp(words[1], "--version") == 0) {
        puts("paceline " PACE_VERSION);
        return 0;
    }
    bool help = strcmp(words[1], "help") == 0 || strcmp(words[1], "--help") == 0 ||
                strcmp(words[1], "-h") == 0;
    if (help && count == 2) {
        print_overview(stdout);
        return 0;
    }
    const char *name = words[help ? 2 : 1];
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return help ? print_help(&commands[i]) : dispatch(&commands[i], words + 2);
    error_set(&error, "there is no command '%s'", name);
    return wrong_usage("", error.text);
}
