/* `paceline checkpoint verify`. A running job's nodes read their own files. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/catalog_client.h"
#include "cli/commands.h"
#include "common/os/clock.h"
#include "common/os/log.h"
#include "common/util/text.h"

enum { POLL_MS = 50, TELL_MS = 3000, PROBLEM_MS = 15000 };

static bool is_through(const struct location *location, uint64_t verification)
{
    bool through = location->inventory.verification == verification;
    EACH (stored_copy, &location->inventory, stored_copies)
        through &= stored_copy->checked;
    return through;
}

/* A storage with a problem may never get through its files. */
static const struct location *find_busy(const struct catalog *catalog, uint64_t verification,
                                        uint64_t began_ms)
{
    EACH (location, catalog, locations)
        if (!is_through(location, verification) &&
            (!text_is_set(location->inventory.problem) || clock_now_ms() - began_ms < PROBLEM_MS))
            return location;
    return NULL;
}

/* False if the coordinator has gone. */
static bool await_nodes(struct catalog_client *catalog_client, struct ask_catalog request)
{
    uint64_t began_ms = clock_now_ms();
    uint64_t tell_at_ms = began_ms + TELL_MS;
    for (const struct location *busy;
         (busy = find_busy(&catalog_client->catalog, request.verification, began_ms)) != NULL;) {
        if (clock_now_ms() >= tell_at_ms) {
            log_info("waiting for %s to read its files", busy->node);
            tell_at_ms = NEVER;
        }
        poll(NULL, 0, POLL_MS);
        if (!catalog_client_refresh(catalog_client, request))
            return false;
    }
    return true;
}

struct verdict {
    struct strings lines; /* Each about one file or folder. */
    uint32_t intact, lost_shares;
    bool flawed;
};

static void add_line(struct verdict *verdict, const char *line)
{
    EACH (known, &verdict->lines, items)
        if (strcmp(*known, line) == 0)
            return;
    strings_add(&verdict->lines, "%s", line);
}

static void add_flaw(struct verdict *verdict, const struct catalog_client *catalog_client,
                     const struct location *location, const char *flaw)
{
    struct strbuf line;
    strbuf_set(&line, "%s%s%s", catalog_client->answer == NULL ? "" : location->node,
               catalog_client->answer == NULL ? "" : ": ", flaw);
    add_line(verdict, line.text);
    verdict->flawed = true;
}

static void note_absence(struct verdict *verdict, const struct catalog_client *catalog_client,
                         const struct checkpoint *checkpoint, const char *place, uint32_t share)
{
    struct strbuf line;
    EACH (location, &catalog_client->catalog, locations) {
        for (uint32_t i = 0; i < location->inventory.folders_count; i++) {
            if (strcmp(place, placement_name(location->node, location->kind, &location->inventory,
                                             i)) != 0)
                continue;
            struct path folder = save_path(location->inventory.folders[i].path, checkpoint->id);
            struct path file = checkpoint_share_path(folder.text, checkpoint, share);
            struct disk disk = catalog_client->disk;
            struct error ignored;
            uint64_t size;
            if (disk.size(&disk, file.text, &size, &ignored) && size != NEVER)
                file = path_format("%s/" MANIFEST_FILE, folder.text);
            strbuf_set(&line, "%s is missing", file.text);
            add_flaw(verdict, catalog_client, location, line.text);
            return;
        }
    }
    bool shared_dir = strcmp(place, SHARED_DIR_NAME) == 0;
    bool lost = catalog_client->all_here && !shared_dir;
    strbuf_set(&line, "the %s%s is %s", shared_dir ? "" : "folder of ", place,
               lost ? "missing, with its copies" : "not here, so its copies were not checked");
    add_line(verdict, line.text);
    verdict->flawed |= lost;
}

static void judge_share(struct verdict *verdict, const struct catalog_client *catalog_client,
                        const struct checkpoint *checkpoint, uint32_t share)
{
    struct found_copies found_copies = catalog_client_find(catalog_client, checkpoint, share);
    uint32_t before = verdict->intact;
    EACH (found, &found_copies, items) {
        struct strbuf foreign;
        strbuf_set(&foreign, "%s is damaged: it is not the share that was committed",
                   checkpoint_share_path(found_folder(*found).text, checkpoint, share).text);
        if (found_is_intact(*found, checkpoint))
            verdict->intact++;
        else
            add_flaw(verdict, catalog_client, found->location,
                     text_is_set(found->stored_copy->flaw) ? found->stored_copy->flaw
                                                           : foreign.text);
    }
    EACH (placement, checkpoint, placements) {
        bool seen = (placement->shares >> share & 1) == 0;
        EACH (found, &found_copies, items)
            seen |= strcmp(found_place(*found), placement->name) == 0;
        if (!seen)
            note_absence(verdict, catalog_client, checkpoint, placement->name, share);
    }
    verdict->lost_shares += verdict->intact == before && !catalog_client->one_node;
    free(found_copies.items);
}

static bool judge(const struct catalog_client *catalog_client, const struct checkpoint *checkpoint)
{
    struct verdict verdict = {0};
    for (uint32_t share = 0; share < checkpoint->files_count; share++)
        judge_share(&verdict, catalog_client, checkpoint, share);
    printf("step %" PRIu64 ": ", checkpoint->id.state.step);
    if (verdict.lost_shares > 0)
        printf("cannot be loaded from here: no sound copy of %u of its %u share%s was found\n",
               verdict.lost_shares, checkpoint->files_count, plural(checkpoint->files_count));
    else if (verdict.flawed)
        puts(catalog_client->one_node
                 ? "damaged on this node"
                 : "damaged, but each share has a sound copy, from which the running "
                   "job repairs it");
    else
        printf("sound, in %u file%s\n", verdict.intact, plural(verdict.intact));
    EACH (line, &verdict.lines, items)
        printf("  %s\n", text_sanitized(*line).text);
    strings_clear(&verdict.lines);
    return !verdict.flawed && verdict.lost_shares == 0;
}

int command_verify(const struct options *options)
{
    struct catalog_client catalog_client;
    struct ask_catalog request = {.verification = random_id()};
    bool ok = catalog_client_open(&catalog_client, options, request);
    if (ok && catalog_client.answer != NULL && !await_nodes(&catalog_client, request)) {
        ok = !client_is_live(&catalog_client.client);
        if (ok) {
            catalog_client_close(&catalog_client, true);
            ok = catalog_client_open(&catalog_client, options, request);
        }
    }
    if (!ok)
        return catalog_client_close(&catalog_client, false);
    bool intact = true;
    EACH (checkpoint, &catalog_client.catalog, checkpoints)
        intact &= judge(&catalog_client, checkpoint);
    EACH (location, &catalog_client.catalog, locations) {
        if (catalog_client.answer == NULL || is_through(location, request.verification))
            continue;
        printf("%s could not check all its files: %s\n", location->node,
               text_sanitized(location->inventory.problem).text);
        intact = false;
    }
    if (catalog_client.catalog.checkpoints_count == 0)
        puts("there is no checkpoint yet");
    int status = catalog_client_close(&catalog_client, true);
    return intact ? status : EXIT_FAILED;
}
