/* `paceline doctor` and `paceline ping`. Each node runs a doctor of its own for the one that the
 * user has started, and so tries its links from its own end. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "cli/checks.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "common/net/probe.h"
#include "common/os/clock.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "worker/paceline.h"

enum {
    /* Each may take seconds, and the rest would say the same. */
    MOST_BAD_LINKS = 5,
    ASK_AGAIN_MS = 100,
    CHECKUP_MS = 300000,
};

/* Less than a network of 100 Mbit/s gives. */
#define SLOW_BYTES_PER_SECOND 10e6

/* Ends the output of a node's doctor, so that one that dies is not taken to have passed. */
#define LAST_LINE "end\n"

static bool check_link(struct checks *checks, struct client *client, const struct meeting *meeting,
                       const char *from, const struct peer_info *to, bool timed)
{
    struct address address;
    struct link_speed speed;
    struct error error;
    bool ok = address_parse(to->address, &address, &error);
    if (ok) {
        address = address_seen_from(&address, &meeting->coord);
        ok = timed ? probe_speed(client->net, &address, to->token, &speed, &error)
                   : probe_node(client->net, &address, to->token, &error) == FOUND;
    }
    if (!ok)
        checks_add(checks, FINDING_PROBLEM,
                   "%s cannot reach %s: %s. Behind NAT, give %s --advertise", from, to->name,
                   error.text, to->name);
    bool expects_slow = meeting->cluster_info->cluster_info.has_local_steps;
    bool slow = ok && timed && speed.bytes_per_second < SLOW_BYTES_PER_SECOND;
    if (ok && timed)
        checks_add(checks,
                   !slow          ? FINDING_OK
                   : expects_slow ? FINDING_NOTE
                                  : FINDING_PROBLEM,
                   "%s to %s: %.1f MB/s %s, and a round trip of %.2f ms%s", from, to->name,
                   speed.bytes_per_second / 1e6,
                   to->token == 0 && net_has_key(client->net) ? "encrypted" : "unencrypted",
                   speed.round_trip_ms,
                   slow ? "; look for a slow interface or lost packets between them" : "");
    return ok;
}

/* Every link is tried, and the one to the next node is timed. */
static void check_links(struct checks *checks, struct client *client, const struct meeting *meeting,
                        const char *name)
{
    const struct cluster_info *cluster_info = &meeting->cluster_info->cluster_info;
    uint32_t count = cluster_info->nodes_count;
    uint32_t own = 0;
    unsigned bad = 0;
    while (own < count && strcmp(cluster_info->nodes[own].name, name) != 0)
        own++;
    for (uint32_t i = 1; own < count && i < count && bad < MOST_BAD_LINKS; i++)
        bad += !check_link(checks, client, meeting, name, &cluster_info->nodes[(own + i) % count],
                           i == 1);
    if (bad == 0 && own < count && count > 2)
        checks_add(checks, FINDING_OK, "%s reaches the %u other nodes", name, count - 1);
}

static void pass_on_checkup(struct checks *checks, const char *name, const char *text)
{
    char *lines = xformat("%s", text);
    char *last = lines + strlen(lines) - min_u64(strlen(lines), strlen(LAST_LINE));
    bool whole = strcmp(last, LAST_LINE) == 0;
    if (whole)
        *last = '\0';
    checks_pass_on(checks, lines);
    free(lines);
    if (!whole)
        checks_add(checks, FINDING_PROBLEM,
                   "the check of %s was cut short; run `paceline doctor` on its machine", name);
}

static void ask_node(struct checks *checks, struct client *client, const char *name)
{
    struct message request = {MSG_ASK_OUTPUT, .ask_output = {.name = name, .kind = OUTPUT_CHECKUP}};
    for (uint64_t deadline_ms = clock_now_ms() + CHECKUP_MS; clock_now_ms() < deadline_ms;
         poll(NULL, 0, ASK_AGAIN_MS)) {
        struct message *answer = client_ask(client, &request, MSG_OUTPUT);
        if (answer == NULL)
            break;
        const struct output *output = &answer->output;
        bool done = strcmp(output->name, name) == 0 && !output->pending;
        if (done && text_is_set(output->error))
            checks_add(checks, FINDING_PROBLEM, "%s", output->error);
        else if (done)
            pass_on_checkup(checks, name, output->text);
        message_unref(answer);
        if (done)
            return;
    }
    checks_add(checks, FINDING_PROBLEM, "%s does not answer; see whether it is frozen", name);
}

/* A link's check shows only that some node answers there. */
static void check_address(struct checks *checks, const struct cluster_info *cluster_info,
                          const struct peer_info *node)
{
    for (const struct peer_info *other = cluster_info->nodes; other < node; other++) {
        if (strcmp(other->address, node->address) == 0) {
            checks_add(checks, FINDING_PROBLEM,
                       "%s and %s both advertise %s; give each an --advertise of its own",
                       other->name, node->name, node->address);
            return;
        }
    }
}

