#include "cli/options.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/net/key.h"
#include "common/util/text.h"

enum flag_kind { SWITCH, TEXT, NUMBER, SECONDS, ADDRESS, TEXTS };

enum { MOST_SECONDS = 10000000 };

struct flag {
    const char *name, *value;
    unsigned sets;
    enum flag_kind kind;
    size_t offset;
    const char *help;              /* NULL for one that only `run` passes. */
    uint64_t least, most, initial; /* SECONDS are held as milliseconds. */
};

#define ANY_NODE (FLAGS_NODE | FLAGS_JOIN)
#define AGREED (FLAGS_JOB | FLAGS_AGREED)

/* As torchrun and Paddle's launcher spell them. */
static const struct alias {
    const char *name, *flag;
    unsigned sets;
} aliases[] = {
    {"--selected_gpus", "--gpus", FLAGS_RUN | ANY_NODE},
    {"--nnodes", "--nodes", FLAGS_RUN},
    {"--nnodes", "--min-nodes", FLAGS_COORD | FLAGS_JOIN},
    {"--nproc-per-node", "--workers-per-node", FLAGS_RUN},
    {"--nproc_per_node", "--workers-per-node", FLAGS_RUN},
    {"--nproc-per-node", "--workers", ANY_NODE},
    {"--nproc_per_node", "--workers", ANY_NODE},
    {"--master_port", "--master-port", FLAGS_RUN | ANY_NODE},
    {"--max_restarts", "--max-restarts", FLAGS_JOB},
};

#define AT(member) offsetof(struct options, member)

