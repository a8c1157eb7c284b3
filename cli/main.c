/* The `paceline` program: choosing a command, and its help. */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "broker/io/subreaper.h"
#include "checkpoint/io/service.h"
#include "cli/catalog_client.h"
#include "cli/commands.h"
#include "cli/fork.h"
#include "cli/places.h"
#include "cli/usage.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "worker/paceline.h"

enum operands { NO_OPERANDS, ONE_AT_MOST, NODE, WORKER, OUTPUT, PROGRAM, PLACE_AND_PROGRAM };

struct command {
    const char *name;
    int (*run)(const struct options *options);
    unsigned flag_sets;
    enum operands operands;
    const char *summary, *usage, *details;
    const char *file; /* An example of its OUTPUT. */
};

static int command_run(const struct options *given)
{
    struct options options = *given;
    struct gpus gpus;
    struct error error;
    int status = check_mode("run", given);
    if (status != 0 || (status = find_gpus("run", &options, &gpus)) != 0)
        return status;
    if (!options.workers_given && gpus.items_count > 0) {
        error_set(&error,
                  "%u GPU%s cannot be divided evenly among %" PRIu64
                  " nodes; give --workers-per-node",
                  gpus.items_count, plural(gpus.items_count), options.nodes);
        if (gpus.items_count % options.nodes != 0)
            return wrong_usage("run", error.text);
        options.workers_per_node = gpus.items_count / options.nodes;
    }
    if (!has_descriptors(
            descriptors_of_node(options.workers_per_node, options.nodes + options.servers - 1)))
        return EXIT_FAILED;
    if (!places_try_bucket(&options, true, &error)) {
        log_error("%s", error.text);
        return EXIT_FAILED;
    }
    descriptors_watch("`paceline run`");
    return run_cluster(&options, &gpus);
}

#define FINDS_JOB "It finds the job through --dir, which may be its place, or --coord."
#define WORKS_OFFLINE FINDS_JOB " With --dir it also works after the job has ended.\n"
#define READS_FOLDERS                                                                              \
    FINDS_JOB " --dir may also be the folder of a job that has\nended, or a --checkpoint-dir, "    \
              "also one such as s3://BUCKET/PREFIX.\n"

#define CHECKPOINT "checkpoint"
#define FLAGS_STORED (FLAGS_DIR | FLAGS_CLIENT | FLAGS_SHARED_DIR)