/* This comes before the links are timed, which disturbs the measures. */
static void check_bottleneck(struct checks *checks, struct client *client)
{
    struct message *answer =
        client_ask(client, &(struct message){.type = MSG_ASK_STATUS}, MSG_STATUS);
    enum bottleneck_kind kind = answer == NULL ? BOTTLENECK_NONE : answer->status.bottleneck.kind;
    if (kind == BOTTLENECK_LINK || kind == BOTTLENECK_NODE || kind == BOTTLENECK_NETWORK)
        checks_add(checks, FINDING_NOTE, "%s", answer->status.bottleneck.text);
    message_unref(answer);
}

static void check_nodes(struct checks *checks, struct client *client, const struct meeting *meeting)
{
    const struct cluster_info *cluster_info = &meeting->cluster_info->cluster_info;
    checks_add(checks, FINDING_OK, "the coordinator answers at %s, with %u node%s",
               address_format(&meeting->coord).text, cluster_info->nodes_count,
               plural(cluster_info->nodes_count));
    if (cluster_info->nodes_down > 0)
        checks_add(checks, FINDING_NOTE,
                   "it has lost %u node%s, which this cannot check; see `paceline status`",
                   cluster_info->nodes_down, plural(cluster_info->nodes_down));
    if (strcmp(cluster_info->version, PACE_VERSION) != 0)
        checks_add(checks, FINDING_NOTE, "it runs Paceline %s, with the same protocol",
                   cluster_info->version);
    if (!net_has_key(client->net))
        checks_add(checks, FINDING_NOTE,
                   "it has no key, so whoever reaches it can steer it; see `paceline keygen`");
    check_bottleneck(checks, client);
    EACH (node, cluster_info, nodes) {
        printf("Node %s, at %s\n", node->name, text_sanitized(node->address).text);
        check_address(checks, cluster_info, node);
        ask_node(checks, client, node->name);
    }
}

static void check_job(struct checks *checks, struct client *client, const char *for_node)
{
    struct meeting meeting = {0};
    if (for_node == NULL)
        puts("The job");
    if (!client_is_live(client))
        checks_add(checks, FINDING_NOTE,
                   "none is running in %s; to check the network, give its --dir or --coord",
                   client->dir);
    else if (!client_locate(client) ||
             probe_coord(client->net, &client->contact.coord, client->contact.job_id, &meeting,
                         &client->error) != FOUND)
        checks_add(checks, FINDING_PROBLEM, "%s", client->error.text);
    else if (for_node != NULL)
        check_links(checks, client, &meeting, for_node);
    else
        check_nodes(checks, client, &meeting);
    message_unref(meeting.cluster_info);
}

int command_doctor(const struct options *options)
{
    struct checks checks = {0};
    struct client client;
    struct key key;
    struct error error;
    if (options->for_node == NULL)
        puts("This machine");
    fflush(stdout);
    checks_on_machine(&checks, options);
    client_open(&client, options);
    if (key_load(options->key, &key, &error))
        check_job(&checks, &client, options->for_node);
    else
        checks_add(&checks, FINDING_PROBLEM, "%s", error.text);
    if (options->for_node != NULL)
        fputs(LAST_LINE, stdout);
    else if (checks.problems == 0)
        puts("No problems found.");
    else
        printf("%u problem%s found.\n", checks.problems, plural(checks.problems));
    return client_close(&client, true) != 0 || checks.problems > 0 ? EXIT_FAILED : 0;
}

int command_ping(const struct options *options)
{
    struct options target = *options;
    struct client client;
    struct meeting meeting = {0};
    struct error error;
    if (options->operands[0] != NULL &&
        !address_parse(options->operands[0], &target.coord, &error)) {
        log_error("%s", error.text);
        return EXIT_USAGE;
    }
    client_open(&client, &target);
    const struct contact *contact = &client.contact;
    enum finding finding =
        !client_locate(&client)
            ? FOUND_NOTHING
            : probe_coord(client.net, &contact->coord, contact->job_id, &meeting, &client.error);
    if (contact->coord.host[0] == '\0' && !client_is_live(&client))
        error_set(&client.error,
                  "no job is running in %s; name its folder with --dir, or give HOST:PORT",
                  client.dir);
    bool is_node = finding == FOUND_OTHER_ROLE && options->operands[0] != NULL;
    if (is_node)
        finding = probe_node(client.net, &contact->coord, 0, &client.error);
    if (finding == FOUND)
        printf("%s answers at %s\n", is_node ? "a node" : "a coordinator",
               address_format(&contact->coord).text);
    message_unref(meeting.cluster_info);
    return client_close(&client, finding == FOUND);
}