static const struct flag flags[] = {
    {"nodes", "N", FLAGS_RUN, NUMBER, AT(nodes), "nodes with workers; also --nnodes", 1,
     MAX_NODES / 2, 1},
    {"workers-per-node", "M", FLAGS_RUN, NUMBER, AT(workers_per_node),
     "workers on each; also --nproc-per-node", 1, MAX_NODE_WORKERS, 1},
    {"servers", "S", FLAGS_RUN, NUMBER, AT(servers),
     "further nodes that only sum gradients, or hold parameters", 0, MAX_NODES / 2, 0},
    {"chaos", "SECONDS", FLAGS_RUN, SECONDS, AT(chaos_ms),
     "kill or freeze a random process at this mean interval", 10},
    {"gpus", "LIST", FLAGS_DOCTOR, TEXT, AT(gpus),
     .help = "the GPUs that must work, as in 0,1, or all"},
    {"gpus", "LIST", FLAGS_RUN | ANY_NODE, TEXT, AT(gpus),
     .help = "as in 0,1, or all; workers take them in turn, by default one each"},
    {"master-port", "PORT", FLAGS_RUN | ANY_NODE, NUMBER, AT(master_port),
     "the workers' MASTER_PORT; 0 for a free one", 0, UINT16_MAX, 0},
    {"open-master-port", NULL, FLAGS_RUN | ANY_NODE, SWITCH, AT(open_master_port),
     .help = "let other machines reach a script's store, in a job on one machine"},
    {"coord", "HOST:PORT", FLAGS_NODE | FLAGS_CLIENT, ADDRESS, AT(coord),
     .help = "the coordinator's address"},
    {"name", "NAME", ANY_NODE, TEXT, AT(name),
     .help = "the node's name in the job (default: the host's)"},
    {"workers", "M", ANY_NODE, NUMBER, AT(workers), "workers to start; 0 makes it a server", 0,
     MAX_NODE_WORKERS, 1},
    {"listen", "HOST:PORT", FLAGS_COORD, ADDRESS, AT(listen),
     .help = "where to listen; port 0 finds a free one (default: 127.0.0.1:7400)"},
    {"listen", "HOST:PORT", FLAGS_NODE, ADDRESS, AT(listen),
     .help = "where to listen (default: towards the coordinator, on 7401 to 7432)"},
    {"listen", "HOST:PORT", FLAGS_JOIN, ADDRESS, AT(listen),
     .help = "where its node listens (default: this machine's address, on 7401 to 7432)"},
    {"coord-port", "PORT", FLAGS_JOIN, NUMBER, AT(coord_port),
     "where its coordinator listens; 0 for 7400 or the next free one", 0, UINT16_MAX, 0},
    {"grace", "SECONDS", FLAGS_NODE, SECONDS, AT(grace_ms),
     "how long it may take to leave after SIGTERM (default: 60)", 1000},
    {"grace", "SECONDS", FLAGS_JOIN, SECONDS, AT(grace_ms),
     "how long it may take to leave after SIGTERM (default: 120)", 1000},
    {"advertise", "HOST:PORT", ANY_NODE, ADDRESS, AT(advertise),
     .help = "the address at which other nodes reach this one, if it differs"},
    {"key", "FILE", FLAGS_KEY, TEXT, AT(key), .help = "the job's key, from `paceline keygen`"},
    {"plain-bulk", NULL, FLAGS_COORD | FLAGS_JOIN | FLAGS_AGREED, SWITCH, AT(plain_bulk),
     .help = "with --key, leave tensors unencrypted, for a trusted network"},
    {"if-missing", NULL, FLAGS_KEYGEN, SWITCH, AT(if_missing),
     .help = "keep a key that is there already"},
    {"insecure", NULL, FLAGS_COORD | ANY_NODE, SWITCH, AT(insecure),
     .help = "listen beyond loopback, with no authentication or encryption"},
    {"min-nodes", "N", FLAGS_COORD | FLAGS_JOIN, NUMBER, AT(min_nodes),
     "nodes to wait for before the first step (default: 1)", 1, MAX_NODES},
    {"dir", "DIR", FLAGS_DIR, TEXT, AT(dir), .help = "the job's folder (default: " DEFAULT_DIR ")"},
    {"dir", "DIR", FLAGS_NODE, TEXT, AT(dir),
     .help = "its logs and checkpoint shares (default: " DEFAULT_DIR "/nodes/NAME)"},
    {"dir", "DIR", FLAGS_JOIN, TEXT, AT(dir),
     .help = "scratch for its logs and checkpoint shares (default: paceline-scratch/NAME)"},
    {"pool", "DIR", ANY_NODE, TEXT, AT(pool),
     .help = "take the first free folder in DIR as its --dir and --name: n0, n1..."},
    {"exact", NULL, AGREED, SWITCH, AT(exact),
     .help = "add in one fixed order: the same bits on any number of workers"},
    {"mode", "sync|async", AGREED, TEXT, AT(mode),
     .help = "async has servers apply each worker's steps as they come (default: sync)"},
    {"wire", "TYPE", AGREED, TEXT, AT(wire),
     .help =
         "bfloat16 rounds what goes between nodes; int8 or int4 only merges (default: float32)"},
    {"local-steps", "H", AGREED, NUMBER, AT(local_steps),
     "let each node train alone, and merge them every H steps; 0 for never", 0, 1000000, 0},
    {"outer-lr", "RATE", AGREED, TEXT, AT(outer_lr),
     .help = "the learning rate of a merge (default: " DEFAULT_OUTER_LR ")"},
    {"outer-momentum", "MOMENTUM", AGREED, TEXT, AT(outer_momentum),
     .help = "the Nesterov momentum of a merge (default: " DEFAULT_OUTER_MOMENTUM ")"},
    {"nccl-type", "TYPE", AGREED, TEXT, AT(nccl_type),
     .help = "bfloat16 has NCCL add a node's gradients in 16 bits (default: float32)"},
    {"staleness", "N", AGREED, NUMBER, AT(staleness),
     "in async mode, the most updates that a gradient may miss (default: 8 per worker)", 0,
     INT32_MAX, NEVER},
    {"checkpoint-every", "STEPS", AGREED, NUMBER, AT(checkpoint_every),
     "save at each multiple of STEPS; 0 for never", 0, MAX_BYTES, 0},
    {"checkpoint-interval", "SECONDS", AGREED, NUMBER, AT(checkpoint_interval),
     "save after this long without a save; 0 for never", 0, UINT32_MAX, 300},
    {"keep", "N", AGREED, NUMBER, AT(keep), "checkpoints to keep", 1, 1000, 3},
    {"checkpoint-dir", "DIR", FLAGS_RUN | FLAGS_COORD, TEXT, AT(checkpoint_dir),
     .help = "keep a further, complete copy in a shared folder, or in s3://BUCKET/PREFIX"},
    {"checkpoint-dir", "DIR", FLAGS_SHARED_DIR, TEXT, AT(checkpoint_dir),
     .help = "the job's further copy; without --dir, only that is read"},
    {"resume-from", "STEP", FLAGS_JOB, NUMBER, AT(resume_from),
     "go back to that checkpoint, and give up the later; 0 for the newest", 0, MAX_BYTES, 0},
    {"accept-changes", NULL, FLAGS_JOB, SWITCH, AT(accept_changes),
     .help = "resume although the arguments, settings or data differ, or the job has ended"},
    {"init-from", "PLACE[@STEP]", FLAGS_JOB, TEXT, AT(init_from),
     .help = "begin a new job from a checkpoint in another's --dir or --checkpoint-dir"},
    {"state", "NAME", FLAGS_EXPORT, TEXT, AT(state),
     .help = "the part of the state, such as optimizer (default: model)"},
    {"step", "STEP", FLAGS_EXPORT, NUMBER, AT(step), "the checkpoint's step; 0 for the newest", 0,
     MAX_BYTES, 0},
    {"max-restarts", "N", AGREED, NUMBER, AT(max_restarts),
     "restarts of each worker, or of all fixed ranks, after own errors", 0, INT32_MAX, 3},
    {"patience", "SECONDS", AGREED, SECONDS, AT(patience_ms),
     "wait this long for a late worker (default: 4 steps' time, at least 1)", 1},
    {"hang-timeout", "SECONDS", AGREED, SECONDS, AT(hang_timeout_ms),
     "replace a worker that is stuck for this long; 0 for never", .initial = 1800000},
    {"http", "[HOST:]PORT", FLAGS_JOB, ADDRESS, AT(http),
     .help = "serve a dashboard and /metrics; the host is 127.0.0.1 unless given"},
    {"http-names", "LIST", FLAGS_JOB, TEXT, AT(http_names),
     .help = "the host names that the dashboard answers to, as in a,b.example.com"},
    {"json", NULL, FLAGS_JSON, SWITCH, AT(json), .help = "print JSON"},
    {"watch", NULL, FLAGS_WATCH, SWITCH, AT(watch), .help = "print it again until the job ends"},
    {"follow", NULL, FLAGS_FOLLOW, SWITCH, AT(follow), .help = "print new ones until the job ends"},
    {"steps", "FIRST-LAST", FLAGS_TRACE, TEXT, AT(steps),
     .help = "as in 100-120; it waits for those to come (default: the latest 50)"},
    {"supervised", NULL, FLAGS_COORD | FLAGS_NODE | FLAGS_DOCTOR, SWITCH, .offset = AT(supervised)},
    {"new-cluster", NULL, FLAGS_COORD, SWITCH, .offset = AT(new_cluster)},
    {"machine-workers", "N", FLAGS_NODE, NUMBER, AT(machine_workers), NULL, 0, UINT32_MAX, 0},
    {"role", "ROLE", FLAGS_JOIN, TEXT, .offset = AT(role)},
    {"own-name", "NAME", FLAGS_JOIN, TEXT, .offset = AT(own_name)},
    {"own-dir", "DIR", FLAGS_JOIN, TEXT, .offset = AT(own_dir)},
    {"for-node", "NAME", FLAGS_DOCTOR, TEXT, .offset = AT(for_node)},
    {"also-hold", "DIR", FLAGS_NODE, TEXTS, .offset = AT(also_hold)},
};

