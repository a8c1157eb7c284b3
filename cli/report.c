/* `paceline report`. */
#include <stdlib.h>

#include "cli/client.h"
#include "cli/commands.h"
#include "common/util/xalloc.h"
#include "coord/dashboard/page.h"
#include "coord/database/database.h"

/* A HISTORY message, or NULL. */
static struct message *get_history(struct client *client)
{
    struct database *database =
        client->dir == NULL ? NULL : client_open_database(client, &client->error);
    if (database == NULL)
        return client_ask(client, &(struct message){.type = MSG_ASK_HISTORY}, MSG_HISTORY);
    struct message *message = xcalloc(1, sizeof *message);
    *message = (struct message){MSG_HISTORY, .arena = or_abort(arena_new()), .references = 1};
    if (!database_read_history(database, WHOLE_HISTORY, &message->history, message->arena,
                               &client->error)) {
        message_unref(message);
        message = NULL;
    }
    database_close(database);
    return message;
}

int command_report(const struct options *options)
{
    const char *path = options->operands[0];
    struct client client;
    client_open(&client, options);
    struct message *status = client_status(&client);
    struct message *history = status == NULL ? NULL : get_history(&client);
    char *page = history == NULL ? NULL : page_report(&status->status, &history->history);
    bool ok = page != NULL && client_write(&client, path, page);
    if (ok)
        printf("wrote the report of step %" PRIu64 " to %s\n", status->status.step, path);
    free(page);
    message_unref(history);
    message_unref(status);
    return client_close(&client, ok);
}