static const struct command commands[] = {
    {"run", command_run, FLAGS_DIR | FLAGS_JOB | FLAGS_RUN, PROGRAM,
     "Train on this machine, with a whole cluster", "[flags] -- PROGRAM [ARGUMENT...]",
     "Starts a coordinator and the nodes, and restarts whatever dies. Ctrl-C saves a checkpoint\n"
     "and stops; a second one ends everything at once. Starting again with the same --dir\n"
     "resumes, on any number of nodes and workers.\n\n"
     "Example: paceline run --nodes 2 --workers-per-node 2 --dir job -- ./train\n"},
    {"join", command_join, FLAGS_JOB | FLAGS_JOIN, PLACE_AND_PROGRAM,
     "Train on many machines, with this one command on each",
     "PLACE [flags] -- PROGRAM [ARGUMENT...]",
     "PLACE is s3://BUCKET/PREFIX or a shared folder, and holds the job and its checkpoints. The\n"
     "first machine to come begins or resumes the job, and any takes over if that one is lost.\n"
     "SIGTERM or Ctrl-C hands this machine's work on, or saves it if no other stays.\n\n"
     "Example: paceline join s3://bucket/my-job --key job.key --workers 8 -- python train.py\n"},
    {"coord", command_coord, FLAGS_DIR | FLAGS_JOB | FLAGS_COORD, NO_OPERANDS,
     "Run a job's coordinator", "[flags]",
     "It tracks the nodes and decides who computes what. Without --checkpoint-dir it keeps a "
     "whole\n"
     "copy of each checkpoint in its --dir. If it dies, steps go on: start it again with the same\n"
     "address. SIGTERM or Ctrl-C saves a checkpoint and stops the job.\n\n"
     "Example: paceline coord --listen 127.0.0.1:7400 --min-nodes 2 --dir job\n"},
    {"node", command_node, FLAGS_NODE, PROGRAM, "Run one node's workers, and join a job",
     "--coord HOST:PORT [flags] -- PROGRAM [ARGUMENT...]",
     "It waits for the coordinator to appear, and may join a job that is running. SIGTERM or\n"
     "Ctrl-C hands its work to the other nodes, and leaves.\n\n"
     "Example: paceline node --coord 127.0.0.1:7400 --name a --workers 2 -- ./train\n"},
    {"status", command_status, FLAGS_DIR | FLAGS_CLIENT | FLAGS_JSON | FLAGS_WATCH, NO_OPERANDS,
     "Show a job's progress, and what holds it up", "[flags]", WORKS_OFFLINE},
    {"events", command_events, FLAGS_DIR | FLAGS_CLIENT | FLAGS_JSON | FLAGS_FOLLOW, NO_OPERANDS,
     "Show what has happened to a job", "[flags]",
     "Each fault is told with its cause, what was done about it, and its cost.\n" WORKS_OFFLINE},
    {"logs", command_logs, FLAGS_DIR | FLAGS_CLIENT, ONE_AT_MOST, "Show the output of workers",
     "[flags] [WORKER]",
     "WORKER is a name such as n0.1. Without one, it shows each in turn.\n" WORKS_OFFLINE},
    {"stack", command_stack, FLAGS_DIR | FLAGS_CLIENT, WORKER, "Show where a Python worker is",
     "[flags] WORKER",
     "It prints the stack of each thread, even if the worker is stuck, and the worker goes "
     "on.\n" FINDS_JOB "\n\nExample: paceline stack --dir job n0.1\n"},
    {"report", command_report, FLAGS_DIR | FLAGS_CLIENT, OUTPUT, "Write the dashboard as one file",
     "[flags] OUT.html", WORKS_OFFLINE, "report.html"},
    {"trace", command_trace, FLAGS_DIR | FLAGS_CLIENT | FLAGS_TRACE, OUTPUT,
     "Write a timeline of some steps, for Perfetto", "[flags] OUT.json",
     "It shows when each worker computed and waited, and what the sums and the network "
     "took.\n" WORKS_OFFLINE "\nExample: paceline trace --dir job --steps 100-120 trace.json\n",
     "trace.json"},
    {"stop", command_stop, FLAGS_DIR | FLAGS_CLIENT, NO_OPERANDS,
     "Save a checkpoint and stop a job", "[flags]",
     "It returns when the job has stopped. " FINDS_JOB "\n"},
    {"drain", command_drain, FLAGS_DIR | FLAGS_CLIENT, NODE, "Take a node out of a running job",
     "[flags] NODE",
     "The node hands its work on and exits, as on SIGTERM, and no step is lost. It returns when\n"
     "the node has left. " FINDS_JOB "\n"},
    {"doctor", command_doctor, FLAGS_DIR | FLAGS_CLIENT | FLAGS_DOCTOR, NO_OPERANDS,
     "Check this machine, a job's nodes and their links", "[flags]",
     "Each problem comes with its remedy, and makes the exit status 1. Given the --dir or --coord\n"
     "of a running job, it checks every node too, and loads one link of each for half a second.\n"},
    {"ping", command_ping, FLAGS_DIR | FLAGS_CLIENT, ONE_AT_MOST,
     "See whether a coordinator or a node answers", "[flags] [HOST:PORT]",
     "It is a health check: the exit status is 1 unless the process there is awake and takes the\n"
     "key, which a node with --plain-bulk is not asked. Without an address it tries the job's\n"
     "coordinator.\n"},
    {"keygen", command_keygen, FLAGS_KEYGEN, OUTPUT,
     "Make a key, which a job needs beyond loopback", "[flags] FILE",
     "Whoever has the file can join, read and stop the job. Only you can read it, and no file is\n"
     "ever replaced.\n\nExample: paceline keygen job.key\n",
     "job.key"},
    {CHECKPOINT " save", command_save, FLAGS_DIR | FLAGS_CLIENT, NO_OPERANDS,
     "Save a checkpoint of a running job", "[flags]",
     "Training goes on. It returns when the checkpoint is safe on the disks.\n" FINDS_JOB "\n"},
    {CHECKPOINT " list", command_list, FLAGS_STORED | FLAGS_JSON, NO_OPERANDS,
     "List the checkpoints, and where their copies are", "[flags]", READS_FOLDERS},
    {CHECKPOINT " verify", command_verify, FLAGS_STORED, NO_OPERANDS,
     "Read every copy, and name each damaged file", "[flags]",
     "The exit status is 1 if it finds damage. A running job then repairs what it "
     "can.\n" READS_FOLDERS},
    {CHECKPOINT " export", command_export, FLAGS_STORED | FLAGS_EXPORT, OUTPUT,
     "Write a checkpoint's model as one safetensors file", "[flags] OUT.safetensors",
     READS_FOLDERS "\nExample: paceline checkpoint export --dir job model.safetensors\n",
     "model.safetensors"},
};

/* Of the commands whose names start with `prefix`. */
static void print_overview(FILE *out, const char *prefix)
{
    if (prefix[0] == '\0')
        fputs("Paceline trains one model on many machines, and goes on when any of them fails.\n\n",
              out);
    fprintf(out, "Usage: paceline %sCOMMAND [flags]\n\nCommands:\n", prefix);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strncmp(commands[i].name, prefix, strlen(prefix)) == 0)
            fprintf(out, "  %-*s%s\n", 19 - (int)strlen(prefix), commands[i].name + strlen(prefix),
                    commands[i].summary);
    fprintf(out,
            "\n`paceline %sCOMMAND --help` describes each, and `paceline --version` gives the "
            "version.\n",
            prefix);
}