static bool set_number(const struct flag *flag, const char *text, uint64_t *number,
                       struct error *error)
{
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end != '\0')
        return FAIL(error, "'%s' is not a whole number from %" PRIu64 " up", text, flag->least);
    if (*number < flag->least)
        return FAIL(error, "it must be at least %" PRIu64, flag->least);
    return (errno == 0 && *number <= flag->most) ||
           FAIL(error, "it must be at most %" PRIu64, flag->most);
}

static bool set_seconds(const struct flag *flag, const char *text, uint64_t *ms,
                        struct error *error)
{
    char *end;
    double seconds = strtod(text, &end);
    if (text[strspn(text, "0123456789.")] != '\0' || end == text || *end != '\0')
        return FAIL(error, "'%s' is not a number of seconds, such as 2 or 0.5", text);
    if (seconds > MOST_SECONDS)
        return FAIL(error, "it must be at most %d", MOST_SECONDS);
    *ms = (uint64_t)ceil(seconds * 1000 - 1e-6);
    return *ms >= flag->least || FAIL(error, "it must be at least %g", (double)flag->least / 1000);
}

static bool set_switch(const char *text, bool *on, struct error *error)
{
    static const char *const words[] = {"0", "1", "false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *on = i % 2 == 1;
            return true;
        }
    }
    return FAIL(error, "'%s' is neither 1 nor 0", text);
}

