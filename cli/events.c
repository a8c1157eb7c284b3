/* `paceline events`. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cli/client.h"
#include "cli/commands.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/dashboard/views.h"
#include "coord/database/database.h"

enum { FOLLOW_MS = 200 };

struct reader {
    struct client client;
    struct database *database; /* NULL if the coordinator is asked. */
    struct strbuf loaded_tag;  /* Of the record in a place that it was loaded from. */
    uint64_t after;
    bool ended; /* The last run that has been read of. */
};

static void print_fault(const struct event *event, int indent)
{
    printf("cause   %s\n", text_sanitized(event->cause).text);
    printf("%*saction  %s\n", indent, "", text_sanitized(event->action).text);
    printf("%*scost    %s%.2f s", indent, "", event->step == 0 ? "at least " : "",
           event->lost_seconds);
    if (event->lost_steps == 0)
        puts(event->step == 0 ? "" : "; no step was lost");
    else
        printf(", with %" PRIu64 " step%s to do again\n", event->lost_steps,
               plural(event->lost_steps));
}

static void print_event(const struct event *event, bool json)
{
    if (json) {
        char *text = view_text(view_event(event));
        puts(text);
        free(text);
        return;
    }
    char when[32] = "";
    struct tm local;
    time_t seconds = event->time >= 0 && event->time < 1e11 ? (time_t)event->time : 0;
    if (localtime_r(&seconds, &local) != NULL)
        strftime(when, sizeof when, "%F %T", &local);
    int indent = printf("%s  step %-7" PRIu64 " ", when, event->step);
    if (event->kind == EVENT_FAULT)
        print_fault(event, indent);
    else
        puts(text_sanitized(event->text).text);
}

static void take(struct reader *reader, const struct event *event)
{
    /* A request that was repeated is answered twice, so a page can be an old one. */
    if (event->id <= reader->after)
        return;
    print_event(event, reader->client.options->json);
    reader->after = event->id;
    if (event->kind == EVENT_JOB_FINISHED || event->kind == EVENT_JOB_STOPPED ||
        event->kind == EVENT_JOB_FAILED)
        reader->ended = true;
    if (event->kind == EVENT_NODE_JOINED)
        reader->ended = false;
}

/* Returns how many the page had, or -1. */
static int print_page(struct reader *reader)
{
    struct client *client = &reader->client;
    struct arena *arena = or_abort(arena_new());
    struct message *answer = NULL;
    struct events page = {0};
    if (reader->database == NULL) {
        answer = client_ask(
            client, &(struct message){MSG_ASK_EVENTS, .ask_events = {reader->after}}, MSG_EVENTS);
        page = answer != NULL ? answer->events : page;
    }
    /* A place lacks only the last seconds, and can be read from outside the job's network. */
    if (answer == NULL && reader->database == NULL && client_has_place(client)) {
        reader->database = client_open_database(client, &client->error);
        reader->loaded_tag = client->reader.record.tag;
    }
    bool ok = answer != NULL ||
              (reader->database != NULL &&
               database_read_events(reader->database, reader->after, &page, arena, &client->error));
    EACH (event, &page, events)
        take(reader, event);
    message_unref(answer);
    arena_free(arena);
    return ok ? (int)page.events_count : -1;
}

static bool print_news(struct reader *reader)
{
    int count;
    do
        count = print_page(reader);
    while (count == EVENTS_PER_PAGE);
    return count >= 0;
}

/* What was loaded from a place is of use until its record changes. */
static void drop_outdated(struct reader *reader)
{
    struct place_reader *place = &reader->client.reader;
    if (place->place == NULL || strcmp(reader->loaded_tag.text, place->record.tag.text) == 0)
        return;
    database_close(reader->database);
    reader->database = NULL;
}

/* An end that is there at first may be that of an earlier run. */
static bool follow(struct reader *reader)
{
    bool ended_before = reader->ended;
    uint64_t first = reader->after;
    for (bool live = true; live && fflush(stdout) == 0;) {
        poll(NULL, 0, FOLLOW_MS);
        live = client_is_live(&reader->client);
        drop_outdated(reader);
        if (!print_news(reader))
            return reader->ended;
        if (reader->ended && (!ended_before || reader->after > first))
            break;
    }
    return reader->ended || ferror(stdout) ||
           FAIL(&reader->client.error,
                "the job has not ended, but nothing runs in %s any more; start it again to resume",
                reader->client.dir);
}

int command_events(const struct options *options)
{
    struct reader reader = {0};
    struct client *client = &reader.client;
    client_open(client, options);
    if (client->dir != NULL && !client_has_place(client))
        reader.database = database_open(client->dir, false, &client->error);
    bool ok = (reader.database != NULL || client_has_place(client) || client_is_live(client)) &&
              print_news(&reader) && (!options->follow || follow(&reader));
    database_close(reader.database);
    return client_close(client, ok);
}
