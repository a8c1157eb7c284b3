/* `paceline stack`. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "cli/client.h"
#include "cli/commands.h"
#include "common/os/clock.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum { LOOK_MS = 100, ANSWER_MS = 5000 };

/* The worker writes it bit by bit, so it is whole once it has stopped growing. */
static char *await_stack(struct client *client, const char *worker)
{
    struct message request = {MSG_ASK_OUTPUT, .ask_output = {.name = worker, .kind = OUTPUT_STACK}};
    uint64_t deadline_ms = clock_now_ms() + ANSWER_MS;
    char *text = xformat("%s", "");
    for (bool ok = true; ok; request.ask_output.pending = true) {
        struct message *answer = client_ask(client, &request, MSG_OUTPUT);
        ok = answer != NULL &&
             (!text_is_set(answer->output.error) ||
              FAIL(&client->error, "%s has no stack to show: %s", worker, answer->output.error));
        bool whole = ok && text_is_set(text) && strcmp(text, answer->output.text) == 0;
        if (ok)
            xreplace(&text, "%s", answer->output.text);
        message_unref(answer);
        if (whole || (ok && text_is_set(text) && clock_now_ms() >= deadline_ms))
            return text;
        if (ok && clock_now_ms() >= deadline_ms)
            ok = FAIL(&client->error,
                      "%s does not answer; it is stopped, waits for a disk or a driver, or has its "
                      "own use for SIGURG",
                      worker);
        poll(NULL, 0, ok ? LOOK_MS : 0);
    }
    free(text);
    return NULL;
}

int command_stack(const struct options *options)
{
    struct client client;
    client_open(&client, options);
    char *text = await_stack(&client, options->operands[0]);
    bool ok = text != NULL;
    if (ok) {
        text_sanitize(text, true);
        fputs(text, stdout);
    }
    free(text);
    return client_close(&client, ok);
}