static bool set_http(const char *text, struct address *address, struct error *error)
{
    const char *port = text + (text[0] == ':');
    struct strbuf whole;
    strbuf_set(&whole, "127.0.0.1:%s", port);
    bool only_port = port[0] != '\0' && port[strspn(port, "0123456789")] == '\0';
    return address_parse(only_port ? whole.text : text, address, error);
}

static bool set(struct options *options, const struct flag *flag, const char *text,
                struct error *error)
{
    void *member = (char *)options + flag->offset;
    options->workers_given |= flag->offset == AT(workers) || flag->offset == AT(workers_per_node);
    switch (flag->kind) {
    case SWITCH:
        return set_switch(text, member, error);
    case TEXT:
        if (flag->offset == AT(key) && key_is_spelled_out(text))
            return FAIL(error, "give the path of the key's file, not the key itself");
        *(const char **)member = text;
        return text[0] != '\0' || FAIL(error, "it is empty");
    case NUMBER:
        return set_number(flag, text, member, error);
    case SECONDS:
        return set_seconds(flag, text, member, error);
    case ADDRESS:
        return flag->offset == AT(http) ? set_http(text, member, error)
                                        : address_parse(text, member, error);
    case TEXTS:
        strings_add(member, "%s", text);
        return true;
    }
    return false;
}

static bool take_variable(struct options *options, const struct flag *flag, struct error *error)
{
    char name[64];
    snprintf(name, sizeof name, "PACELINE_%s", flag->name);
    for (char *at = name; *at != '\0'; at++)
        *at = (char)(*at == '-' ? '_' : toupper(*at));
    const char *text = getenv(name);
    return !text_is_set(text) || set(options, flag, text, error) ||
           FAIL(error, "%s: %s", name, error->text);
}

static const struct flag *find(const char *word, unsigned sets, struct error *error)
{
    size_t length = strcspn(word, "=");
    for (const struct alias *alias = aliases; alias < aliases + COUNT_OF(aliases); alias++)
        if ((alias->sets & sets) != 0 && length == strlen(alias->name) &&
            strncmp(word, alias->name, length) == 0)
            return find(alias->flag, sets, error);
    const struct flag *near = NULL;
    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        if ((flag->sets & sets) == 0 || word[1] != '-')
            continue;
        if (length == 2 + strlen(flag->name) && strncmp(word + 2, flag->name, length - 2) == 0)
            return flag;
        if (near == NULL && flag->help != NULL && strncmp(word + 2, flag->name, 3) == 0)
            near = flag;
    }
    if (near != NULL)
        error_set(error, "unknown flag %.*s; did you mean --%s?", (int)length, word, near->name);
    else
        error_set(error, "unknown flag %.*s", (int)length, word);
    return NULL;
}