static unsigned flags_of(const struct command *command)
{
    return command->flag_sets | (command->flag_sets == FLAGS_KEYGEN ? 0 : FLAGS_KEY);
}

static int print_help(const struct command *command)
{
    printf("%s.\n\nUsage: paceline %s %s\n\n%s\nFlags:\n", command->summary, command->name,
           command->usage, command->details);
    options_print_help(stdout, flags_of(command));
    puts("\nEach flag can also be set as a variable: --dir as PACELINE_DIR, and so on.\n"
         "The exit status is 0 on success, 1 on failure and 2 on wrong usage.");
    return 0;
}

static bool check_operands(const struct command *command, const struct options *options,
                           struct error *error)
{
    char **operands = options->operands;
    if (command->operands == PLACE_AND_PROGRAM)
        return (options->operands_before_dashes == 1 && operands[0][0] != '\0' &&
                (operands[1] != NULL || options->workers == 0)) ||
               FAIL(error, "join needs one place, and then a program after --, as in: paceline "
                           "join s3://bucket/my-job -- ./train");
    if (command->operands == PROGRAM)
        return operands[0] != NULL || (command->run == command_node && options->workers == 0) ||
               FAIL(error, "%s needs a program for its workers, as in: paceline %s ... -- ./train",
                    command->name, command->name);
    if ((command->operands == NODE || command->operands == WORKER) && operands[0] == NULL)
        return FAIL(error, "%s needs a %s's name; `paceline status` lists them", command->name,
                    command->operands == NODE ? "node" : "worker");
    if (command->operands == OUTPUT && operands[0] == NULL)
        return FAIL(error, "%s needs a file to write, as in: paceline %s %s", command->name,
                    command->name, command->file);
    if (command->operands != NO_OPERANDS && operands[0] != NULL)
        operands++;
    bool may_be_job = operands[0] != NULL && strchr(operands[0], '/') != NULL &&
                      (command->flag_sets & FLAGS_CLIENT) != 0;
    return operands[0] == NULL ||
           FAIL(error, "%s does not take '%s'%s", command->name, operands[0],
                may_be_job ? "; name a job's folder or place with --dir" : "");
}

static int dispatch(const struct command *command, char **words)
{
    struct options options;
    struct error error;
    int status;
    descriptors_raise_limit();
    if (!options_parse(&options, flags_of(command), command->operands == PROGRAM, words, &error) ||
        (!options.help &&
         (!check_operands(command, &options, &error) ||
          !places_are_valid(&options, (command->flag_sets & FLAGS_CLIENT) != 0, &error) ||
          ((command->flag_sets & (FLAGS_RUN | FLAGS_COORD)) != 0 &&
           !(folders_are_in_place(&options, &error) && fork_spares_source(&options, &error))))))
        status = wrong_usage(command->name, error.text);
    else if (options.help)
        status = print_help(command);
    else
        status = has_descriptors(BASE_DESCRIPTORS) ? command->run(&options) : EXIT_FAILED;
    strings_clear(&options.also_hold);
    strings_clear(&options.words);
    return status;
}

static bool asks_for_help(const char *word)
{
    return strcmp(word, "help") == 0 || strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

/* `words` are those after the command's name. */
static int choose(const char *prefix, const char *name, char **words, bool help)
{
    struct strbuf text;
    if (name == NULL || asks_for_help(name)) {
        help |= name != NULL;
        if (name != NULL && words[0] != NULL && !asks_for_help(words[0]))
            return choose(prefix, words[0], words + 1, true);
        print_overview(help ? stdout : stderr, prefix);
        return help ? 0 : EXIT_USAGE;
    }
    if (prefix[0] == '\0' && strcmp(name, CHECKPOINT) == 0)
        return choose(CHECKPOINT " ", words[0], words + 1, help);
    strbuf_set(&text, "%s%s", prefix, name);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(text.text, commands[i].name) == 0)
            return help ? print_help(&commands[i]) : dispatch(&commands[i], words);
    strbuf_set(&text, "there is no command '%s'%s", text.text,
               name[0] == '-' ? "; flags come after the command" : "");
    return wrong_usage(prefix[0] == '\0' ? "" : CHECKPOINT, text.text);
}

int main(int count, char **words)
{
    /* Started through /proc/self/exe, a process would be called "exe". */
    prctl(PR_SET_NAME, "paceline");
    if (count > 4 && strcmp(words[1], SUBREAPER_COMMAND) == 0)
        return subreaper_main(words[2], words[3], words + 4);
    if (count > 3 && strcmp(words[1], SERVICE_COMMAND) == 0)
        return service_main(strcmp(words[2], storage_kind_names[STORAGE_SHARED]) == 0
                                ? STORAGE_SHARED
                                : STORAGE_NODE,
                            words + 3);
    if (count > 1 && strcmp(words[1], "--version") == 0) {
        puts("paceline " PACE_VERSION);
        return 0;
    }
    return choose("", count > 1 ? words[1] : NULL, words + 2, false);
}
