/* `paceline logs`. */
#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/client.h"
#include "cli/commands.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

#define LOG_SUFFIX ".log"

struct log_search {
    const char *worker; /* NULL for all. */
    unsigned shown;
};

static void print_heading(struct log_search *search, const char *worker, size_t length)
{
    if (search->worker == NULL)
        printf("%s==> %.*s <==\n", search->shown > 0 ? "\n" : "", (int)length, worker);
    search->shown++;
}

/* A file or a pipe gets the very bytes. A terminal gets nothing that would steer it. */
static void print_output(const char *bytes, size_t size)
{
    if (!isatty(STDOUT_FILENO)) {
        fwrite(bytes, 1, size, stdout);
        return;
    }
    char *text = xcalloc(size + 1, 1);
    for (size_t i = 0, length = 0; i < size; i++) {
        if (bytes[i] == '\r' && i + 1 < size && bytes[i + 1] != '\n')
            text[length++] = '\n';
        else if (bytes[i] != '\r' && bytes[i] != '\0')
            text[length++] = bytes[i];
    }
    text_sanitize(text, true);
    fputs(text, stdout);
    free(text);
}

static void print_file(const char *path)
{
    FILE *file = fopen(path, "re");
    char *line = NULL;
    size_t room = 0;
    if (file == NULL)
        return;
    for (ssize_t got; (got = getline(&line, &room, file)) > 0;)
        print_output(line, (size_t)got);
    free(line);
    fclose(file);
}

static void visit_each(const char *folder, struct log_search *search,
                       void (*visit)(const char *folder, const char *name, struct log_search *))
{
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, versionsort);
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.')
            visit(folder, entries[i]->d_name, search);
        free(entries[i]);
    }
    if (count >= 0)
        free(entries);
}

static void visit_log(const char *folder, const char *name, struct log_search *search)
{
    const char *suffix = strrchr(name, '.');
    if (suffix == NULL || strcmp(suffix, LOG_SUFFIX) != 0 ||
        (search->worker != NULL &&
         strcmp(name, path_format("%s" LOG_SUFFIX, search->worker).text) != 0))
        return;
    print_heading(search, name, (size_t)(suffix - name));
    print_file(path_format("%s/%s.old", folder, name).text);
    print_file(path_format("%s/%s", folder, name).text);
}

static void visit_node(const char *folder, const char *name, struct log_search *search)
{
    visit_each(path_format("%s/%s/" LOGS_FOLDER, folder, name).text, search, visit_log);
}

static bool print_remote(struct client *client, const char *worker, struct log_search *search)
{
    struct message *answer = NULL;
    do {
        message_unref(answer);
        answer = client_ask(
            client, &(struct message){MSG_ASK_OUTPUT, .ask_output = {.name = worker}}, MSG_OUTPUT);
    } while (answer != NULL && strcmp(answer->output.name, worker) != 0);
    bool ok = answer != NULL && (!text_is_set(answer->output.error) ||
                                 FAIL(&client->error, "%s: %s", worker, answer->output.error));
    if (ok) {
        print_heading(search, worker, strlen(worker));
        print_output(answer->output.text, strlen(answer->output.text));
    }
    message_unref(answer);
    return ok;
}

static bool print_all_remote(struct client *client, struct log_search *search)
{
    struct message *message = client_status(client);
    if (message == NULL)
        return false;
    EACH (node, &message->status, nodes)
        EACH (worker, node, workers)
            if (!print_remote(client, worker->name, search))
                log_error("%s", client->error.text);
    message_unref(message);
    return true;
}

int command_logs(const struct options *options)
{
    struct client client;
    struct log_search search = {options->operands[0], 0};
    client_open(&client, options);
    if (client.dir != NULL) {
        visit_node(client.dir, ".", &search);
        visit_each(path_format("%s/" NODES_FOLDER, client.dir).text, &search, visit_node);
    }
    if (search.shown > 0)
        return client_close(&client, true);
    if (client_has_place(&client) && !client_is_live(&client)) {
        error_set(&client.error,
                  "no job is running in %s, and the logs stay on each machine; give "
                  "--dir the scratch folder of a `paceline join`",
                  client.dir);
        return client_close(&client, false);
    }
    if (!client_is_live(&client)) {
        error_set(&client.error,
                  "%s holds no log%s%s; check --dir and the worker's name, as in n0.0", client.dir,
                  search.worker == NULL ? "s" : " of ", search.worker == NULL ? "" : search.worker);
        return client_close(&client, false);
    }
    return client_close(&client, search.worker != NULL
                                     ? print_remote(&client, search.worker, &search)
                                     : print_all_remote(&client, &search));
}
