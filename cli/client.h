/* client.h: reaching a job through --coord or --dir. */
#ifndef PACE_CLI_CLIENT_H
#define PACE_CLI_CLIENT_H

#include "cli/options.h"
#include "cli/place_reader.h"
#include "common/net/contact.h"
#include "common/net/net.h"

struct client {
    const struct options *options;
    const char *dir;        /* NULL with --coord. */
    struct contact contact; /* No host until it is known. */
    struct key key;
    bool refused; /* By the coordinator, or for a bad key. */
    struct net *net;
    struct net_socket *socket;
    struct address dialled;
    bool job_was_cut_short; /* By the stored status, which client_status() calls stopped. */
    struct error error;
    struct place_reader reader;
    uint64_t answered_at_ms;
};

/* Whether --dir is the place of a job. */
static inline bool client_has_place(const struct client *client)
{
    return client->reader.place != NULL;
}

void client_open(struct client *client, const struct options *options);

/* Says the error unless `ok`. Returns the exit status. */
int client_close(struct client *client, bool ok);

/* Makes or replaces a file with a command's result. */
bool client_write(struct client *client, const char *path, const char *text);

/* Whether there may be a coordinator to ask. */
bool client_is_live(struct client *client);

/* A reader of the job's database, from its folder or its place. NULL on failure. */
struct database *client_open_database(struct client *client, struct error *error);

/* Fills in the contact and the key, from the flags and the folder. */
bool client_locate(struct client *client);

/* Repeats the request until a message of type `answer` comes. NULL after a few seconds, or as soon
 * as it is refused or the job's folder shows that nothing is running. */
struct message *client_ask(struct client *client, const struct message *request,
                           enum message_type answer);

/* The next message of type `answer` that comes by the deadline, or NULL. */
struct message *client_listen(struct client *client, enum message_type answer,
                              uint64_t deadline_ms);

/* A STATUS message, from the coordinator or else from the job's database. NULL on failure. */
struct message *client_status(struct client *client);

/* The STATUS that answers a request. A job that was `seen_running` may have ended since, perhaps
 * because of that request, and then its last status is the answer. NULL on failure. */
struct message *client_ask_status(struct client *client, const struct message *request,
                                  bool seen_running);

#endif