/* Moves `*at` past the flag's value, if that is the next word. */
static const struct flag *take_flag(struct options *options, unsigned sets, char ***at,
                                    struct error *error)
{
    const char *word = **at;
    const struct flag *flag = find(word, sets, error);
    if (flag == NULL)
        return NULL;
    const char *value = strchr(word, '=');
    if (value != NULL) {
        value++;
    } else if (flag->kind == SWITCH) {
        value = "1";
    } else if ((value = *++*at) == NULL || strncmp(value, "--", 2) == 0) {
        error_set(error, "--%s needs a value, as in --%s %s", flag->name, flag->name, flag->value);
        return NULL;
    }
    if (set(options, flag, value, error))
        return flag;
    error_set(error, "--%s: %s", flag->name, error->text);
    return NULL;
}

bool options_parse(struct options *options, unsigned sets, bool program, char **words,
                   struct error *error)
{
    bool given[COUNT_OF(flags)] = {false};
    bool in_flags = true;
    char **operand = words;
    *options = (struct options){.operands = words};
    strings_add_all(&options->words, words);
    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++)
        if (flag->kind == NUMBER || flag->kind == SECONDS)
            *(uint64_t *)((char *)options + flag->offset) = flag->initial;
    for (char **at = words; *at != NULL && !options->help; at++) {
        if (!in_flags || (*at)[0] != '-') {
            *operand++ = *at;
            options->operands_before_dashes += in_flags;
            in_flags = in_flags && !program;
        } else if (strcmp(*at, "--") == 0) {
            in_flags = false;
        } else if (strcmp(*at, "--help") == 0 || strcmp(*at, "-h") == 0) {
            options->help = true;
        } else {
            const struct flag *flag = take_flag(options, sets, &at, error);
            if (flag == NULL)
                return options->operands_before_dashes > 1 && (sets & FLAGS_JOIN) != 0 &&
                       FAIL(error, "%s; put -- before the program", error->text);
            given[flag - flags] = true;
        }
    }
    *operand = NULL;
    /* A --dir on the command line beats a PACELINE_COORD that is set for a whole container. */
    bool dir_names_job = options->dir != NULL && (sets & FLAGS_CLIENT) != 0;
    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        if (!given[flag - flags] && (flag->sets & sets) != 0 && flag->help != NULL &&
            !options->supervised && !options->help &&
            !(dir_names_job && flag->offset == AT(coord)) && !take_variable(options, flag, error))
            return false;
    }
    return true;
}

void options_print_help(FILE *out, unsigned sets)
{
    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        if ((flag->sets & sets) == 0 || flag->help == NULL)
            continue;
        int width = fprintf(out, "  --%s %s", flag->name, flag->value == NULL ? "" : flag->value);
        fprintf(out, "%*s%s", 33 - width, "", flag->help);
        if (flag->kind == NUMBER && flag->initial != NEVER)
            fprintf(out, " (default: %" PRIu64 ")", flag->initial);
        if (flag->kind == SECONDS && flag->initial != 0)
            fprintf(out, " (default: %g)", (double)flag->initial / 1000);
        fputc('\n', out);
    }
}

void options_forward(const struct options *options, unsigned sets, struct strings *arguments)
{
    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        const void *member = (const char *)options + flag->offset;
        if ((flag->sets & sets) != 0 && flag->kind == SWITCH && *(const bool *)member)
            strings_add(arguments, "--%s", flag->name);
        if ((flag->sets & sets) != 0 && flag->kind == TEXT && *(const char *const *)member != NULL)
            strings_add(arguments, "--%s=%s", flag->name, *(const char *const *)member);
        if ((flag->sets & sets) != 0 && flag->kind == ADDRESS &&
            ((const struct address *)member)->host[0] != '\0')
            strings_add(arguments, "--%s=%s", flag->name, address_format(member).text);
        if ((flag->sets & sets) != 0 && flag->kind == NUMBER && *(const uint64_t *)member != NEVER)
            strings_add(arguments, "--%s=%" PRIu64, flag->name, *(const uint64_t *)member);
        if ((flag->sets & sets) != 0 && flag->kind == SECONDS &&
            *(const uint64_t *)member != flag->initial)
            strings_add(arguments, "--%s=%.3f", flag->name,
                        (double)*(const uint64_t *)member / 1000);
    }
}
