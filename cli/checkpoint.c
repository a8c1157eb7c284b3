/* `paceline checkpoint save` and `paceline checkpoint list`. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "cli/catalog_client.h"
#include "cli/commands.h"
#include "common/os/clock.h"
#include "common/os/log.h"
#include "common/util/json.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    POLL_MS = 20,
    /* A problem that lasts this long, with no save under way, is the answer. */
    PROBLEM_MS = 5000,
    TELL_MS = 2000,
};

struct wish {
    uint64_t step; /* NEVER until the job has said where it is. */
    uint64_t began_ms, hopeful_ms;
    struct error said;
    bool granted;
};

static bool follow(struct wish *wish, const struct status *status, struct error *error)
{
    uint64_t now_ms = clock_now_ms();
    if (wish->step == NEVER)
        wish->step = status->step;
    wish->granted = status->checkpoints > 0 && status->checkpoint.step >= wish->step;
    if (wish->granted) {
        printf("the checkpoint of step %" PRIu64 " is saved\n", status->checkpoint.step);
        if (text_is_set(status->checkpoint_problem))
            log_warning("but not everywhere: %s", status->checkpoint_problem);
        return true;
    }
    if (job_has_ended(status->state))
        return FAIL(error,
                    "the job has %s at step %" PRIu64
                    " without a checkpoint there; only a running job can be saved",
                    job_state_names[status->state], status->step);
    if (status->state == JOB_WAITING && status->step == 0)
        return FAIL(error, "the job has not begun, so there is nothing to save: %s",
                    status->reason);
    if (status->saving || !text_is_set(status->checkpoint_problem))
        wish->hopeful_ms = now_ms;
    if (now_ms - wish->hopeful_ms > PROBLEM_MS)
        return FAIL(error, "the checkpoint cannot be saved now, and the job keeps trying: %s",
                    status->checkpoint_problem);
    if (now_ms - wish->began_ms > TELL_MS && text_is_set(status->reason) &&
        strcmp(status->reason, wish->said.text) != 0) {
        error_set(&wish->said, "%s", status->reason);
        log_info("saving: %s", wish->said.text);
    }
    return true;
}

int command_save(const struct options *options)
{
    struct client client;
    struct wish wish = {NEVER, clock_now_ms(), clock_now_ms()};
    bool ok = true;
    client_open(&client, options);
    while (ok && !wish.granted) {
        struct message *message = client_ask_status(
            &client, &(struct message){MSG_ASK_SAVE, .ask_save = {wish.step}}, wish.step != NEVER);
        ok = message != NULL && follow(&wish, &message->status, &client.error);
        message_unref(message);
        poll(NULL, 0, ok && !wish.granted ? POLL_MS : 0);
    }
    return client_close(&client, ok);
}

static void add_once(json_t *list, const char *text)
{
    size_t index;
    json_t *known;
    char *repaired = xformat("%s", text);
    text_repair_utf8(repaired);
    bool is_new = true;
    json_array_foreach (list, index, known)
        is_new &= strcmp(json_string_value(known), repaired) != 0;
    if (is_new)
        json_array_append_new(list, json_string(repaired));
    free(repaired);
}

static json_t *describe(const struct catalog_client *catalog_client,
                        const struct checkpoint *checkpoint)
{
    json_t *files = or_abort(json_array());
    json_t *manifests = or_abort(json_array());
    json_t *places = or_abort(json_array());
    uint64_t bytes = 0;
    for (uint32_t share = 0; share < checkpoint->files_count; share++) {
        struct found_copies found_copies = catalog_client_find(catalog_client, checkpoint, share);
        bytes += checkpoint->files[share].size;
        EACH (found, &found_copies, items) {
            struct path folder = found_folder(*found);
            if (found->stored_copy->condition == COPY_MISSING)
                continue;
            add_once(files, checkpoint_share_path(folder.text, checkpoint, share).text);
            add_once(manifests, path_format("%s/" MANIFEST_FILE, folder.text).text);
            add_once(places, found_place(*found));
        }
        free(found_copies.items);
    }
    return or_abort(json_pack("{s:I, s:I, s:i, s:i, s:b, s:o, s:o, s:o}", "step",
                              (json_int_t)checkpoint->id.state.step, "bytes", (json_int_t)bytes,
                              "shares", (int)checkpoint->files_count, "copies",
                              (int)catalog_copies(catalog_client, checkpoint), "gone",
                              catalog_client_is_gone(catalog_client, checkpoint), "places", places,
                              "files", files, "manifests", manifests));
}

static void print_table(const json_t *list)
{
    size_t index;
    size_t place_index;
    json_t *row;
    json_t *place;
    puts(json_array_size(list) == 0 ? "there is no checkpoint yet"
                                    : "     STEP         MiB  SHARES  COPIES  WHERE");
    json_array_foreach (list, index, row) {
        printf("%9lld  %10.1f  %6lld  %6lld ", json_integer_value(json_object_get(row, "step")),
               json_number_value(json_object_get(row, "bytes")) / (double)MIB,
               json_integer_value(json_object_get(row, "shares")),
               json_integer_value(json_object_get(row, "copies")));
        if (json_is_true(json_object_get(row, "gone"))) {
            puts(" gone: a share is lost or damaged in every copy");
            continue;
        }
        json_array_foreach (json_object_get(row, "places"), place_index, place)
            printf("%s %s", place_index == 0 ? "" : ",", json_string_value(place));
        bool whole = json_integer_value(json_object_get(row, "copies")) > 0;
        puts(place_index == 0 ? " in no folder that is here"
             : whole          ? ""
                              : "; some shares are in no folder that is here");
    }
}

int command_list(const struct options *options)
{
    struct catalog_client catalog_client;
    if (!catalog_client_open(&catalog_client, options, (struct ask_catalog){0}))
        return catalog_client_close(&catalog_client, false);
    json_t *list = or_abort(json_array());
    EACH (checkpoint, &catalog_client.catalog, checkpoints)
        json_array_append_new(list, describe(&catalog_client, checkpoint));
    if (options->json) {
        json_dumpf(list, stdout, 0);
        putchar('\n');
    } else {
        print_table(list);
    }
    json_decref(list);
    return catalog_client_close(&catalog_client, true);
}
